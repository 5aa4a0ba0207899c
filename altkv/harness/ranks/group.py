"""Start a process for each rank, call the ranks' methods, and notice any that dies."""

import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Self

import torch

from altkv.errors import AltKVError, TransferError
from altkv.harness.processes import Child, answer_calls
from altkv.harness.ranks.rank import Rank, RankConfig


class RankGroup:
    """The processes of one transfer, as a context manager for one thread of their parent.

    Entering starts them and waits for their caches. Leaving kills them.

    Args:
        configs: One for each rank of both sides.
        rank_class: What each process makes from its config.

    Attributes:
        senders: The configs of prefill's ranks, by which `call` names them.
        receivers: The same for decode.
    """

    def __init__(self, configs: Sequence[RankConfig], rank_class: type[Rank] = Rank) -> None:
        self.senders = [config for config in configs if config.sends]
        self.receivers = [config for config in configs if not config.sends]
        self._rank_class = rank_class
        self._children: dict[str, Child] = {}  # by the rank's name
        self._answers: dict[str, Any] = {}  # those that nobody has collected yet

    def __enter__(self) -> Self:
        everyone = self.senders + self.receivers
        try:
            for config in everyone:
                self._children[str(config)] = Child(_run_rank, self._rank_class, config)
            self.collect(everyone)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for child in self._children.values():
            child.kill()
        for child in self._children.values():
            child.stop()

    def call(self, ranks: Sequence[RankConfig], method: str, *arguments: object) -> list[Any]:
        """Call a method on those ranks at once. It returns and raises as `collect`."""
        self.begin_call(ranks, method, *arguments)
        return self.collect(ranks)

    def begin_call(self, ranks: Sequence[RankConfig], method: str, *arguments: object) -> None:
        """Start a `call` without waiting. `collect` it before calling those ranks again."""
        for config in ranks:
            self._children[str(config)].begin_call(method, *arguments)

    def collect(self, ranks: Sequence[RankConfig]) -> list[Any]:
        """Wait for an answer from each of those ranks, and return them in order.

        Raises:
            AltKVError: Any rank of the group raised it. The message names the rank.
            TransferError: Any rank of the group died.
        """
        names = [str(config) for config in ranks]
        while not all(name in self._answers for name in names):
            ready = wait([child.connection for child in self._children.values()])
            for name, child in self._children.items():
                if child.connection in ready:
                    self._answers[name] = _answer_of(name, child)
        return [self._answers.pop(name) for name in names]


def _answer_of(name: str, child: Child) -> Any:
    try:
        return child.answer()
    except ChildProcessError as error:
        raise TransferError(f"{name} died: {error}") from None
    except AltKVError as error:
        raise error.blaming(name) from None


def _run_rank(parent: Connection, rank_class: type[Rank], config: RankConfig) -> None:
    torch.set_num_threads(config.threads)
    try:
        if config.device != "cpu":
            torch.cuda.set_device(config.device)
        rank = rank_class(config)
        parent.send(None)
        answer_calls(parent, rank)
    except AltKVError as error:
        parent.send(error)
    except torch.OutOfMemoryError:
        parent.send(AltKVError(f"{config.device} ran out of memory: use fewer tokens"))
    threading.Event().wait()  # to exit now would make a peer's error race with this one
