"""Whether two strided arrays share a byte, held to a list of every byte of each."""

import itertools
import random

from altkv.core.layout import VLLM_LAYOUTS, Layout, Shape, footprint
from altkv.core.layout.footprint import ByteAxis, Footprint, any_share_bytes, shares_bytes


def draw_footprint(draw):
    def dimension():
        return ByteAxis(draw.randint(1, 3), draw.choice([0, 2, 3, 4, 8, 12, 16, 24, 50]))

    page = (dimension(), ByteAxis(draw.choice([1, 2]), 1))
    return Footprint(draw.randrange(60), dimension(), dimension(), page)


def every_byte(part):
    steps = [[index * stride for index in range(size)] for size, stride in part.dimensions]
    return {part.start + sum(offsets) for offsets in itertools.product(*steps)}


def test_two_footprints_share_bytes_exactly_when_their_bytes_meet():
    draw = random.Random(0)
    answers = []
    for _ in range(3000):
        first, second = draw_footprint(draw), draw_footprint(draw)
        answers.append(shares_bytes(first, second))
        assert answers[-1] == bool(every_byte(first) & every_byte(second)), (first, second)
    assert 500 < sum(answers) < 2500


def test_a_large_cache_is_told_apart_in_few_steps(monkeypatch):
    monkeypatch.setattr(footprint, "MAX_SEARCH_STEPS", 50)
    shape = Shape(4096, 1 << 20, heads=8, block_size=16, widths=(192, 128), itemsize=2)
    for layout in (*VLLM_LAYOUTS, "LKBNHD", "KHBNLD", "rocm", "rocm-shuffle", "tpu"):
        parts = []
        for offsets, strides in Layout.parse(layout).dense(shape):
            starts = [2 * offset for offset in offsets]
            parts += footprint.footprints(
                starts, strides, itemsize=2, num_blocks=shape.blocks, block_size=16
            )
        assert len(parts) == 2
        assert not any_share_bytes(parts), layout


def test_a_search_that_runs_out_of_steps_reports_an_overlap(monkeypatch):
    even = Footprint(0, ByteAxis(9, 6), ByteAxis(9, 4), (ByteAxis(1, 1),))
    odd = even._replace(start=1)
    assert not shares_bytes(even, odd)
    monkeypatch.setattr(footprint, "MAX_SEARCH_STEPS", 1)
    assert shares_bytes(even, odd)
