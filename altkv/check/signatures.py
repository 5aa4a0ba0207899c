"""The ways in which someone else's kernel can be called, as the rows of one table."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from altkv.check.cases import Case
from altkv.check.oracle import DeviceInputs, Oracle
from altkv.check.scope import ENGINE_LAYOUTS, Scope
from altkv.core.formats import FLOAT_FORMATS
from altkv.core.layout import PACKED

# vLLM's `kv_cache_dtype` for each fp8 format. For any other dtype it is "auto".
KV_CACHE_DTYPES = {"fp8_e4m3": "fp8", "fp8_e5m2": "fp8_e5m2"}


class Signature(NamedTuple):
    """A kernel's parameters, and what it may be given.

    Attributes:
        parameters: Their names, in order.
        scope: The operation and the cases that a correct kernel must handle.
        arguments: Gives a value for each parameter. A kernel leaves its result in `inputs.target`.
    """

    parameters: tuple[str, ...]
    scope: Scope
    arguments: Callable[[Oracle, DeviceInputs], tuple[object, ...]]


def written_layer(oracle: Oracle, inputs: DeviceInputs) -> torch.Tensor:
    """Return a write's layer, `[K/V, block, token, head, channel]`. vLLM holds fp8 as bytes."""
    layer = oracle.target.arrange(inputs.target)[oracle.case.layer]
    return layer if oracle.case.quantises else layer.view(oracle.target.dtype)


def _flash_allows(case: Case) -> bool:
    return (
        not case.source
        and not case.head_scales
        and case.v_head_size is None
        and case.dtype in FLOAT_FORMATS
        and case.cache.layout not in PACKED
        and case.cache.order.endswith("D")
        and case.rows != "transposed"
        and case.slot_dtype == "int64"
        and len(case.slots) > 0
        and all(-1 <= slot < case.cache.num_slots for slot in case.slots)
    )


def _flash_arguments(oracle: Oracle, inputs: DeviceInputs) -> tuple[object, ...]:
    key_cache, value_cache = written_layer(oracle, inputs)
    return (
        inputs.key,
        inputs.value,
        key_cache,
        value_cache,
        inputs.slots,
        KV_CACHE_DTYPES.get(oracle.case.dtype, "auto"),
        inputs.k_scale,
        inputs.v_scale,
    )


SIGNATURES = {
    # vLLM's `reshape_and_cache_flash`.
    "flash": Signature(
        parameters=(
            "key",
            "value",
            "key_cache",
            "value_cache",
            "slot_mapping",
            "kv_cache_dtype",
            "k_scale",
            "v_scale",
        ),
        scope=Scope(
            layouts=ENGINE_LAYOUTS,
            dtypes=FLOAT_FORMATS,
            head_sizes=(32, 64, 80, 96, 128, 256),
            block_sizes=(1, 4, 8, 16, 32, 48),
            short_padding=16,  # an engine's pages stay aligned
            reshards=False,
            features=False,
            uneven_parts=False,
            jax_caches=False,
            int32_slots=False,
            stray_slots=False,
            transposed_rows=False,
            head_scales=False,
            allows=_flash_allows,
        ),
        arguments=_flash_arguments,
    ),
}
DEFAULT_SIGNATURE = "flash"
