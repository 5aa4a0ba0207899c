"""A case made concrete: its inputs, and the oracle's account of every byte afterwards."""

import random
from collections.abc import Sequence

import torch

from altkv.cache.paged import torch_dtype
from altkv.check.cases import Case
from altkv.check.memory import GuardedMemory
from altkv.check.numbers import converted, distinct_bits, nearest_codes, one_nan, quotients


class Oracle:
    """What one case must leave in its target's memory. Everything here is on the CPU.

    Attributes:
        target, source: The two caches. A write has no source.
        rows: For a write, the new tokens, `[K/V, row, head, channel]`. V may use fewer channels.
        tables: For a gather, each request's block table. Requests share blocks, as prefixes do.
        moved: An entry for each value that must move: its layer, K/V, token, head and channel.
            Layers and heads are counted within the target. A gather's token is its row there.
        positions, bits: For each of those, where it must lie in the flat image, and what it is.
        expected: The target's flat image afterwards.
        others: An oracle for each other section that moves in the same call, with its `name`.
    """

    def __init__(self, case: Case, name: str = "") -> None:
        self.case = case
        self.name = name
        self.others = [Oracle(other, name) for name, other in case.other_sections.items()]
        self.target = GuardedMemory(case, case.cache)
        self.source = GuardedMemory(case, case.source) if case.source else None
        self.rows = self.tables = torch.empty(0)
        self._generator = torch.Generator().manual_seed(case.seed + sum(name.encode()))
        if self.source:
            shape, dtype = tuple(self.source.before.shape), self.source.dtype_name
            self.source.before = distinct_bits(shape, dtype, self._generator, extreme=case.extreme)
            move = self._gather if case.requests else self._reshard
            self.moved, slots, self.bits = move(self.source)
        else:
            self.moved, slots, self.bits = self._write()
        layer, part, _, head, channel = self.moved.unbind(1)
        self.positions = self.target.index_by_slot[layer, part, slots, head, channel]
        self.expected = self.target.before.flatten().index_put((self.positions,), self.bits)

    def new_tokens(self, device: torch.device) -> list[torch.Tensor]:
        """Return a write's keys and values on a device, with the strides that the case asks."""
        case = self.case
        parts = [part[..., :width] for part, width in zip(self.rows, case.widths, strict=True)]
        planes = case.planes
        parts = [torch.cat(parts[n : n + planes], 2) for n in range(0, len(parts), planes)]
        parts = [part.contiguous().to(device, copy=True) for part in parts]
        if case.rows == "dense":
            return parts
        if case.rows == "transposed":
            return [part.permute(2, 1, 0).contiguous().permute(2, 1, 0) for part in parts]
        # As a fused projection leaves them: each token's queries, keys and values in one row.
        queries = parts[0].flip(2)
        flat = [part.flatten(1) for part in (queries, *parts)]
        _, *slices = torch.cat(flat, dim=1).split_with_sizes([part.shape[1] for part in flat], 1)
        sliced = [s.unflatten(1, part.shape[1:]) for s, part in zip(slices, parts, strict=True)]
        return sliced if case.rows == "qkv" else [parts[0], *sliced[1:]]

    def _write(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Make the new tokens. Return `moved`, and each entry's slot and bits."""
        case = self.case
        sizes = case.sizes(case.cache)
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

    def _gather(self, source: GuardedMemory) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Make the block tables. Return `moved`, and each entry's slot and bits."""
        case, draw = self.case, random.Random(self.case.seed)
        blocks = source.cache.blocks
        self.tables = torch.tensor([draw.sample(range(blocks), blocks) for _ in case.requests])
        pages = source.arrange(source.before)[case.layer, 0]
        bits = torch.cat(
            [
                pages[table].flatten(0, 1)[start : start + count].flatten()
                for table, (start, count) in zip(self.tables, case.requests, strict=True)
            ]
        )
        moved = self._every_value([case.layer], range(case.gathered_tokens), [0])
        return moved, moved[:, 2], self.dequantised(bits)

    def dequantised(self, bits: torch.Tensor) -> torch.Tensor:
        """Return what a gather must make of bits that it reads."""
        case = self.case
        if not case.source_dtype:
            return bits
        scale = torch.tensor(case.source_scales[:1])
        return converted(bits, case.source_dtype, scale, case.dtype, torch.ones(1))

    def _reshard(self, source: GuardedMemory) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return `moved`, and each entry's slot and bits."""
        case, target = self.case, self.target
        source_layers = _find_each(target.layers, source.layers)
        source_heads = _find_each(target.heads, source.heads)
        tokens = set(range(*case.tokens)) & {*source.tokens.tolist()} & {*target.tokens.tolist()}
        moved = self._every_value(
            layers=(source_layers >= 0).nonzero().flatten().tolist(),
            tokens=sorted(tokens),
            heads=(source_heads >= 0).nonzero().flatten().tolist(),
        )
        layer, part, token, head, channel = moved.T.contiguous()
        source_layer, source_head = source_layers[layer], source_heads[head]

        origins = source.index_by_slot[
            source_layer, part, source.slots(token), source_head, channel
        ]
        bits = source.before.flatten()[origins]
        if case.converts:
            old_scales = source.scales[part, source_layer, source_head]
            new_scales = target.scales[part, layer, head]
            bits = converted(bits, source.dtype_name, old_scales, case.dtype, new_scales)
            bits = one_nan(bits, case.dtype)
        return moved, target.slots(token), bits

    def _every_value(
        self, layers: Sequence[int], tokens: Sequence[int], heads: Sequence[int]
    ) -> torch.Tensor:
        """Return a row of layer, K/V, token, head and channel for each value among these."""
        widths = torch.tensor(self.case.widths)
        axes = (layers, range(len(widths)), tokens, heads, range(max(self.case.widths)))
        every = torch.cartesian_prod(*(torch.tensor(list(a), dtype=torch.int64) for a in axes))
        if len(set(self.case.widths)) == 1:  # which saves most cases a slow mask
            return every
        part, channel = every[:, 1], every[:, 4]
        return every[channel < widths[part]]


class DeviceInputs:
    """An oracle's case on a device, fresh for one run of the code under test.

    Attributes:
        target, source: The caches' images. The code must leave its result in `target`.
        key, value: A write's new tokens, or None. A latent has no `value`.
        others: The same for each of the oracle's `others`.

    Raises:
        NotRun: If the device has no room for a far cache.
    """

    def __init__(self, oracle: Oracle, device: torch.device) -> None:
        case = oracle.case
        self.target = oracle.target.allocate(device)
        self.source = oracle.source.allocate(device) if oracle.source else None
        parts = [] if oracle.source else oracle.new_tokens(device)
        self.key = parts[0] if parts else None
        self.value = parts[1] if len(parts) > 1 else None
        self.others = [DeviceInputs(other, device) for other in oracle.others]
        self.slots = torch.tensor(case.slots, dtype=getattr(torch, case.slot_dtype), device=device)
        self.k_scale = torch.tensor(case.k_scale, dtype=torch.float32, device=device)
        self.v_scale = torch.tensor(case.v_scale, dtype=torch.float32, device=device)
        self._watched: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        for name, tensor in self._read_only().items():
            self.watch(name, tensor)

    def watch(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return `tensor`, having noted that it is only to be read. `changed` then covers it."""
        self._watched[name] = tensor, tensor.clone()
        return tensor

    def changed(self) -> list[str]:
        """Return the names of the inputs that were only to be read, and have been written."""
        return [
            name
            for name, (tensor, original) in reversed(self._watched.items())
            if not torch.equal(flat_bytes(tensor), flat_bytes(original))
        ]

    def _read_only(self) -> dict[str, torch.Tensor]:
        given = {
            "the source cache": self.source,
            "key": self.key,
            "value": self.value,
            "slot_mapping": self.slots,
            "k_scale": self.k_scale,
            "v_scale": self.v_scale,
        }
        return {name: tensor for name, tensor in given.items() if tensor is not None}


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of a tensor's bytes, in row-major order."""
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _find_each(wanted: list[int], among: list[int]) -> torch.Tensor:
    """Return the index in `among` of each of `wanted`, or -1."""
    return torch.tensor([among.index(number) if number in among else -1 for number in wanted])
