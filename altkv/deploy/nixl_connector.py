"""Whether vLLM's own `NixlConnector` would accept two sides, on its default settings.

The rules are the checks that it makes at start-up and in its handshake, in `vllm/config/vllm.py`
and `vllm/distributed/kv_transfer/kv_connector/v1/nixl/`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from altkv.core.layout import VLLM_LAYOUTS
from altkv.deploy.configs import Model, Recurrent
from altkv.deploy.sides import Side

VLLM_SERIES = "0.35"  # whose rules these are
SPLITTABLE = ("LBHNC", "BLHNC")  # in these, some of a block's heads are one run of bytes


@dataclass(frozen=True)
class NixlVerdict:
    """Whether `NixlConnector` would accept a pair, and if that is not sure, why."""

    accepted: bool | None  # None if it depends on what vLLM decides as it starts
    reasons: list[str]


@dataclass(frozen=True)
class _ModelTraits:
    mla: bool
    recurrent: bool
    hybrid: bool  # it has layers other than full attention
    kv_heads: int

    @classmethod
    def of(cls, model: Model) -> "_ModelTraits":
        attention = model.attention
        return cls(
            mla=any(cache.latent and not cache.dtype for cache in attention),
            recurrent=model.recurrent,
            hybrid=model.recurrent or any(c.window or c.attention_chunk for c in attention),
            kv_heads=max((cache.kv_heads for cache in attention), default=1),
        )


def judge(prefill: Side, decode: Side) -> NixlVerdict:
    """Return what `NixlConnector` would make of these two sides of one model."""
    if {prefill.engine, decode.engine} != {"vllm"}:
        return NixlVerdict(False, ["it joins only vLLM engines"])
    model = _ModelTraits.of(prefill.model)
    reasons = [*_at_start(model, prefill), *_at_start(model, decode)]
    reasons += _in_handshake(model, prefill, decode)
    if reasons:
        return NixlVerdict(False, list(dict.fromkeys(reasons)))
    shapes = {(side.tp, side.block, side.kernel_block) for side in (prefill, decode)}
    if model.recurrent and len(shapes) > 1:
        return NixlVerdict(
            None, ["vLLM enlarges each side's blocks to hold a state, and they must fit"]
        )
    if prefill.model.needs.kernels and len(shapes) > 1:
        return NixlVerdict(None, ["vLLM may pad this model's pages, and then needs equal shapes"])
    return NixlVerdict(True, [])


def _at_start(model: _ModelTraits, side: Side) -> Iterator[str]:
    if side.layout not in VLLM_LAYOUTS:
        yield f"vLLM has no layout {side.layout}"
    states = [cache for cache in side.model.groups if isinstance(cache, Recurrent)]
    if not all(len(state.conv_sections) == 3 for state in states):  # x, B and C, or Q, K and V
        yield "it moves no recurrent state but that of Mamba 2 and of delta nets"
    elif states and side.conv != "DN":
        yield "it needs conv=DN, which vLLM calls DS"
    if side.pp > 1 and side.role == "decode":
        yield "it has no pipeline parallelism on decode"
    if side.pp > 1 and (model.recurrent or (model.hybrid and model.mla)):
        yield "it has no pipeline parallelism for this model's kinds of layer"
    if side.dcp > 1 and not model.mla:
        yield "it has DCP only for MLA models"
    elif side.dcp not in (1, side.tp):
        yield f"it needs dcp to be 1 or equal to tp, and {side.role} has {side.dcp} and {side.tp}"


def _in_handshake(model: _ModelTraits, prefill: Side, decode: Side) -> Iterator[str]:
    if prefill.dtype != decode.dtype:
        yield f"it cannot convert {prefill.dtype} to {decode.dtype}"
    for key in ("tp", "dcp"):
        low, high = sorted((getattr(prefill, key), getattr(decode, key)))
        if high % low:
            yield f"it needs one {key} to divide the other, and {low} does not divide {high}"
    prefill_block = prefill.kernel_block or prefill.block
    decode_block = decode.kernel_block or decode.block
    blocks_differ = prefill_block != decode_block
    if decode_block % prefill_block and not model.recurrent:
        yield (
            f"it needs decode's block, {decode_block}, "
            f"to be a multiple of prefill's, {prefill_block}"
        )
    dcp = max(prefill.dcp, decode.dcp) > 1
    if model.recurrent and prefill.dcp != decode.dcp:
        yield "with recurrent layers it needs equal dcp"
    if dcp and prefill.block != decode.block:
        yield "with DCP it needs equal blocks"
    blocks_first = [side.layout.startswith("B") for side in (prefill, decode)]
    if prefill.pp > 1 and (dcp or any(blocks_first)):
        yield "it has pipeline parallelism only without DCP, and with layers outermost"
    if not model.mla:
        yield from _of_heads(model, prefill, decode, blocks_differ=blocks_differ)
    elif blocks_first[1] and (blocks_differ or not blocks_first[0]):
        yield "with blocks outermost on decode, it needs the same on prefill, and equal blocks"


def _of_heads(
    model: _ModelTraits, prefill: Side, decode: Side, *, blocks_differ: bool
) -> Iterator[str]:
    if prefill.layout != decode.layout:
        opt_in = (prefill.layout, decode.layout) == ("LBHNC", "LBNHC") and not model.hybrid
        remedy = ", or its enable_permute_local_kv" if opt_in else ""
        yield f"it needs one layout, not {prefill.layout} and {decode.layout}{remedy}"
    replicated = prefill.tp > model.kv_heads
    splits = prefill.tp != decode.tp and not replicated
    if splits and prefill.layout == decode.layout and decode.layout not in SPLITTABLE:
        yield f"it cannot split heads between unequal tp in layout {decode.layout}"
    rank_heads = {max(1, model.kv_heads // side.tp) for side in (prefill, decode)}
    if decode.dtype == "nvfp4" and len(rank_heads) > 1:
        yield "it cannot split the heads of an nvfp4 cache between unequal tp"
    if prefill.tp > decode.tp and not model.recurrent:
        if replicated:
            yield "it cannot gather from a larger tp that has more ranks than KV heads"
        elif blocks_differ:
            yield "it needs equal blocks when prefill has the larger tp"
