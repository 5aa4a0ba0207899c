"""Recurrent state and mixed caches that JAX holds, and the devices that they may be on."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import altkv
import oracle
from altkv.bridge import dlpack
from altkv.transfer.data import jax_moves
from engines import Engine, connected
from pairs import WAIT

STATE = {
    "layers": 1,
    "conv_sections": [(2, 4), (1, 8)],
    "conv_rows": 3,
    "conv_dtype": "bf16",
    "ssm_heads": 2,
    "ssm_width": 24,
    "ssm_dtype": "float32",
}


def named(name, **fields):
    return oracle.spec(layers=1, layer_names=[name], **fields)


def hybrid(conv_order, **side):
    state = altkv.StateSpec(**STATE, layer_names=["mamba"], conv_order=conv_order)
    return altkv.MixedSpec([named("window", window=6, **side), state])


def in_jax(cache, device):
    """A copy that JAX owns."""
    return jax.tree.map(
        lambda array: jax.device_put(np.array(array), device), altkv.JaxMixedCache.from_torch(cache)
    )


def pair_of(src, dst, count, **options):
    return Engine(src, count, seed=1, **options), Engine(dst, count, seed=2, **options)


def assert_jax_holds(engine, caches, expected):
    engine.caches = [cache.to_torch() for cache in caches]
    engine.assert_holds(expected)


def there_and_back(src, held, dst, back):
    """Move from `src` into JAX's copy of `dst`, and on. Gives that, and what `back` should hold."""
    tokens = range(src.count)
    with connected([*src.caches, held], [held, *back.caches]) as (senders, receivers):
        senders[0].offer("there", src.blocks, src.count)
        received = receivers[0].receive("there", [senders[0].address], dst.blocks, tokens)
        held = receivers[0].serve(held, until=received)
        received.result(0)
        returned = back.expected(dst)
        senders[1].offer("back", dst.blocks, src.count)
        received = receivers[1].receive("back", [senders[1].address], back.blocks, tokens)
        held = senders[1].serve(held, until=received)
        received.result(0)
    return held, returned


@pytest.mark.slow
def test_a_hybrid_is_resharded_under_jit_with_some_tables_traced(device):
    specs = hybrid("ND"), hybrid("DN", layout="NHD", block_size=3)
    src, dst = pair_of(*specs, 11, device=device)
    expected = dst.expected(src.fill(), cleared=False)
    own = dlpack.jax_device(torch.device(device))

    @jax.jit(donate_argnums=2)
    def move(source, src_tables, target, state_block):
        return altkv.reshard(source, src_tables, target, [dst.tables[0], [state_block]], range(11))

    with jax.default_device(own):
        source, target = in_jax(src.caches[0], own), in_jax(dst.caches[0], own)
        new = move(source, list(map(jnp.array, src.tables)), target, dst.tables[1][0])
    assert_jax_holds(dst, [new], expected)


@pytest.mark.long
def test_every_kind_is_streamed_between_caches_that_jax_holds(device):
    """Each pipeline stage lacks some groups, and the receiver's second has no layer at all."""

    def side(stages, **side):
        def staged(name, **fields):
            return named(name, pp=len(stages), stages=stages, **side | fields)

        pages = {"opaque": altkv.OpaquePages(tokens=4, facts={"v": "1"}), "dtype": "opaque"}
        state = {"layer_names": ["mamba"], "pp": len(stages), "stages": stages}
        return altkv.MixedSpec(
            [
                staged("chunked", attention_chunk=8, kv_heads=1, v_head_dim=0),
                staged("compressed", tokens_per_slot=4, dtype="nvfp4", head_dim=32),
                staged("pages", **pages, kv_heads=1, v_head_dim=0, layout="HND", block_size=4),
                altkv.StateSpec(**STATE, **state, conv_order="ND"),
            ]
        )

    specs = side([1], layout="LBKHND"), side([1, 0], layout="NHD", block_size=2)
    src, dst = pair_of(*specs, 12, device=device)
    expected = dst.expected(src.fill())
    own = dlpack.jax_device(torch.device(device))
    held, targets = in_jax(src.caches[0], own), [in_jax(cache, own) for cache in dst.caches]
    with connected([held], targets) as ([sender], receivers):
        stream = sender.begin("t", 12)
        futures = [one.receive("t", [sender.address], dst.blocks, range(12)) for one in receivers]
        stream.publish(src.blocks, 8)
        for layer in ("chunked", "compressed", "pages", "mamba"):
            stream.publish(src.blocks, 12, [layer])
        while not stream.lease.done():
            held = sender.serve(held)
            targets = [one.serve(cache) for one, cache in zip(receivers, targets, strict=True)]
    assert [future.result(0) > 0 for future in futures] == [True, False]
    assert_jax_holds(dst, targets, expected)


@pytest.mark.slow
def test_a_stream_reads_only_what_is_published_of_a_cache_that_keeps_changing():
    """Each step donates the cache, and a layer's tokens exist only from just before `publish`."""
    spec = oracle.spec(layout="NHD")
    values = oracle.model_values(spec, 8)
    dst = oracle.blank(oracle.spec())
    expected = oracle.with_tokens(dst, [5, 2], values, range(8))
    cache = altkv.JaxCache.allocate(spec, num_blocks=4, device=jax.devices("cpu")[2])
    step = jax.jit(altkv.write, static_argnums=1, donate_argnums=0)
    with connected([cache], [dst]) as ([sender], [receiver]):
        stream = sender.begin("t", 8)
        received = receiver.receive("t", [sender.address], [5, 2], range(8))
        for layer in range(2):
            key, value = (rows.numpy() for rows in oracle.rows(spec, values, layer))
            cache = step(cache, layer, key, value, np.array([12, 13, 14, 15, 4, 5, 6, 7], np.int32))
            stream.publish([3, 1], 8, [layer])
            while receiver.stats().bytes_moved < (layer + 1) * 2048:
                assert not received.done() or received.result()
                cache = sender.serve(cache)
        assert received.result(WAIT) == 4096
    oracle.assert_holds(dst, expected)


@pytest.mark.long
def test_a_transfer_through_host_staging_runs_the_tpu_kernel():
    """There and back, with the TPU's own layout. The last block's spare slots are zeroed."""
    specs = [altkv.MixedSpec([named("0", dtype="bf16", layout=one)]) for one in ("HND", "tpu")]
    src, dst = pair_of(*specs, 3)
    expected = dst.expected(src.fill())
    back = Engine(specs[0], 3, seed=3)
    (pages,) = in_jax(dst.caches[0], jax.devices("cpu")[1]).groups
    static = dataclasses.replace(pages._static, chip="tpu_interpreter")
    held = altkv.JaxMixedCache([altkv.JaxCache(static, pages.arrays)])
    with altkv.watch_pallas() as runs:
        held, returned = there_and_back(src, held, dst, back)
    assert {run.lowering for run in runs} == {"tpu_interpreter"}
    assert_jax_holds(dst, [held], expected)
    back.assert_holds(returned)


@pytest.mark.long
def test_a_device_that_nixl_cannot_reach_goes_through_host_memory(device, monkeypatch):
    """A GPU plays the TPU, when torch is said not to see it."""
    monkeypatch.setattr(jax_moves, "same_gpu", lambda device: None)
    src, dst = pair_of(hybrid("ND"), hybrid("DN", layout="NHD", block_size=3), 11)
    back = Engine(src.spec, 11, seed=3)
    expected = dst.expected(src.fill())
    held = in_jax(dst.caches[0], dlpack.jax_device(torch.device(device)))
    with altkv.watch_pallas() as runs:
        held, returned = there_and_back(src, held, dst, back)
    assert all(run.copied_bytes for run in runs)
    assert_jax_holds(dst, [jax.device_put(held, jax.devices("cpu")[0])], expected)
    back.assert_holds(returned)


def test_an_engines_state_is_adopted_and_replaced():
    spec = altkv.StateSpec(**STATE, conv_order="DN")
    conv = jnp.arange(2 * 16 * 3).astype(jnp.bfloat16).reshape(2, 16, 3)
    ssm = jnp.arange(2 * 2 * 24.0).reshape(2, 2, 4, 6)
    cache = altkv.JaxStateCache.adopt(spec, [(conv, ssm)])
    cache = jax.jit(lambda cache: cache.with_arrays(jax.tree.map(jnp.negative, cache.arrays)))(
        cache
    )
    ((conv_seen, ssm_seen),) = cache.to_torch().tensors
    assert np.array_equal(conv_seen.float(), -conv.astype(jnp.float32))
    assert np.array_equal(ssm_seen, -ssm)
    allocated = altkv.JaxMixedCache.allocate(hybrid("DN"), num_blocks=2).groups[1]
    assert [(a.shape, a.dtype) for a in allocated.arrays[0]] == [
        ((2, 16, 3), jnp.bfloat16),
        ((2, 2, 24), jnp.float32),
    ]


@pytest.mark.slow
def test_groups_may_share_arrays_but_not_blocks():
    pages = [jnp.zeros((4, 4, 4, 16))]
    specs = named("full"), named("window", window=6)
    cache = altkv.JaxMixedCache([altkv.JaxCache.adopt(one, pages, axes="BHNC") for one in specs])
    rows = jnp.ones((1, 4, 8))
    for group, slot in enumerate([5, 9]):
        cache = cache.with_group(group, altkv.write(cache.groups[group], 0, rows, rows, [slot]))
    (array,) = cache.arrays
    assert np.flatnonzero(np.asarray(array).any((1, 3))).tolist() == [5, 9]
    with pytest.raises(altkv.AltKVError, match="groups 0 and 1 share memory"):
        altkv.reshard(cache, [[1], [2]], cache, [[3], [3]], range(4))
    assert list(cache.tables("blocks", [[0], [3]], range(4), written=True)) == [0, 1]


def test_bad_input():
    cache = altkv.JaxMixedCache.allocate(hybrid("ND"), num_blocks=2)
    pages, state = cache.groups
    ((conv, ssm),) = state.arrays
    rows = jnp.ones((1, 4, 8))
    elsewhere = jax.device_put(state, jax.devices("cpu")[1])

    def traced(tables):
        return jax.jit(lambda t: altkv.reshard(cache, t, cache, [[0], [0]], range(4)))(tables)

    for call, match in [
        (lambda: altkv.JaxStateCache.adopt(state.spec, [(ssm, conv)]), "a conv state has shape"),
        (lambda: altkv.JaxStateCache.adopt(state.spec, [(conv, ssm[:1])]), "one number of blocks"),
        (lambda: altkv.JaxStateCache.adopt(state.spec, [(conv,)]), r"must be \(conv, ssm\)"),
        (lambda: altkv.JaxStateCache.allocate(pages.spec, num_blocks=1), "must be a StateSpec"),
        (lambda: state.with_arrays([(conv, ssm[:1])]), "but this cache needs"),
        (lambda: altkv.JaxMixedCache([pages, state.to_torch()]), "not a StateCache"),
        (lambda: altkv.JaxMixedCache([pages, state.spec]), "has layers of group 1"),
        (lambda: altkv.JaxMixedCache([pages, elsewhere]), "is on one device"),
        (lambda: altkv.JaxMixedCache([pages.spec]), "give rank"),
        (lambda: altkv.MixedCache([pages]), "go in a JaxMixedCache"),
        (lambda: cache.with_group(0, state), r"later state of groups\[0\]"),
        (lambda: altkv.write(cache, 0, rows, rows, [0]), "one of a mixed cache's groups"),
        (lambda: altkv.reshard(cache, [0], cache, [1], range(4)), "for each of 2 groups"),
        (lambda: traced([jnp.array([1]), jnp.array([0, 1])]), "state is in just one"),
        (lambda: altkv.serve(cache, []), "endpoints is empty"),
        (lambda: altkv.serve(cache, [cache]), "a Sender or a Receiver"),
    ]:
        with pytest.raises(altkv.AltKVError, match=match):
            call()


def test_gpus_are_matched_by_hardware_id_and_not_by_position(monkeypatch):
    """JAX was given GPUs 3 and 1, of which torch sees only the first two."""
    gpus = [SimpleNamespace(platform="gpu", local_hardware_id=number) for number in (3, 1)]
    monkeypatch.setattr(jax, "local_devices", lambda backend: gpus)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    find = dlpack.jax_device.__wrapped__
    assert find(torch.device("cuda:3")) is gpus[0]
    with pytest.raises(altkv.AltKVError, match=r"cannot see device cuda:0, only GPUs \[3, 1\]"):
        find(torch.device("cuda:0"))
    tpu = SimpleNamespace(platform="tpu", local_hardware_id=0)
    assert list(map(dlpack.same_gpu, [*gpus, tpu])) == [None, torch.device("cuda:1"), None]
