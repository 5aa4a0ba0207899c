"""Finding room for staging on a GPU whose memory vLLM shares out."""

import torch

from altkv.core.validate import cdiv
from altkv.errors import AltKVError
from altkv.transfer.data.memory import StagingMemory
from altkv.vllm_plugin.compat.log import get_logger

logger = get_logger(__name__)


class StagingReservation:
    """Keeps a worker's staging from before vLLM sizes its cache until the endpoints start."""

    def __init__(self) -> None:
        self._has_reserved = False
        self._sizes: list[int] = []
        self._memories: list[StagingMemory] = []

    def reserve(self, device: torch.device, sizes: list[int]) -> None:
        """Allocate staging for each role. Only the first call does, as vLLM asks many times."""
        if self._has_reserved:
            return
        self._has_reserved = True
        self._sizes = sizes
        for size in sizes:
            self._memories.append(StagingMemory(device, size))
            logger.info("altkv reserved %d MiB of staging", size >> 20)

    def take(
        self, device: torch.device, sizes: list[int], step_bytes: int, *, buffer_device: str = ""
    ) -> list[StagingMemory]:
        """Return staging for each role: what was reserved, or else new memory.

        Without an extensible cache, vLLM asks a worker's connector nothing until it has shared out
        its budget. Staging must then fit beside that. An allocation could succeed by taking what
        vLLM has left for a step, and the engine would fail only later, under load.

        Args:
            step_bytes: The GPU memory that must stay free for vLLM's largest step.
            buffer_device: vLLM's `kv_buffer_device`. For a cache on a GPU, "cpu" sends every chunk
                through host staging.

        Raises:
            AltKVError: If there is no room.
        """
        if self._memories and sizes == self._sizes:
            memories, self._memories = self._memories, []
        else:
            if step_bytes:
                _check_room(device, sum(sizes), step_bytes)
            memories = [StagingMemory(device, size) for size in sizes]
        for memory in memories:
            memory.through_host = buffer_device == "cpu" and device.type != "cpu"
        return memories


def _check_room(gpu: torch.device, staging_bytes: int, step_bytes: int) -> None:
    torch.cuda.empty_cache()  # or what warm-up's steps took would count twice
    free_bytes, total_bytes = torch.cuda.mem_get_info(gpu)
    missing_bytes = staging_bytes + step_bytes - free_bytes
    if missing_bytes > 0:
        percent = cdiv(100 * missing_bytes, total_bytes)
        raise AltKVError(
            f"altkv needs {staging_bytes >> 20} MiB of staging and vLLM's largest step "
            f"{step_bytes >> 20} MiB, but only {free_bytes >> 20} MiB are free on {gpu}. Without "
            "an extensible KV cache, staging is not part of vLLM's budget: lower "
            f"--gpu-memory-utilization by {percent / 100:.2f}, or lower staging_bytes"
        )
