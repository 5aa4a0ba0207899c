"""Who gets in, and how much they can ask for."""

import socket

import pytest

import altkv
from altkv.transfer import loop
from altkv.transfer.control import sockets
from altkv.transfer.control.auth import Admission
from altkv.transfer.control.connection import Connection
from altkv.transfer.protocol import leases, messages
from altkv.transfer.protocol.framing import frame, frame_body, take_message
from altkv.transfer.protocol.links import Address
from pairs import WAIT, port_of

SECRET = "a secret of some length"


def answer_to(sender, data):
    with socket.create_connection(("127.0.0.1", port_of(sender)), WAIT) as client:
        client.sendall(data)
        received = bytearray(client.makefile("rb").read())
    return list(iter(lambda: take_message(received), None))[-1]


def test_same_secret_and_allowed_peers_are_admitted(pair):
    guarded = {"secret": SECRET, "allowed_peers": ["192.0.2.7", "127.0.0.0/8"]}
    assert pair(sender=guarded, receiver=guarded).move()


@pytest.mark.parametrize(
    ("sender", "receiver", "match"),
    [
        ({"secret": SECRET}, {}, "has a secret and this side has none"),
        ({}, {"secret": SECRET}, "has no secret"),
        ({"secret": SECRET}, {"secret": SECRET + "!"}, "does not prove"),
        ({"allowed_peers": ["192.0.2.0/24"]}, {}, "127.0.0.1 is not in allowed_peers"),
    ],
)
def test_stranger_gets_nothing_and_releases_nothing(pair, sender, receiver, match):
    both = pair(sender=sender, receiver=receiver)
    (lease,), (received,) = both.offer("t"), both.receive("t")
    both.assert_refused([received], match)
    assert received.exception().cause == "denied"
    both.senders[0].abort("t")
    assert lease.exception(WAIT).cause == "aborted"


def test_sender_does_not_take_a_receivers_word_for_it(pair):
    (sender,) = pair(sender={"secret": SECRET}).senders
    for proof in (b"", bytes(32)):
        data = frame(messages.Knock(b"n")) + frame(messages.Answer(proof))
        assert answer_to(sender, data).cause == "denied"


def test_proofs_cannot_be_relayed_or_replayed_and_a_stranger_learns_nothing():
    admission, real = Admission(SECRET, None), Address("127.0.0.1", 1)

    def challenge(dialled):
        receiver = Connection(admission, dialled, accepted=False)
        receiver.send(messages.Release("the ticket"))
        sender = Connection(admission, real, accepted=True)
        assert not list(sender.receive(bytes(receiver.outgoing)))
        return receiver, bytes(sender.outgoing)

    receiver, recorded = challenge(real)
    assert not list(receiver.receive(recorded))
    assert b"the ticket" in receiver.outgoing
    for receiver, data in [challenge(Address("127.0.0.1", 2)), (challenge(real)[0], recorded)]:
        with pytest.raises(altkv.AltKVError, match="does not prove"):
            list(receiver.receive(data))
        assert b"the ticket" not in receiver.outgoing


def test_receiver_connects_only_to_allowed_peers(pair):
    both = pair(receiver={"allowed_peers": ["127.0.0.2"]})
    with pytest.raises(altkv.AltKVError, match=r"127\.0\.0\.1 is not in allowed_peers"):
        both.receive("t")


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"secret": "short"}, "at least 16 characters"),
        ({"secret": b"x" * 20}, "printable text"),
        ({"allowed_peers": "10.0.0.1"}, "must list IP addresses"),
        ({"allowed_peers": []}, "must list IP addresses"),
        ({"allowed_peers": ["prefill.invalid"]}, "must list IP addresses"),
        ({"checksum": "no"}, "True or False"),
    ],
)
def test_bad_settings(pair, options, match):
    with pytest.raises(altkv.AltKVError, match=match):
        pair(sender=options)


ADMITTED = frame(messages.Knock(b"n")) + frame(messages.Answer(b""))


@pytest.mark.parametrize(
    ("data", "match"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "does not speak"),
        (b"AKV\x02\0\0\0\0", "protocol version 2 and this side 1"),
        (b"AKV\x01\0\1\0\0", "the limit is 8192"),
        (ADMITTED + b"AKV\x01\xff\xff\xff\xff", "the limit is 4194304"),
        (frame_body(b"\xc1"), "malformed"),
        (frame(messages.Release("t")), "unexpected Release"),
        (ADMITTED + frame(messages.Release("t")), "unexpected Release"),
    ],
)
def test_sender_survives_a_client_that_talks_nonsense(pair, data, match):
    both = pair()
    assert match in answer_to(both.senders[0], data).reason
    both.move()


def test_silent_strangers_cannot_keep_a_receiver_out(pair, monkeypatch):
    monkeypatch.setattr(sockets, "MAX_CONNECTIONS", 3)
    both = pair()
    address = "127.0.0.1", port_of(both.senders[0])
    strangers = [socket.create_connection(address, WAIT) for _ in range(3)]
    both.move()
    assert b"the limit is 3 connections" in strangers[0].recv(1000)
    for stranger in strangers:
        stranger.close()


def test_stranger_is_dropped_in_time(pair, monkeypatch):
    monkeypatch.setattr(sockets, "STRANGER_SECONDS", 0)
    with socket.create_connection(("127.0.0.1", port_of(pair().senders[0])), WAIT) as stranger:
        assert stranger.recv(1000) == b""


def test_past_a_limit_the_refusal_is_quick(pair, monkeypatch):
    both = pair()
    both.move()
    (receiver,) = both.receivers
    monkeypatch.setattr(leases, "MAX_REQUESTS", 2)
    waiting = both.receive("a", range(4)) + both.receive("b", range(4, 8))
    assert both.receive("c", range(8, 12))[0].exception(WAIT).cause == "limit"

    monkeypatch.setattr(loop, "MAX_REQUESTS", 2)
    for call, match in [
        (lambda: both.receive("d", range(8, 12)), "2 requests are waiting, which is the limit"),
        (lambda: receiver.receive("t", both.addresses, [0], range(1 << 30)), "limit is 1048576"),
        (lambda: receiver.hold("t", both.addresses * 1025), "at most 1024"),
    ]:
        with pytest.raises(altkv.AltKVError, match=match):
            call()
    both.offer("a")
    assert waiting[0].result(WAIT)
    assert not waiting[1].done()
