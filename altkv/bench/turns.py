"""Groups of engines that take turns on one device."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

from altkv.bench.engines import ConnectorChoice
from altkv.errors import AltKVError
from altkv.harness.engine import Server, stop_all


class Entrant:
    """One connector's engines. They sleep between turns, as NIXL's threads spin with no work."""

    def __init__(self, connector: ConnectorChoice, engines: Sequence[Server] = ()) -> None:
        self.connector = connector
        self.engines = list(engines)

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """Run for one turn."""
        self.pause(False)
        yield
        self.pause(True)

    def pause(self, paused: bool) -> None:
        """Suspend or resume its engines."""
        for engine in self.engines:
            engine.pause(paused)


AnyEntrant = TypeVar("AnyEntrant", bound=Entrant)


@contextlib.contextmanager
def dropped_on_failure(
    entrant: AnyEntrant, entrants: list[AnyEntrant], missing: dict[str, str]
) -> Iterator[None]:
    """If a stock connector fails, stop it and move it from `entrants` to `missing`."""
    try:
        yield
    except AltKVError as error:
        if not entrant.connector.is_stock:
            raise
        missing[entrant.connector.name] = str(error)
        entrants.remove(entrant)
        stop_all(entrant.engines)
