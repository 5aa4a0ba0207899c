"""Writes that were checked and compiled for once, so that their like need only be launched."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from altkv.backends import Relaunch

# An engine has one or two for a layer, but strides may follow the number of tokens.
MAX_LAUNCHES = 16


class RowBytes(NamedTuple):
    """How far a tensor's first `count` rows reach from its address: `count * step + rest` bytes."""

    step: int
    rest: int

    @classmethod
    def of(cls, tensor: Tensor) -> "RowBytes":
        """Measure a tensor whose first dimension counts tokens."""
        token_stride, *strides = tensor.stride()
        sizes = tensor.shape[1:]
        row = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        itemsize = tensor.element_size()
        return cls(token_stride * itemsize, (row - token_stride) * itemsize)


class PreparedWrite(NamedTuple):
    """A write that can be repeated, and what tells whether its inputs lie in the cache itself.

    Attributes:
        relaunch: The backend's means to repeat it.
        written: The first address, and the one after the last, of each piece of the layer.
        inputs: The reach of its keys, its values and its slots.
    """

    relaunch: Relaunch
    written: Sequence[tuple[int, int]]
    inputs: tuple[RowBytes, RowBytes, RowBytes]


class WriteLaunchCache:
    """One layer's recent writes, by all that their checks and their compiled kernel depend on.

    It keeps no tensor alive. It is used on the thread that writes the layer.
    """

    def __init__(self) -> None:
        # Each is a key and a `PreparedWrite`, flattened: a plain tuple is quicker to unpack.
        self._launches: deque[tuple[Any, ...]] = deque(maxlen=MAX_LAUNCHES)

    def write(
        self,
        cache_key: object,
        key: Any,
        value: Any,
        slots: Any,
        checked: Callable[..., PreparedWrite | None],
        arguments: tuple[object, ...] = (),
    ) -> None:
        """Repeat an earlier write like this one, or else have `checked` do it.

        Args:
            cache_key: Anything that differs when the cache or its scales lie elsewhere.
            key, value, slots: As for `write`, and not yet checked. A latent is both of the first.
            checked: Checks the arguments and writes. It returns what `write_regions` does.
            arguments: For `checked`. They cost each repeated write less than a closure does.
        """
        prepared = None
        if not self._launches:  # as always for a backend that repeats nothing, which needs no key
            prepared = checked(*arguments)
            if prepared is None:
                return
        try:
            keys = key.data_ptr()
            values = value.data_ptr()
            slots_address = slots.data_ptr()
            count = slots.numel()
            key_tokens, *key_row = key.shape
            value_tokens, *value_row = value.shape
            launch_key = (
                cache_key,
                key_row,
                key.stride(),
                key.dtype,
                key.device,
                keys % 16,
                value_row,
                value.stride(),
                value.dtype,
                value.device,
                values % 16,
                slots.dtype,
                slots.device,
            )
            repeatable = slots.stride() == (1,) and count <= key_tokens == value_tokens
        except (AttributeError, ValueError):  # not tensors of rows, as `checked` will say
            repeatable = False

        if repeatable:
            for known_key, relaunch, written, reach in self._launches:
                if known_key != launch_key:
                    continue
                # This is `write_regions`' test for inputs within the cache, inlined for speed.
                key_step, key_rest, value_step, value_rest, slot_step, _ = reach
                for start, stop in written:
                    if (
                        (keys < stop and keys + count * key_step + key_rest > start)
                        or (values < stop and values + count * value_step + value_rest > start)
                        or (slots_address < stop and slots_address + count * slot_step > start)
                    ):
                        checked(*arguments)
                        return
                relaunch(keys, values, slots_address, count)
                return

        prepared = prepared or checked(*arguments)
        if prepared and repeatable:
            reach = tuple(itertools.chain(*prepared.inputs))
            self._launches.appendleft((launch_key, prepared.relaunch, prepared.written, reach))


def tensor_key(tensor: Tensor) -> object:
    """Return a value for a `cache_key`. Tensors that agree in it are the same to a kernel."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
