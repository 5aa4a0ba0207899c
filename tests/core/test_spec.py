"""Number formats, retentions, and integers of any type."""

import dataclasses

import numpy as np
import pytest
import torch

import altkv
import engines
import oracle
from altkv.cache.paged import torch_dtype
from altkv.core.formats import FORMATS, dtype_name
from altkv.core.groups import Section

STATE_FIELDS = {"conv_dtype": "float32", "ssm_dtype": "float32", "conv_order": "ND"}


@pytest.mark.parametrize(
    ("dtype", "channels", "row_bytes"),
    [
        ("float32", 128, 512),
        ("bfloat16", 80, 160),
        ("fp8_e5m2", 128, 128),
        ("int8_per_token_head", 128, 132),
        ("fp8_per_token_head", 64, 68),
        ("fp8_ds_mla", 576, 656),
    ],
)
def test_a_row_is_as_long_as_its_planes(dtype, channels, row_bytes):
    spec = oracle.spec(layers=1, kv_heads=1, head_dim=channels, v_head_dim=0, dtype=dtype)
    assert spec.token_bytes(spec.holding(0)) == row_bytes


def test_each_format_has_its_own_names_and_an_element_of_its_size():
    for name, row in FORMATS.items():
        assert {dtype_name(spelling) for spelling in (name, *row.aliases)} == {name}
        assert torch_dtype(name).itemsize == row.itemsize


@pytest.mark.parametrize("fields", [{}, {"tp": 2, "dcp": 2, "interleave": 3}], ids=["", "dcp"])
@pytest.mark.parametrize("window", [None, 1, 5, 30])
def test_live_tokens_begin_with_the_block_that_the_next_token_still_sees(window, fields):
    spec = oracle.spec(window=window, **fields)
    retention = Section(spec).retention
    for count in range(60):
        assert retention.live(range(count)) == range(engines.first_live(spec, count), count)
    assert retention.must_end_at_offer == (window is not None)


def test_a_snapshot_is_all_its_rows_after_any_tokens():
    retention = Section(oracle.spec(block_size=3), state=True).retention
    assert retention.live(range(40, 41)) == range(3)
    assert not retention.live(range(40, 40))
    assert retention.must_end_at_offer


def integers_in(value):
    """Every integer within specs, plans and collections, of whatever type."""
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return [number for entry in value for number in integers_in(entry)]
    return [value] if hasattr(value, "__index__") else []


@pytest.mark.parametrize("integer", [np.int64, np.uint8, torch.tensor])
def test_integers_of_any_type_are_kept_as_ints(integer):
    one, two, four = integer(1), integer(2), integer(4)
    parallel = {"layers": two, "tp": two, "pp": two, "stages": [one, one]}
    paged = oracle.spec(**parallel, kv_heads=four, window=four, block_size=four, dcp=one)
    state = altkv.StateSpec(
        **parallel,
        **STATE_FIELDS,
        layer_names=["a", "b"],
        conv_sections=[(two, four)],
        conv_rows=two,
        ssm_heads=two,
        ssm_width=four,
    )
    mixed = altkv.MixedSpec([paged, state])
    caches = [
        altkv.PagedCache.allocate(paged, one, num_blocks=two),
        altkv.PagedCache.adopt(paged, [torch.zeros(2, 2, 4, 16)], axes="BHNC", rank=one),
        altkv.StateCache.allocate(state, one, num_blocks=two),
    ]
    numbers = [
        mixed,
        mixed.ranks,
        paged.shape(two, one),
        altkv.plan_transfer(mixed, mixed, range(four)),
        altkv.MixedCache.allocate(mixed, one, num_blocks=two).rank,
        [(cache.rank, cache.num_blocks) for cache in caches],
    ]
    assert set(map(type, integers_in(numbers))) == {int}
    assert altkv.layout_from_stride_order("BND", map(integer, range(3))) == "BND"


@pytest.mark.slow
def test_a_numpy_rank_takes_part_in_a_transfer():
    spec = oracle.spec(tp=2)
    src, dst = ([oracle.blank(spec, rank) for rank in np.arange(2)] for _ in range(2))
    assert engines.move(src, [0], dst, [1], range(4)) == [1024, 1024]
    assert type(altkv.JaxCache.allocate(spec, np.int64(1), num_blocks=1).rank) is int
