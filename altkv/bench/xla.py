"""The write that JAX users get with no kernel of their own: XLA's scatter, with donation."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import torch
from torch.utils.dlpack import from_dlpack

from altkv.bench.timing import Call, check_same
from altkv.bridge.dlpack import array_of


@partial(jax.jit, donate_argnums=0)
def _scatter(pages: jax.Array, slots: jax.Array, *parts: jax.Array) -> jax.Array:
    rows, size = jnp.concatenate(parts, -1).astype(pages.dtype), pages.shape[2]
    return pages.at[slots // size, :, slots % size].set(rows, unique_indices=True)


def scatters(
    pages: torch.Tensor,
    rows: Sequence[Sequence[torch.Tensor]],
    slots: torch.Tensor,
    expected: torch.Tensor,
) -> list[Call]:
    """Return for each layer a call that writes its rows into HND pages that JAX holds.

    Args:
        pages: `[layer, block, token, head, K and V]`. Only its shape, dtype and device are used.
        rows: For each layer, its keys and values, or its latents, as `[token, head, channel]`.
        slots: `[token]`, where each goes.
        expected: The bits of layer 1's pages after its write.

    Raises:
        TransferError: The scatter gives other bytes.
    """
    caches = [jnp.zeros_like(array_of(page.transpose(1, 2).contiguous())) for page in pages]
    inputs = [[array_of(t.contiguous()) for t in (slots.int(), *layer)] for layer in rows]

    def scatter(layer: int) -> None:
        caches[layer] = _scatter(caches[layer], *inputs[layer]).block_until_ready()

    scatter(1)
    written = from_dlpack(caches[1].view(jnp.uint8)).view(expected.dtype)
    check_same("XLA's scatter", written.transpose(1, 2), expected)
    return [partial(scatter, layer) for layer in range(len(pages))]
