"""Engines with any kind of cache, and what each of their bytes should be, a token at a time."""

import contextlib
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import torch

import altkv
import oracle
from altkv.cache.paged import torch_dtype
from altkv.core.groups import groups_of, sections_of
from altkv.harness.ranks.pattern import paged_layers, state_layers
from pairs import WAIT

FLOATS = ["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
LAYOUTS = ["HND", "NHD", "BLNHC", "BHLNC", "LKHBND", "KLBHDN", "rocm", "rocm-shuffle", "tpu"]


def owned(spec, rank, count):
    return [t for t in range(count) if t // spec.interleave % spec.dcp == rank % spec.dcp]


def heads_of(spec, rank):
    shards = spec.tp // spec.dcp
    dealt = [head for head in range(spec.kv_heads) for _ in range(max(1, shards // spec.kv_heads))]
    each = len(dealt) // shards
    return dealt[rank % spec.tp // spec.dcp * each :][:each]


def first_live(spec, count):
    """The last token at which every rank starts a block, and that the next token still sees."""
    if not spec.window:
        return 0

    def starts_blocks(t):
        counts = {len(owned(spec, rank, t)) for rank in range(spec.dcp)}
        return (
            len(counts) == 1
            and counts.pop() % spec.block_size == 0
            and (spec.dcp == 1 or t % (spec.interleave * spec.dcp) == 0)
        )

    return max(filter(starts_blocks, range(max(0, count + 1 - spec.window) + 1)))


class Engine:
    """Every rank's cache, full of a sentinel, with a shuffled table for each group."""

    def __init__(self, spec, count, *, seed, device="cpu", scales=None):
        self.spec, self.count, self.device, draw = spec, count, device, random.Random(seed)
        self.section = {name: s for s in sections_of(spec) for name in s.spec.names}
        self.scales = {
            name: [draw.choice([0.5, 1, 7]) if s.spec.scaled else 1 for _ in s.spec.widths]
            for name, s in self.section.items()
        } | (scales or {})
        self.tables, pools = [], []
        for group in groups_of(spec):
            state = isinstance(group, altkv.StateSpec)
            needed = 1 if state else -(-len(owned(group, 0, count)) // group.block_size)
            pools.append(needed + draw.randint(1, 3))
            self.tables.append(draw.sample(range(pools[-1]), needed))
        mixed = isinstance(spec, altkv.MixedSpec)
        self.blocks, self.caches = self.tables if mixed else self.tables[0], []
        for rank in range(spec.ranks):
            groups = [self._blank(*pair, rank) for pair in zip(groups_of(spec), pools, strict=True)]
            self.caches.append(altkv.MixedCache(groups) if mixed else groups[0])

    def _blank(self, group, pool, rank):
        if not sections_of(group)[0].spec.stage_layers(rank):
            return group
        if isinstance(group, altkv.StateSpec):
            state = altkv.StateCache.allocate(group, rank, num_blocks=pool, device=self.device)
            for tensor in (tensor for pair in state.tensors for tensor in pair):
                tensor.view(torch.uint8).fill_(oracle.SENTINEL)
            return state
        columns = zip(*(self.scales[name] for name in group.names), strict=True)
        scales = dict(zip(("k_scale", "v_scale"), columns, strict=False))
        return oracle.blank(group, rank, pool, self.device, **scales)

    def rows(self, name):
        section = self.section[name]
        return section.spec.block_size if section.state else self.count

    def slots(self, name):
        size, table = self.section[name].spec.block_size, self.tables[self.section[name].group]
        return [block * size + offset for block in table for offset in range(size)]

    def values(self, name):
        """For each part, `[token, head of the model, channel]`."""
        spec = self.section[name].spec
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        shapes = [(self.rows(name), spec.kv_heads, width) for width in spec.widths]
        if spec.dtype not in FLOATS:
            return [torch.randint(256, shape, generator=generator).byte() for shape in shapes]
        kind = torch_dtype(spec.dtype)
        return [(50 * torch.randn(shape, generator=generator)).to(kind) for shape in shapes]

    def fill(self):
        """As after a prefill. Blocks that have left a window keep the sentinel."""
        for rank, cache in enumerate(self.caches):
            for part in cache.held_sections.values():
                for layer, name in enumerate(part.holding.layers):
                    tokens = owned(part.spec, rank, self.rows(name))
                    skip = sum(t < first_live(part.spec, self.count) for t in tokens)
                    rows = [
                        v[tokens[skip:]][:, heads_of(part.spec, rank)] for v in self.values(name)
                    ]
                    key, value, *_ = *(row.to(self.device) for row in rows), None
                    slots = self.slots(name)[skip : len(tokens)]
                    altkv.write(part, layer, key, value, slots, backend="torch")
        return self

    def contents(self):
        """`(rank, layer)` to each part's `[slot, head, channel]` bits, padding included."""
        found = {}
        for rank, cache in enumerate(self.caches):
            for group in getattr(cache, "groups", [cache]):
                if isinstance(group, altkv.StateCache):
                    parts = [
                        (s, state_layers(group, n)) for n, s in enumerate(group.spec.section_specs)
                    ]
                else:
                    parts = [(group.spec, paged_layers(group))] if hasattr(group, "spec") else []
                for spec, layers in parts:
                    for name, bits in zip(spec.holding(rank).layers, layers, strict=True):
                        found[rank, name] = [part.cpu().clone() for part in bits]
        return found

    def expected(self, src, start=0, *, cleared=True):
        """What `contents` should be once tokens from `start` have come from `src`."""
        found = self.contents()
        for (rank, name), parts in found.items():
            section, slots = self.section[name], self.slots(name)
            spec, heads = section.spec, heads_of(section.spec, rank)
            tokens, since = owned(spec, rank, self.rows(name)), 0 if section.state else start
            live = max(since, first_live(spec, self.count))
            for part, bits in enumerate(parts):
                real = bits[:, : len(heads), : spec.widths[part]]
                if name not in src.section:
                    continue
                if cleared:
                    real[slots[len(tokens) :]] = 0
                values = oracle.bits(self._converted(src, name, part))
                first = max(live, first_live(src.section[name].spec, self.count))
                for slot, token in zip(slots, tokens, strict=False):
                    if token >= first:
                        real[slot] = values[token, heads]
                    elif token >= live and cleared:
                        real[slot] = 0
        return found

    def _converted(self, src, name, part):
        values, kind = src.values(name)[part], torch_dtype(self.section[name].spec.dtype)
        scales = src.scales[name][part], self.scales[name][part]
        if values.dtype == kind and scales[0] == scales[1]:
            return values
        real = values.float() * scales[0] / torch.tensor([scales[1]])
        return real.clamp(-torch.finfo(kind).max, torch.finfo(kind).max).to(kind)

    def assert_holds(self, expected):
        for place, parts in self.contents().items():
            for part, bits in enumerate(parts):
                assert torch.equal(bits, expected[place][part]), (place, part)


@contextlib.contextmanager
def connected(src, dst, **options):
    """Senders and receivers for two lists of caches."""
    options = {"model": "m", "staging_bytes": 1 << 17} | options
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        senders = pool.map(lambda cache: altkv.Sender(cache, **options), src)
        receivers = pool.map(lambda cache: altkv.Receiver(cache, **options), dst)
        yield list(map(stack.enter_context, senders)), list(map(stack.enter_context, receivers))


def move(src, src_blocks, dst, dst_blocks, tokens, *, offered=None, **options):
    """One request over NIXL. Returns each receiver's bytes, once every lease has been released."""
    with connected(src, dst, **options) as (senders, receivers):
        leases = [sender.offer("t", src_blocks, offered or tokens.stop) for sender in senders]
        addresses = [sender.address for sender in senders]
        futures = [receiver.receive("t", addresses, dst_blocks, tokens) for receiver in receivers]
        received = [future.result(WAIT) for future in futures]
        assert [lease.result(WAIT) for lease in leases] == [None] * len(leases)
    return received


def check_move(src, dst, start=0, **options):
    """Move between two `Engine`s, and check every byte against the oracle and the plan's total."""
    expected, tokens = dst.expected(src.fill(), start), range(start, src.count)
    received = move(src.caches, src.blocks, dst.caches, dst.blocks, tokens, **options)
    dst.assert_holds(expected)
    assert sum(received) == altkv.plan_transfer(src.spec, dst.spec, tokens).nbytes
    return received


def draw_specs(seed):
    """Two engines for one model, drawn from every feature at once."""
    draw = random.Random(seed)

    def kind():
        if draw.random() < 0.25:
            groups = draw.choice([1, 2])
            sections = [(4, draw.choice([2, 8])), (groups, 4), (groups, 4)]
            return {"conv_sections": sections, "conv_rows": 3, "ssm_heads": 4, "ssm_width": 24}
        value = draw.choice([None, None, 32, 0])
        return {
            "kv_heads": draw.choice([1, 2, 4]) if value != 0 else 1,
            "head_dim": 16,
            "v_head_dim": value,
            "window": draw.choice([None, None, 3, 20]),
            "dtype": draw.choice([None] * 5 + ["int8_per_token_head"]),
        }

    kinds = [kind() for _ in range(draw.randint(1, 3))]
    layers = [draw.randrange(len(kinds)) for _ in range(draw.randint(2, 4))]

    def side(drafts):
        tp, pp = draw.choice([1, 2, 4]), draw.choice([1, 1, 2])
        cut = draw.randrange(1, len(layers)) if pp == 2 else len(layers)
        dcp = {"dcp": draw.choice([n for n in (1, 2, 4) if n <= tp])}
        dcp["interleave"] = draw.choice([1, 3, 4, 16])
        members = {}
        for number, which in enumerate(layers):  # like layers may yet be in different groups
            members.setdefault((which, draw.randrange(2)), []).append(number)
        groups = []
        for (which, _), numbers in members.items():
            names, fields = [str(n) for n in numbers], kinds[which] | {"tp": tp, "pp": pp}
            if drafts and not groups and "kv_heads" in fields:
                names.append("draft")
                fields["draft_layers"] = ["draft"]
            early = sum(n < cut for n in numbers)
            fields |= {"layers": len(names), "layer_names": names}
            fields["stages"] = [early, len(names) - early] if pp == 2 else None
            if "kv_heads" not in fields:
                dtypes = {name: draw.choice(FLOATS[:3]) for name in ("conv_dtype", "ssm_dtype")}
                order = draw.choice(["ND", "DN"])
                groups.append(altkv.StateSpec(**fields, **dtypes, conv_order=order))
                continue
            layout = draw.choice(LAYOUTS[:6] if fields["dtype"] else LAYOUTS)
            kernel_block = 16 if layout == "rocm-shuffle" else draw.choice([2, 3, 8])
            fields |= {"dtype": fields["dtype"] or draw.choice(FLOATS), "layout": layout}
            fields |= {
                "kernel_block": kernel_block,
                "block_size": kernel_block * draw.randint(1, 3),
            }
            groups.append(altkv.CacheSpec(**fields, **dcp))
        return altkv.MixedSpec(groups)

    count = draw.randint(1, 70)
    return side(False), side(draw.random() < 0.3), range(draw.choice([0, count // 2]), count)
