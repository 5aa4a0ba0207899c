"""A sender's checks of a `Pull`. Each raises `AltKVError` if the peer has broken the protocol."""

from collections.abc import Sequence

from altkv.transfer.protocol.bundles import ChunkKind, bundle_of, members_of
from altkv.transfer.protocol.handshake import NegotiatedFormat
from altkv.transfer.protocol.messages import BUNDLES, Pull, broken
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


def check_within(pull: Pull, chunk_format: ChunkKind, spans: Sequence[range]) -> None:
    """Check that all of a chunk is in its request's `spans`."""
    for member, tokens in members_of(chunk_format, range(pull.start, pull.stop)):
        span = spans[member.number]
        if tokens.start not in span or tokens.stop > span.stop:
            raise broken(f"asked for tokens {tokens.start} to {tokens.stop}, outside its request")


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
