"""The packed layouts as reshapes and permutations, apart from the table that kernels follow."""

import torch


def runs(itemsize: int) -> int:
    """The values in 16 bytes."""
    return 16 // itemsize


def tpu_room(sizes: dict[str, int], itemsize: int) -> dict[str, int]:
    """`sizes` with the padding that the layout `tpu` adds."""
    odd = sizes["K"] == 2 and itemsize == 1 and sizes["H"] % 2
    return sizes | {"H": sizes["H"] + odd, "D": sizes["D"] + -sizes["D"] % 128}


def tpu_tensor(pages: torch.Tensor, room: dict[str, int], itemsize: int) -> torch.Tensor:
    """`[layer, block, token, word, row in the word, channel]`, from a row for each page."""
    packing = 4 // itemsize if room["K"] == 2 else 1
    return pages.view(room["L"], room["B"], room["N"], -1, packing, room["D"])


def rocm_tensors(
    pages: torch.Tensor, layout: str, sizes: dict[str, int], widths: tuple[int, ...], itemsize: int
) -> list[torch.Tensor]:
    """Each part as `[layer, block, head, ...]`. The narrower leaves the end of its rows unused."""
    heads, tokens, x = sizes["H"], sizes["N"], runs(itemsize)
    value = (-1, tokens) if layout == "rocm" else (tokens // x, -1, x)
    parts = pages.view(sizes["L"], sizes["K"], sizes["B"], -1).unbind(1)
    return [
        part[..., : heads * tokens * width].unflatten(2, (heads, *page))
        for part, width, page in zip(parts, widths, ((-1, tokens, x), value), strict=False)
    ]


def rocm_values(tensors: list[torch.Tensor], width: int) -> torch.Tensor:
    """A copy as `[layer, K/V, block, token, head, channel]`, with -1 after the narrower part."""
    parts = [tensors[0].permute(0, 1, 4, 2, 3, 5).flatten(4)]
    for value in tensors[1:]:
        if value.dim() == 5:
            parts.append(value.permute(0, 1, 4, 2, 3))
        else:
            parts.append(value.permute(0, 1, 3, 5, 2, 4).flatten(2, 3))
    padded = [torch.nn.functional.pad(part, (0, width - part.shape[4]), value=-1) for part in parts]
    return torch.stack(padded, dim=1)
