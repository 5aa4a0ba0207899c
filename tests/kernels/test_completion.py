"""The pool of pinned arguments, alone: what reaches the device, what comes back, and reuse."""

import numpy as np
import pytest
import torch

from altkv.triton_kernels import completion
from altkv.triton_kernels.completion import MIN_WORDS, PREALLOCATED, TABLES, TOTAL, PinnedArgsPool

TABLE = [np.arange(3)]


@pytest.fixture
def pool(device):
    return PinnedArgsPool(torch.empty(0, device=device).device)


def wait(pending):
    while not pending.done():
        pass
    return pending


def test_tables_arrive_end_to_end_after_a_total_of_zero(pool):
    tables = np.arange(700), np.array([-1, 1 << 40])  # more than one program fetches
    for position, stored in [(5, 5), ((1 << 64) - 2, -2), ((1 << 64) + 9, 9)]:
        args = pool.upload(tables, position)
        assert args.words[TOTAL : TABLES + 702].tolist() == [0, stored, *range(700), -1, 1 << 40]
        args.words[TOTAL] = 1
        wait(pool.finish(args))


def test_a_total_comes_back_whole_and_outlives_the_reuse_of_its_words(pool):
    totals, pending = [0, 1 << 32, -1, 0x0123456789ABCDEF], []
    for total in totals:
        args = pool.upload(TABLE, 0)
        args.words[TOTAL] = total
        pending.append(wait(pool.finish(args)))
    assert len({each.args for each in pending}) == 1
    assert [each.checksum() for each in pending] == [total % (1 << 64) for total in totals]


def test_arguments_are_reused_only_once_their_move_has_answered(monkeypatch):
    monkeypatch.setattr(completion, "launch", lambda *args, **named: None)  # so nothing answers
    monkeypatch.setattr(completion, "FAULT_CHECK_SECONDS", float("inf"))
    pool = PinnedArgsPool(torch.device("cpu"))
    pending = [pool.finish(pool.upload(TABLE, 0)) for _ in range(PREALLOCATED + 2)]
    first = pending[0].args
    assert len({each.args for each in pending}) == PREALLOCATED + 2

    first.host[0] = completion.MARK  # half of the answer
    assert pool.upload(TABLE, 0) is not first
    first.host[1] = completion.MARK
    assert pool.upload(TABLE, 0) is first


def test_a_long_table_gets_larger_arguments_which_are_then_kept(pool):
    table = np.arange(MIN_WORDS)
    args = pool.upload([table], 0)
    assert args.words[TABLES:][:MIN_WORDS].tolist() == table.tolist()
    wait(pool.finish(args))
    assert pool.upload([table], 0) is args
