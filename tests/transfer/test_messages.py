"""Whatever bytes arrive, the answer is a message or a clean refusal."""

import contextlib
import random

import msgspec
import pytest

import altkv
from altkv.transfer.control.auth import Admission
from altkv.transfer.control.connection import Connection
from altkv.transfer.protocol import messages as m
from altkv.transfer.protocol.framing import frame, frame_body, take_message
from altkv.transfer.protocol.limits import MAX_MESSAGE_BYTES
from simulation import ENGINES, World, info

MODEL = altkv.Identity("m", {"rope_theta": "10000"})
DESCRIBED = info(model=MODEL)
SAMPLES = [
    m.Knock(b"n"),
    m.Challenge(b"n", b""),
    m.Answer(b""),
    DESCRIBED.hello(m.StagingInfo(b"nixl", 0, 0, m.GpuExport(bytes(64), 0, 1, 1, "n"))),
    info(2, 1, model=MODEL).welcome(DESCRIBED, 1.5, "i"),
    m.Refused("denied", "no"),
    m.Open(1, "t", "d", 0, 5, {"adapter": "a"}),
    m.Ready(0, 5, (b"",), [[0, 1]]),
    m.Published(0, [[5, 1]]),
    m.Declined(1),
    m.Pull(2, 0, 0, 0, 5, 0, (1, 2), True),
    m.Pull(2, 0, 0, 0, 1, bundle=((0, 0, 1), (0, 1, 2))),
    m.Pushed(2, 2**64 - 1),
    m.Failed(1, "expired", "late"),
    m.Close(1),
    m.Release("t"),
    m.Renew(["t"]),
    m.Busy([1, 2]),
    m.Envelope(b"body"),
]
ODD_VALUES = [None, -1, 0, 3, 2**64 - 1, 1e400, "", "x" * 300, "rocm", b"\xff", [], [[1]], {}, True]


def mutated(message, draw):
    """A well-framed message with one value replaced, or with some bytes changed."""
    body = bytearray(msgspec.msgpack.encode(message))
    if draw.random() < 0.5:
        node = tree = msgspec.msgpack.decode(body)
        while True:
            key = draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and draw.random() < 0.9):
                break
            node = node[key]
        node[key] = draw.choice(ODD_VALUES)
        return frame_body(msgspec.msgpack.encode(tree))
    start = draw.randrange(len(body))
    body[start : start + draw.randrange(3)] = draw.randbytes(draw.randrange(3))
    return frame_body(bytes(body))


def test_there_is_a_sample_of_every_message():
    assert {type(sample) for sample in SAMPLES} == set(m.Message.__args__)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: type(sample).__name__)
def test_decoder_survives_fuzzing(sample):
    """Whatever does decode goes on to all that would act on it, and gets a clean answer too."""
    assert take_message(bytearray(frame(sample))) == sample
    draw, refused = random.Random(0), 0
    for _ in range(600):
        data = mutated(sample, draw)
        with contextlib.suppress(altkv.AltKVError):
            stranger = Connection(
                Admission(None, None), ENGINES[0][0], accepted=draw.random() < 0.5
            )
            assert not list(stranger.receive(data))
        try:
            message = take_message(bytearray(data))
        except altkv.AltKVError:
            refused += 1
            continue
        world = World()
        world.offer("t", ENGINES[0], 5, streamed=draw.random() < 0.5)
        world.receive("t", ENGINES[0], 5)
        for _ in range(draw.randrange(6)):
            world.step()
        world.to_sender(0, message)
        world.to_receiver(0, message)
        world.to_sender(world.connect(ENGINES[0][0]), message)
    assert refused > 200


def test_any_flipped_bit_in_a_frame_is_noticed():
    sound = frame(m.Ready(1, 5))
    for bit in range(8 * len(sound)):
        damaged = bytearray(sound)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(altkv.AltKVError):
            take_message(damaged + bytes(MAX_MESSAGE_BYTES if 32 <= bit < 64 else 0))
