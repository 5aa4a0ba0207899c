from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import altkv
import oracle


def routes(heads, src_tp, dst_tp):
    src, dst = (oracle.spec(kv_heads=heads, tp=tp) for tp in (src_tp, dst_tp))
    pieces = altkv.plan_transfer(src, dst, range(10)).pieces
    return [(piece.sender, piece.receiver, list(piece.heads)) for piece in pieces]


@st.composite
def engines(draw):
    heads = draw(st.sampled_from([1, 2, 3, 4, 6, 8, 12]))
    sizes = st.sampled_from([tp for tp in range(1, 25) if heads % tp == 0 or tp % heads == 0])
    return [oracle.spec(kv_heads=heads, tp=draw(sizes)) for _ in range(2)]


@given(engines(), st.integers(0, 9), st.integers(0, 4))
def test_every_needed_element_arrives_exactly_once_from_a_rank_that_has_it(pair, start, count):
    (src, dst), tokens = pair, range(start, start + count)
    all_heads = range(src.kv_heads)
    plan = altkv.plan_transfer(src, dst, tokens)
    arrived = Counter(
        (piece.receiver, layer, head, token)
        for piece in plan.pieces
        for layer in piece.layers
        for head in piece.heads
        for token in piece.tokens
    )
    assert arrived == {
        (rank, layer, head, token): 1
        for rank in range(dst.tp)
        for layer in ("0", "1")
        for head in all_heads[oracle.heads_of(dst, rank)]
        for token in tokens
    }
    assert all(set(p.heads) <= set(all_heads[oracle.heads_of(src, p.sender)]) for p in plan.pieces)
    assert plan.nbytes == len(arrived) * 2 * 8 * 4


@given(engines())
def test_replicas_share_the_load(pair):
    src, dst = pair
    load = Counter(piece.sender for piece in altkv.plan_transfer(src, dst, range(1)).pieces)
    for rank in range(src.tp):
        twins = [other for other in range(src.tp) if src.heads(other) == src.heads(rank)]
        assert max(load[other] for other in twins) - load[rank] <= 1


@pytest.mark.parametrize(("tp", "replicated"), [(4, False), (8, False), (16, True)])
def test_heads_are_replicated_only_beyond_one_each(tp, replicated):
    spec = oracle.spec(kv_heads=8, tp=tp)
    held = Counter(head for rank in range(tp) for head in spec.heads(rank))
    assert held == dict.fromkeys(range(8), 2 if replicated else 1)


def test_known_routes():
    assert routes(2, 4, 1) == [(0, 0, [0]), (2, 0, [1])]
    assert routes(2, 1, 4) == [(0, 0, [0]), (0, 1, [0]), (0, 2, [1]), (0, 3, [1])]
    assert [route for route in routes(12, 3, 4) if route[1] == 1] == [(0, 1, [3]), (1, 1, [4, 5])]


def test_layers_are_matched_by_name():
    src, dst = oracle.spec(layer_names=["a", "b"]), oracle.spec(layer_names=["b", "a"])
    assert altkv.plan_transfer(src, dst, range(1)).pieces[0].layers == ("b", "a")
    with pytest.raises(altkv.AltKVError, match="layer 'b' is on one side only"):
        altkv.plan_transfer(src, oracle.spec(layer_names=["a", "c"]), range(1))


@pytest.mark.parametrize(
    ("fields", "match"),
    [
        ({"kv_heads": 12, "tp": 5}, "tp=5 does not fit 12 KV heads: use one of 1, 2, 3, 4, 6, 12"),
        ({"kv_heads": 8, "tp": 12}, "or a multiple of 8"),
        ({"tp": 0}, "tp must be a whole number from 1"),
        ({"layers": 2.0}, "layers must be a whole number"),
        ({"block_size": True}, "block_size must be a whole number"),
        ({"head_dim": None}, "head_dim must be a whole number"),
        ({"dtype": "int8"}, "unknown dtype 'int8'"),
        ({"layer_names": ["a", "a"]}, "2 different strings"),
        ({"layout": "LBHNDK", "v_head_dim": 4}, "cannot have 8 and 4 channels"),
    ],
)
def test_bad_specs(fields, match):
    with pytest.raises(altkv.AltKVError, match=match):
        oracle.spec(**fields)


@pytest.mark.parametrize("tokens", [8, range(-1, 4), range(0, 8, 2), range(4, 2), [0, 1]])
def test_bad_token_ranges(tokens):
    with pytest.raises(altkv.AltKVError, match=r"range\(start, stop\)"):
        altkv.plan_transfer(oracle.spec(), oracle.spec(), tokens)
