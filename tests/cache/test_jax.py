"""A cache that JAX holds: eagerly, under `jit`, and at either end of a transfer."""

import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import altkv
import oracle
from altkv import pallas_kernels
from altkv.bridge.dlpack import array_of, jax_device

pytestmark = pytest.mark.slow

WAIT = 60


@pytest.fixture(autouse=True)
def on_the_device(device):
    with jax.default_device(jax_device(torch.device(device))):
        yield


def in_jax(cache):
    """A copy that JAX owns."""
    return jax.tree.map(jnp.copy, altkv.JaxCache.from_torch(cache))


def jax_rows(spec, values, layer, device):
    return [array_of(rows) for rows in oracle.rows(spec, values, layer, device)]


@pytest.mark.parametrize("layout", ["HND", "BKHLND"])
def test_write_and_read_under_jit_with_donation(device, layout):
    spec = oracle.spec(layout=layout, dtype="bf16", head_dim=64)
    cache, values = in_jax(oracle.blank(spec, device=device)), oracle.model_values(spec, 5)
    expected = oracle.contents(cache.to_torch())
    expected[1][:, [9, 31]] = values[1][:, [0, 3]]
    address = cache.arrays[0].unsafe_buffer_pointer()

    def step(cache, key, value, slots):
        cache = altkv.write(cache, 1, key, value, slots)
        return cache, altkv.read(cache, 1, slots)

    slots = jnp.array([9, -1, 32, 31])
    with altkv.watch_pallas() as runs:
        new, read = jax.jit(step, donate_argnums=0)(
            cache, *jax_rows(spec, values, 1, device), slots
        )
    assert runs[0].copied_bytes is None
    assert new.arrays[0].unsafe_buffer_pointer() == address
    oracle.assert_holds(new.to_torch(), expected)
    values[1][:, 1:3] = 0
    assert np.array_equal(np.stack(read).view(np.int16), values[1][:, :4])
    with pytest.raises(altkv.AltKVError, match="was donated"):
        altkv.read(cache, 0, [0])


def test_outside_jit_the_old_cache_is_kept_and_the_copy_is_reported():
    cache = altkv.JaxCache.allocate(oracle.spec(dtype="fp8"), num_blocks=2, k_scale=[1, 4])
    rows = jnp.full((1, 4, 8), 32.0)
    with altkv.watch_pallas() as runs:
        new = altkv.write(cache, 1, rows, rows, [5], backend="pallas")
    assert [run.copied_bytes for run in runs] == [cache.arrays[0].nbytes]
    assert not cache.arrays[0].any()
    assert [float(part[0, 0, 0]) for part in altkv.read(new, 1, [5])] == [8, 32]
    assert np.array_equal(altkv.read(new, 1, [5], dtype=jnp.float32), [rows, rows])
    with altkv.watch_pallas(allow_copies=False), pytest.raises(altkv.AltKVError, match="donate"):
        altkv.write(cache, 1, rows, rows, [5])


@pytest.mark.parametrize("x64", [False, True])
def test_int64_slots_are_never_cut(x64):
    with jax.enable_x64(x64):
        cache = altkv.JaxCache.allocate(oracle.spec(layers=1, layout="NHD"), num_blocks=2)
        rows, slots = jnp.ones((3, 4, 8), jnp.float32), np.array([2**32 + 1, 6, 3 - 2**32])
        cache = altkv.write(cache, 0, rows, rows, jnp.asarray(slots) if x64 else slots)
        assert np.flatnonzero(np.asarray(cache.arrays[0]).reshape(8, -1).any(1)).tolist() == [6]


def test_reshard_with_traced_block_tables(device):
    src_spec, dst_spec = oracle.spec(), oracle.spec(tp=2, layout="LKBNHD", block_size=3)
    values = oracle.model_values(src_spec, 9)
    (src,), src_blocks = oracle.engine(src_spec, 9, values=values, seed=1, device=device)
    (_, dst), dst_blocks = oracle.engine(dst_spec, 9, seed=2, device=device)
    move = jax.jit(lambda *given: altkv.reshard(*given, range(1, 9)), donate_argnums=2)

    new = move(in_jax(src), jnp.array(src_blocks), in_jax(dst), jnp.array(dst_blocks))
    oracle.assert_holds(new.to_torch(), oracle.with_tokens(dst, dst_blocks, values, range(1, 9)))

    # Nothing can be refused at run time, so what has no block is left out.
    tables = jnp.array([*src_blocks[:2], 2**30]), jnp.array([-1, *dst_blocks[1:]])
    new = move(in_jax(src), tables[0], in_jax(dst), tables[1])
    oracle.assert_holds(new.to_torch(), oracle.with_tokens(dst, dst_blocks, values, range(3, 8)))


def test_traced_tables_under_a_window_pp_dcp_and_conversion(device):
    model = {"layers": 3, "kv_heads": 1, "head_dim": 24, "v_head_dim": 0, "window": 14}
    src_spec = oracle.spec(**model, dtype="bf16", tp=2, dcp=2, interleave=2, kernel_block=2)
    dst_spec = oracle.spec(**model, dtype="fp8", layout="tpu", pp=2, stages=[1, 2])
    src = altkv.JaxCache.allocate(src_spec, 1, num_blocks=3)
    dst = altkv.JaxCache.allocate(dst_spec, 1, num_blocks=7, k_scale=[1, 0.5, 2])
    # This source rank keeps tokens 10, 11, 14, 15, 18 and 19 in the blocks after its first.
    latents = jnp.arange(1, 7, dtype=jnp.bfloat16)[:, None, None] * jnp.ones((1, 24), jnp.bfloat16)
    src = altkv.write(src, 2, latents, None, [8, 9, 10, 11, 0, 1])

    tables = jnp.array([-1, 2, 0]), jnp.array([-1, -1, 5, 1, 3, 6])
    dst = jax.jit(lambda *given: altkv.reshard(*given, range(21)))(src, tables[0], dst, tables[1])
    stored, value = altkv.read(dst, 1, [22, 23, 6, 7, 14, 15])
    assert value is None
    assert np.array_equal(stored.astype(jnp.bfloat16), latents / 2)
    assert np.array_equal(altkv.read(dst, 1, [6], dtype=jnp.bfloat16)[0], latents[2:3])
    assert jnp.count_nonzero(dst.arrays[0]) == latents.size


def test_inline_scales_are_bytes_and_never_quantised():
    cache = altkv.JaxCache.allocate(oracle.spec(dtype="int8_per_token_head"), num_blocks=2)
    key, value = jnp.arange(96, dtype=jnp.uint8).reshape(2, 1, 4, 12)
    assert np.array_equal(altkv.read(altkv.write(cache, 1, key, value, [5]), 1, [5]), [key, value])
    with pytest.raises(altkv.AltKVError, match="convert it first"):
        altkv.write(cache, 1, key.astype(jnp.float32), value.astype(jnp.float32), [5])


def test_a_tpu_engines_arrays_are_adopted():
    spec = oracle.spec(layers=1, kv_heads=3, dtype="bf16", layout="tpu")
    cache = altkv.JaxCache.adopt(spec, [jnp.zeros((2, 4, 3, 2, 128), jnp.bfloat16)])
    rows = jnp.arange(1, 25, dtype=jnp.bfloat16).reshape(1, 3, 8)
    (pages,) = altkv.write(cache, 0, rows, -rows, [6]).arrays
    assert np.array_equal(pages[1, 2, :, :, :8], jnp.stack([rows[0], -rows[0]], axis=1))
    assert jnp.count_nonzero(pages) == 48


def test_an_engines_own_arrays_adopted_under_jit():
    spec = oracle.spec(layout="LKHBND", dtype="bf16")

    def step(pages, rows):
        cache = altkv.JaxCache.adopt(spec, pages, axes="HBND")
        return altkv.write(cache, 1, rows, -rows, [6]).arrays

    pages = [tuple(jnp.zeros((4, 3, 4, 8), jnp.bfloat16) for _ in "KV") for _ in range(2)]
    rows = jnp.arange(1, 33, dtype=jnp.bfloat16).reshape(1, 4, 8)
    first, (key, value) = jax.jit(step, donate_argnums=0)(pages, rows)
    assert np.array_equal([key[:, 1, 2], value[:, 1, 2]], [rows[0], -rows[0]])
    assert [int(jnp.count_nonzero(array)) for array in (*first, key, value)] == [0, 0, 32, 32]


def test_bad_input(device):
    spec, rows = oracle.spec(), jnp.ones((1, 4, 8))
    cache, held = altkv.JaxCache.allocate(spec, num_blocks=2), oracle.blank(spec, device=device)
    pages = jnp.zeros((2, 4, 4, 16))
    for call, match in [
        (lambda: altkv.write(cache, 0, rows, rows, [0], backend="triton"), "cannot run on a Jax"),
        (lambda: altkv.write(cache, 0, torch.ones(1, 4, 8), rows, [0]), "must be a JAX array"),
        (lambda: altkv.write(held, 0, rows, rows, [0]), "must be a torch tensor"),
        (lambda: altkv.write(cache, 0, rows[..., 1:], rows, [0]), "4 heads, 8 channels"),
        (lambda: altkv.write(cache, 0, rows.astype("float16"), rows, [0]), "convert it first"),
        (lambda: altkv.write(cache, 0, rows, rows, jnp.zeros(1)), "int32 or int64"),
        (lambda: altkv.write(cache, 0, rows, rows, [0, 1]), "2 slots for 1 tokens"),
        (lambda: altkv.read(cache, 0, jnp.array([8])), "past the cache's last"),
        (lambda: altkv.read(jax.tree.map(jnp.float16, cache), 0, [0]), "casts or reshapes"),
        (lambda: altkv.read(jax.tree.map(lambda a: a[:64], cache), 0, [0]), "casts or reshapes"),
        (lambda: altkv.read(jax.device_get(cache), 0, [0]), "must be a JAX array"),
        (lambda: altkv.reshard(cache, [2], cache, [0], range(4)), "names block 2"),
        (lambda: altkv.reshard(held, [0], cache, [0], range(4)), "JaxCache.from_torch"),
        (lambda: altkv.JaxCache.adopt(spec, [pages, pages], axes="BHNC"), "the same array"),
        (lambda: altkv.JaxCache.adopt(spec, [pages, -pages], axes="BNHC"), "declares layout"),
        (lambda: altkv.JaxCache.adopt(spec, [pages, -pages]), "does not say what"),
        (lambda: altkv.JaxCache.allocate(spec, num_blocks=1, device="cpu"), "a jax.Device"),
    ]:
        with pytest.raises(altkv.AltKVError, match=match):
            call()


def ends(device, tokens):
    src_spec, dst_spec = oracle.spec(head_dim=32), oracle.spec(head_dim=32, layout="NHD", tp=2)
    values = oracle.model_values(src_spec, tokens)
    (src,), src_blocks = oracle.engine(src_spec, tokens, values=values, seed=1, device=device)
    (_, dst), dst_blocks = oracle.engine(dst_spec, tokens, seed=2, device=device)
    expected = oracle.with_tokens(dst, dst_blocks, values, range(tokens))
    expected[:, :, oracle.slots_of(dst_spec, dst_blocks, range(tokens, len(dst_blocks) * 4))] = 0
    return src, src_blocks, dst, dst_blocks, expected


SMALL = {"model": "m", "staging_bytes": 1 << 16}


def test_torch_sender_and_jax_receiver(device):
    src, src_blocks, dst, dst_blocks, expected = ends(device, 101)
    cache = in_jax(dst)
    with altkv.Sender(src, **SMALL) as sender, altkv.Receiver(cache, **SMALL) as receiver:
        sender.offer("t", src_blocks, 101)
        received = receiver.receive("t", [sender.address], dst_blocks, range(101))
        cache = receiver.serve(cache, until=received)
    assert received.result(0) > receiver.staging_bytes
    oracle.assert_holds(cache.to_torch(), expected)


def test_jax_sender_that_keeps_donating_and_torch_receiver(device):
    src, src_blocks, dst, dst_blocks, expected = ends(device, 101)
    cache, step = in_jax(src), jax.jit(lambda cache: cache, donate_argnums=0)
    with altkv.Sender(cache, **SMALL) as sender, altkv.Receiver(dst, **SMALL) as receiver:
        sender.offer("t", src_blocks, 101)
        received = receiver.receive("t", [sender.address], dst_blocks, range(101))
        while not received.done():
            cache = sender.serve(step(cache))
        with pytest.raises(altkv.AltKVError, match="is for a JaxCache"):
            receiver.serve(dst)
        with pytest.raises(altkv.AltKVError, match="not a later state"):
            sender.serve(in_jax(dst))
    received.result(0)
    oracle.assert_holds(dst, expected)


def test_an_interrupted_receiver_keeps_its_cache(device, monkeypatch):
    src, src_blocks, dst, dst_blocks, expected = ends(device, 101)
    cache, reshard, calls = in_jax(dst), pallas_kernels.reshard, itertools.count()

    def interrupt_the_second(*args, **kwargs):
        if next(calls):
            raise KeyboardInterrupt
        return reshard(*args, **kwargs)

    monkeypatch.setattr(pallas_kernels, "reshard", interrupt_the_second)
    with altkv.Sender(src, **SMALL) as sender, altkv.Receiver(cache, **SMALL) as receiver:
        sender.offer("t", src_blocks, 101)
        received = receiver.receive("t", [sender.address], dst_blocks, range(101))
        with pytest.raises(KeyboardInterrupt):
            receiver.serve(cache, until=received)
        assert "KeyboardInterrupt" in str(received.exception(WAIT))
    held = oracle.contents(cache.to_torch())
    assert ((held == expected) | (held == oracle.contents(dst))).all()


def test_a_late_receiver_fails_the_request_that_waited_and_then_goes_on(device):
    """The request is larger than staging, so some of it also waits for room there."""
    src, src_blocks, dst, dst_blocks, expected = ends(device, 101)
    cache = in_jax(dst)
    with (
        altkv.Sender(src, **SMALL) as sender,
        altkv.Receiver(cache, **SMALL, timeout_seconds=3) as receiver,
    ):
        sender.offer("late", src_blocks, 101)
        error = receiver.receive("late", [sender.address], dst_blocks, range(101)).exception(WAIT)
        assert (error.cause, str(error)[:30]) == ("timeout", "nobody called serve() for 3 s:")
        cache = receiver.serve(cache)  # its blocks may have a new owner by now
        oracle.assert_holds(cache.to_torch(), oracle.contents(dst))

        sender.offer("t", src_blocks, 101)
        received = receiver.receive("t", [sender.address], dst_blocks, range(101))
        cache = receiver.serve(cache, until=received)
        received.result(0)
        assert receiver.stats().staging_used == 0
    oracle.assert_holds(cache.to_torch(), expected)


def test_a_late_sender_fails_the_ticket_that_waited_and_then_goes_on(device):
    src, src_blocks, dst, dst_blocks, expected = ends(device, 101)
    cache, before = in_jax(src), oracle.contents(dst)
    with (
        altkv.Sender(cache, **SMALL, lease_seconds=3) as sender,
        altkv.Receiver(dst, **SMALL) as receiver,
    ):
        stream = sender.begin("unpublished", 101)
        waiting = receiver.receive("unpublished", [sender.address], dst_blocks, range(100, 101))
        lease = sender.offer("late", src_blocks, 101)
        received = receiver.receive("late", [sender.address], dst_blocks, range(100))
        for future in (lease, received):
            with pytest.raises(altkv.TransferError, match=r"nobody called serve\(\) for 3 s"):
                future.result(WAIT)
        oracle.assert_holds(dst, before)

        # Another request on the same connection has lost nothing.
        stream.publish(src_blocks, 101)
        sender.offer("t", src_blocks, 101)
        received = receiver.receive("t", [sender.address], dst_blocks, range(100))
        sender.serve(cache, until=[waiting, received])
        assert waiting.result(0) * 100 == received.result(0)
        assert sender.stats().staging_used == 0
    oracle.assert_holds(dst, expected)


def test_without_jax_the_rest_works_and_the_error_says_what_to_install(device):
    script = f"""
import sys
from altkv import *
cache = PagedCache.allocate(CacheSpec(layers=1, kv_heads=1, head_dim=8, dtype="fp32", layout="HND"),
                            num_blocks=1, device="{device}")
read(cache, 0, [0])
assert "jax" not in sys.modules
sys.modules["jax"] = None
read(cache, 0, [0], backend="pallas")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "AltKVError: Pallas needs JAX" in done.stderr
