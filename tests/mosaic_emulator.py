"""The Mosaic GPU kernel's own body, run on the CPU with NumPy in the place of `threads`.

So its planning, tables, masks and addresses are tested with no GPU. The PTX is not: conversions
take the interpreter's integer arithmetic.
"""

import contextlib
import ctypes
import functools
import itertools
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from altkv.backends import pallas_backend
from altkv.cache import jax as jax_cache
from altkv.pallas_kernels import floats, mosaic, mosaic_launch, vectors
from altkv.pallas_kernels.threads import Wide


def lanes(word, dtype=np.uint32):
    return np.broadcast_to(word, vectors.THREADS).astype(dtype)


def whole(wide):
    return lanes(wide.low, np.uint64) | lanes(wide.high, np.uint64) << 32


def halves(number):
    return Wide(lanes(number & 0xFFFFFFFF), lanes(number >> 32))


def accesses(start, pieces, size, mask):
    """Yield each thread's address for each piece, and where among its bytes that belongs."""
    addresses = whole(start).tolist()
    for thread in np.flatnonzero(lanes(mask)):
        for number, piece in enumerate(pieces):
            assert (addresses[thread] + piece) % size == 0, "a GPU would stop: it is not aligned"
            yield addresses[thread] + piece, thread, number * size


def load(start, pieces, size, mask, prefetch=False):
    words = np.zeros((vectors.THREADS, -(-len(pieces) * size // 4)), np.uint32)
    first, step = words.ctypes.data, words.strides[0]
    for address, thread, byte in accesses(start, pieces, size, mask):
        ctypes.memmove(first + int(thread) * step + byte, address, size)
    return list(words.T)


def store(start, pieces, size, mask, words):
    data = np.stack(words, 1)
    first, step = data.ctypes.data, data.strides[0]
    for address, thread, byte in accesses(start, pieces, size, mask):
        ctypes.memmove(address, first + int(thread) * step + byte, size)


def convert(words, count, scales, cast):
    old = np.stack(words, 1).view(floats.FORMATS[cast.source].integer)[:, :count]
    spread = [np.broadcast_to(scale.view(np.int32)[:, None], old.shape) for scale in scales]
    # Always one shape, so that it compiles once for each cast.
    old, *spread = (np.pad(array, ((0, 0), (0, 16 - count))) for array in (old, *spread))
    new = np.asarray(floats.convert(old, spread, cast))
    return list(new.view(np.uint32).T[: -(-count * new.itemsize // 4)])


THREADS = SimpleNamespace(
    index=lambda: np.arange(vectors.THREADS, dtype=np.uint32),
    loop=lambda count, body: [body(np.uint32(trip)) for trip in range(count)],
    address=lambda array, written=False: halves(array.ctypes.data),
    offset=lambda steps: halves(sum(lanes(n, np.uint64) * np.uint64(size) for n, size in steps)),
    add=lambda left, right: halves(whole(left) + whole(right)),
    load=load,
    load_table=lambda start, pieces: load(start, pieces, 16, True),
    store=store,
    convert=convert,
)


def aligned(array):
    """A copy that is aligned as a GPU's arrays are."""
    array = np.asarray(array)
    room = np.empty(array.nbytes + 256, np.uint8)
    copy = room[-room.ctypes.data % 256 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run(kernels, kernel, operands, memory):
    kernels.add((kernel, *(array.shape for array in jax.tree.leaves((operands, memory)))))
    refs, changed = jax.tree.map(aligned, (operands, memory))
    for layer, program in itertools.product(*map(range, kernel.grid)):
        kernel.program(np.uint32(layer), np.uint32(program), refs, changed)
    return memory if kernel.dst.by_address else jnp.asarray(changed)


@contextlib.contextmanager
def hopper():
    """Make the CPU pass for Hopper. Give the set of all that would have been compiled."""
    kernels = set()
    with contextlib.ExitStack() as stack:
        for module, name, value in [
            (mosaic, "threads", THREADS),
            (mosaic_launch, "_run_keeping", functools.partial(run, kernels)),
            (mosaic_launch, "_run_donating", functools.partial(run, kernels)),
            (mosaic_launch, "_share", vectors.share),
            (mosaic_launch, "TABLE_ENTRIES", 4),  # so that a few tokens take several launches
            (vectors, "PROGRAMS", 3),  # and each program several tiles
            (vectors, "TRANSPOSING_PROGRAMS", 3),
            (pallas_backend, "chip_of", lambda device: "gpu"),
            (jax_cache, "chip_of", lambda device: "gpu"),
        ]:
            stack.enter_context(mock.patch.object(module, name, value))
        yield kernels
