"""The plain torch backend. It is the specification that the other backends must match."""

from collections.abc import Callable, Sequence

import torch

from altkv.bridge.pages import page_view
from altkv.layout import Region
from altkv.slots import AnySlots, expand


@torch.inference_mode()
def write(
    cache: Sequence[Region[torch.Tensor]],
    rows: Sequence[torch.Tensor],
    slots: torch.Tensor,
    *,
    layer: int,
    num_slots: int,
    scales: Sequence[torch.Tensor] | None,
) -> None:
    # Dropping skipped rows would make the host wait to learn how many remain. Instead each
    # repeats the first real row, and if there is none, stores what its slot already holds.
    slots = slots.long()
    real = (slots >= 0) & (slots < num_slots)
    chosen = torch.where(real, torch.arange(len(slots), device=slots.device), real.int().argmax())
    targets = slots[chosen].clamp(0, num_slots - 1)

    for part, region in enumerate(cache):
        values = rows[part]
        if scales is not None:
            values = quantise(values, scales[part], region.memories[layer].dtype)
        view, index = page_view(region, layer), _index(region, targets)
        bits = values.view(view.dtype)[chosen].reshape(-1, *view.shape[3:])
        view[index] = torch.where(real.any(), bits, view[index])


def reshard(
    src: Sequence[Region[torch.Tensor]], dst: Sequence[Region[torch.Tensor]]
) -> Callable[[AnySlots, AnySlots], None]:
    device = src[0].memories[0].device

    @torch.inference_mode()
    def move(src_slots: AnySlots, dst_slots: AnySlots) -> None:
        sources, targets = expand(src_slots, device), expand(dst_slots, device)
        for source, target in zip(src, dst, strict=True):
            src_index, dst_index = _index(source, sources), _index(target, targets)
            for layer in range(len(source.memories)):
                view = page_view(target, layer)
                view[dst_index] = page_view(source, layer)[src_index].reshape(-1, *view.shape[3:])

    return move


def quantise(values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Divide in float32, clamp to the finite range and round to nearest even. NaN stays NaN."""
    limit = torch.finfo(dtype).max
    return (values.float() / scale.reshape(1, -1, 1)).clamp(-limit, limit).to(dtype)


def _index(region: Region[torch.Tensor], slots: torch.Tensor) -> tuple[torch.Tensor, ...]:
    token = region.strides.token
    run = token.run or token.size
    return slots // token.size, slots % token.size // run, slots % run
