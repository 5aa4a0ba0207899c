"""An offer that is made a part at a time, while its request is still being computed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from altkv.cache.base import SectionedCache
from altkv.cache.tables import Blocks, Table, Tables
from altkv.core.groups import MixedSpec, StateSpec, groups_of
from altkv.core.validate import as_tuple, check_int, suggest
from altkv.errors import AltKVError


class LayerIndex:
    """Finds, for a layer as a caller names it, the layers of sections that one rank holds of it."""

    def __init__(self, cache: SectionedCache) -> None:
        self.section_of: dict[str, int] = {}  # for each layer that is held
        self._by_name: dict[str, list[str]] = {}
        groups = groups_of(cache.spec)
        for number, section in enumerate(cache.sections):
            held = set(section.spec.holding(cache.rank).layers)
            is_state = isinstance(groups[section.group], StateSpec)
            for name in section.spec.names:
                # A layer of state has a section for each part: "7:conv0", "7:ssm".
                parts = self._by_name.setdefault(name.rpartition(":")[0] if is_state else name, [])
                if name in held:
                    parts.append(name)
                    self.section_of[name] = number
        self._mixed = isinstance(cache.spec, MixedSpec)
        self._by_index = [parts for parts in self._by_name.values() if parts]

    def find(self, layers: Iterable[int | str] | None) -> list[str]:
        """Return the held layers that `layers` stands for, as `Stream.publish` takes it."""
        if layers is None:
            return list(self.section_of)
        return [name for layer in as_tuple("layers", layers) for name in self._find_one(layer)]

    def _find_one(self, layer: int | str) -> list[str]:
        if not isinstance(layer, str):
            if not self._mixed:
                return self._by_index[check_int("a layer", layer, 0, len(self._by_index) - 1)]
            layer = str(check_int("a layer", layer, 0, 1 << 30))
        if layer not in self._by_name:
            hint = suggest(layer, self._by_name)
            raise AltKVError(f"the cache has no layer named {layer!r:.80}{hint}")
        return self._by_name[layer]


class Stream(ABC):
    """A request that a `Sender` serves as it is computed. `Sender.begin` makes one.

    Use it from one thread at a time. It lives until all of it is published or it is aborted, so
    one of those must happen. Only after the last `publish` can its lease run out.

    Attributes:
        lease: The future that `Sender.offer` would return. Leave published blocks alone until it
            is done.
    """

    lease: Future[None]

    @abstractmethod
    def publish(self, blocks: Blocks, stop: int, layers: Iterable[int | str] | None = None) -> None:
        """Say that the tokens below `stop` are final, once the GPU work queued so far is done.

        They then leave for any receiver that waits, whatever else is still to come. Recurrent
        state counts only when `stop` is the request's end. After the lease has ended, as when the
        receiver gave up, publishing has no effect.

        Args:
            blocks: The block table so far, from token 0, or for a `MixedCache` each group's.
            stop: At most the request's `num_tokens`.
            layers: The layers that this is true of, or None for all. Names of layers in other
                pipeline stages are passed over. An index counts this rank's layers, as in `write`,
                except that in a `MixedCache` the number 7 means the layer named "7".

        Raises:
            AltKVError: An argument is wrong, `blocks` moves tokens that were published, the fp8
                scales have changed since `begin`, or the sender has stopped. Nothing is published.
        """

    @abstractmethod
    def announce_end(self) -> None:
        """Say that the rest will be published soon, in one piece, as when its step has begun.

        A receiver then asks for that rest ahead, if it is at most a chunk, so that it can leave
        with no round trip. It holds staging for it meanwhile. This call is optional.

        Raises:
            AltKVError: As `publish` does.
        """


class Progress(NamedTuple):
    """How far a stream has come. The fields are those of an `Offer`."""

    tables: Tables
    published: Mapping[str, int] | None
    ending: bool


class CheckedStream(Stream):
    """A `Stream` that checks each publication on the caller's thread, and then submits it.

    Args:
        check_tables: Returns the tables for some blocks and tokens, or refuses them.
        submit: Takes the new state, and whether that waits for the GPU work queued so far.
    """

    def __init__(
        self,
        lease: Future[None],
        num_tokens: int,
        layers: LayerIndex,
        check_tables: Callable[[Blocks, range], Tables],
        submit: Callable[[Progress, bool], None],
    ) -> None:
        self.lease = lease
        self._num_tokens = num_tokens
        self._layers = layers
        self._check_tables = check_tables
        self._submit = submit
        self._stops = dict.fromkeys(layers.section_of, 0)
        self._tables: dict[int, Table] = {}  # by section: the longest that was published
        self._ending = False

    def publish(self, blocks: Blocks, stop: int, layers: Iterable[int | str] | None = None) -> None:
        stop = check_int("stop", stop, 0, self._num_tokens)
        names = self._layers.find(layers)
        given = self._check_tables(blocks, range(stop))
        tables = dict(self._tables)
        for number in {self._layers.section_of[name] for name in names}:
            table = given[number]
            if table.section.retention.counts_tokens or stop == self._num_tokens:
                tables[number] = _longer(tables.get(number, table), table)

        stops = self._stops | {name: stop for name in names if stop > self._stops[name]}
        if stops != self._stops:
            complete = min(stops.values()) == self._num_tokens
            self._submit(Progress(tables, None if complete else stops, self._ending), True)
            self._stops = stops
            self._tables = tables

    def announce_end(self) -> None:
        if not self._ending and any(stop < self._num_tokens for stop in self._stops.values()):
            self._submit(Progress(self._tables, self._stops, ending=True), False)
            self._ending = True


def _longer(earlier: Table, later: Table) -> Table:
    """Return the table that reaches further. The two must agree wherever both are in use."""
    first, second = earlier.held, later.held
    if first.tokens and second.tokens:
        both = slice(
            max(first.used.start, second.used.start), min(first.used.stop, second.used.stop)
        )
        (moved,) = np.nonzero(first.blocks[both] != second.blocks[both])
        if len(moved):
            index = both.start + moved[0]
            raise AltKVError(
                f"entry {index} of blocks was published as block {first.blocks[index]} and is now "
                f"{second.blocks[index]}: abort the ticket, and begin again with a new one"
            )
    return later if second.tokens.stop >= first.tokens.stop else earlier
