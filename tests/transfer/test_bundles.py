"""A hybrid model's sections of state share a chunk."""

import functools
from concurrent.futures import Future

import pytest

import altkv
import faults
import oracle
from altkv.core.groups import sections_of
from altkv.transfer import endpoint
from altkv.transfer.data.send_path import StagedSendPath
from altkv.transfer.protocol import messages as m
from altkv.transfer.protocol.allocator import StagingAllocator
from altkv.transfer.protocol.bundles import Bundle, bundled, rows_of
from altkv.transfer.protocol.handshake import negotiate
from altkv.transfer.protocol.leases import Offer
from altkv.transfer.protocol.ranks import RankInfo
from altkv.transfer.protocol.send_state import RemoteReceiver, SendState
from engines import Engine, check_move, connected
from pairs import WAIT
from ranks import wait_for

STAGING = 1 << 20
TOKENS = 20


def hybrid(tp=1, conv_order="ND", ssm_dtype="float32"):
    """Attention, and three groups of two Mamba 2 layers: twelve sections of state."""
    state = {"conv_sections": [(4, 8), (2, 4), (2, 4)], "conv_rows": 3, "conv_dtype": "bf16"}
    state |= {"ssm_heads": 4, "ssm_width": 512, "ssm_dtype": ssm_dtype, "conv_order": conv_order}
    groups = [
        altkv.StateSpec(layers=2, layer_names=[f"{name}0", f"{name}1"], tp=tp, **state)
        for name in "abc"
    ]
    return altkv.MixedSpec([oracle.spec(tp=tp), *groups])


def engines(src=None, dst=None, **options):
    specs = src or hybrid(), dst or hybrid(conv_order="DN", ssm_dtype="bf16")
    return [Engine(spec, TOKENS, seed=seed, **options) for seed, spec in enumerate(specs)]


@pytest.fixture
def writes(monkeypatch):
    """The number of sections in each chunk that is written."""
    counts = []
    send = StagedSendPath.send

    def counted(path, sub_chunk):
        counts.append(len(sub_chunk.moves))
        send(path, sub_chunk)

    monkeypatch.setattr(StagedSendPath, "send", counted)
    return counts


@pytest.mark.slow
def test_all_state_takes_one_write(writes, device):
    check_move(*engines(device=device), staging_bytes=STAGING)
    assert writes == [1, 12]


@pytest.mark.slow
@pytest.mark.parametrize("backends", [("triton", "torch"), ("torch", "triton")])
def test_tritons_one_total_is_the_sum_of_each_sections_checksum(writes, device, backends):
    src, dst = engines(device=device)
    expected, options = dst.expected(src.fill()), {"model": "m", "staging_bytes": STAGING}
    with (
        altkv.Sender(src.caches[0], backend=backends[0], **options) as sender,
        altkv.Receiver(dst.caches[0], backend=backends[1], **options) as receiver,
    ):
        sender.offer("t", src.blocks, TOKENS)
        receiver.receive("t", [sender.address], dst.blocks, range(TOKENS)).result(WAIT)
    dst.assert_holds(expected)
    assert writes == [1, 12]


@pytest.mark.slow
def test_each_pair_of_ranks_has_its_bundle(writes):
    check_move(*engines(hybrid(tp=2), hybrid(tp=4)), staging_bytes=STAGING)
    assert sorted(writes) == [1] * 4 + [12] * 4


@pytest.mark.slow
def test_sections_that_would_crowd_staging_go_alone(writes):
    check_move(*engines(dst=hybrid()), staging_bytes=1 << 16)
    assert sorted(writes)[-2:] == [1, 9]


@pytest.mark.slow
def test_a_peer_without_the_feature_gets_each_section_by_itself(writes, monkeypatch):
    older = functools.partial(RankInfo, features=m.FEATURES - {m.BUNDLES})
    monkeypatch.setattr(endpoint, "RankInfo", older)
    check_move(*engines(), staging_bytes=STAGING)
    assert writes == [1] * 13


@pytest.mark.slow
def test_a_stream_bundles_the_layers_that_are_published_together(writes):
    src, dst = engines()
    expected = dst.expected(src.fill())
    with connected(src.caches, dst.caches, staging_bytes=STAGING) as ([sender], [receiver]):
        stream = sender.begin("t", TOKENS)
        stream.publish(src.blocks, TOKENS, ["a0", "b1"])
        received = receiver.receive("t", [sender.address], dst.blocks, range(TOKENS))
        wait_for(lambda: writes, "the first bundle")
        stream.publish(src.blocks, TOKENS)
        received.result(WAIT)
    dst.assert_holds(expected)
    assert writes == [8, 1, 12]


@pytest.mark.slow
@pytest.mark.parametrize("byte", [0, -1])
def test_the_checksum_covers_the_first_and_the_last_member(byte):
    src, dst = engines()
    options = {"model": "m", "staging_bytes": STAGING}
    with (
        faults.Sender(src.caches[0], **options) as sender,
        altkv.Receiver(dst.caches[0], **options) as receiver,
    ):
        sender.faults.once("write", lambda chunk: chunk[byte].add_(1), skip=1)
        sender.offer("t", src.blocks, TOKENS)
        received = receiver.receive("t", [sender.address], dst.blocks, range(TOKENS))
        with pytest.raises(altkv.TransferError, match="state arrived with the wrong checksum"):
            received.result(WAIT)


def rank_info(spec, staging=STAGING, features=m.FEATURES):
    sections = sections_of(spec)
    return RankInfo(
        altkv.Identity("m"), sections, 0, (b"",) * len(sections), staging, True, features
    )


def test_a_real_models_state_takes_few_chunks():
    """Qwen3-Next-80B, in vLLM's three groups of twelve layers, with a GPU's staging."""
    state = {"conv_sections": [(16, 128), (16, 128), (32, 128)], "conv_rows": 3, "conv_order": "DN"}
    state |= {"conv_dtype": "bf16", "ssm_heads": 32, "ssm_width": 128 * 128, "ssm_dtype": "float32"}
    names = [[str(4 * layer + group) for layer in range(12)] for group in range(3)]
    spec = altkv.MixedSpec([altkv.StateSpec(layers=12, layer_names=n, **state) for n in names])
    info = rank_info(spec, 512 << 20)
    formats = negotiate(info, info)
    chunks = [kind for kind, _ in bundled([(one, rows_of(one)) for one in formats])]
    assert (len(formats), len(chunks)) == (12, 2)
    members = [member for chunk in chunks for member in getattr(chunk, "members", [chunk])]
    assert sorted(member.number for member in members) == list(range(12))


def test_a_member_never_starts_within_one_of_its_rows():
    def conv(name, channels):
        fields = {"conv_rows": 1, "conv_dtype": "bf16", "conv_order": "ND"}
        return altkv.StateSpec(
            layers=1, layer_names=[name], conv_sections=[(1, channels)], **fields
        )

    info = rank_info(altkv.MixedSpec([conv("a", 12), conv("b", 8), conv("c", 4)]))
    a, b, c = negotiate(info, info)
    assert bundled([(one, range(1)) for one in (a, b, c)]) == [
        (Bundle((a, c)), range(1)),
        (b, range(1)),
    ]


SSM, CONV = (4, 0, 2), (1, 0, 2)


@pytest.mark.parametrize(
    ("fields", "match"),
    [
        ({}, None),
        ({"features": m.FEATURES - {m.BUNDLES}}, "cannot be made"),
        ({"bundle": ((0, 0, 2), CONV)}, "cannot be made"),  # attention
        ({"bundle": (CONV, SSM)}, "cannot be made"),  # misaligned
        ({"bundle": (SSM,) * 9}, "cannot be made"),  # too large
        ({"stop": 2}, "cannot be made"),
        ({"bundle": (SSM, (13, 0, 2))}, "not negotiated"),
        ({"bundle": (SSM, (1, 0, 3))}, "layers 0 to 3"),
        ({"position": STAGING - 16}, "within its staging"),
        ({"published": {"a0:ssm": TOKENS, "a1:ssm": TOKENS}}, "before they were published"),
    ],
)
def test_a_sender_checks_every_member(fields, match):
    fields = dict(fields)
    info = rank_info(hybrid(), features=fields.pop("features", m.FEATURES))
    state = SendState(lambda peer, message: None, StagingAllocator(STAGING), 9, 9)
    state.add_peer(RemoteReceiver(0, info, negotiate(info, info), info.scales, 0))
    offer = Offer({}, TOKENS, altkv.Identity(""), info.scales, Future())
    state.offer("t", offer._replace(published=fields.pop("published", None)), 0)
    state.handle(0, m.Open(0, "t", "", 0, TOKENS), 0)
    pull = m.Pull(1, 0, **{"position": 0, "start": 0, "stop": 1, "bundle": (SSM, CONV)} | fields)
    if match is None:
        state.handle(0, pull, 0)
        assert list(state.peers[0].pulls) == [1]
        return
    with pytest.raises(altkv.AltKVError, match=match):
        state.handle(0, pull, 0)
