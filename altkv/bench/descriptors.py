"""The usual way to use NIXL: straight between live caches, with a descriptor for each run."""

import os
import time
import uuid
from typing import Any, TypeAlias

import nixl
import numpy as np
import numpy.typing as npt
import torch

from altkv.core.layout import Layout
from altkv.core.spec import CacheSpec
from altkv.errors import TransferError

Runs: TypeAlias = npt.NDArray[np.int64]  # rows of source offset, destination offset and length


def contiguous_runs(
    specs: tuple[CacheSpec, CacheSpec], pool: int, tables: tuple[list[int], list[int]]
) -> Runs:
    """The bytes of some whole blocks, merged wherever they are contiguous on both sides."""
    alike = specs[0].layout == specs[1].layout
    offsets = []
    for spec, table in zip(specs, tables, strict=True):
        starts, strides = Layout.parse(spec.layout).dense(spec.shape(pool))[0]
        found = np.add.outer(starts, np.array(table) * strides.block)
        for axis in () if alike else (strides.head, strides.token):
            found = np.add.outer(found, np.arange(axis.size) * axis.stride)
        offsets.append(found.ravel() * spec.itemsize)
    unit = (strides.block if alike else sum(spec.widths)) * spec.itemsize
    breaks = (np.diff(offsets[0]) != unit) | (np.diff(offsets[1]) != unit)
    firsts = np.flatnonzero(np.concatenate([[True], breaks]))
    lengths = np.diff(firsts, append=len(offsets[0])) * unit
    return np.stack([offsets[0][firsts], offsets[1][firsts], lengths], 1)


class Direct:
    """An agent with a whole cache registered, at the best settings known for it."""

    def __init__(self, memory: torch.Tensor, threads: int, *, receiving: bool) -> None:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        config = nixl.nixl_agent_config(enable_prog_thread=receiving, num_threads=threads)
        self._agent = nixl.nixl_agent(uuid.uuid4().hex, config)
        self._agent.register_memory(memory)
        self._kind = "VRAM" if memory.is_cuda else "DRAM"
        self._place = memory.data_ptr(), memory.device.index or 0

    def describe(self) -> tuple[bytes, tuple[int, int]]:
        return self._agent.get_agent_metadata(), self._place

    def meet(self, metadata: bytes, place: tuple[int, int]) -> None:
        self._remote, self._remote_place = self._agent.add_remote_agent(metadata), place

    def prepare(self, runs: Runs) -> None:
        """Not timed, as vLLM does this once for each peer."""
        self._indices = np.arange(len(runs), dtype=np.int32)
        self._lists = [
            self._prepared(name, runs[:, column] + address, runs[:, 2], gpu)
            for column, (name, (address, gpu)) in enumerate(
                [("NIXL_INIT_AGENT", self._place), (self._remote, self._remote_place)]
            )
        ]

    def write(self) -> float:
        """The seconds until every run has landed."""
        started, (ours, theirs) = time.perf_counter(), self._lists
        handle = self._agent.make_prepped_xfer("WRITE", ours, self._indices, theirs, self._indices)
        state = self._agent.transfer(handle)
        while state == "PROC":
            state = self._agent.check_xfer_state(handle)
        seconds = time.perf_counter() - started
        handle.release()
        if state != "DONE":
            raise TransferError(f"NIXL's write of {len(self._indices)} descriptors failed")
        return seconds

    def _prepared(self, name: str, addresses: Runs, lengths: Runs, gpu: int) -> Any:
        table = np.stack([addresses, lengths, np.full_like(lengths, gpu)], 1).astype(np.uint64)
        return self._agent.prep_xfer_dlist(name, table, self._kind)
