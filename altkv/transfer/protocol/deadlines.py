"""Timeouts that cost nothing while they wait."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Deadlines(Generic[Key]):
    """Timers that all run for the same time, so that the one started first ends first."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._ends: OrderedDict[Key, float] = OrderedDict()

    def __contains__(self, key: Key) -> bool:
        return key in self._ends

    def __len__(self) -> int:
        return len(self._ends)

    def start(self, key: Key, now: float) -> None:
        """Start the timer of `key`, or start it again."""
        self._ends[key] = now + self._seconds
        self._ends.move_to_end(key)

    def stop(self, key: Key) -> None:
        """Forget the timer of `key`, if it has one."""
        self._ends.pop(key, None)

    def oldest(self) -> Key:
        """Return the key whose timer ends first. There must be one."""
        return next(iter(self._ends))

    def clear(self) -> None:
        self._ends.clear()

    def take_expired(self, now: float) -> list[Key]:
        """Stop the timers that have run out, and return their keys."""
        expired = []
        while self._ends and now >= next(iter(self._ends.values())):
            key, _ = self._ends.popitem(last=False)
            expired.append(key)
        return expired
