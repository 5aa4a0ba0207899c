"""A case made concrete: its inputs, and the oracle's account of every byte afterwards."""

import torch

from altkv.cache.paged import torch_dtype
from altkv.check.cases import Case
from altkv.check.memory import GuardedMemory
from altkv.check.numbers import converted, distinct_bits, nearest_codes, one_nan, quotients


class Oracle:
    """Everything here is on the CPU.

    Attributes:
        target, source: The pools. A write has no source.
        rows: For a write, the new tokens, `[K/V, row, head, channel]`. V may use fewer channels.
        moved: An entry for each value that must move: its layer, K/V, token, head and channel.
            Layers and heads are counted within the target.
        places, bits: For each of those, where it must lie in the flat image, and what it is.
        expected: The target's flat image afterwards.
        others: A oracle for each other section that moves in the same call, with its `name`.
    """

    def __init__(self, case: Case, name: str = "") -> None:
        self.name, self.others = name, [Oracle(other, name) for name, other in case.others.items()]
        self.case, self.target = case, GuardedMemory(case, case.cache)
        self.source = GuardedMemory(case, case.source) if case.source else None
        self._generator = torch.Generator().manual_seed(case.seed + sum(name.encode()))
        self.rows = torch.empty(0)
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
            key, *value = (s.unflatten(1, p.shape[1:]) for s, p in zip(slices, parts, strict=True))
            return [key if case.rows == "qkv" else parts[0], *value]
        return parts

    def slots(self, device: torch.device) -> torch.Tensor:
        dtype = getattr(torch, self.case.slot_dtype)
        return torch.tensor(self.case.slots, dtype=dtype, device=device)

    def _write(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        case, sizes = self.case, self.case.sizes(self.case.cache)
        shape = (sizes["K"], len(case.slots) + case.spare_rows, sizes["H"], sizes["D"])
        if case.quantises:
            scales = self.target.scales[:, case.layer, None, :, None]
            values = quotients(shape, case.dtype, self._generator, extreme=case.extreme) * scales
            self.rows = values.to(torch_dtype(case.row_dtype))
            bits = nearest_codes(self.rows, scales, case.dtype)
        else:
            bits = distinct_bits(shape, case.dtype, self._generator, extreme=case.extreme)
            self.rows = bits.view(torch_dtype(case.dtype))

        real = [row for row, slot in enumerate(case.slots) if 0 <= slot < case.cache.num_slots]
        moved = self._every_value([case.layer], real, range(sizes["H"]))
        _, part, row, head, channel = moved.unbind(1)
        return moved, torch.tensor(case.slots).long()[row], bits[part, row, head, channel]

    def _reshard(self, source: GuardedMemory) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        case, target, shape = self.case, self.target, tuple(source.before.shape)
        source.before = distinct_bits(
            shape, source.dtype_name, self._generator, extreme=case.extreme
        )

        # Where the source has each of the target's layers and heads, or -1.
        layers, heads = (
            torch.tensor([theirs.index(number) if number in theirs else -1 for number in ours])
            for theirs, ours in ((source.layers, target.layers), (source.heads, target.heads))
        )
        tokens = set(range(*case.tokens)) & {*source.tokens.tolist()} & {*target.tokens.tolist()}
        shared = [(places >= 0).nonzero().flatten().tolist() for places in (layers, heads)]
        moved = self._every_value(shared[0], sorted(tokens), shared[1])
        layer, part, token, head, channel = moved.T.contiguous()

        places = source.index.flatten(2, 3)[
            layers[layer], part, source.slots(token), heads[head], channel
        ]
        bits = source.before.flatten()[places]
        if case.converts:
            old, new = (
                source.scales[part, layers[layer], heads[head]],
                target.scales[part, layer, head],
            )
            bits = one_nan(converted(bits, source.dtype_name, old, case.dtype, new), case.dtype)
        return moved, target.slots(token), bits

    def _every_value(
        self, layers: range | list[int], tokens: range | list[int], heads: range | list[int]
    ) -> torch.Tensor:
        widths = torch.tensor(self.case.widths)
        axes = (layers, range(len(widths)), tokens, heads, range(max(self.case.widths)))
        every = torch.cartesian_prod(*(torch.tensor(list(a), dtype=torch.int64) for a in axes))
        return every[every[:, 4] < widths[every[:, 1]]]
