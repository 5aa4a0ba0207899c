"""A vLLM attention backend under test: its own cache update, in each layout that it declares."""

import os
from types import SimpleNamespace
from typing import Any

import torch
from msgspec.structs import replace

from altkv.cache.paged import torch_dtype
from altkv.check.cases import FLOATS
from altkv.check.interpreter import interpret_like_a_gpu
from altkv.check.memory import NotRun
from altkv.check.oracle import DeviceInputs, Oracle
from altkv.check.signatures import KV_CACHE_DTYPES, SIGNATURES, written_layer
from altkv.check.subjects import load_object
from altkv.core.layout import VLLM_LAYOUTS
from altkv.errors import AltKVError
from altkv.vllm_plugin.compat.version import check_version

BLOCK_SIZES = (16, 32, 48, 64, 128)


class VllmBackendSubject:
    """A backend's `do_kv_cache_update`, as a `Subject`. It sets vLLM up for the whole process.

    Args:
        name: One of vLLM's names for a backend, or `module:Class`.

    Raises:
        AltKVError: If there is no such backend, or its cache update cannot be checked here.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        check_version()
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        os.environ["ALTKV_CPU"] = str(int(device.type == "cpu"))
        if device.type == "cpu":
            interpret_like_a_gpu()
        from vllm.config import VllmConfig, set_current_vllm_config

        self._backend = backend = _backend_class(name, device)
        # A backend reads the engine's configuration, though no engine runs here.
        self._config = VllmConfig()
        self._configured = set_current_vllm_config
        if backend.forward_includes_kv_cache_update or backend.is_mla():
            raise AltKVError(f"{name} has no cache update for keys and values that can run alone")

        with self._configured(self._config):
            declared = backend.supported_kv_cache_layouts()
            floats = tuple(dtype for dtype in FLOATS if backend.supports_dtype(torch_dtype(dtype)))
            fp8 = [
                dtype
                for dtype, vllm_name in KV_CACHE_DTYPES.items()
                if backend.supports_kv_cache_dtype(vllm_name)
            ]
            flash = SIGNATURES["flash"].scope  # a cache update is given what that kernel is
            self.scope = replace(
                flash,
                layouts=tuple(layout.name for layout in declared) if declared else VLLM_LAYOUTS,
                dtypes=(*floats, *fp8),
                row_dtypes=floats,
                head_sizes=tuple(filter(backend.supports_head_size, flash.head_sizes)),
                odd_head_sizes=tuple(filter(backend.supports_head_size, flash.odd_head_sizes)),
                optional_layouts=(),
                optional_v_head_sizes=False,
                block_sizes=tuple(filter(backend.supports_block_size, BLOCK_SIZES)),
            )
            if not (floats and self.scope.head_sizes and self.scope.block_sizes):
                raise AltKVError(f"{name} takes none of the dtypes or sizes that altkv can try")
            self._check_page_format(name)

    def run(self, oracle: Oracle, inputs: DeviceInputs) -> None:
        case = oracle.case
        if "C" not in case.cache.layout:
            raise NotRun(f"vLLM has no layout {case.cache.layout}")
        if case.v_head_size:
            raise NotRun("a backend is given K and V of one size")
        layer = SimpleNamespace(
            _k_scale=inputs.k_scale,
            _v_scale=inputs.v_scale,
            _k_scale_float=case.k_scale,
            _v_scale_float=case.v_scale,
        )
        # vLLM's view of a layer: [block, head, token, K then V channels].
        pages = written_layer(oracle, inputs).permute(1, 3, 2, 0, 4)
        pages = pages.view(*pages.shape[:3], -1)
        with self._configured(self._config):
            try:
                attention = self._backend.get_impl_cls()(
                    # By position, as vLLM passes them.
                    case.heads,
                    case.head_size,
                    1.0,  # the softmax scale
                    case.heads,  # of keys and values
                    None,  # no ALiBi slopes
                    None,  # no sliding window
                    KV_CACHE_DTYPES.get(case.dtype, "auto"),
                )
            except (NotImplementedError, ValueError) as error:
                raise NotRun(f"the backend refuses it: {error}") from None
            attention.do_kv_cache_update(layer, inputs.key, inputs.value, pages, inputs.slots)

    def _check_page_format(self, name: str) -> None:
        from vllm.v1.kv_cache_interface import AttentionSpec

        plain = AttentionSpec(
            block_size=self.scope.block_sizes[0],
            num_kv_heads=2,
            head_size=self.scope.head_sizes[0],
            dtype=torch_dtype(self.scope.row_dtypes[0]),
        )
        spec = self._backend.customize_spec(plain)
        if (spec.num_heads, spec.state_content_size_bytes) != (2, plain.state_content_size_bytes):
            raise AltKVError(
                f"{name} packs its pages in a way of its own, which altkv cannot check"
            )


def _backend_class(name: str, device: torch.device) -> Any:
    from vllm.plugins import load_general_plugins
    from vllm.v1.attention.backend import AttentionBackend
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    load_general_plugins()
    if ":" in name:
        loaded = load_object(name)
        if not (isinstance(loaded, type) and issubclass(loaded, AttentionBackend)):
            raise AltKVError(f"{name} is not a subclass of vLLM's AttentionBackend")
        return loaded
    member = AttentionBackendEnum.__members__.get(name.upper())
    if member is None:
        raise AltKVError(
            f"vLLM has no attention backend {name!r}: use a name such as FLASH_ATTN, TRITON_ATTN "
            "or CUSTOM, or module:Class"
        )
    if device.type == "cpu":
        if member.name != "CUSTOM":
            raise AltKVError(f"{member.name} needs a GPU: on the CPU, use CUSTOM or module:Class")
        if member.get_path().startswith("altkv."):
            return load_object("altkv.vllm_cpu.attention:TorchBackend")
    return load_object(":".join(member.get_path().rsplit(".", 1)))
