"""Settle what passes between two ranks, and in which form. Both ends compute the same answer."""

from dataclasses import dataclass

import numpy as np

from altkv.errors import AltKVError
from altkv.layout import Layout, Shape
from altkv.plan import route
from altkv.scales import Scales, check_same_scales, select_scales
from altkv.spec import Holding
from altkv.transfer.messages import Side

SCALE_DTYPE = "<f4"


@dataclass(frozen=True)
class Wire:
    """The format of a chunk: a dense cache whose blocks are single tokens.

    Tokens are outermost, so a short chunk is a prefix of a long one and has the same strides.
    """

    share: Holding
    layout: str
    shape: Shape  # of the longest chunk

    @property
    def chunk_tokens(self) -> int:
        return self.shape.blocks

    @property
    def token_bytes(self) -> int:
        return self.shape.elements // self.shape.blocks * self.shape.itemsize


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
    slot_bytes = min(sender.slot_bytes, receiver.slot_bytes)
    if token_bytes > slot_bytes:
        raise AltKVError(
            f"one token takes {token_bytes} bytes, but a staging slot has {sender.slot_bytes} on "
            f"the sender and {receiver.slot_bytes} on the receiver: raise staging_bytes"
        )
    # Channels go innermost, which keeps whole rows together for both kernels. Layers, heads and
    # K/V follow the receiver's order, so that its writes are as sequential as they can be.
    order = Layout.parse(receiver.spec.layout).orders[0]
    layout = Layout.parse("BN" + "".join(axis for axis in order if axis in "LHK") + "D")
    shape = receiver.spec.shape(slot_bytes // token_bytes)._replace(
        layers=len(share.layers), heads=len(share.heads), block_size=1
    )
    return Wire(share, layout.name, shape)


def _scales(side: Side, held: Holding, share: Holding) -> Scales:
    shape = (2, len(held.layers), len(held.heads))
    if len(side.scales) != 4 * np.prod(shape):
        raise AltKVError(f"the peer sent {len(side.scales)} bytes for scales of shape {shape}")
    return select_scales(np.frombuffer(side.scales, SCALE_DTYPE).reshape(shape), held, share)
