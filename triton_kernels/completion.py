"""A move's tables go to the GPU, and its end and checksum come back, with no copy and no event.

A tiny kernel on either side of the move reads and writes pinned memory. Starting those takes the
host a fraction of what two copies and an event take, and asking for the end is a read of memory.
"""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from altkv.triton_kernels.launch import launch, relaunch

# The words of a parcel. The answer is the two halves of the total, each with a mark above it, so
# that it does not matter in which order they reach the host.
ANSWER, TOTAL, TABLES = 0, 2, 4  # the total is followed by its position, as `add_rows` wants
MARK = 1 << 32

FETCH_WORDS = 512  # for one program
FEWEST_WORDS = 1 << 12
SPARE_PARCELS = 8
SUSPECT_SECONDS = 0.01  # a kernel that has faulted never answers, so then its stream is asked


@triton.jit(do_not_specialize=["count"])
def fetch_kernel(host: tl.tensor, words: tl.tensor, count: tl.int32, WORDS: tl.constexpr) -> None:
    index = tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    tl.store(words + index, tl.load(host + index, index < count), index < count)


@triton.jit
def answer_kernel(answer: tl.tensor, total: tl.tensor, MARK: tl.constexpr) -> None:
    half = tl.arange(0, 2)
    tl.store(answer + half, tl.load(total) >> (32 * half).to(tl.int64) & (MARK - 1) | MARK)


class PinnedArgs:
    """Some int64 words, in pinned memory and on the device."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.pinned = torch.empty(size, dtype=torch.int64, pin_memory=device.type == "cuda")
        self.host = self.pinned.numpy()
        self.words = torch.empty(size, dtype=torch.int64, device=device)


class Completion:
    """For the kernels that were queued with a parcel."""

    def __init__(self, parcel: PinnedArgs) -> None:
        self.parcel, self._asked = parcel, time.monotonic()
        self._total: int | None = None

    def done(self) -> bool:
        if self._total is None:
            low, high = self.parcel.host[ANSWER:TOTAL].tolist()
            if low & high & MARK:
                self._total = (high - MARK) << 32 | (low - MARK)
            elif (now := time.monotonic()) > self._asked + SUSPECT_SECONDS:
                self._asked = now
                torch.cuda.current_stream(self.parcel.words.device).query()
        return self._total is not None

    def checksum(self) -> int:
        assert self._total is not None
        return self._total


class PinnedArgsPool:
    """Parcels for one thread and its stream, which must be drained before this is dropped."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free = [PinnedArgs(FEWEST_WORDS, device) for _ in range(SPARE_PARCELS)]
        self._under_way: deque[Completion] = deque()
        self._fetch: Any = None
        self._answer: Any = None

    def send(self, tables: Sequence[Any], position: int) -> PinnedArgs:
        """Queue the arrival of `tables`, end to end from `TABLES`, and of a total of zero."""
        count, device = TABLES + sum(map(len, tables)), self._device
        parcel = self._take(count)
        parcel.host[:TABLES] = 0, 0, 0, (position + (1 << 63)) % (1 << 64) - (1 << 63)
        np.concatenate(tables, out=parcel.host[TABLES:count])
        grid, host, words = (-(-count // FETCH_WORDS), 1, 1), parcel.pinned, parcel.words
        if self._fetch is None:
            self._fetch = launch(
                fetch_kernel, grid, device, host=host, words=words, count=count, WORDS=FETCH_WORDS
            )
        else:
            relaunch(self._fetch, grid, device, host.data_ptr(), words.data_ptr(), count, None)
        return parcel

    def receipt(self, parcel: PinnedArgs) -> Completion:
        """Queue the answer, behind the kernels that use the parcel."""
        grid, device, host, words = (1, 1, 1), self._device, parcel.pinned, parcel.words
        if self._answer is None:
            self._answer = launch(
                answer_kernel, grid, device, answer=host, total=words[TOTAL:], MARK=MARK
            )
        else:
            total = words.data_ptr() + 8 * TOTAL
            relaunch(self._answer, grid, device, host.data_ptr(), total, None)
        self._under_way.append(receipt := Completion(parcel))
        return receipt

    def _take(self, count: int) -> PinnedArgs:
        while self._under_way and self._under_way[0].done():
            self._free.append(self._under_way.popleft().parcel)
        if self._free and len((parcel := self._free.pop()).host) >= count:
            return parcel
        return PinnedArgs(max(FEWEST_WORDS, 1 << count.bit_length()), self._device)
