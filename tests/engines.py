"""Engines with any kind of cache, and what each of their bytes should be, a token at a time."""

import contextlib
import math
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
    """Of the first `count` tokens, those that DCP deals to `rank`."""
    return [t for t in range(count) if t // spec.interleave % spec.dcp == rank % spec.dcp]


def heads_of(spec, rank):
    """The heads of `rank`, found by listing every replica and dealing them out."""
    shards = spec.tp // spec.dcp
    dealt = [head for head in range(spec.kv_heads) for _ in range(max(1, shards // spec.kv_heads))]
    each = len(dealt) // shards
    return dealt[rank % spec.tp // spec.dcp * each :][:each]


def first_live(spec, count):
    """The last token at which every rank starts a block, and that the next token still sees."""
    if not (spec.window or spec.attention_chunk):
        return 0
    if spec.window:
        seen = max(0, count + 1 - spec.window)
    else:
        seen = min(
            t
            for t in range(count + 1)
            if t // spec.attention_chunk == count // spec.attention_chunk
        )

    def starts_blocks(t):
        counts = {len(owned(spec, rank, t)) for rank in range(spec.dcp)}
        return (
            len(counts) == 1
            and counts.pop() % spec.block_size == 0
            and (spec.dcp == 1 or t % (spec.interleave * spec.dcp) == 0)
        )

    return max(filter(starts_blocks, range(seen + 1)))


class Engine:
    """Every rank's cache, full of a sentinel, with a shuffled table for each group.

    Attributes:
        count: The tokens in its one request.
        section, scales: By the name of a layer.
        tables: A block table for each group.
        blocks: Those tables as altkv takes them: for a plain spec, the only one.
        caches: By rank.
    """

    def __init__(self, spec, count, *, seed, device="cpu", scales=None):
        draw = random.Random(seed)
        self.spec = spec
        self.count = count
        self.device = device
        self.section = {name: s for s in sections_of(spec) for name in s.spec.names}
        self.scales = {
            name: [
                draw.choice([0.5, 1, 7]) if s.spec.dtype in FLOATS[3:] else 1 for _ in s.spec.widths
            ]
            for name, s in self.section.items()
        } | (scales or {})
        self.tables = []
        pools = []
        for group in groups_of(spec):
            state = isinstance(group, altkv.StateSpec)
            slots = 0 if state else len(owned(group, 0, math.ceil(count / group.tokens_per_slot)))
            needed = 1 if state else math.ceil(slots / group.block_size)
            pools.append(needed + draw.randint(1, 3))
            self.tables.append(draw.sample(range(pools[-1]), needed))
        mixed = isinstance(spec, altkv.MixedSpec)
        self.blocks = self.tables if mixed else self.tables[0]
        self.caches = []
        for rank in range(spec.ranks):
            groups = [self._blank(*pair, rank) for pair in zip(groups_of(spec), pools, strict=True)]
            self.caches.append(
                altkv.MixedCache(groups, rank=rank, device=device) if mixed else groups[0]
            )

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
        """How many tokens a layer has, or for state, rows."""
        section = self.section[name]
        return (
            section.spec.block_size if section.state else self.count // section.spec.tokens_per_slot
        )

    def slots(self, name):
        """Every slot of the request's blocks in a layer."""
        section = self.section[name]
        size = section.spec.block_size
        return [block * size + at for block in self.tables[section.group] for at in range(size)]

    def values(self, name):
        """For each part, `[token, head of the model, channel]`."""
        spec = self.section[name].spec
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        shapes = [(self.rows(name), spec.kv_heads, width) for width in spec.widths]
        if spec.dtype not in FLOATS:
            return [torch.randint(256, shape, generator=generator).byte() for shape in shapes]
        dtype = torch_dtype(spec.dtype)
        return [(50 * torch.randn(shape, generator=generator)).to(dtype) for shape in shapes]

    def fill(self):
        """As after a prefill. Blocks that have left a window keep the sentinel."""
        for rank, cache in enumerate(self.caches):
            for held in cache.held_sections.values():
                heads = heads_of(held.spec, rank)
                first = first_live(held.spec, self.count)
                for layer, name in enumerate(held.holding.layers):
                    tokens = owned(held.spec, rank, self.rows(name))
                    dropped = sum(token < first for token in tokens)
                    parts = [
                        part[tokens[dropped:]][:, heads].to(self.device)
                        for part in self.values(name)
                    ]
                    planes = len(parts) // len(held.spec.channels)
                    parts = [
                        torch.cat(parts[n : n + planes], 2) for n in range(0, len(parts), planes)
                    ]
                    value = parts[1] if len(parts) > 1 else None
                    slots = self.slots(name)[dropped : len(tokens)]
                    altkv.write(held, layer, parts[0], value, slots, backend="torch")
        return self

    def contents(self):
        """`(rank, layer)` to each part's `[slot, head, channel]` bits, padding included."""
        contents = {}
        for rank, cache in enumerate(self.caches):
            for group in getattr(cache, "groups", [cache]):
                for spec, layers in _layers_by_section(group):
                    for name, parts in zip(spec.holding(rank).layers, layers, strict=True):
                        contents[rank, name] = [part.cpu().clone() for part in parts]
        return contents

    def expected(self, src, start=0, *, cleared=True):
        """What `contents` should be once tokens from `start` have come from `src`.

        With `cleared`, as after a transfer, the request's slots that nothing filled are zero.
        """
        contents = self.contents()
        for (rank, name), parts in contents.items():
            section = self.section[name]
            spec = section.spec
            slots = self.slots(name)
            heads = heads_of(spec, rank)
            tokens = owned(spec, rank, self.rows(name))
            first_asked = 0 if section.state else start // spec.tokens_per_slot
            first_needed = max(first_asked, first_live(spec, self.count))
            first_sent = math.inf  # of a draft layer that only this engine has
            if name in src.section:
                first_sent = max(first_needed, first_live(src.section[name].spec, self.count))
            for part, bits in enumerate(parts):
                unpadded = bits[:, : len(heads), : spec.widths[part]]
                if cleared:
                    unpadded[slots[len(tokens) :]] = 0
                if name in src.section:
                    values = oracle.bits(self._converted(src, name, part))
                for slot, token in zip(slots, tokens, strict=False):
                    if token >= first_sent:
                        unpadded[slot] = values[token, heads]
                    elif token >= first_needed and cleared:
                        unpadded[slot] = 0
        return contents

    def _converted(self, src, name, part):
        values = src.values(name)[part]
        dtype = torch_dtype(self.section[name].spec.dtype)
        src_scale = src.scales[name][part]
        dst_scale = self.scales[name][part]
        if values.dtype == dtype and src_scale == dst_scale:
            return values
        real = values.float() * src_scale / torch.tensor([dst_scale])
        return real.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)

    def assert_holds(self, expected):
        for rank_and_layer, parts in self.contents().items():
            for part, bits in enumerate(parts):
                assert torch.equal(bits, expected[rank_and_layer][part]), (rank_and_layer, part)


def _layers_by_section(group):
    """A spec and its layers' bits for each section. A group that is only a spec has none."""
    if isinstance(group, altkv.StateCache):
        specs = group.spec.section_specs
        return [(spec, state_layers(group, index)) for index, spec in enumerate(specs)]
    return [(group.spec, paged_layers(group))] if isinstance(group, altkv.PagedCache) else []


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
