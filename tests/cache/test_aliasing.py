"""Views that overlap in memory give exact bytes, or are refused."""

import random

import pytest
import torch

import altkv
import engines
import oracle

LAYERS, BLOCKS, HEADS, SIZE, WIDTH = 2, 9, 4, 4, 8
SIZES = {"L": LAYERS, "B": BLOCKS, "H": HEADS, "N": SIZE, "C": 2 * WIDTH}
ELEMENTS = LAYERS * BLOCKS * HEADS * SIZE * 2 * WIDTH
STATE = altkv.StateSpec(
    layers=1,
    layer_names=["mamba"],
    conv_sections=[(2, 4)],
    conv_rows=3,
    conv_order="ND",
    conv_dtype="float32",
    ssm_heads=2,
    ssm_width=8,
    ssm_dtype="float32",
)


def numbered(device="cpu"):
    return torch.arange(float(ELEMENTS), device=device)


def as_layout(memory, layout):
    """Flat memory as `[layer, block, head, token, channel]`, lying in the order `layout`."""
    physical = memory.view([SIZES[axis] for axis in layout])
    return physical.permute([layout.index(axis) for axis in "LBHNC"])


def adopt(pages, layout="LBHNC", **fields):
    spec = oracle.spec(layers=len(pages), layout=layout, **fields)
    return altkv.PagedCache.adopt(spec, pages, axes="LBHNC")


@pytest.mark.parametrize(
    ("layouts", "first_blocks"),
    [
        pytest.param(("LBHNC", "LBHNC"), (0, 0), id="itself"),
        pytest.param(("LBHNC", "LBHNC"), (0, 1), id="shifted-by-a-block"),
        pytest.param(("LHBNC", "LHBNC"), (1, 0), id="shifted-within-each-head"),
        pytest.param(("LBNHC", "BLNHC"), (0, 0), id="two-layouts"),
        pytest.param(("BHLNC", "LHBNC"), (0, 0), id="two-head-major-layouts"),
    ],
)
def test_a_reshard_within_one_buffer_is_refused_just_when_its_blocks_meet(
    device, layouts, first_blocks
):
    memory = numbered(device)

    def views(flat):
        return [
            as_layout(flat, layout)[:, first : first + 8]
            for layout, first in zip(layouts, first_blocks, strict=True)
        ]

    src, dst = map(adopt, views(memory), layouts)
    src_numbers, dst_numbers = views(numbered(device))
    draw = random.Random(0)
    refusals = 0
    for count in [1, 2] * 20:
        src_blocks, dst_blocks = draw.sample(range(8), count), draw.sample(range(8), count)
        tokens = range(count * SIZE)
        memory.copy_(numbered(device))
        expected = memory.clone()
        if torch.isin(src_numbers[:, src_blocks], dst_numbers[:, dst_blocks]).any():
            refusals += 1
            with pytest.raises(altkv.AltKVError, match="same memory"):
                altkv.reshard(src, src_blocks, dst, dst_blocks, tokens)
        else:
            altkv.reshard(src, src_blocks, dst, dst_blocks, tokens)
            views(expected)[1][:, dst_blocks] = src_numbers[:, src_blocks]
        assert torch.equal(memory, expected)
    assert 0 < refusals < 40


def test_caches_that_interleave_but_share_no_byte_may_use_the_same_blocks():
    pages = as_layout(numbered(), "BLHNC")
    expected = pages[0].clone()
    src, dst = adopt(pages[:1], "BLHNC"), adopt(pages[1:], "BLHNC")
    altkv.reshard(src, range(BLOCKS), dst, range(BLOCKS), range(BLOCKS * SIZE))
    assert torch.equal(pages[1], expected)


def test_layers_that_swap_places_in_one_buffer_are_refused():
    pages = as_layout(numbered(), "LBHNC")
    src, dst = adopt(pages, layer_names=["a", "b"]), adopt(pages, layer_names=["b", "a"])
    with pytest.raises(altkv.AltKVError, match="same memory"):
        altkv.reshard(src, [0], dst, [0], range(4))


POOL = torch.zeros(12, HEADS, SIZE, 2 * WIDTH)
WIDE = torch.zeros(8, HEADS, SIZE, 3 * WIDTH)
ROCM = torch.zeros(12, 128)


@pytest.mark.parametrize(
    ("tensors", "axes", "fields"),
    [
        pytest.param([POOL[:8], POOL[4:]], "BHNC", {}, id="blocks"),
        pytest.param([POOL[:4], POOL[8:], POOL[7:11]], "BHNC", {}, id="unevenly-spaced"),
        pytest.param([WIDE[..., :16], WIDE[..., 8:]], "BHNC", {}, id="a-value-on-a-key"),
        pytest.param([(WIDE[..., :8], WIDE[..., 7:15])], "BHND", {}, id="one-channel"),
        pytest.param(
            [(ROCM[:8].view(8, 4, 2, 4, 4), ROCM[4:].view(8, 4, 8, 4))],
            None,
            {"layout": "rocm"},
            id="packed",
        ),
    ],
)
def test_layers_and_parts_that_overlap_are_refused(tensors, axes, fields):
    with pytest.raises(altkv.AltKVError, match="same memory, wholly or in part"):
        altkv.PagedCache.adopt(oracle.spec(layers=len(tensors), **fields), tensors, axes=axes)


def state_tensors(pages, ssm_start=24):
    return [(pages[:, :24].unflatten(1, (3, 8)), pages[:, ssm_start:][:, :16].unflatten(1, (2, 8)))]


def test_conv_and_ssm_states_that_overlap_are_refused():
    with pytest.raises(altkv.AltKVError, match="conv and SSM states overlap"):
        altkv.StateCache.adopt(STATE, state_tensors(torch.zeros(4, 64), ssm_start=23))


def groups_in_one_buffer(memory, layout):
    """As in vLLM: every group lies over the same pages, and takes its blocks from one pool."""
    pages = as_layout(memory, layout)
    state_pages = pages[0].permute(0, *(1 + "HNC".index(axis) for axis in layout[2:])).flatten(1)
    return altkv.MixedCache(
        [
            adopt(pages, layout, layer_names=["a", "b"]),
            adopt(pages, layout, layer_names=["c", "d"], window=4),
            altkv.StateCache.adopt(STATE, state_tensors(state_pages)),
        ]
    )


@pytest.mark.parametrize("layout", ["LBHNC", "BLNHC"])
def test_groups_in_one_buffer_move_unless_their_blocks_meet(layout):
    memory = numbered()
    cache = groups_in_one_buffer(memory, layout)
    src_blocks = [[1, 2], [0, 3], [4]]  # block 0 stands for any that has left the window
    for dst_blocks, match in [
        ([[5, 6], [0, 6], [8]], "groups 0 and 1 share memory"),
        ([[5, 6], [0, 7], [7]], "groups 1 and 2 share memory"),
        ([[5, 3], [0, 7], [8]], "same memory and their block tables overlap"),
    ]:
        with pytest.raises(altkv.AltKVError, match=match):
            altkv.reshard(cache, src_blocks, cache, dst_blocks, range(8))
    assert torch.equal(memory, numbered())

    altkv.reshard(cache, src_blocks, cache, [[0, 6], [0, 7], [8]], range(8))
    pages = as_layout(memory, layout)
    assert torch.equal(pages[:, [0, 6, 7]], pages[:, [1, 2, 3]])
    assert all(torch.equal(state[8], state[4]) for state in cache.groups[2].tensors[0])


def test_a_receive_cannot_give_two_groups_the_same_bytes():
    src, dst = (groups_in_one_buffer(numbered(), "LBHNC") for _ in range(2))
    with pytest.raises(altkv.AltKVError, match="groups 0 and 2 share memory"):
        engines.move([src], [[1], [2], [3]], [dst], [[4], [5], [4]], range(4))


def test_a_write_stores_what_views_of_the_cache_held_before_it(target):
    pages = torch.arange(130 * 2.0 * HEADS * WIDTH, device=target.device).view(130, 1, HEADS, -1)
    spec = oracle.spec(layers=1, layout="NHD", block_size=1)
    cache = altkv.PagedCache.adopt(spec, [pages], axes="BNHC")
    slots = torch.arange(1, 130, device=target.device)
    # Rows from elsewhere come first, so that there is a launch of this form to repeat.
    elsewhere = pages.clone()
    for source in (elsewhere, pages, pages):
        key, value = source[:-1, 0].chunk(2, dim=-1)
        expected = torch.cat([value, key], dim=-1)
        altkv.write(cache, 0, value, key, slots, backend=target.backend)
        assert torch.equal(pages[1:, 0], expected)
