"""Counted descriptors, against a list of every element's two addresses."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
from altkv.bench.descriptors import contiguous_runs
from altkv.core.groups import sections_of
from altkv.core.layout import PACKED, VLLM_LAYOUTS, Layout
from altkv.core.plan import match_sections, overlaps
from altkv.core.tokens import local_range
from altkv.deploy.descriptors import count_descriptors

TOKENS = 48  # whole blocks on every rank
SPREAD = 3  # between a request's blocks


def last_overlap(src, dst):
    ranks = src.ranks - 1, dst.ranks - 1
    (overlap,) = overlaps(match_sections(sections_of(src), sections_of(dst)), *ranks)
    return overlap, *ranks


def addresses(spec, rank, overlap):
    layers, heads = spec.holding(rank).locate(overlap.shard)
    tokens = overlap.stripes.positions(overlap.span(range(TOKENS)))
    local = np.array([len(local_range(spec, rank, range(token))) for token in tokens])
    slots = local // spec.block_size * SPREAD * spec.block_size + local % spec.block_size
    parts = Layout.parse(spec.layout).dense(spec.shape(SPREAD * TOKENS + 1, rank))
    return np.concatenate(
        [
            starts[layer] + strides.offset(*np.ix_(slots, heads, range(width))).ravel()
            for (starts, strides), width in zip(parts, spec.widths, strict=True)
            for layer in layers
        ]
    )


def listed_runs(src, dst):
    overlap, sender, receiver = last_overlap(src, dst)
    sent, kept = addresses(src, sender, overlap), addresses(dst, receiver, overlap)
    order = sent.argsort()
    return 1 + int(((np.diff(sent[order]) != 1) | (np.diff(kept[order]) != 1)).sum())


@st.composite
def specs(draw, layouts):
    dcp = draw(st.sampled_from([1, 1, 2]))
    return oracle.spec(
        layout=draw(st.sampled_from(layouts)),
        block_size=draw(st.sampled_from([4, 8, 12])),
        tp=dcp * draw(st.sampled_from([1, 2, 8])),
        pp=draw(st.integers(1, 2)),
        dcp=dcp,
        interleave=4,
    )


@settings(max_examples=150)
@given(
    st.data(), st.sampled_from([VLLM_LAYOUTS, oracle.ORDERS, [*PACKED, "LKBHND"]]), st.booleans()
)
def test_the_count_is_that_of_a_listing(data, layouts, alike):
    src, dst = data.draw(specs(layouts)), data.draw(specs(layouts))
    dst = replace(dst, layout=src.layout) if alike else dst
    assert count_descriptors(*last_overlap(src, dst), range(TOKENS)) == listed_runs(src, dst)


@pytest.mark.parametrize("both", [{"v_head_dim": 4}, {"v_head_dim": 0}, {"tp": 2, "dcp": 2}])
@pytest.mark.parametrize("only_dst", [{}, {"layout": "NHD"}, {"tp": 4, "dcp": 4}])
def test_narrow_values_latents_and_single_token_stripes(both, only_dst):
    src, dst = oracle.spec(**both), oracle.spec(**both | only_dst)
    assert count_descriptors(*last_overlap(src, dst), range(TOKENS)) == listed_runs(src, dst)


@pytest.mark.parametrize("layout", ["LBKHND", "BLKHND", "BLKNHD"])
@pytest.mark.parametrize("planes", [{"dtype": "nvfp4"}, {"dtype": "fp8_indexer", "v_head_dim": 0}])
@pytest.mark.parametrize("only_dst", [{}, {"layout": "BLKNHD"}, {"tp": 2}, {"block_size": 12}])
def test_a_run_passes_from_plane_to_plane(layout, planes, only_dst):
    both = planes | {"layout": layout, "head_dim": 128, "block_size": 4}
    src, dst = oracle.spec(**both), oracle.spec(**both | only_dst)
    assert count_descriptors(*last_overlap(src, dst), range(TOKENS)) == listed_runs(src, dst)


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_the_benchmark_posts_as_many(layout):
    src, dst, table = oracle.spec(), oracle.spec(layout=layout), [6, 0, 3]
    posted = contiguous_runs((src, dst), 8, (table, table))
    assert count_descriptors(*last_overlap(src, dst), range(9)) == len(
        posted
    )  # the last goes whole


def test_descriptors_cannot_convert():
    assert (
        count_descriptors(*last_overlap(oracle.spec(), oracle.spec(dtype="fp16")), range(9)) is None
    )
