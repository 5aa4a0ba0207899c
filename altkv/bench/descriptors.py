"""The usual way to use NIXL: straight between live caches, with a descriptor for each run."""

import os
import time
import uuid
from typing import Any, NamedTuple, TypeAlias

import nixl
import numpy as np
import numpy.typing as npt
import torch

from altkv.core.layout import Layout
from altkv.core.spec import CacheSpec
from altkv.errors import TransferError

Runs: TypeAlias = npt.NDArray[np.int64]  # rows of source offset, destination offset and length


def contiguous_runs(
    specs: tuple[CacheSpec, CacheSpec], pool_blocks: int, tables: tuple[list[int], list[int]]
) -> Runs:
    """List the bytes of some whole blocks, merged wherever they are contiguous on both sides.

    Args:
        specs: The source's and the destination's. They differ at most in being HND or NHD.
        pool_blocks: How many blocks each cache has.
        tables: The request's blocks in each.
    """
    # The unit is a layer's block if the layouts are alike, and otherwise one head of one token.
    alike = specs[0].layout == specs[1].layout
    unit_offsets = []
    for spec, table in zip(specs, tables, strict=True):
        layer_starts, strides = Layout.parse(spec.layout).dense(spec.shape(pool_blocks))[0]
        offsets = np.add.outer(layer_starts, np.array(table) * strides.block)
        if not alike:
            for axis in (strides.head, strides.token):
                offsets = np.add.outer(offsets, np.arange(axis.size) * axis.stride)
        unit_offsets.append(offsets.ravel() * spec.itemsize)
    unit_bytes = (strides.block if alike else sum(spec.widths)) * spec.itemsize
    sources, targets = unit_offsets
    breaks = (np.diff(sources) != unit_bytes) | (np.diff(targets) != unit_bytes)
    run_starts = np.flatnonzero(np.concatenate([[True], breaks]))
    lengths = np.diff(run_starts, append=len(sources)) * unit_bytes
    return np.stack([sources[run_starts], targets[run_starts], lengths], 1)


class RegisteredCache(NamedTuple):
    """What a `DescriptorBaseline` must know of its peer."""

    agent_metadata: bytes
    address: int
    gpu: int


class DescriptorBaseline:
    """A NIXL agent with a whole cache registered, at the best settings known for it.

    The sending one calls `connect` once, `prepare` for each request, and then `write`.

    Args:
        memory: The cache's buffer.
        threads: NIXL's `num_threads`.
        receiving: Whether to run NIXL's progress thread, as nothing else polls a receiver.
    """

    def __init__(self, memory: torch.Tensor, threads: int, *, receiving: bool) -> None:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        config = nixl.nixl_agent_config(enable_prog_thread=receiving, num_threads=threads)
        self._agent = nixl.nixl_agent(uuid.uuid4().hex, config)
        self._agent.register_memory(memory)
        self._memory_type = "VRAM" if memory.is_cuda else "DRAM"
        self._address = memory.data_ptr()
        self._gpu = memory.device.index or 0

    def describe(self) -> RegisteredCache:
        """Return what the other end's `connect` takes."""
        return RegisteredCache(self._agent.get_agent_metadata(), self._address, self._gpu)

    def connect(self, remote: RegisteredCache) -> None:
        """Make `remote` the target of later writes."""
        self._remote = remote
        self._remote_name = self._agent.add_remote_agent(remote.agent_metadata)

    def prepare(self, runs: Runs) -> None:
        """Make the descriptors. That is not timed, as vLLM does it once for each peer."""
        sources, targets, lengths = runs.T
        self._indices = np.arange(len(runs), dtype=np.int32)
        self._sources = self._prepared(
            "NIXL_INIT_AGENT", sources + self._address, lengths, self._gpu
        )
        self._targets = self._prepared(
            self._remote_name, targets + self._remote.address, lengths, self._remote.gpu
        )

    def write(self) -> float:
        """Write the prepared runs, and return the seconds until all have landed.

        Raises:
            TransferError: NIXL reported a failure.
        """
        started = time.perf_counter()
        handle = self._agent.make_prepped_xfer(
            "WRITE", self._sources, self._indices, self._targets, self._indices
        )
        state = self._agent.transfer(handle)
        while state == "PROC":
            state = self._agent.check_xfer_state(handle)
        seconds = time.perf_counter() - started
        handle.release()
        if state != "DONE":
            raise TransferError(f"NIXL's write of {len(self._indices)} descriptors failed")
        return seconds

    def _prepared(self, agent_name: str, addresses: Runs, lengths: Runs, gpu: int) -> Any:
        table = np.stack([addresses, lengths, np.full_like(lengths, gpu)], 1).astype(np.uint64)
        return self._agent.prep_xfer_dlist(agent_name, table, self._memory_type)
