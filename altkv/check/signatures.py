"""The ways in which someone else's kernel can be called, as the rows of one table.

Each scope has what the engine's own callers give such a kernel, and nothing else.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from altkv.check import jax_arrays
from altkv.check.cases import FLOATS, FP8, CacheCase, Case
from altkv.check.limits import omit
from altkv.check.memory import GuardedMemory
from altkv.check.oracle import DeviceInputs, Oracle
from altkv.check.scope import ENGINE_LAYOUTS, Scope
from altkv.core.formats import FLOAT_FORMATS
from altkv.core.layout import PACKED, VLLM_LAYOUTS

# vLLM's `kv_cache_dtype` for each fp8 format. For any other dtype it is "auto".
KV_CACHE_DTYPES = {"fp8_e4m3": "fp8", "fp8_e5m2": "fp8_e5m2"}
ROCM_LAYOUTS = ("rocm", "rocm-shuffle")
JAX_LAYOUTS = ("LKBNHD", "LKBHND", "LKHBND", "tpu")
NOT_IN_JAX = ("padded-pages", "padded-entries", "spare-rows", "strided-rows")  # it has no strides


class Signature(NamedTuple):
    """A kernel's parameters, and what it may be given.

    Attributes:
        parameters: Their names, in order.
        scope: The operation and the cases that a correct kernel must handle.
        arguments: Gives a value for each parameter. A kernel leaves its result in `inputs.target`.
        store: For a kernel that returns its result instead, puts that there.
        prepare: Is given the device before a kernel is loaded, and may refuse it.
    """

    parameters: tuple[str, ...]
    scope: Scope
    arguments: Callable[[Oracle, DeviceInputs], tuple[object, ...]]
    store: Callable[[Oracle, DeviceInputs, Any], None] | None = None
    prepare: Callable[[torch.device], None] | None = None


def written_layer(oracle: Oracle, inputs: DeviceInputs) -> torch.Tensor:
    """Return a write's layer, `[K/V, block, token, head, channel]`. vLLM holds fp8 as bytes."""
    layer = oracle.target.arrange(inputs.target)[oracle.case.layer]
    return layer if oracle.case.quantises else layer.view(oracle.target.dtype)


def _layer_parts(memory: GuardedMemory, image: torch.Tensor) -> list[torch.Tensor]:
    """View each part of the case's layer as vLLM holds it."""
    image = image if memory.dtype_name in FP8 else image.view(memory.dtype)
    return [part[memory.case.layer] for part in memory.parts(image)]


def _is_engine_write(case: Case) -> bool:
    return (
        not case.source
        and not case.head_scales
        and case.dtype in FLOAT_FORMATS
        and case.rows != "transposed"
        and case.slot_dtype == "int64"
        and len(case.slots) > 0
        and all(-1 <= slot < case.cache.num_slots for slot in case.slots)
    )


def _has_adjacent_channels(cache: CacheCase) -> bool:
    return cache.layout not in PACKED and cache.order.endswith("D")


def _flash_allows(case: Case) -> bool:
    cache = case.cache
    return (
        _is_engine_write(case)
        and (case.v_head_size is None or (case.v_head_size > 0 and cache.joined))
        and (_has_adjacent_channels(cache) or cache.layout in ROCM_LAYOUTS)
    )


def _flash_arguments(oracle: Oracle, inputs: DeviceInputs) -> tuple[object, ...]:
    key_cache, value_cache = _layer_parts(oracle.target, inputs.target)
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


def _mla_allows(case: Case) -> bool:
    latents = case.v_head_size == 0 and case.heads == 1
    return latents and _is_engine_write(case) and _has_adjacent_channels(case.cache)


def _mla_arguments(oracle: Oracle, inputs: DeviceInputs) -> tuple[object, ...]:
    """Both are slices of a projection, unless a norm or the rotation has made a new tensor."""
    case = oracle.case
    assert inputs.key is not None
    kv_c, k_pe = inputs.key[:, 0].tensor_split([case.head_size - case.rope_size], dim=1)
    if case.rows != "qkv":
        kv_c = kv_c.clone(memory_format=torch.contiguous_format)
    if case.rows == "dense":
        k_pe = k_pe.clone(memory_format=torch.contiguous_format)
    (cache,) = _layer_parts(oracle.target, inputs.target)
    return (
        inputs.watch("kv_c", kv_c),
        inputs.watch("k_pe", k_pe),
        cache[:, :, 0],
        inputs.slots,
        KV_CACHE_DTYPES.get(case.dtype, "auto"),
        inputs.watch("scale", inputs.k_scale),
    )


def _gather_allows(case: Case) -> bool:
    return (
        case.source is not None
        and _has_adjacent_channels(case.source)
        and case.cache == CacheCase(blocks=case.cache.blocks)
        and (case.heads, case.v_head_size, case.head_scales) == (1, 0, False)
        and case.dtype in FLOATS
        and case.source_dtype in (None, *FP8)
        and set(case.features) <= {"latents", "conversion"}
    )


def _gather_arguments(oracle: Oracle, inputs: DeviceInputs) -> tuple[object, ...]:
    case, device = oracle.case, inputs.target.device
    assert oracle.source is not None
    assert inputs.source is not None

    def given(name: str, values: object, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return inputs.watch(name, torch.tensor(values, dtype=dtype, device=device))

    (cache,) = _layer_parts(oracle.source, inputs.source)
    (rows,) = _layer_parts(oracle.target, inputs.target)
    starts, counts = zip(*case.requests, strict=True)
    return (
        cache[:, :, 0],
        rows[: case.gathered_tokens + case.spare_rows, 0, 0],
        # As in vLLM, these are some rows of a table, which is wider than any of them needs.
        given("block_table", torch.nn.functional.pad(oracle.tables, (0, 3, 1, 0)).tolist())[1:],
        given("cu_seq_lens", list(itertools.accumulate(counts, initial=0))),
        given("token_to_seq", [number for number, n in enumerate(counts) for _ in range(n)]),
        case.gathered_tokens,
        KV_CACHE_DTYPES.get(case.source_dtype or case.dtype, "auto"),
        given("scale", case.source_scales[0], torch.float32),
        given("seq_starts", starts),
    )


def _jax_allows(case: Case) -> bool:
    return (
        _is_engine_write(case)
        and case.v_head_size is None
        and case.cache.layout in JAX_LAYOUTS
        and omit(case, NOT_IN_JAX) == case
    )


_WRITES = Scope(
    layouts=ENGINE_LAYOUTS,
    dtypes=FLOAT_FORMATS,
    head_sizes=(32, 64, 80, 96, 128, 256),
    odd_head_sizes=(40, 72, 100, 120),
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
)
_LATENTS = replace(
    _WRITES,
    layouts=VLLM_LAYOUTS,
    latents=True,
    head_sizes=(320, 512, 576, 576),  # those of vLLM's MLACommonBackend
    odd_head_sizes=(),
    block_sizes=(1, 16, 16, 32, 64),
)

SIGNATURES = {
    # vLLM's `reshape_and_cache_flash` and, in ROCm's layouts, its `reshape_and_cache`.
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
        scope=replace(
            _WRITES, optional_layouts=ROCM_LAYOUTS, optional_v_head_sizes=True, allows=_flash_allows
        ),
        arguments=_flash_arguments,
    ),
    # vLLM's `concat_and_cache_mla`.
    "mla": Signature(
        parameters=("kv_c", "k_pe", "kv_cache", "slot_mapping", "kv_cache_dtype", "scale"),
        scope=replace(_LATENTS, allows=_mla_allows),
        arguments=_mla_arguments,
    ),
    # vLLM's `gather_and_maybe_dequant_cache`.
    "gather": Signature(
        parameters=(
            "src_cache",
            "dst",
            "block_table",
            "cu_seq_lens",
            "token_to_seq",
            "num_tokens",
            "kv_cache_dtype",
            "scale",
            "seq_starts",
        ),
        scope=replace(_LATENTS, gathers=True, many_slots=False, allows=_gather_allows),
        arguments=_gather_arguments,
    ),
    "jax": Signature(
        parameters=(
            "key",
            "value",
            "key_cache",
            "value_cache",
            "slot_mapping",
            "k_scale",
            "v_scale",
        ),
        scope=replace(
            _WRITES,
            layouts=JAX_LAYOUTS[:1],  # an array does not say which it is in
            optional_layouts=JAX_LAYOUTS[1:],
            without=NOT_IN_JAX,
            allows=_jax_allows,
        ),
        arguments=jax_arrays.arguments,
        store=jax_arrays.store,
        prepare=jax_arrays.prepare,
    ),
}
DEFAULT_SIGNATURE = "flash"
