"""Settle what passes between two ranks, and in which form. Both ends compute the same answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from altkv.cache.base import SectionedCache
from altkv.cache.scales import Scales, conversion_between, select_scales
from altkv.core.chunks import ChunkFormat, chunk_formats
from altkv.core.groups import fills_every_stage
from altkv.core.layout import Conversion
from altkv.core.plan import check_covered, check_layers, match_sections
from altkv.core.spec import Shard
from altkv.errors import AltKVError
from altkv.transfer.protocol.messages import RankInfo, broken

SCALE_DTYPE = "<f4"


@dataclass(frozen=True, eq=False)
class NegotiatedFormat(ChunkFormat):
    """A format, with what only the two running ranks know."""

    conversion: Conversion | None  # made by the end whose dtype is not on the wire, or else last
    checksum: bool


def rank_info(cache: SectionedCache, model: str, staging_bytes: int, checksum: bool) -> RankInfo:
    scales = [
        cache.held_sections[number].scales.astype(SCALE_DTYPE).tobytes()
        if section.spec.scaled and number in cache.held_sections
        else b""
        for number, section in enumerate(cache.sections)
    ]
    return RankInfo(model, cache.sections, cache.rank, scales, staging_bytes, checksum)


def negotiate(sender: RankInfo, receiver: RankInfo) -> tuple[NegotiatedFormat, ...]:
    """A wire for each lane: none, if this receiver needs nothing from this sender."""
    if sender.model != receiver.model:
        raise AltKVError(
            f"the sender serves model {sender.model!r} and the receiver {receiver.model!r}: serve "
            "the same model, or if these are the same weights, give both the same `model` setting"
        )
    matches = match_sections(sender.sections, receiver.sections)
    for ours, theirs in ((sender, receiver), (receiver, sender)):
        if fills_every_stage(theirs.sections):  # one stage may have told only of its own layers
            check_layers(ours.sections, theirs.sections)
    pools = sender.staging_bytes, receiver.staging_bytes
    formats = chunk_formats(matches, sender.rank, receiver.rank, pools)
    return tuple(_wire(form, sender, receiver) for form in formats)


def check_senders(
    senders: Sequence[tuple[RankInfo, Sequence[NegotiatedFormat]]], receiver: RankInfo
) -> None:
    """Refuse senders that are not every rank of one engine, or that leave the receiver short."""
    sides = [side for side, _ in senders]
    ranks, spec = sorted(side.rank for side in sides), sides[0].spec
    stages = {side.rank // spec.tp: side.sections for side in sides}
    if ranks != list(range(spec.ranks)) or any(
        (side.spec.tp, side.spec.pp, side.sections)
        != (spec.tp, spec.pp, stages[side.rank // spec.tp])
        for side in sides
    ):
        raise AltKVError(
            f"the senders are ranks {ranks} with tp {[side.spec.tp for side in sides]} and pp "
            f"{spec.pp}: give the address of every rank of one engine, once each"
        )
    arriving = (wire.overlap for _, wires in senders for wire in wires)
    check_covered(receiver.sections, receiver.rank, arriving)


def describe(sender: RankInfo, receiver: RankInfo, wires: Sequence[NegotiatedFormat]) -> str:
    """What was negotiated, for a log."""
    wire = max(wires, key=lambda wire: wire.token_bytes)
    match, shard = wire.overlap.match, wire.overlap.shard
    src, dst = (
        f"rank {side.rank} of {spec.ranks} ({spec.layout}, block {spec.block_size})"
        for side, spec in ((sender, match.src.spec), (receiver, match.dst.spec))
    )
    return (
        f"heads {shard.heads[0]} to {shard.heads[-1]} of {len(shard.layers)} layers go from {src} "
        f"to {dst} as {match.wire_spec.dtype} in {wire.layout}, in chunks of up to "
        f"{wire.chunk_tokens} tokens, {'with' if wire.checksum else 'without'} a checksum"
        + (f", beside {len(wires) - 1} other kinds of chunk" if len(wires) > 1 else "")
    )


def _wire(form: ChunkFormat, sender: RankInfo, receiver: RankInfo) -> NegotiatedFormat:
    match, shard = form.overlap.match, form.overlap.shard
    scales = _scales(sender, match.source, shard), _scales(receiver, match.target, shard)
    return NegotiatedFormat(
        **vars(form),
        conversion=conversion_between(match.src.spec, scales[0], match.dst.spec, scales[1]),
        checksum=sender.checksum or receiver.checksum,
    )


def _scales(side: RankInfo, section: int, shard: Shard) -> Scales:
    spec, data = side.sections[section].spec, side.scales[section]
    if not spec.scaled:
        return np.ones((len(spec.widths), len(shard.layers), len(shard.heads)), np.float32)
    held = spec.holding(side.rank)
    shape = (len(spec.widths), len(held.layers), len(held.heads))
    if len(data) != 4 * np.prod(shape):
        raise broken(f"sent {len(data)} bytes for scales of shape {shape}")
    scales = np.frombuffer(data, SCALE_DTYPE).reshape(shape)
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise broken("sent a scale that is not positive and finite")
    return select_scales(scales, held, shard)
