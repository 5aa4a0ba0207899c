"""Settle what passes between two ranks, and in which form. Both ends compute the same answer."""

from dataclasses import dataclass

import numpy as np

from altkv.errors import AltKVError
from altkv.layout import Layout
from altkv.plan import route
from altkv.scales import Scales, check_same_scales, select_scales
from altkv.spec import Holding
from altkv.transfer.messages import Side
from altkv.transfer.pool import CHUNKS

SCALE_DTYPE = "<f4"


@dataclass(frozen=True)
class Wire:
    """The format of a chunk: a dense cache whose blocks are single tokens.

    Tokens are outermost, so chunks of every length have the same strides, and they can be split.
    """

    share: Holding
    layout: str
    token_bytes: int
    chunk_tokens: int  # at most
    senders: int  # ranks that send to this receiver rank
    receivers: int  # ranks that this sender rank sends to
    checksum: bool


def negotiate(sender: Side, receiver: Side) -> Wire | None:
    """Return the wire format, or None if this receiver needs nothing from this sender."""
    if sender.model != receiver.model:
        raise AltKVError(
            f"the sender serves model {sender.model!r} and the receiver {receiver.model!r}: serve "
            "the same model, or if these are the same weights, give both the same `model` setting"
        )
    held, wanted = sender.spec.holding(sender.rank), receiver.spec.holding(receiver.rank)
    shares = route(sender.spec, receiver.spec)
    if (share := shares.get((sender.rank, receiver.rank))) is None:
        return None
    check_same_scales(_scales(sender, held, share), _scales(receiver, wanted, share), share)

    token_bytes = receiver.spec.token_bytes(share)
    if token_bytes * CHUNKS > min(sender.staging_bytes, receiver.staging_bytes):
        raise AltKVError(
            f"one token takes {token_bytes} bytes and staging must hold {CHUNKS}, but it has "
            f"{sender.staging_bytes} on the sender and {receiver.staging_bytes} on the receiver: "
            "raise staging_bytes"
        )
    senders = sum(to == receiver.rank for _, to in shares)
    receivers = sum(source == sender.rank for source, _ in shares)
    room = min(sender.staging_bytes // receivers, receiver.staging_bytes // senders)
    # Channels go innermost, which keeps whole rows together for both kernels. Layers, heads and
    # K/V follow the receiver's order, so that its writes are as sequential as they can be.
    order = Layout.parse(receiver.spec.layout).orders[0]
    layout = Layout.parse("BN" + "".join(axis for axis in order if axis in "LHK") + "D")
    return Wire(
        share,
        layout.name,
        token_bytes,
        chunk_tokens=max(1, room // CHUNKS // token_bytes),
        senders=senders,
        receivers=receivers,
        checksum=sender.checksum or receiver.checksum,
    )


def describe(sender: Side, receiver: Side, wire: Wire) -> str:
    """What was negotiated, for a log."""
    src, dst = (
        f"rank {side.rank} of {side.spec.tp} ({side.spec.layout}, block {side.spec.block_size})"
        for side in (sender, receiver)
    )
    heads = wire.share.heads
    return (
        f"heads {heads[0]} to {heads[-1]} of {len(wire.share.layers)} layers go from {src} to "
        f"{dst} as {receiver.spec.dtype} in {wire.layout}, in chunks of up to "
        f"{wire.chunk_tokens} tokens, {'with' if wire.checksum else 'without'} a checksum"
    )


def _scales(side: Side, held: Holding, share: Holding) -> Scales:
    shape = (2, len(held.layers), len(held.heads))
    if len(side.scales) != 4 * np.prod(shape):
        raise AltKVError(f"the peer sent {len(side.scales)} bytes for scales of shape {shape}")
    return select_scales(np.frombuffer(side.scales, SCALE_DTYPE).reshape(shape), held, share)
