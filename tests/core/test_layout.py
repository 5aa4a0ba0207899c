import itertools
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import altkv
import oracle
from altkv.core.layout import VLLM_LAYOUTS, Layout, Shape
from oracle import ORDERS


def addresses(layout, shape):
    """The offset of every coordinate, keyed by its index on each axis."""
    by_coordinate = {}
    for part, (offsets, strides) in enumerate(Layout.parse(layout).dense(shape)):
        sizes = (shape.layers, shape.blocks, shape.heads, shape.block_size, shape.widths[part])
        for layer, block, head, token, channel in itertools.product(*map(range, sizes)):
            offset = strides.offset(block * shape.block_size + token, head, channel)
            by_coordinate[layer, block, head, token, part, channel] = offsets[layer] + offset
    return by_coordinate


def test_all_720_orders_count_their_axes_like_an_odometer():
    shape = Shape(layers=2, blocks=3, heads=2, block_size=2, widths=(3, 3), itemsize=2)
    for order in ORDERS:
        by_coordinate = addresses(order, shape)
        in_order = sorted(
            by_coordinate, key=lambda at: [at["LBHNKD".index(axis)] for axis in order]
        )
        assert [by_coordinate[at] for at in in_order] == list(range(shape.elements)), order


@given(
    order=st.sampled_from([order for order in ORDERS if order.index("K") < order.index("D")]),
    sizes=st.lists(st.integers(1, 4), min_size=6, max_size=6),
)
def test_no_two_coordinates_share_an_address_and_there_are_no_gaps(order, sizes):
    shape = Shape(*sizes[:4], widths=tuple(sizes[4:]), itemsize=2)
    assert sorted(addresses(order, shape).values()) == list(range(shape.elements))


def test_every_order_has_its_own_name_which_reads_back():
    layouts = [Layout.parse(order) for order in ORDERS]
    assert len({layout.name for layout in layouts}) == 720
    assert all(Layout.parse(layout.name) == layout for layout in layouts)


@pytest.mark.parametrize(
    ("text", "name"),
    [("HND", "LBHNC"), (" nhd ", "LBNHC"), ("LBHNKD", "LBHNC"), ("BKHND", "LBKHND")]
    + [(name, name) for name in VLLM_LAYOUTS],
)
def test_names(text, name):
    assert oracle.spec(layout=text).layout == name


@pytest.mark.parametrize("text", ["", "HDN", "LBHN", "LBHNCC", "LBHNKC", "LBXNC", None, 3])
def test_unknown_layouts_are_refused(text):
    with pytest.raises(altkv.AltKVError, match=r"layout.*HND"):
        oracle.spec(layout=text)


@pytest.mark.parametrize(
    ("shape", "stride_order", "name", "separates_kv", "contiguous_heads"),
    [
        (("B", 2, "N", "H", "D"), (0, 1, 3, 2, 4), "BKHND", False, True),
        (("B", 2, "N", "H", "D"), (0, 1, 2, 3, 4), "BKNHD", False, False),
        ((2, "B", "N", "H", "D"), (0, 1, 2, 3, 4), "KBNHD", True, False),
        ((2, "B", "N", "H", "D"), (0, 1, 3, 2, 4), "KBHND", True, True),
        (("L", "B", 2, "N", "H", "D"), (1, 2, 4, 0, 3, 5), "BKHLND", False, True),
        (("L", "B", 2, "N", "H", "D"), (1, 0, 2, 3, 4, 5), "BLKNHD", False, False),
        ("L2BNHD", (2, 4, 0, 1, 3, 5), "BHLKND", False, True),
        ("BND", (0, 1, 2), "BND", False, False),
        ("LBND", (1, 0, 2, 3), "BLND", False, False),
        ("LBHNC", (1, 2, 0, 3, 4), "BHLNC", False, True),
    ],
)
def test_older_backends_stride_orders(shape, stride_order, name, separates_kv, contiguous_heads):
    assert altkv.layout_from_stride_order(shape, stride_order) == name
    assert altkv.stride_order_of(name, shape) == stride_order
    layout = Layout.parse(name)
    assert (layout.separates_kv, layout.contiguous_heads) == (separates_kv, contiguous_heads)


@given(st.sampled_from(["L2BNHD", "LB2NHD"]), st.sampled_from(ORDERS))
def test_stride_order_round_trip(shape, order):
    assert altkv.layout_from_stride_order(shape, altkv.stride_order_of(order, shape)) == order


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: altkv.layout_from_stride_order((8, 2, 4, 4, 64), range(5)), r"\(8, 2, 4, 4, 64\)"),
        (lambda: altkv.layout_from_stride_order("BHDN", range(4)), "unknown logical shape.*'H'"),
        (lambda: altkv.layout_from_stride_order("B2NHD", (0, 1, 1, 2, 4)), "each of 0 to 4 once"),
        (lambda: altkv.stride_order_of("BKHLND", "B2NHD"), "no stride order"),
        (lambda: altkv.stride_order_of("LKBNHD", "BHNC"), "no stride order"),
    ],
)
def test_other_shapes_are_refused_by_name(call, match):
    with pytest.raises(altkv.AltKVError, match=match):
        call()


def test_what_importing_loads():
    script = """
import sys, altkv
spec = altkv.CacheSpec(layers=1, kv_heads=2, head_dim=4, dtype="bf16", layout="HND")
altkv.plan_transfer(spec, spec, range(4))
print(sorted({"torch", "numpy", "nixl", "vllm", "jax"} & set(sys.modules)))
altkv.PagedCache, altkv.write
print(sorted({"nixl", "vllm", "jax"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n[]\n"
