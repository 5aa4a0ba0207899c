"""HiSparse, which keeps a sparse model's latents in pinned host memory.

Those host pages are the cache that moves. vLLM fills its GPU pages from them after a load, and
copies each step's new rows to them on a stream of its own. The GPU's own stream has waited for
those copies only once HiSparse's connector has begun the next step.
"""

from collections.abc import Mapping
from typing import Any

import torch

from altkv.errors import AltKVError


def has_host_pages(kv_cache_config: Any) -> bool:
    """Return whether an engine runs HiSparse."""
    return bool(kv_cache_config.host_group_ids)


def check_hisparse(vllm_config: Any, kv_cache_config: Any, *, sends: bool) -> None:
    """Raise `AltKVError` if an engine would send host pages that lack some of their rows."""
    if not (sends and has_host_pages(kv_cache_config)):
        return
    if not vllm_config.attention_config.hisparse_config.eager_host_mirror:
        raise AltKVError(
            "without eager_host_mirror, HiSparse's host pages lack a request's newest tokens, so "
            "AltKVConnector cannot send them: leave that setting on, or make this engine a "
            "kv_consumer without bidirectional_kv_xfer"
        )


def with_host_pages_mapped(
    tensors: Mapping[str, torch.Tensor], kv_cache_config: Any
) -> Mapping[str, torch.Tensor]:
    """Return a worker's tensors, all on the device that has its indexer's keys."""
    groups = [kv_cache_config.kv_cache_groups[index] for index in kv_cache_config.host_group_ids]
    on_host = {name for group in groups for name in group.layer_names}
    if not on_host:
        return tensors
    gpus = [tensor.device for tensor in tensors.values() if tensor.device.type != "cpu"]
    mapped = {name: seen_from(gpus[0], tensors[name]) for name in on_host} if gpus else {}
    return {**tensors, **mapped}


def seen_from(device: torch.device, pages: torch.Tensor) -> torch.Tensor:
    """Return host pages as a tensor of the device whose kernels move them, with no copy.

    Raises:
        AltKVError: If the device cannot reach them at their own address.
    """
    from vllm.utils.torch_utils import get_accelerator_view_from_cpu_tensor

    # torch asks whether a storage's first byte is pinned, and vLLM pins only from a page boundary.
    start = int(pages.storage_offset()) * pages.element_size()
    memory = pages.new_empty(0).set_(pages.untyped_storage()[start:])
    # Given memory that is not pinned, vLLM would return a view of a copy.
    view = get_accelerator_view_from_cpu_tensor(memory) if memory.is_pinned() else None
    if view is None or (view.device, view.data_ptr()) != (device, pages.data_ptr()):
        raise AltKVError(
            f"{device} cannot reach HiSparse's host pool in place, as AltKVConnector's kernels "
            "must: leave out HiSparseConnector"
        )
    return view.as_strided(pages.shape, pages.stride())  # type: ignore[no-any-return]
