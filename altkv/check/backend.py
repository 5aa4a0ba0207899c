"""altkv's own backends under test, through the public operations."""

from typing import Any, Literal

import torch

from altkv.backends import kernels
from altkv.cache.mixed import MixedCache
from altkv.cache.paged import PagedCache
from altkv.cache.state import StateCache
from altkv.check.cases import StateCase
from altkv.check.memory import GuardedMemory
from altkv.check.oracle import DeviceInputs, Oracle, flat_bytes
from altkv.check.scope import Scope
from altkv.core.groups import StateSpec
from altkv.ops.api import reshard, write


class BackendSubject:
    """One of altkv's backends, as a `Subject`.

    Raises:
        AltKVError: If that backend cannot run on the device.
    """

    scope = Scope()

    def __init__(self, name: str, device: torch.device) -> None:
        kernels(name, device)
        if name == "pallas":
            from altkv.bridge.dlpack import jax_device

            jax_device(device)
        self._name = name

    def run(self, oracle: Oracle, inputs: DeviceInputs) -> None:
        case = oracle.case
        target = _RankCaches(oracle, inputs, "target")
        source = _RankCaches(oracle, inputs, "source") if case.source else None
        operation: Any
        arguments: tuple[Any, ...]
        if source:
            operation = reshard
            arguments = (*source.arguments(), *target.arguments(), case.request_tokens)
        else:
            operation = write
            arguments = (target.groups[0], case.layer, inputs.key, inputs.value, inputs.slots)

        if case.jax and self._name == "pallas" and not oracle.others:
            target.groups[0].buffer.copy_(flat_bytes(_run_in_jax(operation, arguments)))
        else:
            operation(*arguments, backend=self._name)
        target.copy_back()
        if source:
            source.copy_back()


class _RankCaches:
    """One side's caches. They are allocated by altkv where they are dense, and else adopted.

    Attributes:
        groups: A cache for the case itself, one for each of its other groups, and one for state.
    """

    def __init__(
        self, oracle: Oracle, inputs: DeviceInputs, side: Literal["source", "target"]
    ) -> None:
        self._side = side
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        memories: list[GuardedMemory] = [getattr(each, side) for each in (oracle, *oracle.others)]
        images: list[torch.Tensor] = [getattr(each, side) for each in (inputs, *inputs.others)]
        paged = 1 + len(oracle.case.groups)
        self.groups: list[Any] = [
            self._paged(f"{number}.", memories[number], images[number]) for number in range(paged)
        ]
        self._tables = [memory.table for memory in memories[:paged]]
        if oracle.case.state:  # whose sections all have one table, and use its first block
            self.groups.append(self._state(oracle.case.state, memories[paged:], images[paged:]))
            self._tables.append(memories[paged].table[:1])

    def arguments(self) -> tuple[Any, Any]:
        """Return the cache and its block tables. The source lists its groups in the other order."""
        if len(self.groups) == 1:
            return self.groups[0], self._tables[0]
        step = -1 if self._side == "source" else 1
        return MixedCache(self.groups[::step]), self._tables[::step]

    def copy_back(self) -> None:
        """Show in the images what has happened to the memory that altkv allocated."""
        for in_image, allocated in self._copies:
            in_image.copy_(allocated)

    def _stand_in(self, in_image: torch.Tensor, allocated: torch.Tensor) -> None:
        self._copies.append((in_image, allocated.copy_(in_image)))

    def _paged(self, prefix: str, memory: GuardedMemory, image: torch.Tensor) -> PagedCache:
        case, wanted = memory.case, memory.cache
        spec, rank = case.spec(wanted, prefix), wanted.engine_rank
        scales: Any = dict(zip(("k_scale", "v_scale"), memory.scales, strict=False))
        gaps = wanted.padding or wanted.entry_padding or wanted.offset or wanted.far
        if gaps or len(set(case.widths)) > 1:
            tensors, axes = memory.engine_tensors(image)
            return PagedCache.adopt(spec, tensors, axes=axes, rank=rank, **scales)
        pages = memory.pages(image)
        cache = PagedCache.allocate(
            spec, rank, num_blocks=wanted.blocks, device=pages.device, **scales
        )
        self._stand_in(pages, cache.buffer.view(pages.dtype).view_as(pages))
        return cache

    def _state(
        self, state: StateCase, memories: list[GuardedMemory], images: list[torch.Tensor]
    ) -> StateCache:
        """`memories` and `images` are each conv section's, and then the SSM state's."""
        wanted = memories[0].cache
        order = state.orders[self._side == "target"]
        spec = StateSpec(
            layers=memories[0].case.layers,
            conv_sections=state.conv,
            conv_rows=state.rows if state.conv else 0,
            conv_order=order,
            conv_dtype=memories[0].dtype_name,
            ssm_heads=state.heads,
            ssm_width=state.width if state.heads else 0,
            ssm_dtype=memories[-1].dtype_name,
            tp=wanted.tp,
            pp=len(wanted.stages) or 1,
            stages=wanted.stages or None,
        )
        cache = StateCache.allocate(
            spec, wanted.engine_rank, num_blocks=wanted.blocks, device=images[0].device
        )
        arranged = [memory.arrange(image) for memory, image in zip(memories, images, strict=True)]
        for layer, tensors in enumerate(cache.tensors):
            # Each is [block, row, head, channel], and the conv sections lie side by side.
            sections = [section[layer, 0] for section in arranged]
            if state.heads:
                ssm_section = sections.pop()
                self._stand_in(ssm_section[:, 0], tensors[-1].view(ssm_section.dtype))
            if state.conv:
                axes = (order.index(axis) + 1 for axis in "ND")
                rows = tensors[0].view(sections[0].dtype).permute(0, *axes)
                pieces = rows.split([section[0, 0].numel() for section in sections], dim=2)
                for section, piece in zip(sections, pieces, strict=True):
                    self._stand_in(section, piece.unflatten(2, section.shape[2:]))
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
