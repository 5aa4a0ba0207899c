"""Every rank of one side, through the public API alone, so that any version of altkv can run it.

As a script it serves an `AllRanks` over the connection whose file descriptor it is given.

A side is a list of groups, each the fields of a `CacheSpec` or a `StateSpec`. Both sides work out
the request's values from a seed, and each rank's part of them from the manual's rules.
"""

import contextlib
import sys
import zlib
from multiprocessing.connection import Connection

import torch

import altkv

TOKENS = 100
BLOCKS = 40
WAIT = 60
FP8_SCALES = {"k_scale": 0.5, "v_scale": 0.25}  # powers of two, so that scaling rounds nothing


def seeded(name, shape, dtype):
    """Values in float32 that `dtype` holds exactly."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator).to(dtype).float()


def shard_of(values, position, ways):
    """Of `[rows, heads, ...]`, the heads at a position. With too few, neighbours share one."""
    heads = values.shape[1]
    first = position * heads // ways
    return values[:, first : first + max(1, heads // ways)]


def layers_of(spec, rank):
    """The names of a rank's layers. Every case splits them evenly among the stages."""
    count = spec.layers // spec.pp
    first = rank // spec.tp * count
    return spec.layer_names[first : first + count]


class Attention:
    def __init__(self, fields, rank, dtype):
        spec = altkv.CacheSpec(**fields)
        scales = FP8_SCALES if spec.dtype.startswith("fp8") else {}
        self.cache = altkv.PagedCache.allocate(spec, rank, num_blocks=BLOCKS, **scales)
        self.table = list(reversed(range(BLOCKS)))
        self._row_dtype = torch.float32 if scales else getattr(torch, spec.dtype)

        tokens = torch.arange(TOKENS - spec.window + 1 if spec.window else 0, TOKENS)
        tokens = tokens[tokens // spec.interleave % spec.dcp == rank % spec.dcp]
        local = tokens // (spec.interleave * spec.dcp) * spec.interleave + tokens % spec.interleave
        blocks = torch.tensor(self.table)[local // spec.block_size]
        self._slots = (blocks * spec.block_size + local % spec.block_size).tolist()

        def rows(name, width):
            if not width:
                return None
            values = seeded(name, (TOKENS, spec.kv_heads, width), dtype)[tokens]
            values = shard_of(values, rank % spec.tp // spec.dcp, spec.tp // spec.dcp)
            return values.to(self._row_dtype).contiguous()

        value_width = fields.get("v_head_dim", spec.head_dim)
        self._layers = [
            (rows(f"{name} K", spec.head_dim), rows(f"{name} V", value_width))
            for name in layers_of(spec, rank)
        ]

    def fill(self):
        for layer, (key, value) in enumerate(self._layers):
            altkv.write(self.cache, layer, key, value, self._slots)

    def held_and_expected(self):
        for layer, expected in enumerate(self._layers):
            held = altkv.read(self.cache, layer, self._slots, dtype=self._row_dtype)
            yield from (pair for pair in zip(held, expected, strict=True) if pair[1] is not None)


class State:
    def __init__(self, fields, rank):
        spec = altkv.StateSpec(**fields)
        self.cache = altkv.StateCache.allocate(spec, rank, num_blocks=BLOCKS)
        self.table = [3 + spec.tp]
        self._pairs = []

        def rows(name, shape, dtype):
            return shard_of(seeded(name, shape, dtype), rank % spec.tp, spec.tp).to(dtype)

        for name, (conv, ssm) in zip(layers_of(spec, rank), self.cache.tensors, strict=True):
            sections = [
                rows(f"{name} conv {number}", (spec.conv_rows, *sizes), conv.dtype).flatten(1)
                for number, sizes in enumerate(spec.conv_sections)
            ]
            by_row = conv if spec.conv_order == "ND" else conv.mT
            self._pairs.append((by_row[self.table[0]], torch.cat(sections, dim=1)))
            state = rows(f"{name} ssm", (1, spec.ssm_heads, spec.ssm_width), ssm.dtype)
            self._pairs.append((ssm[self.table[0]], state[0]))

    def fill(self):
        for held, expected in self._pairs:
            held.copy_(expected)

    def held_and_expected(self):
        return self._pairs


class Rank:
    def __init__(self, side, rank, dtype):
        self.groups = [
            State(fields, rank) if "ssm_heads" in fields else Attention(fields, rank, dtype)
            for fields in side
        ]
        if len(side) == 1:
            self.cache = self.groups[0].cache
            self.blocks = self.groups[0].table
        else:
            self.cache = altkv.MixedCache([group.cache for group in self.groups])
            self.blocks = [group.table for group in self.groups]


class AllRanks:
    """`dtype` is the narrower of the two sides' types, and `options` go to each endpoint."""

    def __init__(self):
        self._endpoints = contextlib.ExitStack()
        self._leases = []

    def location(self):
        return altkv.__file__

    def offer(self, side, dtype, options, ticket, digest):
        """Fill every rank's cache, offer it, and return the ranks' addresses."""
        addresses = []
        for rank in self._ranks(side, dtype):
            for group in rank.groups:
                group.fill()
            sender = self._endpoints.enter_context(altkv.Sender(rank.cache, **options))
            addresses.append(sender.address)
            self._leases.append(sender.offer(ticket, rank.blocks, TOKENS, digest=digest))
        return addresses

    def receive(self, side, dtype, options, ticket, digest, senders):
        """Return the bytes that every rank received, and how many values are then wrong."""
        ranks = self._ranks(side, dtype)
        futures = []
        for rank in ranks:
            receiver = self._endpoints.enter_context(altkv.Receiver(rank.cache, **options))
            tokens = range(TOKENS)
            futures.append(receiver.receive(ticket, senders, rank.blocks, tokens, digest=digest))
        nbytes = sum(future.result(WAIT) for future in futures)
        wrong = sum(
            int((held != expected).sum())
            for rank in ranks
            for group in rank.groups
            for held, expected in group.held_and_expected()
        )
        return nbytes, wrong

    def wait_until_released(self):
        for lease in self._leases:
            lease.result(WAIT)

    def close(self):
        self._leases.clear()
        self._endpoints.close()

    def _ranks(self, side, dtype):
        count = side[0].get("tp", 1) * side[0].get("pp", 1)
        return [Rank(side, rank, dtype) for rank in range(count)]


def serve(connection):
    ranks = AllRanks()
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = connection.recv()
            try:
                connection.send((getattr(ranks, method)(*arguments), None))
            except altkv.AltKVError as error:
                connection.send((str(error), error.cause))


if __name__ == "__main__":
    torch.set_num_threads(1)
    serve(Connection(int(sys.argv[1])))
