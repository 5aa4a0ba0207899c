"""The framework that holds a rank's cache: torch, or with `backend=pallas`, JAX."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from altkv.backends import require_jax
from altkv.cache.mixed import MixedCache
from altkv.cache.paged import PagedCache
from altkv.cache.state import StateCache
from altkv.core.groups import AnySpec, MixedSpec, StateSpec, groups_of, has_layers, sections_of
from altkv.core.spec import CacheSpec
from altkv.harness.ranks.pattern import SENTINEL, paged_layers, scale_of, state_layers
from altkv.ops.api import write
from altkv.transfer.endpoint import Endpoint

T = TypeVar("T")


class TorchHolder:
    """One rank's cache in torch's memory, with the scales that `Pattern` expects.

    Args:
        spec: The cache of the rank's side.
        rank: The rank within that side.
        pool_blocks: How many blocks to allocate for each group.
        device: Where to allocate them.
        backend: The kernels that `write` uses, or None for the device's.
    """

    def __init__(
        self,
        spec: AnySpec,
        rank: int,
        pool_blocks: Sequence[int],
        device: torch.device,
        backend: str | None,
    ) -> None:
        self._spec = spec
        self._rank = rank
        self._device = device
        self._backend = backend
        group_specs = groups_of(spec)
        groups = [
            self._allocate(group, num_blocks) if has_layers(group, rank) else group
            for group, num_blocks in zip(group_specs, pool_blocks, strict=True)
        ]
        self.cache: Any = groups[0]
        if isinstance(spec, MixedSpec):
            self.cache = self._join(groups)

    def layers(self) -> Iterator[tuple[int, str, list[torch.Tensor]]]:
        """Yield each layer's section, its name, and its parts as `[slot, head, channel]` bits."""
        first_section = 0
        for group_spec, group in zip(groups_of(self._spec), self._torch_groups(), strict=True):
            sections = sections_of(group_spec)
            if has_layers(group_spec, self._rank):
                for index, section in enumerate(sections):
                    contents = state_layers(group, index) if section.state else paged_layers(group)
                    names = section.spec.holding(self._rank).layers
                    for name, parts in zip(names, contents, strict=True):
                        yield first_section + index, name, parts
            first_section += len(sections)

    def wipe(self) -> None:
        """Queue the filling of every byte with `SENTINEL`."""
        for group in self._torch_groups():
            if isinstance(group, PagedCache):
                group.buffer.fill_(SENTINEL)
            elif isinstance(group, StateCache):
                for state in itertools.chain.from_iterable(group.tensors):
                    state.view(torch.uint8).fill_(SENTINEL)

    def write(
        self, section: int, layer: int, parts: list[torch.Tensor], slots: torch.Tensor
    ) -> None:
        """Queue the writing of one layer's `[token, head, channel]` parts into `slots`."""
        cache = self.cache.held_sections[section]
        key, value = _rows(cache.spec, parts)
        write(cache, layer, key, value, slots.to(self._device), backend=self._backend)

    def wait(self, endpoint: Endpoint, future: Future[T]) -> T:
        """Return the result of one of the endpoint's futures."""
        return future.result()

    def _torch_groups(self) -> Any:
        """Return each group's cache over torch's memory, or its spec if it has no layer here."""
        cache = self._in_torch()
        return cache.groups if isinstance(cache, MixedCache) else [cache]

    def _in_torch(self) -> Any:
        return self.cache

    def _join(self, groups: Sequence[Any]) -> Any:
        return MixedCache(groups, rank=self._rank, device=self._device)

    def _allocate(self, spec: CacheSpec | StateSpec, num_blocks: int) -> Any:
        if isinstance(spec, StateSpec):
            return StateCache.allocate(spec, self._rank, num_blocks=num_blocks, device=self._device)
        return PagedCache.allocate(
            spec, self._rank, num_blocks=num_blocks, device=self._device, **_scales(spec)
        )


class JaxHolder(TorchHolder):
    """The same in JAX's arrays, which each change replaces. `wait` runs the transfer's kernels."""

    def wipe(self) -> None:
        import jax

        def fill(array: Any) -> Any:
            sentinel = torch.full((4,), SENTINEL, dtype=torch.uint8).numpy().view(array.dtype)[0]
            return jax.numpy.full_like(array, sentinel)

        self.cache = jax.block_until_ready(jax.tree.map(fill, self.cache))

    def write(
        self, section: int, layer: int, parts: list[torch.Tensor], slots: torch.Tensor
    ) -> None:
        from altkv.bridge.dlpack import array_of
        from altkv.cache.jax import section_as_cache

        held = section_as_cache(self.cache, section)
        key, value = _rows(held.spec, parts)
        value_array = None if value is None else array_of(value)
        held = write(held, layer, array_of(key), value_array, slots)
        self.cache = self.cache.with_arrays(held.arrays)

    def wait(self, endpoint: Endpoint, future: Future[T]) -> T:
        self.cache = endpoint.serve(self.cache, until=future)
        return future.result()

    def _in_torch(self) -> Any:
        return self.cache.to_torch()

    def _join(self, groups: Sequence[Any]) -> Any:
        require_jax()
        from altkv.cache.jax_mixed import JaxMixedCache

        return JaxMixedCache(groups, rank=self._rank)

    def _allocate(self, spec: Any, num_blocks: int) -> Any:
        require_jax()
        from altkv.bridge.dlpack import jax_device
        from altkv.cache.jax import JaxCache
        from altkv.cache.jax_state import JaxStateCache

        device = jax_device(self._device)
        if isinstance(spec, StateSpec):
            return JaxStateCache.allocate(spec, self._rank, num_blocks=num_blocks, device=device)
        return JaxCache.allocate(
            spec, self._rank, num_blocks=num_blocks, device=device, **_scales(spec)
        )


def _rows(spec: CacheSpec, parts: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The keys and any values, as `write` takes them: each with its planes side by side."""
    planes = len(parts) // len(spec.channels)
    if planes > 1:
        parts = [torch.cat(parts[i : i + planes], -1) for i in range(0, len(parts), planes)]
    return parts[0], parts[1] if len(parts) > 1 else None


def _scales(spec: CacheSpec) -> dict[str, Any]:
    return {
        name: [scale_of(spec, layer, part) for layer in spec.names]
        for part, name in enumerate(("k_scale", "v_scale"))
    }
