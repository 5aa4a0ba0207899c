"""A case made concrete: its inputs, and the oracle's account of every byte afterwards."""

import random

import torch

from altkv.cache import TORCH_DTYPES
from altkv.check.arena import Arena
from altkv.check.cases import Case, Pool
from altkv.check.numbers import distinct_bits, nearest_codes, quotients


class Scene:
    """Everything here is on the CPU.

    Attributes:
        target, source: The pools. A write has no source.
        scales: `[K/V, layer, head]`.
        rows: For a write, the new tokens, `[K/V, row, head, channel]`. V may use fewer channels.
        blocks: For a reshard, the source's block table and the target's.
        moved: An entry for each value that must move: its layer, K/V, token, head and channel.
            The head is counted within the target.
        places, bits: For each of those, where it must lie in the flat image, and what it is.
        expected: The target's flat image afterwards.
    """

    def __init__(self, case: Case) -> None:
        self.case, self.target = case, Arena(case, case.cache)
        self.source = Arena(case, case.source) if case.source else None
        self._generator = torch.Generator().manual_seed(case.seed)
        heads = case.sizes(case.cache)["H"]
        self.scales = torch.tensor([case.k_scale, case.v_scale]).view(2, 1, 1)
        multiples = 1 + torch.arange(case.layers * heads).view(-1, heads) * 0.25 * case.head_scales
        self.scales = self.scales * (multiples if case.quantises else torch.ones_like(multiples))

        self.rows, self.blocks = torch.empty(0), list[list[int]]()
        self.moved, slots, self.bits = self._reshard(self.source) if self.source else self._write()
        layer, part, _, head, channel = self.moved.unbind(1)
        self.places = self.target.index.flatten(2, 3)[layer, part, slots, head, channel]
        self.expected = self.target.before.flatten().index_put((self.places,), self.bits)

    def key_and_value(self, device: torch.device) -> list[torch.Tensor]:
        """The new tokens on a device, with the strides that the case asks for."""
        case = self.case
        parts = [part[..., :width] for part, width in zip(self.rows, case.widths, strict=True)]
        parts = [part.contiguous().to(device, copy=True) for part in parts]
        if case.rows == "transposed":
            return [part.permute(2, 1, 0).contiguous().permute(2, 1, 0) for part in parts]
        if case.rows in ("qkv", "sliced_v"):
            flat = [part.flatten(1) for part in (parts[0].flip(2), *parts)]
            _, *slices = torch.cat(flat, dim=1).split_with_sizes([f.shape[1] for f in flat], 1)
            key, value = (s.unflatten(1, p.shape[1:]) for s, p in zip(slices, parts, strict=True))
            return [key if case.rows == "qkv" else parts[0], value]
        return parts

    def slots(self, device: torch.device) -> torch.Tensor:
        dtype = getattr(torch, self.case.slot_dtype)
        return torch.tensor(self.case.slots, dtype=dtype, device=device)

    def _write(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        case, sizes = self.case, self.case.sizes(self.case.cache)
        shape = (2, len(case.slots) + case.spare_rows, sizes["H"], sizes["D"])
        if case.quantises:
            scales = self.scales[:, case.layer, None, :, None]
            values = quotients(shape, case.dtype, self._generator, extreme=case.extreme) * scales
            self.rows = values.to(TORCH_DTYPES[case.row_dtype])
            bits = nearest_codes(self.rows, scales, case.dtype)
        else:
            bits = distinct_bits(shape, case.dtype, self._generator, extreme=case.extreme)
            self.rows = bits.view(TORCH_DTYPES[case.dtype])

        real = [row for row, slot in enumerate(case.slots) if 0 <= slot < case.cache.num_slots]
        moved = self._every_value([case.layer], real, range(sizes["H"]))
        _, part, row, head, channel = moved.unbind(1)
        return moved, torch.tensor(case.slots).long()[row], bits[part, row, head, channel]

    def _reshard(self, source: Arena) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        case, draw = self.case, random.Random(self.case.seed)
        shape = tuple(source.before.shape)
        source.before = distinct_bits(shape, case.dtype, self._generator, extreme=case.extreme)
        pools = (source.pool, case.cache)
        self.blocks = [draw.sample(range(pool.blocks), pool.blocks) for pool in pools]

        theirs, ours = (self._model_heads(pool) for pool in pools)
        shared = [position for position, head in enumerate(ours) if head in theirs]
        moved = self._every_value(range(case.layers), range(*case.tokens), shared)
        layer, part, token, head, channel = moved.unbind(1)
        src_slots, dst_slots = (
            torch.arange(pool.num_slots).view(pool.blocks, -1)[table].flatten()[token]
            for pool, table in zip(pools, self.blocks, strict=True)
        )
        held = source.arrange(source.before).flatten(2, 3)
        return moved, dst_slots, held[layer, part, src_slots, head + ours[0] - theirs[0], channel]

    def _model_heads(self, pool: Pool) -> list[int]:
        """Deal the heads out, each repeated if there are more ranks than heads."""
        dealt = torch.arange(self.case.heads).repeat_interleave(max(1, pool.tp // self.case.heads))
        return dealt.view(pool.tp, -1)[pool.rank].tolist()

    def _every_value(
        self, layers: range | list[int], tokens: range | list[int], heads: range | list[int]
    ) -> torch.Tensor:
        widths = torch.tensor(self.case.widths)
        axes = (layers, range(2), tokens, heads, range(max(self.case.widths)))
        every = torch.cartesian_prod(*(torch.tensor(list(a), dtype=torch.int64) for a in axes))
        return every[every[:, 4] < widths[every[:, 1]]]
