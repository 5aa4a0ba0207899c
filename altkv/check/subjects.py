"""What the code under test is given, and anyone's writer with vLLM's signature as such code."""

import contextlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch

from altkv.check.cases import WRITER_SCOPE, Scope
from altkv.check.oracle import Oracle
from altkv.errors import AltKVError

SIGNATURE = "key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale"
KV_CACHE_DTYPES = {"fp8_e4m3": "fp8", "fp8_e5m2": "fp8_e5m2"}


class DeviceInputs:
    """A oracle on a device. Whatever runs on it leaves its result in the image `target`."""

    def __init__(self, oracle: Oracle, device: torch.device) -> None:
        self.target = oracle.target.place(device)
        self.source = oracle.source.place(device) if oracle.source else None
        self.key, self.value, *_ = (
            *([] if oracle.source else oracle.key_and_value(device)),
            None,
            None,
        )
        self.others = [DeviceInputs(other, device) for other in oracle.others]
        self.slots = oracle.slots(device)
        self.k_scale, self.v_scale = (
            torch.tensor(scale, dtype=torch.float32, device=device)
            for scale in (oracle.case.k_scale, oracle.case.v_scale)
        )
        self._originals = {name: tensor.clone() for name, tensor in self._read_only().items()}

    def changed(self) -> list[str]:
        """The names of the inputs that were only to be read, and have been written."""
        return [
            name
            for name, tensor in self._read_only().items()
            if not torch.equal(flat_bytes(tensor), flat_bytes(self._originals[name]))
        ]

    def _read_only(self) -> dict[str, torch.Tensor]:
        given = {"the source cache": self.source, "key": self.key, "value": self.value}
        given |= {"slot_mapping": self.slots, "k_scale": self.k_scale, "v_scale": self.v_scale}
        return {name: tensor for name, tensor in given.items() if tensor is not None}


class Subject(Protocol):
    scope: Scope

    def run(self, oracle: Oracle, inputs: DeviceInputs) -> None: ...


class KernelSubject:
    """A function like vLLM's `reshape_and_cache_flash`."""

    scope = WRITER_SCOPE

    def __init__(self, function: Callable[..., object]) -> None:
        if not callable(function):
            raise AltKVError(f"a kernel is a function of ({SIGNATURE}), not {function!r:.80}")
        try:
            with contextlib.suppress(ValueError):  # a built-in need not have a signature
                inspect.signature(function).bind(*SIGNATURE.split())
        except TypeError as error:
            raise AltKVError(
                f"a kernel must take ({SIGNATURE}), and calling this one so fails: {error}"
            ) from None
        self._function = function

    def run(self, oracle: Oracle, inputs: DeviceInputs) -> None:
        case = oracle.case
        self._function(
            inputs.key,
            inputs.value,
            *engine_view(oracle, inputs),
            inputs.slots,
            KV_CACHE_DTYPES.get(case.dtype, "auto"),
            inputs.k_scale,
            inputs.v_scale,
        )


def engine_view(oracle: Oracle, inputs: DeviceInputs) -> torch.Tensor:
    """The written layer, `[K/V, block, token, head, channel]`. vLLM holds fp8 as bytes."""
    layer = oracle.target.arrange(inputs.target)[oracle.case.layer]
    return layer if oracle.case.quantises else layer.view(oracle.target.dtype)


def load_object(name: str) -> Any:
    """Import `module:attribute`. The module may also be a file, or be in the current folder."""
    module, _, attributes = name.rpartition(":")
    if not (module and attributes):
        raise AltKVError(f"cannot read {name!r}: write module:function, or file.py:function")
    file = None
    if module.endswith(".py"):
        if not (file := Path(module)).is_file():
            raise AltKVError(f"there is no file {module!r}")
        folder, module = file.resolve().parent, file.stem
        while (folder / "__init__.py").is_file():  # so that its relative imports work
            folder, module = folder.parent, f"{folder.name}.{module}"
        sys.path.insert(0, str(folder))
    elif Path(top := module.partition(".")[0]).is_dir() or Path(f"{top}.py").is_file():
        sys.path.insert(0, os.getcwd())  # what is being edited, before an installed copy
    try:
        found = importlib.import_module(module)
        if file and not file.samefile(found.__file__ or ""):
            raise ImportError(f"the name {module} is taken by {found.__file__}: rename the file")
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except Exception as error:  # importing runs the user's code
        raise AltKVError(f"cannot load {name!r}: {type(error).__name__}: {error}") from error
    return found


def name_of(function: object) -> str:
    """What `load_object` would find `function` by, or else a place for the user to say."""
    module = getattr(function, "__module__", "")
    scope = vars(sys.modules[module]) if module in sys.modules else {}
    for name, found in scope.items():
        if found is function:
            return f"{scope.get('__file__', module) if module == '__main__' else module}:{name}"
    return "MODULE:FUNCTION"


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
