"""`write` and `reshard` in plain torch indexing: the specification that every backend matches."""

from collections.abc import Sequence

import torch

from altkv.backends import Move, Regions
from altkv.backends.slots import AnySlots, expand
from altkv.bridge.pages import BITS, page_index, page_view
from altkv.core.layout import Conversion


@torch.inference_mode()
def write(
    cache: Regions,
    rows: Sequence[torch.Tensor],
    slots: torch.Tensor,
    *,
    layer: int,
    num_slots: int,
    scales: Sequence[torch.Tensor] | None,
) -> None:
    """`Kernels.write`."""
    slots = slots.long()
    real = (slots >= 0) & (slots < num_slots)
    chosen: torch.Tensor | slice = slice(len(slots))
    may_skip = slots.is_cuda or not real.all()
    if may_skip:
        # Dropping skipped rows would make the host wait to learn how many remain. Instead each
        # repeats the first real row, and if there is none, stores what its slot already holds.
        chosen = torch.where(real, torch.arange(len(real), device=real.device), real.int().argmax())
    targets = slots[chosen].clamp(0, num_slots - 1)

    for part, region in enumerate(cache):
        values = rows[part]
        if scales is not None:
            values = quantise(values, scales[part], region.memories[layer].dtype)
        view, index = page_view(region, layer), page_index(region, targets)
        bits = values.view(view.dtype)[chosen].reshape(-1, *view.shape[3:])
        view[index] = torch.where(real.any(), bits, view[index]) if may_skip else bits


def reshard(
    src: Regions,
    dst: Regions,
    conversion: Conversion | None = None,
) -> Move:
    """`Kernels.reshard`, one layer of one part at a time."""
    device = src[0].memories[0].device
    src_dtype, dst_dtype = src[0].memories[0].dtype, dst[0].memories[0].dtype
    if conversion:  # as [part, layer, source/target, head, 1]
        scales = torch.tensor(conversion.scales, dtype=torch.float32, device=device)
        scales = scales.view(2, len(src), len(src[0].memories), -1, 1).permute(1, 2, 0, 3, 4)
    views = [
        [[page_view(region, layer) for region in pair] for layer in range(len(pair[0].memories))]
        for pair in zip(src, dst, strict=True)
    ]

    @torch.inference_mode()
    def move(src_slots: AnySlots, dst_slots: AnySlots) -> None:
        sources, targets = expand(src_slots, device), expand(dst_slots, device)
        for part, (source, target) in enumerate(zip(src, dst, strict=True)):
            src_index, dst_index = page_index(source, sources), page_index(target, targets)
            for layer, (src_view, dst_view) in enumerate(views[part]):
                bits = src_view[src_index]
                if conversion:
                    values = bits.flatten(2).view(src_dtype)
                    bits = convert(values, scales[part, layer], dst_dtype)
                dst_view[dst_index] = bits.reshape(-1, *dst_view.shape[3:])

    return move


def convert(values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the bits that a `Conversion` to `dtype` makes of `[tokens, heads, channels]`.

    `scales` is `[source/target, heads, 1]`.
    """
    real = values.float() * scales[0]
    bits = BITS[dtype.itemsize]
    new = quantise(real, scales[1], dtype) if dtype.itemsize == 1 else (real / scales[1]).to(dtype)
    if dtype != values.dtype:
        return new.view(bits)
    return torch.where(scales[0] == scales[1], values.view(bits), new.view(bits))


def quantise(values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Divide in float32, clamp to the finite range and round to nearest even. NaN stays NaN."""
    limit = torch.finfo(dtype).max
    return (values.float() / scale.reshape(1, -1, 1)).clamp(-limit, limit).to(dtype)
