"""Version 1 of the protocol, pinned by a recording. Two releases that pass understand each other.

The recording never changes. What a feature adds is left out for a peer that lacks it, as here.
"""

import dataclasses
import json
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch

import altkv
from altkv.backends.checksum import checksum
from altkv.cache.base import dense_regions
from altkv.core.checksum import MODULUS, seed_of
from altkv.core.groups import sections_of
from altkv.core.layout import Shape
from altkv.errors import Cause
from altkv.transfer.control.auth import Admission
from altkv.transfer.protocol import messages as m
from altkv.transfer.protocol.framing import frame, take_message
from altkv.transfer.protocol.handshake import negotiate
from altkv.transfer.protocol.ranks import RankInfo

RECORDING = Path(__file__).with_name("protocol_v1.json")


def info(rank, scales, *, tp, conv_order, **attention):
    paged = altkv.CacheSpec(
        layers=2, layer_names=["a", "b"], kv_heads=4, head_dim=8, window=64, tp=tp, **attention
    )
    state = altkv.StateSpec(
        layers=1,
        layer_names=["c"],
        conv_sections=[(2, 4)],
        conv_rows=3,
        conv_dtype="bfloat16",
        conv_order=conv_order,
        ssm_heads=2,
        ssm_width=8,
        ssm_dtype="float32",
        tp=tp,
    )
    sections = sections_of(altkv.MixedSpec([paged, state]))
    model = altkv.Identity("model@revision", {"never": "sent"})
    return RankInfo(model, sections, rank, (scales, b"", b""), 1 << 20, True, frozenset())


SENDER = info(0, b"", tp=1, conv_order="ND", dtype="bfloat16", layout="HND", kernel_block=8)
SCALES = np.arange(1, 9, dtype="<f4").tobytes()
RECEIVER = info(1, SCALES, tp=2, conv_order="DN", dtype="fp8_e4m3", layout="LKBNHD", block_size=32)
MESSAGES = [
    m.Knock(nonce=b"knock"),
    m.Challenge(nonce=b"challenge", proof=b"sender's proof"),
    m.Answer(proof=b"receiver's proof"),
    RECEIVER.hello(m.StagingInfo(nixl_metadata=b"agent", address=1 << 46, gpu=3)),
    SENDER.welcome(RECEIVER, lease_seconds=1.5, instance="instance"),
    m.Refused(cause="denied", reason="why"),
    m.Open(number=1, ticket="ticket", digest="digest", start=16, stop=100),
    m.Ready(number=1, num_tokens=100),
    m.Pull(number=2, request=1, position=7, start=32, stop=64, format_number=3),
    m.Pushed(number=2, checksum=MODULUS - 2),
    m.Failed(number=3, cause="expired", reason="why"),
    m.Close(request=1),
    m.Release(ticket="ticket"),
    m.Renew(tickets=["one", "two"]),
    m.Busy(numbers=[2, 3]),
]


def frames():
    return {type(message).__name__: frame(message).hex() for message in MESSAGES}


def agreements():
    """What is never sent, because both ends work it out."""
    chunk = dense_regions(
        torch.arange(48, dtype=torch.int32), "BNLHC", Shape(2, 3, 2, 1, (2, 2), 4)
    )
    total = checksum(chunk, range(3), seed=seed_of("ticket", 3), first_token=32)
    return {
        "wires": [
            [
                w.number,
                *w.overlap.shard.layers,
                w.overlap.match.wire_spec.dtype,
                w.layout,
                w.chunk_tokens,
            ]
            for w in negotiate(SENDER, RECEIVER)
        ],
        "checksum": int(total) % MODULUS,
        "proof": Admission("sixteen  letters", None).prove("sender", b"one", b"two").hex(),
        "causes": list(dict.fromkeys(map(as_an_older_peer_hears, get_args(Cause)))),
    }


def as_an_older_peer_hears(cause):
    return m.Failed.of(1, altkv.TransferError("why", cause=cause), frozenset()).cause


@pytest.fixture(scope="module")
def recorded():
    return json.loads(RECORDING.read_text())


def test_every_message_is_written_as_recorded(recorded):
    assert set(map(type, MESSAGES)) == set(get_args(m.Message)) - {
        m.Published,
        m.Declined,
        m.Envelope,
    }
    assert frames() == recorded["frames"]


def test_every_recorded_message_is_read_as_it_was_meant(recorded):
    stream = bytearray.fromhex("".join(recorded["frames"].values()))
    assert list(iter(lambda: take_message(stream), None)) == MESSAGES
    assert not stream


def test_both_ends_work_out_what_they_did(recorded):
    assert agreements() == recorded["agreements"]


def test_recorded_ranks_are_read_as_they_were_meant(recorded):
    for name, meant in (("Hello", RECEIVER), ("Welcome", SENDER)):
        message = take_message(bytearray.fromhex(recorded["frames"][name]))
        today = dataclasses.replace(SENDER, features=m.FEATURES)
        assert today.peer_from(message) == dataclasses.replace(
            meant, model=altkv.Identity("model@revision")
        )


def test_every_field_of_a_spec_reaches_the_peer():
    """A new field needs a feature, and a refusal of peers that lack it, before it is added here."""
    fields = tuple(field.name for field in dataclasses.fields(altkv.CacheSpec))
    assert fields == m.SpecRecord.__struct_fields__
