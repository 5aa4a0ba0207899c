"""The host's side of a write: its first launch, and the means to repeat it cheaply."""

from collections.abc import Callable, Sequence

import torch

from altkv.core.layout import Region
from altkv.core.validate import cdiv
from altkv.triton_kernels.floats import float_format
from altkv.triton_kernels.launch import addresses, launch, pointer, relaunch
from altkv.triton_kernels.tiles import casts_fp8, write_tile
from altkv.triton_kernels.write_kernel import write_kernel


def write(
    cache: Sequence[Region[torch.Tensor]],
    rows: Sequence[torch.Tensor],
    slots: torch.Tensor,
    *,
    layer: int,
    num_slots: int,
    scales: Sequence[torch.Tensor] | None,
) -> Callable[[int, int, int, int], None] | None:
    """`altkv.backends.Kernels.write`. It returns a `Relaunch` on a GPU, and None on the CPU."""
    device = slots.device
    memories = [region.memories[layer] for region in cache]
    widths = [region.strides.channel.size for region in cache]
    heads = cache[0].strides.head.size
    num_rows = slots.shape[0] * heads
    tile = write_tile(num_rows, widths, scales is not None, device)
    down, across = tile.grid(num_rows, max(widths))
    # A scale that all heads share has a stride of 0.
    scale_strides = [s.stride(-1) if s.numel() > 1 else 0 for s in scales] if scales else [0]
    varying = {
        "keys": pointer(rows[0]),
        "values": pointer(rows[-1]),
        "slots": slots,
        "num_rows": num_rows,
    }
    fixed = {
        "row_strides": tuple([part.stride() for part in rows]),
        "cache": tuple([pointer(memory) for memory in memories]),
        "cache_offsets": tuple([region.offsets[layer] for region in cache]),
        "k_scales": scales[0] if scales else None,
        "v_scales": scales[-1] if scales else None,
        "num_slots": num_slots,
        "K": cache[0].strides,
        "V": cache[-1].strides if len(cache) > 1 else None,
        "SOURCE": float_format(rows[0].dtype, native=False) if scales else None,
        "FP8": float_format(memories[0].dtype, native=casts_fp8(device)) if scales else None,
        "K_SCALE_STRIDE": scale_strides[0],
        "V_SCALE_STRIDE": scale_strides[-1],
        "ROWS": tile.rows,
        "CHANNELS": tile.channels,
        "ACROSS": across,
    }
    grid = (down * across,)
    compiled = launch(write_kernel, grid, device, num_warps=tile.warps, **varying, **fixed)
    if compiled is None:
        return None
    # A relaunch is positional. The kernel takes what varies first, and these follow in its order.
    fixed_values = [addresses(fixed[name]) for name in write_kernel.arg_names[len(varying) :]]

    def write_again(keys: int, values: int, slots: int, tokens: int) -> None:
        num_rows = tokens * heads
        grid = cdiv(num_rows, tile.rows) * across, 1, 1
        relaunch(compiled, grid, device, keys, values, slots, num_rows, *fixed_values)

    return write_again
