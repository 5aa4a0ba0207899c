"""What any code under test must offer, and someone else's kernel as such code."""

import contextlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from altkv.check.exceptions import where_raised
from altkv.check.oracle import DeviceInputs, Oracle
from altkv.check.scope import Scope
from altkv.check.signatures import Signature
from altkv.errors import AltKVError


class Subject(Protocol):
    """Code under test, with the cases that it may be given."""

    scope: Scope

    def run(self, oracle: Oracle, inputs: DeviceInputs) -> None:
        """Do the oracle's case on `inputs`. Any error but `NotRun` counts as a failure."""


class KernelSubject:
    """A function with one of the `SIGNATURES`.

    Raises:
        AltKVError: If it cannot be called in that way.
    """

    def __init__(self, function: Callable[..., object], signature: Signature) -> None:
        parameters = ", ".join(signature.parameters)
        if not callable(function):
            raise AltKVError(f"a kernel is a function of ({parameters}), not {function!r:.80}")
        try:
            with contextlib.suppress(ValueError):  # a built-in need not have a signature
                inspect.signature(function).bind(*signature.parameters)
        except TypeError as error:
            raise AltKVError(
                f"a kernel must take ({parameters}), and calling this one so fails: {error}. "
                "Choose another --signature, or wrap it"
            ) from None
        self.scope = signature.scope
        self._function = function
        self._signature = signature

    def run(self, oracle: Oracle, inputs: DeviceInputs) -> None:
        result = self._function(*self._signature.arguments(oracle, inputs))
        if self._signature.store:
            self._signature.store(oracle, inputs, result)


def load_object(name: str) -> Any:
    """Import `module:attribute`. The module may also be a file, or be in the current folder.

    Raises:
        AltKVError: If the name is malformed, or importing it fails in any way.
    """
    module, _, attributes = name.rpartition(":")
    if not (module and attributes):
        raise AltKVError(f"cannot read {name!r}: write module:function, or file.py:function")
    file = Path(module) if module.endswith(".py") else None
    package = module.partition(".")[0]
    if file:
        if not file.is_file():
            raise AltKVError(f"there is no file {module!r}")
        module = _make_importable(file)
    elif Path(package).is_dir() or Path(f"{package}.py").is_file():
        sys.path.insert(0, os.getcwd())  # what is being edited, before an installed copy
    try:
        loaded = importlib.import_module(module)
        if file and not file.samefile(loaded.__file__ or ""):
            raise ImportError(f"the name {module} is taken by {loaded.__file__}: rename the file")
        for attribute in attributes.split("."):
            loaded = getattr(loaded, attribute)
    except Exception as error:  # importing runs the user's code
        lines = [f"cannot load {name!r}: {type(error).__name__}: {error}", *where_raised(error)]
        raise AltKVError("\n".join(lines)) from error
    return loaded


def name_of(function: object) -> str:
    """Return what `load_object` would find `function` by, or else a blank for the user to fill."""
    module = getattr(function, "__module__", "")
    namespace = vars(sys.modules[module]) if module in sys.modules else {}
    if module == "__main__":
        module = namespace.get("__file__", module)
    for name, value in namespace.items():
        if value is function:
            return f"{module}:{name}"
    return "MODULE:FUNCTION"


def _make_importable(file: Path) -> str:
    """Put a file's outermost package on the path, and return the file's name as a module."""
    folder, module = file.resolve().parent, file.stem
    while (folder / "__init__.py").is_file():  # so that its relative imports work
        folder, module = folder.parent, f"{folder.name}.{module}"
    sys.path.insert(0, str(folder))
    return module
