"""What two ranks do when both have a feature of the protocol, and when one is older."""

import itertools
import logging

import pytest
import torch

import altkv
import oracle
from altkv import Identity
from altkv.core.groups import sections_of
from altkv.core.plan import match_sections, sends
from altkv.transfer.protocol import messages as m
from altkv.transfer.protocol.handshake import negotiate
from altkv.transfer.protocol.ranks import RankInfo
from pairs import WAIT
from simulation import ENGINES, OLDER, World, engine

OLDER_ON_EITHER_SIDE = [{"senders": OLDER}, {"receiver": OLDER}]


def outcome(world, offered=None, asked=None):
    world.offer("t", ENGINES[0], 3, offered or Identity(""))
    request = world.receive("t", ENGINES[0], 3, asked or Identity(""))
    world.run_dry()
    return str(request.future.exception(0) or "moved")


@pytest.mark.parametrize(
    ("first", "second", "field"),
    [
        (Identity("a", {"x": "1"}), Identity("a", {"x": "1", "only here": "2"}), "moved"),
        (Identity("a", {"x": "1"}), Identity("another name", {"x": "1"}), "moved"),
        (Identity("a", {"x": "1"}), Identity("a"), "moved"),
        (Identity("a", {"w": "0", "x": "1"}), Identity("a", {"x": "2", "w": "0"}), "x"),
        (Identity("a", {"x": "1"}), Identity("b", {"y": "1"}), None),
    ],
)
def test_models_and_prompts_are_compared_by_their_common_facts(first, second, field):
    models = outcome(World(senders={"model": first}, receiver={"model": second}))
    prompts = outcome(World(), first, second)
    if field == "moved":
        assert models == prompts == "moved"
    elif field:
        assert "x is '1' on the sender and '2' on the receiver" in models
        assert "another prompt (x is '1' on the sender and '2' on the receiver)" in prompts
    else:
        assert "serves model 'a' and the receiver 'b'" in models
        assert "the digests differ" in prompts


@pytest.mark.parametrize("older", ["senders", "receiver"])
def test_older_peer_is_served_by_names_with_one_warning(older, caplog):
    sides = {
        "senders": {"model": Identity("m", {"rope_theta": "1"})},
        "receiver": {"model": Identity("m", {"rope_theta": "2"})},
    }
    sides[older] |= OLDER
    world = World(**sides)
    assert outcome(world, Identity("d", {"x": "1"}), Identity("d", {"x": "2"})) == "moved"
    world.kill(ENGINES[0][0], same_host=False)
    world.run_dry()
    if older == "senders":
        world.move("from another engine", ENGINES[1], 3)
    peer = "sender" if older == "senders" else "receiver"
    (warning,) = [r for r in caplog.records if f"a {peer} of an older release" in r.getMessage()]
    assert warning.levelno == logging.WARNING
    assert "cannot be checked" in warning.getMessage()
    assert "rope_theta" in warning.getMessage()
    assert "the digests differ" in outcome(World(**sides), Identity("d"), Identity("e"))


def test_peers_of_this_release_warn_of_nothing(caplog):
    assert outcome(World()) == "moved"
    assert not caplog.records


def test_features_that_a_rank_does_not_know_are_not_used():
    world = World(receiver={"features": m.FEATURES | {"from a later release"}})
    assert outcome(world) == "moved"
    assert world.state.peers.by_number[0].info.features == m.FEATURES


@pytest.mark.parametrize(
    ("facts", "match"),
    [
        ({"x": 1}, "must be a string"),
        ({"x": "y" * 257}, "the limit is 256"),
        ({str(n): "" for n in range(257)}, "the limit is 256"),
        (["x"], "a dict of strings"),
    ],
)
def test_bad_facts(facts, match):
    with pytest.raises(altkv.AltKVError, match=match):
        Identity("m", facts)


def test_identities_between_real_endpoints(pair):
    both = pair(sender={"model": Identity("m", {"x": "1"})}, receiver={"model": "m"})
    both.offer("t", digest=Identity("d", {"adapter": "one"}))
    asked = Identity("d", {"adapter": "two"})
    both.assert_refused(both.receive("t", digest=asked), "adapter is 'one' on the sender")
    both.move()


def bytes_by_replica(**sides):
    senders = engine("mla", 4)
    world = World([senders], kv_heads=1, **sides)
    total = sum(world.move(str(n), senders, 3) for n in range(200))
    moved = [host.driver.bytes_moved for host in world.hosts.values()]
    assert sum(moved) == total
    world.assert_nothing_is_left()
    return [nbytes / total for nbytes in moved]


def test_replicas_of_a_head_share_the_sending():
    assert bytes_by_replica() == pytest.approx([0.25] * 4, abs=0.08)


@pytest.mark.parametrize("sides", OLDER_ON_EITHER_SIDE)
def test_older_peer_gets_the_replica_that_it_expects(sides):
    assert bytes_by_replica(**sides) == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("heads", "src_tp", "dst_tp"), [(1, 4, 1), (1, 4, 2), (2, 8, 4), (2, 6, 8)]
)
def test_every_rotation_has_one_sender_for_each_head(heads, src_tp, dst_tp):
    src, dst = (oracle.spec(kv_heads=heads, tp=tp) for tp in (src_tp, dst_tp))
    (match,) = match_sections(sections_of(src), sections_of(dst))
    for receiver, rotation in itertools.product(range(dst_tp), range(9)):
        senders = [rank for rank in range(src_tp) if sends(match, rank, receiver, rotation)]
        assert [head for rank in senders for head in src.heads(rank)] == list(dst.heads(receiver))


class Fp8Pair:
    """One block on each side. Every key that is sent is 8."""

    def __init__(self, pair, src_dtype, dst_dtype):
        self.both = pair({"dtype": src_dtype}, {"dtype": dst_dtype}, tokens=4)
        (self.src,), (self.dst,) = self.both.src, self.both.dst

    def offer(self, ticket, block):
        rows = torch.full((4, 4, 8), 8.0, dtype=torch.bfloat16)
        altkv.write(self.src, 0, rows, rows, range(4 * block, 4 * block + 4))
        self.both.senders[0].offer(ticket, [block], 4)

    def receive(self, ticket):
        self.both.receivers[0].receive(ticket, self.both.addresses, [0], range(4)).result(WAIT)
        return altkv.read(self.dst, 0, range(4), dtype=torch.float32)[0].unique().tolist()


@pytest.mark.parametrize("dst_dtype", ["bfloat16", "fp8_e4m3"])
def test_each_offer_keeps_the_scales_that_it_was_made_with(pair, dst_dtype):
    both = Fp8Pair(pair, "fp8_e4m3", dst_dtype)
    both.offer("first", 0)
    assert both.receive("first") == [8]
    both.offer("before", 0)
    both.src.set_scales(4.0, 1.0)
    both.offer("after", 1)
    assert both.receive("after") == both.receive("before") == [8]


@pytest.mark.parametrize("src_dtype", ["bfloat16", "fp8_e4m3"])
def test_receivers_new_scales_are_used(pair, src_dtype):
    both = Fp8Pair(pair, src_dtype, "fp8_e4m3")
    for ticket, scale in [("a", 1.0), ("b", 4.0), ("c", 0.5)]:
        both.dst.set_scales(scale, 1.0)
        both.offer(ticket, 0)
        assert both.receive(ticket) == [8]


def test_older_receiver_is_never_served_under_scales_that_it_has_not_heard_of():
    world = World(receiver=OLDER)
    world.move("first", ENGINES[0], 3)
    world.offer("before", ENGINES[0], 3)
    world.hosts[ENGINES[0][0]].driver.change_scales((b"new",))
    world.run_dry()
    assert world.links[0].dropped
    request = world.receive("before", ENGINES[0], 3)
    world.run_dry()
    assert "fp8 scales have changed" in str(request.future.exception(0))
    assert not world.received(request)


@pytest.mark.parametrize(
    "fields", [{"attention_chunk": 8}, {"tokens_per_slot": 4}, {"dtype": "int4_per_token_head"}]
)
def test_a_kind_of_cache_that_an_older_peer_would_misread_is_refused(fields):
    def rank(features, **fields):
        sections = sections_of(oracle.spec(**fields))
        return RankInfo(Identity("m"), sections, 0, (b"",), 1 << 16, True, features)

    new, old = rank(m.FEATURES, **fields), rank(m.FEATURES - {m.KINDS})
    greeted = new.peer_from(new.hello(m.StagingInfo(b"", 0, None)))
    assert greeted.sections == new.sections
    assert negotiate(new, greeted)
    for peer, pair in [("receiver", (new, old)), ("sender", (old, new))]:
        with pytest.raises(
            altkv.AltKVError, match=f"has {next(iter(fields))}=.*upgrade the {peer}"
        ):
            negotiate(*pair)
