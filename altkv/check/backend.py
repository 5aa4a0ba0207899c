"""altkv's own backends under test, through the public operations."""

from typing import Any

import torch

from altkv.backends import kernels
from altkv.cache.mixed import MixedCache
from altkv.cache.paged import PagedCache
from altkv.cache.state import StateCache
from altkv.check.cases import Case, Scope
from altkv.check.memory import GuardedMemory
from altkv.check.oracle import Oracle
from altkv.check.subjects import DeviceInputs, flat_bytes
from altkv.core.groups import StateSpec
from altkv.ops.api import reshard, write


class BackendSubject:
    scope = Scope()

    def __init__(self, name: str, device: torch.device) -> None:
        kernels(name, device)
        if name == "pallas":
            from altkv.bridge.dlpack import jax_device

            jax_device(device)
        self._name = name

    def run(self, oracle: Oracle, inputs: DeviceInputs) -> None:
        case, target = oracle.case, _RankCaches(oracle, inputs, "target")
        if case.source:
            source = _RankCaches(oracle, inputs, "source")
            given: Any = (*source.arguments(), *target.arguments(), range(*case.tokens))
            operation: Any = reshard
        else:
            cache = target.groups[0]
            operation, given = write, (cache, case.layer, inputs.key, inputs.value, inputs.slots)

        if case.jax and self._name == "pallas" and not oracle.others:
            target.groups[0].buffer.copy_(flat_bytes(_run_in_jax(operation, given)))
        else:
            operation(*given, backend=self._name)
        target.copy_back()
        if case.source:
            source.copy_back()


class _RankCaches:
    """One side's caches. They are allocated by altkv where a pool is dense, and else adopted."""

    def __init__(self, oracle: Oracle, inputs: DeviceInputs, side: str) -> None:
        self._side, self._copies = side, list[tuple[torch.Tensor, torch.Tensor]]()
        oracles = [oracle, *oracle.others]
        pools = [
            (getattr(one, side), getattr(placed, side))
            for one, placed in zip(oracles, [inputs, *inputs.others], strict=True)
        ]
        count = 1 + len(oracle.case.groups)
        self.groups: list[Any] = [self._paged(f"{n}.", *pools[n]) for n in range(count)]
        self._tables = [arena.table for arena, _ in pools[:count]]
        if oracle.case.state:  # whose sections all have one table, and use its first block
            self.groups.append(self._state(oracle.case, pools[count:]))
            self._tables.append(pools[count][0].table[:1])

    def arguments(self) -> tuple[Any, Any]:
        """The cache and its block tables. The source lists its groups in the other order."""
        if len(self.groups) == 1:
            return self.groups[0], self._tables[0]
        step = -1 if self._side == "source" else 1
        return MixedCache(self.groups[::step]), self._tables[::step]

    def copy_back(self) -> None:
        for watched, own in self._copies:
            watched.copy_(own)

    def _use(self, watched: torch.Tensor, own: torch.Tensor) -> None:
        self._copies.append((watched, own.copy_(watched)))

    def _paged(self, prefix: str, arena: GuardedMemory, image: torch.Tensor) -> PagedCache:
        case, pool = arena.case, arena.pool
        spec, rank = case.spec(pool, prefix), pool.engine_rank
        scales: Any = dict(zip(("k_scale", "v_scale"), arena.scales, strict=False))
        if pool.padding or pool.offset or pool.far or len(set(case.widths)) > 1:
            tensors, axes = arena.engine_tensors(image)
            return PagedCache.adopt(spec, tensors, axes=axes, rank=rank, **scales)
        pages = arena.pages(image)
        cache = PagedCache.allocate(
            spec, rank, num_blocks=pool.blocks, device=pages.device, **scales
        )
        self._use(pages, cache.buffer.view(pages.dtype).view_as(pages))
        return cache

    def _state(self, case: Case, pools: list[tuple[GuardedMemory, torch.Tensor]]) -> StateCache:
        assert case.state is not None
        state, first = case.state, pools[0][0]
        pool, order = first.pool, state.orders[self._side == "target"]
        spec = StateSpec(
            layers=case.layers,
            conv_sections=state.conv,
            conv_rows=state.rows,
            conv_order=order,
            conv_dtype=first.dtype_name,
            ssm_heads=state.heads,
            ssm_width=state.width,
            ssm_dtype=pools[-1][0].dtype_name,
            tp=pool.tp,
            pp=len(pool.stages) or 1,
            stages=pool.stages or None,
        )
        device = pools[0][1].device
        cache = StateCache.allocate(spec, pool.engine_rank, num_blocks=pool.blocks, device=device)
        for layer, (conv, ssm) in enumerate(cache.tensors):
            # Each is [block, row, head, channel], and the conv sections lie side by side.
            *sections, last = (arena.arrange(image)[layer, 0] for arena, image in pools)
            rows = conv.view(sections[0].dtype).permute(0, *(order.index(a) + 1 for a in "ND"))
            pieces = rows.split([section[0, 0].numel() for section in sections], dim=2)
            for section, piece in zip(sections, pieces, strict=True):
                self._use(section, piece.unflatten(2, section.shape[2:]))
            self._use(last[:, 0], ssm.view(last.dtype))
        return cache


def _run_in_jax(operation: Any, arguments: tuple[Any, ...]) -> torch.Tensor:
    """Run on JAX's views of the same caches, and return the memory of the new one."""
    from altkv.bridge import dlpack
    from altkv.cache.jax import JaxCache

    def converted(argument: Any) -> Any:
        if isinstance(argument, PagedCache):
            return JaxCache.from_torch(argument)
        if isinstance(argument, torch.Tensor):
            return dlpack.array_of(argument) if argument.dim() > 1 else argument.cpu()
        return argument

    return dlpack.to_torch(operation(*map(converted, arguments)).arrays[0])
