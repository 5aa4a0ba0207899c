"""The plain torch backend. It is the specification that the other backends must match."""

from collections.abc import Callable, Sequence

import torch

from altkv.layout import Axis, Region
from altkv.slots import AnySlots, expand

# Values move as integers of their own size, which keeps every bit pattern.
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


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
        view, index = _view(region, layer), _index(region, targets)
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
                view = _view(target, layer)
                view[dst_index] = _view(source, layer)[src_index].reshape(-1, *view.shape[3:])

    return move


def quantise(values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Divide in float32, clamp to the finite range and round to nearest even. NaN stays NaN."""
    limit = torch.finfo(dtype).max
    return (values.float() / scale.reshape(1, -1, 1)).clamp(-limit, limit).to(dtype)


def _view(region: Region[torch.Tensor], layer: int) -> torch.Tensor:
    """One layer's bits, as `[block, token run, token, head, channel run, channel]`."""
    strides, memory = region.strides, region.memories[layer]
    memory = memory.view(BITS[memory.element_size()])
    start = int(memory.storage_offset()) + region.offsets[layer]
    dims = [*_halves(strides.token), (strides.head.size, strides.head.stride)]
    dims += _halves(strides.channel)

    # A region does not count its blocks, so the view takes as many as the storage has room for.
    last = start + sum((size - 1) * stride for size, stride in dims)
    room = memory.untyped_storage().nbytes() // memory.element_size() - 1 - last
    dims.insert(0, (room // strides.block + 1 if strides.block else 1, strides.block))
    sizes, steps = zip(*dims, strict=True)
    return memory.as_strided(sizes, steps, start)


def _halves(axis: Axis) -> list[tuple[int, int]]:
    """The size and stride of an axis's runs, then of the indices within a run."""
    run = axis.run or axis.size
    return [(axis.size // run, axis.run_stride), (run, axis.stride)]


def _index(region: Region[torch.Tensor], slots: torch.Tensor) -> tuple[torch.Tensor, ...]:
    token = region.strides.token
    run = token.run or token.size
    return slots // token.size, slots % token.size // run, slots % run
