"""Senders and receivers whose data path is wrapped, so that a test can put faults in its way."""

import random

import altkv
from altkv.transfer.data.path import Packed


class Faults:
    """Actions to take on a chunk's bytes, before its "write" or its "unpack"."""

    def __init__(self):
        self._planned = {}

    def once(self, moment, action, *, skip=0):
        """Call `action(chunk)` after letting `skip` chunks pass."""
        self._planned[moment] = skip, action

    def cancel(self):
        self._planned.clear()

    def at(self, moment, memory, extent):
        skip, action = self._planned.pop(moment, (0, None))
        if skip:
            self._planned[moment] = skip - 1, action
        elif action:
            action(memory[extent.start : extent.stop])


def flip_a_bit(chunk):
    chunk[random.randrange(len(chunk))] ^= 1 << random.randrange(8)
    chunk[:1].cpu()  # on a GPU, waits until that is done


class FaultyPath:
    def __init__(self, path, faults, staging):
        self._path, self._faults, self._staging = path, faults, staging

    def __getattr__(self, name):
        return getattr(self._path, name)

    def poll(self):
        for event in self._path.poll():
            yield event
            if isinstance(event, Packed):
                self._faults.at("write", self._memory(), event.sub_chunk.extent)

    def unpack(self, grant):
        self._faults.at("unpack", self._memory(), grant.extent)
        return self._path.unpack(grant)

    def _memory(self):
        """In these tests, a rank that has host staging uses it with every peer."""
        return self._staging.memory if self._staging.host is None else self._staging.host


class _WithFaults:
    def _open_data_path(self):
        self.faults = Faults()
        return FaultyPath(super()._open_data_path(), self.faults, self._staging)


class Sender(_WithFaults, altkv.Sender):
    pass


class Receiver(_WithFaults, altkv.Receiver):
    pass
