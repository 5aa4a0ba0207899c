"""Chunked attention, compressed caches, planes, one-sided state, empty stages and opaque pages."""

from dataclasses import replace

import pytest
import torch

import altkv
import oracle
from altkv.core.groups import Section
from engines import Engine, check_move, connected, first_live, move
from pairs import WAIT

LATENT = {"kv_heads": 1, "v_head_dim": 0}
FORMATS = {
    "int4_per_token_head": {"head_dim": 16},
    "nvfp4": {"head_dim": 32},
    "nvfp4_ds_mla": LATENT | {"head_dim": 576},
    "fp8_ds_mla_v4": LATENT | {"head_dim": 512},
    "fp8_indexer": LATENT | {"head_dim": 128},
    "mxfp8_indexer": LATENT | {"head_dim": 128},
    "mxfp4_indexer": LATENT | {"head_dim": 128},
}
CONV = {"conv_sections": [(4, 8)], "conv_rows": 2, "conv_dtype": "bf16", "conv_order": "ND"}
SSM = {"ssm_heads": 4, "ssm_width": 512, "ssm_dtype": "float32"}


def named(name, **fields):
    return oracle.spec(layers=1, layer_names=[name], **fields)


def every_kind(tp, layout, block_size):
    side = {"tp": tp, "layout": layout, "block_size": block_size}
    return altkv.MixedSpec(
        [
            named("chunked", attention_chunk=16, **side),
            named("compressed", tokens_per_slot=4, **side),
            *(named(dtype, dtype=dtype, **fields, **side) for dtype, fields in FORMATS.items()),
            altkv.StateSpec(layers=1, layer_names=["conv"], tp=tp, **CONV),
            altkv.StateSpec(layers=1, layer_names=["linear"], tp=tp, **SSM),
        ]
    )


def pair_of(src, dst, count, **options):
    return Engine(src, count, seed=1, **options), Engine(dst, count, seed=2, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "cached"), [(39, 0), (32, 0), (3, 0), (45, 24)])
def test_every_kind_crosses_tp_layout_and_block_size(count, cached, device):
    specs = every_kind(2, "LBKHND", 4), every_kind(1, "LBNHC", 6)
    check_move(*pair_of(*specs[:: 1 if count % 2 else -1], count, device=device), cached)


@pytest.mark.parametrize(("count", "cached"), [(17, 0), (35, 32)])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_compressed_block_with_no_finished_slot_is_zeroed(count, cached, backend, device):
    spec = oracle.spec(tokens_per_slot=4, block_size=4)
    check_move(*pair_of(spec, spec, count, device=device), cached, backend=backend)


def test_planes_are_written_moved_and_read_on_every_backend(target):
    spec = oracle.spec(layers=1, kv_heads=2, head_dim=32, dtype="nvfp4", layout="LBKHND")
    src = oracle.blank(spec, device=target.device)
    dst = oracle.blank(replace(spec, layout="NHD", block_size=8), device=target.device)
    key, value = torch.arange(2 * 2 * 18, device=target.device).byte().view(2, 1, 2, 18)
    altkv.write(src, 0, key, value, [6], backend=target.backend)
    # A page is K's values, K's scales, V's values and V's scales, each [heads, tokens, bytes].
    planes = src.buffer.view(8, -1)[1].split([128, 16, 128, 16])
    stored = [plane.view(2, 4, -1)[:, 2] for plane in planes]
    assert torch.equal(torch.cat(stored, 1), torch.cat([key[0], value[0]], 1))
    altkv.reshard(src, [1], dst, [3], range(3), backend=target.backend)
    assert all(map(torch.equal, altkv.read(dst, 0, [26], backend=target.backend), (key, value)))


@pytest.mark.slow
def test_the_checksum_of_planes_is_the_same_in_triton_and_torch(device):
    spec = oracle.spec(layers=1, head_dim=32, dtype="nvfp4", layout="LBKHND")
    src, dst = pair_of(spec, spec, 5, device=device)
    expected = dst.expected(src.fill())
    with (
        altkv.Sender(src.caches[0], model="m", backend="triton", staging_bytes=1 << 16) as sender,
        altkv.Receiver(
            dst.caches[0], model="m", backend="torch", staging_bytes=1 << 16
        ) as receiver,
    ):
        sender.offer("t", src.blocks, 5)
        receiver.receive("t", [sender.address], dst.blocks, range(5)).result(WAIT)
    dst.assert_holds(expected)


@pytest.mark.parametrize("fields", [{}, {"tp": 2, "dcp": 2, "interleave": 3}], ids=["", "dcp"])
@pytest.mark.parametrize("chunk", [1, 6, 16])
def test_only_the_live_chunk_is_kept(chunk, fields):
    spec = oracle.spec(attention_chunk=chunk, **fields)
    for count in range(60):
        assert Section(spec).retention.live(range(count)) == range(first_live(spec, count), count)


def test_plans_count_the_live_chunk_and_whole_groups_of_compressed_tokens():
    specs = every_kind(1, "HND", 4), every_kind(1, "NHD", 8)
    tokens = {p.layers[0]: p.tokens for p in altkv.plan_transfer(*specs, range(8, 39)).pieces}
    assert (tokens["chunked"], tokens["compressed"]) == (range(32, 39), range(2, 9))


@pytest.mark.slow
def test_every_kind_streams():
    src, dst = pair_of(every_kind(1, "LBKHND", 4), every_kind(1, "NHD", 6), 39)
    expected = dst.expected(src.fill())
    with connected(src.caches, dst.caches) as ([sender], [receiver]):
        stream = sender.begin("t", 39)
        received = receiver.receive("t", [sender.address], dst.blocks, range(39))
        for stop in (10, 34):
            stream.publish(src.blocks, stop)
        for layer in ("chunked", "compressed", *FORMATS, "conv", "linear"):
            stream.publish(src.blocks, 39, [layer])
        received.result(WAIT)
    dst.assert_holds(expected)


@pytest.mark.slow
def test_a_stage_with_no_cache_takes_part_on_either_side():
    specs = [altkv.MixedSpec([oracle.spec(pp=2, stages=stages)]) for stages in ([2, 0], [0, 2])]
    src, dst = pair_of(*specs, 9)
    assert check_move(src, dst) == [0, 9 * 512]
    with connected(src.caches, dst.caches) as (senders, receivers):
        streams = [sender.begin("t", 9) for sender in senders]
        addresses = [sender.address for sender in senders]
        futures = [one.receive("t", addresses, dst.blocks, range(9)) for one in receivers]
        for stream in streams:
            stream.publish(src.blocks, 9)
        assert [future.result(WAIT) for future in futures] == [0, 9 * 512]
        assert [stream.lease.result(WAIT) for stream in streams] == [None, None]


def opaque(tokens=10, facts=None, prefix_cached=True, **fields):
    """Pages of 48 bytes."""
    pages = altkv.OpaquePages(tokens=tokens, facts=facts or {"v": "1"}, prefix_cached=prefix_cached)
    shape = LATENT | {"head_dim": 16, "block_size": 3, "dtype": "opaque"}
    return oracle.spec(layers=1, opaque=pages, **shape | fields)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "tokens", "moved"),
    [
        (opaque(), range(31), [0, 1, 2, 3]),
        (opaque(), range(15, 30), [1, 2]),
        (opaque(window=12), range(31), [2, 3]),
        (opaque(window=12, prefix_cached=False), range(30, 31), [2, 3]),
        (opaque(attention_chunk=20), range(25), [2]),
        (opaque(tokens=None), range(20, 31), [0]),
    ],
)
def test_opaque_pages_move_whole_and_uncleared(spec, tokens, moved):
    src, dst = oracle.blank(spec), oracle.blank(spec)
    src.buffer.random_(generator=torch.Generator().manual_seed(0))
    count = 4 if spec.opaque.tokens else 1
    src_blocks, dst_blocks = [5, 2, 7, 1][:count], [3, 6, 0, 4][:count]
    expected = dst.buffer.clone().view(8, 48)
    for entry in moved:
        expected[dst_blocks[entry]] = src.buffer.view(8, 48)[src_blocks[entry]]
    assert move([src], src_blocks, [dst], dst_blocks, tokens) == [48 * len(moved)]
    assert torch.equal(dst.buffer.view(8, 48), expected)


def test_opaque_pages_and_compressed_slots_leave_only_when_they_are_final():
    pages, slots = (Section(spec).retention for spec in (opaque(), oracle.spec(tokens_per_slot=4)))
    assert [pages.final(computed, 31) for computed in (30, 31)] == [range(0), range(12)]
    assert [slots.final(computed, 31) for computed in (7, 8)] == [range(1), range(2)]


@pytest.mark.parametrize("spec", [opaque(), oracle.spec(head_dim=16, dtype="nvfp4")], ids=["", "4"])
def test_scales_outside_the_page_must_match(spec):
    src, dst = oracle.blank(spec, v_scale=0.5), oracle.blank(spec, v_scale=2)
    with pytest.raises(altkv.AltKVError, match=r"v_scale is 0\.5 at the source and 2\.0"):
        altkv.reshard(src, [0], dst, [0], range(1))
    with pytest.raises(altkv.AltKVError, match="give both the same scales"):
        move([src], [0], [dst], [0], range(1))
    assert dst.buffer.unique().tolist() == [oracle.SENTINEL]
    dst.set_scales(1, 0.5)
    assert move([src], [0], [dst], [0], range(1)) > [0]


@pytest.mark.parametrize(
    ("src", "dst", "match"),
    [
        (
            oracle.spec(attention_chunk=8),
            oracle.spec(),
            "attention_chunk is 8 at the source and No",
        ),
        (
            oracle.spec(attention_chunk=8),
            oracle.spec(attention_chunk=4),
            "is 8 at the source and 4",
        ),
        (oracle.spec(tokens_per_slot=4), oracle.spec(tokens_per_slot=2), "tokens_per_slot is 4"),
        (oracle.spec(), oracle.spec(tokens_per_slot=2), "and compressed attention"),
        (opaque(), opaque(facts={"v": "2"}), "v is 1 at the source and 2 at the destination"),
        (opaque(), opaque(facts={"v": "1", "w": "3"}), "w is None at the source and 3"),
        (opaque(), opaque(tokens=20), "a page's tokens is 10"),
        (opaque(kv_heads=2), opaque(kv_heads=2, tp=2), "tp is 1 at the source and 2"),
        (opaque(), oracle.spec(), "layer is opaque pages at the source and attention"),
        (*(oracle.spec(dtype=f"{n}8_indexer", head_dim=128) for n in ("fp", "mxfp")), "its like"),
    ],
)
def test_what_cannot_be_moved_exactly_is_refused(src, dst, match):
    with pytest.raises(altkv.AltKVError, match=match):
        altkv.plan_transfer(src, dst, range(1))


def nvfp4(**fields):
    return oracle.spec(**{"dtype": "nvfp4", "head_dim": 16} | fields)


def write_nvfp4(rows):
    altkv.write(oracle.blank(nvfp4()), 0, rows, rows, [0])


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda: oracle.spec(window=4, attention_chunk=4), "both window and attention_chunk"),
        (lambda: oracle.spec(tokens_per_slot=4, tp=2, dcp=2), "needs dcp=1"),
        (lambda: nvfp4(head_dim=24), "in groups of 16, so a head cannot have 24"),
        (lambda: nvfp4(layout="tpu"), "K before D"),
        (lambda: write_nvfp4(torch.zeros(1, 4, 16).byte()), r"needs \[tokens, heads, 9 bytes"),
        (lambda: write_nvfp4(torch.zeros(1, 4, 9)), "convert it first"),
        (lambda: oracle.spec(dtype="opaque"), "must be an OpaquePages"),
        (lambda: opaque(tp=2), "a multiple of tp"),
        (lambda: opaque(facts={"v": 1}), "must be a string"),
        (lambda: altkv.StateSpec(layers=1), "a state needs conv_sections"),
        (lambda: altkv.StateSpec(layers=1, ssm_heads=2, ssm_width=4), "ssm_dtype must be"),
        (lambda: altkv.StateSpec(layers=1, conv_rows=2, conv_order="ND"), "conv_sections must"),
        (lambda: altkv.MixedCache([oracle.spec(pp=2, stages=[0, 2])]), "unless rank and device"),
    ],
)
def test_bad_input(make, match):
    with pytest.raises(altkv.AltKVError, match=match):
        make()
