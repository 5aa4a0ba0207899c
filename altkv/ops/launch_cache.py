"""Writes that were checked and compiled for once, so that their like need only be launched."""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from altkv.backends import Relaunch

# An engine has one or two for a layer, but strides may follow the number of tokens.
MAX_FORMS = 16


class Rewrites:
    """For one layer. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._known: deque[tuple[object, Relaunch]] = deque(maxlen=MAX_FORMS)

    def write(
        self,
        place: object,
        key: Any,
        value: Any,
        slots: Any,
        checked: Callable[[], Relaunch | None],
    ) -> None:
        """Repeat an earlier write of the same form. If there was none, `checked` does the write.

        A form is all that the checks and the compiler depend on. `place` is the caller's share of
        it, which says where the cache and its scales are. A latent is both `key` and `value`.
        """
        try:
            keys, values, count = key.data_ptr(), value.data_ptr(), slots.numel()
            k_tokens, *k_row = key.shape
            v_tokens, *v_row = value.shape
            form = (
                place,
                (k_row, key.stride(), key.dtype, key.device, keys % 16),
                (v_row, value.stride(), value.dtype, value.device, values % 16),
                (slots.dtype, slots.device),
            )
            repeatable = slots.stride() == (1,) and count <= k_tokens == v_tokens
        except (AttributeError, ValueError):  # not tensors of rows, as `checked` will say
            repeatable = False
        if repeatable:
            for known, rewrite in self._known:
                if known == form:
                    rewrite(keys, values, slots.data_ptr(), count)
                    return
        if (new := checked()) and repeatable:
            self._known.appendleft((form, new))


def whereabouts(tensor: Tensor) -> object:
    """For a `place`. Tensors that agree in this are the same to a kernel."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
