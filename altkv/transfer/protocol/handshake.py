"""Agree on what passes between two ranks, and in which form. Both ends compute the same answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from altkv.cache.scales import Scales, conversion_between, select_scales
from altkv.core.checksum import seed_of
from altkv.core.chunks import ChunkFormat, chunk_formats
from altkv.core.groups import fills_every_stage
from altkv.core.identity import Identity, first_difference
from altkv.core.layout import Conversion
from altkv.core.plan import check_covered, check_layers, match_sections
from altkv.core.spec import Shard
from altkv.errors import AltKVError
from altkv.transfer.protocol.messages import FIRST_DTYPES, KINDS, ROTATION, broken
from altkv.transfer.protocol.ranks import SCALE_DTYPE, RankInfo

REMEMBERED_BANDS = 256  # of each format. One that is remembered keeps its kernels' arguments too


@dataclass(frozen=True, eq=False)
class NegotiatedFormat(ChunkFormat):
    """A chunk format, with what only the two running ranks know.

    Attributes:
        conversion: Made by the sender if the format is `narrowed`, and otherwise by the receiver.
            A format with scales is never narrowed, so a sender does not use its own scales.
        band_of: For a band, its layers among those of the format that it was cut from.
    """

    conversion: Conversion | None
    checksum: bool
    band_of: range | None = None
    _bands: dict[range, "NegotiatedFormat"] = field(default_factory=dict, init=False, repr=False)

    @property
    def alignment(self) -> int:
        """What the start of a chunk in staging is a multiple of."""
        return self.token_bytes

    def seed(self, ticket: str) -> int:
        """Return the checksum's seed for a request's chunks in this format."""
        return seed_of(ticket, self.number, self.band_of.start if self.band_of else 0)

    def band(self, layers: range) -> "NegotiatedFormat":
        """Return the format of chunks that hold only this run of the layers."""
        if len(layers) == len(self.overlap.shard.layers):
            return self
        if layers not in self._bands:
            if len(self._bands) == REMEMBERED_BANDS:
                del self._bands[next(iter(self._bands))]
            self._bands[layers] = self._cut(layers)
        return self._bands[layers]

    def _cut(self, layers: range) -> "NegotiatedFormat":
        whole = self.overlap.shard
        shard = Shard(whole.layers[layers.start : layers.stop], whole.heads)
        token_bytes = self.overlap.match.wire_spec.token_bytes(shard)
        conversion = self.conversion
        if conversion:
            shape = (-1, len(whole.layers), len(whole.heads))
            source, target = (
                tuple(select_scales(np.reshape(scales, shape), whole, shard).ravel().tolist())
                for scales in conversion.scales
            )
            conversion = conversion._replace(source_scales=source, target_scales=target)
        return replace(
            self,
            overlap=replace(self.overlap, shard=shard),
            token_bytes=token_bytes,
            chunk_tokens=self.chunk_tokens * self.token_bytes // token_bytes,
            conversion=conversion,
            band_of=layers,
        )


def negotiate(sender: RankInfo, receiver: RankInfo) -> tuple[NegotiatedFormat, ...]:
    """Return a format for each overlap: none, if this receiver needs nothing from this sender.

    Raises:
        AltKVError: The two do not fit. The message names the field, both values and the remedy.
    """
    _check_models(sender.model, receiver.model)
    if KINDS not in sender.features & receiver.features:
        _check_kinds_are_old(sender, peer="receiver")
        _check_kinds_are_old(receiver, peer="sender")
    matches = match_sections(sender.sections, receiver.sections)
    # A pipeline stage may have described only its own layers.
    if fills_every_stage(receiver.sections):
        check_layers(sender.sections, receiver.sections)
    if fills_every_stage(sender.sections):
        check_layers(receiver.sections, sender.sections)
    formats = chunk_formats(
        matches,
        sender.rank,
        receiver.rank,
        (sender.staging_bytes, receiver.staging_bytes),
        rotating=ROTATION in sender.features & receiver.features,
    )
    return tuple(_with_conversion(chunk_format, sender, receiver) for chunk_format in formats)


def check_senders(
    senders: Sequence[tuple[RankInfo, Sequence[NegotiatedFormat]]], receiver: RankInfo
) -> None:
    """Refuse senders that are not every rank of one engine, or that leave the receiver short."""
    infos = [info for info, _ in senders]
    spec = infos[0].spec
    ranks = sorted(info.rank for info in infos)
    sections_of_stage = {info.rank // spec.tp: info.sections for info in infos}
    alike = all(
        (info.spec.tp, info.spec.pp) == (spec.tp, spec.pp)
        and info.sections == sections_of_stage[info.rank // spec.tp]
        for info in infos
    )
    if ranks != list(range(spec.ranks)) or not alike:
        raise AltKVError(
            f"the senders are ranks {ranks} with tp {[info.spec.tp for info in infos]} and pp "
            f"{spec.pp}: give the address of every rank of one engine, once each"
        )
    # Replicas hold the same, so what is true of one rotation is true of all.
    arriving = [
        chunk_format.overlap
        for _, formats in senders
        for chunk_format in formats
        if chunk_format.turn.is_due(0)
    ]
    check_covered(receiver.sections, receiver.rank, arriving)


def describe(sender: RankInfo, receiver: RankInfo, formats: Sequence[NegotiatedFormat]) -> str:
    """Return what was negotiated, for a log."""
    largest = max(formats, key=lambda chunk_format: chunk_format.token_bytes)
    match, shard = largest.overlap.match, largest.overlap.shard
    src, dst = (
        f"rank {info.rank} of {spec.ranks} ({spec.layout}, block {spec.block_size})"
        for info, spec in ((sender, match.src.spec), (receiver, match.dst.spec))
    )
    others = f", beside {len(formats) - 1} other kinds of chunk" if len(formats) > 1 else ""
    return (
        f"heads {shard.heads[0]} to {shard.heads[-1]} of {len(shard.layers)} layers go from {src} "
        f"to {dst} as {match.wire_spec.dtype} in {largest.layout}, in chunks of up to "
        f"{largest.chunk_tokens} tokens, {'with' if largest.checksum else 'without'} a checksum"
        f"{others}"
    )


def _check_models(sender: Identity, receiver: Identity) -> None:
    difference = first_difference(sender, receiver)
    if difference is None:
        return
    name, sent, expected = difference
    if name in (None, "model"):
        raise AltKVError(
            f"the sender serves model {sent!r} and the receiver {expected!r}: serve "
            "the same model, or if these are the same weights, give both the same `model` setting"
        )
    raise AltKVError(
        f"{name} is {sent!r} on the sender and {expected!r} on the receiver, so they would "
        "compute different caches: give both the same"
    )


def _check_kinds_are_old(info: RankInfo, peer: str) -> None:
    """Refuse a cache that a peer without the feature `KINDS` would misread."""
    for section in info.sections:
        spec = section.spec
        is_new = {
            "attention_chunk": spec.attention_chunk is not None,
            "tokens_per_slot": spec.tokens_per_slot > 1,
            "dtype": spec.dtype not in FIRST_DTYPES,
        }
        for name in filter(is_new.get, is_new):
            raise AltKVError(
                f"layer {spec.names[0]!r} has {name}={getattr(spec, name)}, which the {peer}'s "
                f"release of altkv does not know (protocol feature {KINDS!r}): upgrade the {peer}"
            )


def _with_conversion(
    chunk_format: ChunkFormat, sender: RankInfo, receiver: RankInfo
) -> NegotiatedFormat:
    match, shard = chunk_format.overlap.match, chunk_format.overlap.shard
    conversion = conversion_between(
        match.src.spec,
        _read_scales(sender, match.source, shard),
        match.dst.spec,
        _read_scales(receiver, match.target, shard),
    )
    checksum = sender.checksum or receiver.checksum
    return NegotiatedFormat(**vars(chunk_format), conversion=conversion, checksum=checksum)


def _read_scales(info: RankInfo, section: int, shard: Shard) -> Scales:
    spec = info.sections[section].spec
    if not spec.scaled:
        return np.ones((spec.scale_count, len(shard.layers), len(shard.heads)), np.float32)
    data = info.scales[section]
    held = spec.holding(info.rank)
    shape = (spec.scale_count, len(held.layers), len(held.heads))
    if len(data) != 4 * np.prod(shape):
        raise broken(f"sent {len(data)} bytes for scales of shape {shape}")
    scales = np.frombuffer(data, SCALE_DTYPE).reshape(shape)
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise broken("sent a scale that is not positive and finite")
    return select_scales(scales, held, shard)
