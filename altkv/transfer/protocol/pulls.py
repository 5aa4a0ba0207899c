"""A sender's checks of a `Pull`. Each raises `AltKVError` if the peer has broken the protocol."""

from collections.abc import Sequence

from altkv.transfer.protocol.bundles import Bundle, ChunkKind, bundle_of, rows_of
from altkv.transfer.protocol.handshake import NegotiatedFormat
from altkv.transfer.protocol.messages import BUNDLES, Pull, Watermarks, broken
from altkv.transfer.protocol.ranks import RankInfo


def format_of(pull: Pull, formats: Sequence[NegotiatedFormat], receiver: RankInfo) -> ChunkKind:
    """Return the format of the chunk that is asked for, which lies in the receiver's staging."""
    chunk_format: ChunkKind
    if pull.bundle:
        members = tuple([_band(formats, number, layers) for number, *layers in pull.bundle])
        chunk_format = bundle_of(members)
        is_whole = (pull.start, pull.stop) == (0, 1)
        if BUNDLES not in receiver.features or not (is_whole and chunk_format.is_valid):
            raise broken("asked for a bundle that cannot be made")
        end = pull.position + chunk_format.token_bytes
    else:
        chunk_format = _band(formats, pull.format_number, pull.layers)
        end = (pull.position + pull.stop - pull.start) * chunk_format.token_bytes
    if pull.start >= pull.stop or end > receiver.staging_bytes:
        raise broken("asked for a chunk that is empty, or does not lie within its staging")
    return chunk_format


def check_published(
    pull: Pull, chunk_format: ChunkKind, spans: Sequence[range], watermarks: Watermarks
) -> None:
    """Check that all of a chunk is in its request's `spans`, and final."""
    if isinstance(chunk_format, Bundle):
        for member in chunk_format.members:
            _check_tokens(member, rows_of(member), spans, watermarks)
    else:
        _check_tokens(chunk_format, range(pull.start, pull.stop), spans, watermarks)


def _band(
    formats: Sequence[NegotiatedFormat], number: int, layers: Sequence[int] | None
) -> NegotiatedFormat:
    if number >= len(formats):
        raise broken(f"asked for chunk format {number}, which was not negotiated")
    chunk_format = formats[number]
    if layers is None:
        return chunk_format
    start, stop = layers
    if not start < stop <= len(chunk_format.overlap.shard.layers):
        raise broken(f"asked for layers {start} to {stop}, which its chunk format does not have")
    return chunk_format.band(range(start, stop))


def _check_tokens(
    chunk_format: NegotiatedFormat, tokens: range, spans: Sequence[range], watermarks: Watermarks
) -> None:
    asked = f"asked for tokens {tokens.start} to {tokens.stop}"
    span = spans[chunk_format.number]
    if tokens.start not in span or tokens.stop > span.stop:
        raise broken(f"{asked}, outside its request")
    if watermarks is not None:
        marks = watermarks[chunk_format.number]
        if any(marks[layer] < tokens.stop for layer in chunk_format.band_of or range(len(marks))):
            raise broken(f"{asked} before they were published")
