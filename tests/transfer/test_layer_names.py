"""A side whose layers go by numbers trades with one that has an engine's own names."""

import pytest

import altkv
from altkv.core.groups import sections_of
from altkv.transfer.protocol.handshake import negotiate
from altkv.transfer.protocol.layer_names import numbered_name
from altkv.transfer.protocol.ranks import RankInfo

STATE = {"ssm_heads": 2, "ssm_width": 64, "ssm_dtype": "float32"}


def rank(names, states=(), drafts=()):
    shape = {"kv_heads": 2, "head_dim": 16, "dtype": "bf16", "layout": "NHD"}
    groups = [altkv.CacheSpec(layers=len(names), layer_names=names, draft_layers=drafts, **shape)]
    if states:
        groups.append(altkv.StateSpec(layers=len(states), layer_names=states, **STATE))
    sections = sections_of(altkv.MixedSpec(groups))
    return RankInfo(altkv.Identity("m"), sections, 0, (b"",) * len(sections), 1 << 20, False)


def numbered(*numbers):
    return list(map(numbered_name, numbers))


def layers_that_move(sender, receiver):
    """The layers of each format, as the sender and as the receiver names them."""
    read_by_sender = sender.peer_from(receiver.hello(staging=None))
    read_by_receiver = receiver.peer_from(sender.welcome(read_by_sender, 1.0, "instance"))
    ends = negotiate(sender, read_by_sender), negotiate(read_by_receiver, receiver)
    return [[list(one.overlap.shard.layers) for one in formats] for formats in ends]


def test_both_ends_put_the_same_layers_in_the_same_order():
    attention = ["language_model.model.layers.10.self_attn.attn", "model.layers.1.self_attn.attn"]
    named = rank([*attention, "model.layers.11.attn"], ["h.1.mixer"], ["model.layers.11.attn"])
    by_number = rank(numbered(1, 10), numbered(1))
    assert layers_that_move(named, by_number) == [
        [attention[::-1], ["h.1.mixer:ssm"]],
        [["*.1", "*.10"], ["*.1:ssm"]],
    ]
    assert layers_that_move(by_number, named) == [
        [["*.10", "*.1"], ["*.1:ssm"]],
        [attention, ["h.1.mixer:ssm"]],
    ]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["layers.0.attn", "layers.1.attn"], numbered(0, 2)),
        (["layers.0.attn", "layers.0.indexer"], numbered(0)),
        (["layers.0.attn.1"], numbered(0)),
        (["layers.0.attn"], ["h.0.attn"]),
        (["layers.0.attn"], ["0"]),
    ],
)
def test_layers_without_a_sure_match_are_refused(first, second):
    for sender, receiver in [(first, second), (second, first)]:
        with pytest.raises(altkv.AltKVError, match="on one side only"):
            layers_that_move(rank(sender), rank(receiver))
