"""Whether vLLM's own `NixlConnector` would accept two sides, on its default settings.

The rules are the checks that it makes at start-up and in its handshake, in `vllm/config/vllm.py`
and `vllm/distributed/kv_transfer/kv_connector/v1/nixl/`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from altkv.core.layout import VLLM_LAYOUTS
from altkv.deploy.configs import Attention, Model
from altkv.deploy.sides import Side

VLLM_SERIES = "0.35"  # whose rules these are
SPLITTABLE = ("LBHNC", "BLHNC")  # in these, some of a block's heads are one run of bytes


@dataclass(frozen=True)
class Verdict:
    accepted: bool | None  # None if it depends on what vLLM decides as it starts
    reasons: list[str]


@dataclass(frozen=True)
class _Traits:
    mla: bool
    recurrent: bool
    hybrid: bool  # it has layers other than full attention
    kv_heads: int

    @classmethod
    def of(cls, model: Model) -> "_Traits":
        attention = [kind for kind in model.groups if isinstance(kind, Attention)]
        return cls(
            mla=any(kind.v_head_dim == 0 for kind in attention),
            recurrent=model.recurrent,
            hybrid=model.recurrent or any(kind.window for kind in attention),
            kv_heads=max((kind.kv_heads for kind in attention), default=1),
        )


def judge(prefill: Side, decode: Side) -> Verdict:
    model = _Traits.of(prefill.model)
    reasons = [*_at_start(model, prefill), *_at_start(model, decode)]
    if reasons := list(dict.fromkeys([*reasons, *_in_handshake(model, prefill, decode)])):
        return Verdict(False, reasons)
    shapes = {(side.tp, side.block, side.kernel_block) for side in (prefill, decode)}
    if model.recurrent and len(shapes) > 1:
        return Verdict(
            None, ["vLLM enlarges each side's blocks to hold a state, and they must fit"]
        )
    return Verdict(True, [])


def _at_start(model: _Traits, side: Side) -> Iterator[str]:
    if side.layout not in VLLM_LAYOUTS:
        yield f"vLLM has no layout {side.layout}"
    if model.recurrent and side.conv != "DN":
        yield "it needs conv=DN, which vLLM calls DS"
    if side.pp > 1 and side.role == "decode":
        yield "it has no pipeline parallelism on decode"
    if side.pp > 1 and (model.recurrent or (model.hybrid and model.mla)):
        yield "it has no pipeline parallelism for this model's kinds of layer"
    if side.dcp > 1 and not model.mla:
        yield "it has DCP only for MLA models"
    elif side.dcp not in (1, side.tp):
        yield f"it needs dcp to be 1 or equal to tp, and {side.role} has {side.dcp} and {side.tp}"


def _in_handshake(model: _Traits, prefill: Side, decode: Side) -> Iterator[str]:
    if prefill.dtype != decode.dtype:
        yield f"it cannot convert {prefill.dtype} to {decode.dtype}"
    for key in ("tp", "dcp"):
        low, high = sorted((getattr(prefill, key), getattr(decode, key)))
        if high % low:
            yield f"it needs one {key} to divide the other, and {low} does not divide {high}"
    sent, kept = (side.kernel_block or side.block for side in (prefill, decode))
    if kept % sent and not model.recurrent:
        yield f"it needs decode's block, {kept}, to be a multiple of prefill's, {sent}"
    dcp = max(prefill.dcp, decode.dcp) > 1
    if dcp and prefill.block != decode.block:
        yield "with DCP it needs equal blocks"
    blocks_first = [side.layout.startswith("B") for side in (prefill, decode)]
    if prefill.pp > 1 and (dcp or any(blocks_first)):
        yield "it has pipeline parallelism only without DCP, and with layers outermost"
    if not model.mla:
        yield from _of_heads(model, prefill, decode, blocks_differ=sent != kept)
    elif blocks_first[1] and not (blocks_first[0] and sent == kept):
        yield "with blocks outermost on decode, it needs the same on prefill, and equal blocks"


def _of_heads(model: _Traits, prefill: Side, decode: Side, *, blocks_differ: bool) -> Iterator[str]:
    if prefill.layout != decode.layout:
        opt_in = (prefill.layout, decode.layout) == ("LBHNC", "LBNHC") and not model.hybrid
        yield f"it needs one layout, not {prefill.layout} and {decode.layout}" + (
            ", or its enable_permute_local_kv" if opt_in else ""
        )
    replicated = prefill.tp > model.kv_heads
    splits = prefill.tp != decode.tp and not replicated
    if splits and prefill.layout == decode.layout and decode.layout not in SPLITTABLE:
        yield f"it cannot split heads between unequal tp in layout {decode.layout}"
    if prefill.tp > decode.tp and not model.recurrent:
        if replicated:
            yield "it cannot gather from a larger tp that has more ranks than KV heads"
        elif blocks_differ:
            yield "it needs equal blocks when prefill has the larger tp"
