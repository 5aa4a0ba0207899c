"""Noticing when the storage under a cache's tensors is moved, replaced or freed."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, UntypedStorage

from altkv.errors import AltKVError


class StorageWatch:
    """Watches the tensors that a cache was made from. Any thread may ask it.

    A cache keeps views of them. When a storage moves (`share_memory_`, `resize_`), the views move
    with it, and only addresses that were noted down go stale. When a tensor is pointed at another
    storage (`set_`, assigning `.data`), the views stay behind, and the cache is no longer its
    owner's.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list({id(tensor): tensor for tensor in tensors}.values())
        self._origins = [(t.untyped_storage(), t.storage_offset()) for t in self._tensors]
        self._storages = list({id(storage): storage for storage, _ in self._origins}.values())
        self._sizes = [storage.nbytes() for storage in self._storages]
        self._seen = (self._look(), 0)  # one value, so that no thread sees half of a change

    def check(self) -> int:
        """Return how often the memory has been seen to move.

        Raises:
            AltKVError: A tensor has left its storage, or a storage has shrunk.
        """
        before, moves = self._seen
        now = self._look()
        if now == before:
            return moves
        for tensor, (storage, offset) in zip(self._tensors, self._origins, strict=True):
            if tensor.untyped_storage() is not storage or tensor.storage_offset() != offset:
                raise AltKVError(
                    f"an adopted tensor of shape {tuple(tensor.shape)} has been given other "
                    "memory, as by set_() or by assigning its data: adopt the tensors again"
                )
        for storage, size in zip(self._storages, self._sizes, strict=True):
            if storage.nbytes() < size:
                raise AltKVError(
                    f"a storage of this cache had {size} bytes and now has {storage.nbytes()}: "
                    "give it its size back, or make a new cache"
                )
        self._seen = (now, moves + 1)
        return moves + 1

    def _look(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors), *map(UntypedStorage.nbytes, self._storages)]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a cache watches its own tensors."""
        return StorageWatch, (self._tensors,)
