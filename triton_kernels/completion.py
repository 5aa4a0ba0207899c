"""A move's tables go to the GPU, and its end and checksum come back, with no copy and no event.

A tiny kernel on either side of the move reads and writes pinned memory. Starting those takes the
host a fraction of what two copies and an event take, and asking for the end is a read of memory.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
import triton
import triton.language as tl

from altkv.core.validate import cdiv
from altkv.triton_kernels.launch import launch, relaunch

WORD_BYTES = 8

# Where things begin among the words of a `PinnedArgs`.
ANSWER = 0  # the two halves of the total, which the device writes to the host at the end
TOTAL = 2  # the running checksum
POSITION = 3  # the first row's, for `add_rows`. A batch has one before each move's tables
TABLES = 4
# Set above each half of the answer, so that it does not matter in which order they reach the host.
MARK = 1 << 32

FETCH_WORDS = 512  # for one program
MIN_WORDS = 1 << 12
PREALLOCATED = 8  # since pinning memory is too slow for a request to wait on
FAULT_CHECK_SECONDS = 0.01  # a kernel that has faulted never answers, so then its stream is asked

Tables: TypeAlias = Sequence[npt.NDArray[np.int64]]
# Launches a move's kernels, given the words on the device and the index of its position in them.
Run: TypeAlias = Callable[[torch.Tensor, int], None]


@triton.jit(do_not_specialize=["count"])
def fetch_kernel(host: tl.tensor, words: tl.tensor, count: tl.int32, WORDS: tl.constexpr) -> None:
    """Copy `count` words from pinned memory to the device."""
    index = tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    tl.store(words + index, tl.load(host + index, index < count), index < count)


@triton.jit
def answer_kernel(answer: tl.tensor, total: tl.tensor, MARK: tl.constexpr) -> None:
    """Write each half of `total`, marked, to a word of pinned memory."""
    half = tl.arange(0, 2)
    tl.store(answer + half, tl.load(total) >> (32 * half).to(tl.int64) & (MARK - 1) | MARK)


class PinnedArgs:
    """One move's arguments and its answer, as int64 words.

    Attributes:
        pinned: The words in host memory, which kernels can reach.
        host: NumPy's view of `pinned`.
        words: Their copy on the device.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.pinned = torch.empty(size, dtype=torch.int64, pin_memory=device.type == "cuda")
        self.host = self.pinned.numpy()
        self.words = torch.empty(size, dtype=torch.int64, device=device)


class Completion:
    """An `altkv.backends.Pending` for the kernels that were queued with one `PinnedArgs`."""

    def __init__(self, args: PinnedArgs) -> None:
        self.args = args
        self._checked_at = time.monotonic()
        self._total: int | None = None  # kept here, because the words are then used again

    def done(self) -> bool:
        """Return whether the answer has come. If a kernel has faulted, raise CUDA's error."""
        if self._total is not None:
            return True
        low, high = self.args.host[ANSWER:TOTAL].tolist()
        if low & high & MARK:
            self._total = (high - MARK) << 32 | (low - MARK)
            return True
        now = time.monotonic()
        if now > self._checked_at + FAULT_CHECK_SECONDS:
            self._checked_at = now
            torch.cuda.current_stream(self.args.words.device).query()
        return False

    def checksum(self) -> int:
        assert self._total is not None
        return self._total


class Batch:
    """An `altkv.backends.Pending` for moves that share one fetch, one total and one answer."""

    completion: Completion  # from when they have been launched

    def __init__(self) -> None:
        self.moves: list[tuple[Tables, int, Run]] = []

    def done(self) -> bool:
        return self.completion.done()

    def checksum(self) -> int:
        return self.completion.checksum()


class PinnedArgsPool:
    """Gives each move a `PinnedArgs`, and uses it again once that move has answered.

    It serves one thread and its stream, which must be drained before the pool is dropped.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free = [PinnedArgs(MIN_WORDS, device) for _ in range(PREALLOCATED)]
        self._under_way: deque[Completion] = deque()
        self._compiled_fetch: Any = None
        self._compiled_answer: Any = None
        self._batch: Batch | None = None  # while `together` gathers moves

    def submit(self, tables: Tables, position: int, run: Run) -> Completion | Batch:
        """Queue a move between its `upload` and its `finish`, or add it to the batch."""
        if self._batch is not None:
            self._batch.moves.append((tables, position, run))
            return self._batch
        args = self.upload(tables, position)
        run(args.words, POSITION)
        return self.finish(args)

    def together(self, starts: Sequence[Callable[[], object]]) -> Batch:
        """Call each of `starts`, which submit at least one move, and then queue those moves."""
        batch = self._batch = Batch()
        try:
            for start in starts:
                start()
        finally:
            self._batch = None
        moves, batch.moves = batch.moves, []
        positions = np.array([_signed(position) for _, position, _ in moves], np.int64)[:, None]
        tables = [table for n, move in enumerate(moves) for table in (positions[n], *move[0])]
        args, index = self.upload(tables, 0), TABLES
        for own_tables, _, run in moves:
            run(args.words, index)
            index += 1 + sum(map(len, own_tables))
        batch.completion = self.finish(args)
        return batch

    def upload(self, tables: Tables, position: int) -> PinnedArgs:
        """Queue the arrival on the device of a move's arguments, with a total of zero.

        Args:
            tables: They lie end to end, from the word `TABLES`.
            position: That of the move's first row in the checksum, seed included.
        """
        count = TABLES + sum(map(len, tables))
        args = self._take(count)
        args.host[:TABLES] = 0, 0, 0, _signed(position)
        np.concatenate(tables, out=args.host[TABLES:count])
        grid = cdiv(count, FETCH_WORDS), 1, 1
        if self._compiled_fetch is None:
            self._compiled_fetch = launch(
                fetch_kernel,
                grid,
                self._device,
                host=args.pinned,
                words=args.words,
                count=count,
                WORDS=FETCH_WORDS,
            )
        else:
            host, words = args.pinned.data_ptr(), args.words.data_ptr()
            relaunch(self._compiled_fetch, grid, self._device, host, words, count, FETCH_WORDS)
        return args

    def finish(self, args: PinnedArgs) -> Completion:
        """Queue the answer, behind the kernels that use `args`, and return the way to await it."""
        grid = 1, 1, 1
        if self._compiled_answer is None:
            self._compiled_answer = launch(
                answer_kernel,
                grid,
                self._device,
                answer=args.pinned,
                total=args.words[TOTAL:],
                MARK=MARK,
            )
        else:
            answer = args.pinned.data_ptr()
            total = args.words.data_ptr() + WORD_BYTES * TOTAL
            relaunch(self._compiled_answer, grid, self._device, answer, total, MARK)
        completion = Completion(args)
        self._under_way.append(completion)
        return completion

    def _take(self, count: int) -> PinnedArgs:
        while self._under_way and self._under_way[0].done():
            self._free.append(self._under_way.popleft().args)
        if self._free:
            args = self._free.pop()  # one that is too small gives way to its larger successor
            if len(args.host) >= count:
                return args
        return PinnedArgs(max(MIN_WORDS, 1 << count.bit_length()), self._device)


def _signed(number: int) -> int:
    """The int64 that equals `number` modulo 2**64."""
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)
