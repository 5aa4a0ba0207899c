"""The packed layouts as reshapes and permutations, apart from the table that kernels follow.

`pages` has a row for each step of the block axis, and `sizes` has the size of each axis.
"""

import torch

RUN_BYTES = 16  # of a split axis in the ROCm layouts
TPU_WORD_BYTES = 4
TPU_LANES = 128


def tpu_sizes(sizes: dict[str, int], itemsize: int) -> dict[str, int]:
    """Return `sizes` with the padding that the layout `tpu` adds."""
    heads = sizes["H"]
    if sizes["K"] == 2 and itemsize == 1:  # a word holds K and V of two heads
        heads += heads % 2
    return sizes | {"H": heads, "D": sizes["D"] + -sizes["D"] % TPU_LANES}


def tpu_tensor(pages: torch.Tensor, sizes: dict[str, int], itemsize: int) -> torch.Tensor:
    """View pages as `[layer, block, token, word, row in the word, channel]`, by `tpu_sizes`."""
    packing = TPU_WORD_BYTES // itemsize if sizes["K"] == 2 else 1
    return pages.view(sizes["L"], sizes["B"], sizes["N"], -1, packing, sizes["D"])


def rocm_tensors(
    pages: torch.Tensor, layout: str, sizes: dict[str, int], widths: tuple[int, ...], itemsize: int
) -> list[torch.Tensor]:
    """View each part as `[layer, block, head, ...]`. The narrower leaves its rows' ends unused."""
    heads, tokens = sizes["H"], sizes["N"]
    run = RUN_BYTES // itemsize
    key_shape = (-1, tokens, run)
    value_shape = (-1, tokens) if layout == "rocm" else (tokens // run, -1, run)
    parts = pages.view(sizes["L"], sizes["K"], sizes["B"], -1).unbind(1)
    return [
        part[..., : heads * tokens * width].unflatten(2, (heads, *shape))
        for part, width, shape in zip(parts, widths, (key_shape, value_shape), strict=False)
    ]


def rocm_values(tensors: list[torch.Tensor], width: int) -> torch.Tensor:
    """Copy `rocm_tensors` as `[layer, K/V, block, token, head, channel]`, padded with -1."""
    parts = [tensors[0].permute(0, 1, 4, 2, 3, 5).flatten(4)]
    for value in tensors[1:]:
        if value.dim() == 5:
            parts.append(value.permute(0, 1, 4, 2, 3))
        else:
            parts.append(value.permute(0, 1, 3, 5, 2, 4).flatten(2, 3))
    return stack_parts(parts, width)


def stack_parts(parts: list[torch.Tensor], width: int) -> torch.Tensor:
    """Copy parts that are `[layer, block, token, head, channel]` into one, padded with -1."""
    padded = [torch.nn.functional.pad(part, (0, width - part.shape[4]), value=-1) for part in parts]
    return torch.stack(padded, dim=1)
