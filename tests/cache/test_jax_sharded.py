"""A cache that is sharded over a mesh of four CPU devices.

A torch `Engine` is the oracle. Its ranks' memory is joined into whole arrays, and cut out of them
again, with NumPy alone.
"""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import altkv
import oracle
from altkv.bridge.dlpack import jax_device
from altkv.cache.jax import jax_dtype
from altkv.core.formats import dtype_name
from altkv.core.groups import groups_of
from engines import Engine, connected

COLLECTIVES = r"(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("


def mesh_of(kind=AxisType.Auto, **shape):
    devices = np.array(jax.devices("cpu")[:4]).reshape(list(shape.values()))
    return Mesh(devices, tuple(shape), axis_types=(kind,) * len(shape))


def on(mesh, array, *partition):
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*partition)))


def hybrid(tp, conv_order, **side):
    """At TP 4, two ranks hold each KV head, and all hold the conv state's second section."""
    attention = oracle.spec(layers=1, layer_names=["attention"], kv_heads=2, tp=tp, **side)
    state = altkv.StateSpec(
        layers=1,
        layer_names=["mamba"],
        conv_sections=[(4, 4), (1, 8)],
        conv_rows=3,
        conv_order=conv_order,
        conv_dtype="bf16",
        ssm_heads=4,
        ssm_width=24,
        ssm_dtype="float32",
        tp=tp,
    )
    return altkv.MixedSpec([attention, state])


def memory_of(cache):
    """For each group of one torch rank, its tensors, each with the dimension of its heads."""
    groups = []
    for group in getattr(cache, "groups", [cache]):
        if isinstance(group, altkv.StateCache):
            ((conv, ssm),) = group.tensors
            groups.append([(conv, 2 if group.spec.conv_order == "ND" else 1), (ssm, 1)])
            continue
        order, sizes = oracle._order_and_sizes(group)
        pages = group.buffer.view(group.dtype).view([sizes[axis] for axis in order])
        groups.append([(pages, order.index("H"))])
    return groups


def adopted(engine, mesh, tp_axes, **scales):
    """The engine's ranks as one sharded cache, from a spec that does not say its TP."""
    arrays, specs, axes = [], [], {}
    for number, ranks in enumerate(zip(*map(memory_of, engine.caches), strict=True)):
        whole = []
        for shards in zip(*ranks, strict=True):
            (first, heads), *_ = shards
            bits = np.concatenate([oracle.bits(tensor).numpy() for tensor, _ in shards], heads)
            values = bits.view(jax_dtype(dtype_name(first.dtype)))
            whole.append(on(mesh, values, *[None] * heads, tp_axes))
        spec = groups_of(engine.spec)[number]
        specs.append(dataclasses.replace(spec, tp=1))
        if isinstance(spec, altkv.CacheSpec):
            axes[number] = spec.layout.replace("C", "KD")
        arrays.append(whole[0] if number in axes else [tuple(whole)])
    if isinstance(engine.spec, altkv.MixedSpec):
        return altkv.ShardedJaxCache.adopt(altkv.MixedSpec(specs), arrays, axes=axes, **scales)
    return altkv.ShardedJaxCache.adopt(specs[0], arrays[0], axes=axes[0], **scales)


def assert_sharded_holds(engine, cache, expected):
    """Every device counts, replicas included."""
    ranks = [[pair for group in memory_of(one) for pair in group] for one in engine.caches]
    for replica in range(cache.mesh.size // len(ranks)):
        for number, array in enumerate(jax.tree.leaves(cache)):
            for shard in array.addressable_shards:
                if shard.replica_id == replica:
                    first, heads = ranks[0][number]
                    tensor, _ = ranks[(shard.index[heads].start or 0) // first.shape[heads]][number]
                    bits = oracle.bits(tensor).numpy()
                    bits[:] = np.asarray(shard.data).view(bits.dtype)
        engine.assert_holds(expected)


def addresses(cache):
    shards = (shard for array in jax.tree.leaves(cache) for shard in array.addressable_shards)
    return [shard.data.unsafe_buffer_pointer() for shard in shards]


def collectives(compiled):
    """Each operation between devices in the compiled program, with the elements that it moves."""
    found = re.findall(rf"= \(?\w+\[([\d,]*)\].* {COLLECTIVES}", compiled.as_text())
    return [(name, math.prod(map(int, filter(None, shape.split(","))))) for shape, name in found]


def test_the_search_for_collectives_finds_a_gather():
    mesh = mesh_of(model=4)
    gather = jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, PartitionSpec()))
    compiled = gather.lower(on(mesh, np.zeros((3, 8), np.float32), None, "model")).compile()
    assert collectives(compiled) == [("all-gather", 24)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_write_and_read_run_in_place_with_nothing_between_devices(kind):
    """The ranks are not in the mesh's order, and each head has a scale of its own."""
    mesh, tp_axes = mesh_of(kind, a=2, b=2), ("b", "a")
    engine = Engine(oracle.spec(tp=4, dtype="fp8"), 5, seed=1)
    scales = {"k_scale": [[1] * 4, [0.5, 7, 2, 3]], "v_scale": 4}
    cache = adopted(engine, mesh, tp_axes, **scales)
    assert (cache.spec, cache.tp_axes) == (engine.spec, tp_axes)
    key, value = 9 * torch.randn(2, 3, 4, 8, generator=torch.Generator().manual_seed(0))
    slots = [6, -1, 1]
    for rank, own in enumerate(engine.caches):
        own.set_scales(**scales)
        altkv.write(own, 1, key[:, rank, None], value[:, rank, None], slots)
    ranks_rows = [altkv.read(own, 1, slots, dtype=torch.float32) for own in engine.caches]

    def step(cache, key, value, slots):
        cache = altkv.write(cache, 1, key, value, slots)
        return cache, altkv.read(cache, 1, slots, dtype=jnp.float32)

    # The values come whole, as in a model that has not sharded them yet.
    given = on(mesh, key.numpy(), None, tp_axes), on(mesh, value.numpy()), on(mesh, np.int32(slots))
    compiled = jax.jit(step, donate_argnums=0).lower(cache, *given).compile()
    assert collectives(compiled) == []
    before = addresses(cache)
    cache, rows = compiled(cache, *given)
    assert addresses(cache) == before
    assert np.array_equal(rows, np.concatenate(list(map(np.stack, ranks_rows)), axis=2))
    assert_sharded_holds(engine, cache, engine.contents())


@pytest.mark.slow
def test_a_group_with_fewer_heads_than_ranks_is_written_outside_jit():
    engine = Engine(hybrid(4, "ND"), 5, seed=1)
    cache = adopted(engine, mesh_of(AxisType.Explicit, model=4), "model")
    rows = torch.arange(32.0).view(2, 2, 8)
    for rank, own in enumerate(engine.caches):
        altkv.write(own.groups[0], 0, rows[:, rank // 2, None], -rows[:, rank // 2, None], [7, 2])
    with jax.set_mesh(cache.mesh):
        given = jnp.asarray(rows.numpy())
        cache = cache.with_group(0, altkv.write(cache.groups[0], 0, given, -given, [7, 2]))
        assert np.array_equal(altkv.read(cache.groups[0], 0, [7, 2]), [rows, -rows])
    assert_sharded_holds(engine, cache, engine.contents())
    seen = [rank.to_torch().groups[0] for rank in cache.ranks]
    assert [altkv.read(pages, 0, [7])[0][0, 0, 0] for pages in seen] == [0, 0, 8, 8]


@pytest.mark.parametrize(
    ("src_axes", "dst_axes", "crossing"),
    [
        pytest.param(("a", "b"), ("a", "b"), 0, marks=pytest.mark.slow, id="tp4-tp4"),
        pytest.param(("a",), ("a", "b"), 0, marks=pytest.mark.long, id="tp2-tp4"),
        pytest.param(("a", "b"), ("a",), 1, marks=pytest.mark.slow, id="tp4-tp2"),
        pytest.param(("a", "b"), ("b",), 2, marks=pytest.mark.long, id="tp4-other-tp2"),
    ],
)
def test_reshard_moves_between_devices_only_the_tokens_that_must(src_axes, dst_axes, crossing):
    mesh = mesh_of(AxisType.Explicit, a=2, b=2)
    src = Engine(oracle.spec(tp=2 ** len(src_axes)), 9, seed=1).fill()
    dst = Engine(oracle.spec(tp=2 ** len(dst_axes), layout="LKBNHD", block_size=3), 9, seed=2)
    expected = dst.expected(src, 2, cleared=False)
    source, target = adopted(src, mesh, src_axes), adopted(dst, mesh, dst_axes)
    given = source, on(mesh, np.int32(src.blocks)), target, on(mesh, np.int32(dst.blocks))
    move = jax.jit(lambda *given: altkv.reshard(*given, range(2, 9)), donate_argnums=2)
    compiled = move.lower(*given).compile()
    one_heads_tokens = 7 * 2 * 2 * 8  # of two layers' K and V
    assert collectives(compiled) == [("collective-permute", one_heads_tokens)] * crossing
    before = addresses(target)
    target = compiled(*given)
    assert addresses(target) == before
    assert_sharded_holds(dst, target, expected)


@pytest.mark.long
def test_a_hybrid_is_resharded_and_converted_outside_jit():
    mesh = mesh_of(a=2, b=2)
    src = Engine(hybrid(4, "ND"), 9, seed=1).fill()
    dst = Engine(hybrid(2, "DN", dtype="fp8"), 9, seed=2, scales={"attention": [7, 0.5]})
    expected = dst.expected(src, cleared=False)
    source = adopted(src, mesh, ("a", "b"))
    target = adopted(dst, mesh, "b", k_scale={0: 7}, v_scale=0.5)
    target = altkv.reshard(source, src.blocks, target, dst.blocks, range(9))
    assert_sharded_holds(dst, target, expected)


@pytest.mark.slow
def test_a_hybrid_on_four_devices_is_received_from_torch_at_tp_2_and_sent_back():
    prefill = Engine(hybrid(2, "ND"), 13, seed=1).fill()
    decode = Engine(hybrid(4, "DN", layout="NHD", block_size=8), 13, seed=2)
    again = Engine(prefill.spec, 13, seed=3)
    expected, returned = decode.expected(prefill), again.expected(decode)
    cache = adopted(decode, mesh_of(AxisType.Explicit, model=4), "model")
    before = addresses(cache)

    def start(ticket, senders, src, receivers, dst):
        leases = [sender.offer(ticket, src.blocks, 13) for sender in senders]
        names = [sender.address for sender in senders]
        return leases + [one.receive(ticket, names, dst.blocks, range(13)) for one in receivers]

    with (
        connected(prefill.caches, cache.ranks) as (torch_senders, receivers),
        connected(cache.ranks, again.caches) as (senders, torch_receivers),
        jax.set_mesh(cache.mesh),
    ):
        there = start("there", torch_senders, prefill, receivers, decode)
        cache = altkv.serve(cache, receivers, until=there)
        assert addresses(cache) == before
        cache = jax.jit(lambda cache: cache, donate_argnums=0)(cache)  # a step of the engine
        back = start("back", senders, decode, torch_receivers, again)
        cache = altkv.serve(cache, senders + receivers, until=back)
        with pytest.raises(altkv.AltKVError, match="not a later state of the cache of rank 1"):
            senders[1].serve(cache.ranks[0])
    moved = sum(future.result(0) or 0 for future in there + back)
    specs = prefill.spec, decode.spec, again.spec
    assert moved == sum(altkv.plan_transfer(*specs[n : n + 2], range(13)).nbytes for n in (0, 1))
    assert_sharded_holds(decode, cache, expected)
    again.assert_holds(returned)


@pytest.mark.long
def test_a_stream_from_torch_reaches_every_replica_and_is_streamed_back():
    src = Engine(oracle.spec(), 8, seed=1).fill()
    dst = Engine(oracle.spec(tp=2), 8, seed=2)
    again = Engine(src.spec, 8, seed=3)
    expected, returned = dst.expected(src), again.expected(dst)
    cache = adopted(dst, mesh_of(data=2, model=2), "model")

    def stream(cache, ticket, senders, src, receivers, dst, served):
        """The second layer is published only when the first has arrived."""
        streams = [sender.begin(ticket, 8) for sender in senders]
        names = [sender.address for sender in senders]
        futures = [one.receive(ticket, names, dst.blocks, range(8)) for one in receivers]
        for layer in range(2):
            assert not any(future.done() for future in futures)
            for one in streams:
                one.publish(src.blocks, 8, [layer])
            while sum(one.stats().bytes_moved for one in receivers) < (layer + 1) * 2048:
                assert all(future.result() for future in futures if future.done())
                cache = altkv.serve(cache, served)
        cache = altkv.serve(cache, served, until=futures)
        assert sum(future.result(0) for future in futures) == 4096
        return cache

    with (
        connected(src.caches, cache.ranks) as (torch_senders, receivers),
        connected(cache.ranks, again.caches) as (senders, torch_receivers),
    ):
        cache = stream(cache, "there", torch_senders, src, receivers, dst, receivers)
        cache = stream(cache, "back", senders, dst, torch_receivers, again, senders)
    assert_sharded_holds(dst, cache, expected)
    again.assert_holds(returned)


@pytest.mark.long
def test_a_mesh_of_one_device_of_any_kind(device):
    """All that one GPU can show: that its kernels run under `shard_map`, in place."""
    mesh = Mesh(np.array([jax_device(torch.device(device))]), ("model",))
    src = Engine(hybrid(1, "ND"), 9, seed=1).fill()
    dst = Engine(hybrid(1, "DN", layout="NHD", block_size=3), 9, seed=2)
    rows = torch.arange(32.0).view(2, 2, 8)
    source = adopted(src, mesh, "model")
    target = jax.tree.map(jnp.copy, adopted(dst, mesh, "model"))  # NumPy's memory is not donated
    altkv.reshard(src.caches[0], src.blocks, dst.caches[0], dst.blocks, range(9))
    altkv.write(dst.caches[0].groups[0], 0, rows, -rows, [7, 2])

    @jax.jit(donate_argnums=1)
    def step(source, target, rows):
        target = altkv.reshard(source, src.blocks, target, dst.blocks, range(9))
        return target.with_group(0, altkv.write(target.groups[0], 0, rows, -rows, [7, 2]))

    before = addresses(target)
    target = step(source, target, on(mesh, rows.numpy()))
    assert addresses(target) == before
    assert_sharded_holds(dst, target, dst.contents())


@pytest.mark.long
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_the_kernels_for_four_gpus_lower_with_none(kind, monkeypatch):
    """With scales that differ between ranks, and heads that change device."""
    for module in ("altkv.cache.jax", "altkv.cache.jax_state"):
        monkeypatch.setattr(f"{module}.chip_of", lambda device: "gpu")
    mesh = mesh_of(kind, a=2, b=2)
    src, dst = Engine(hybrid(4, "ND"), 9, seed=1), Engine(hybrid(2, "DN", dtype="fp8"), 9, seed=2)
    source = adopted(src, mesh, ("a", "b"))
    target = adopted(dst, mesh, "a", k_scale=[[2, 7]])

    def step(source, target, rows, slots):
        target = altkv.reshard(source, src.blocks, target, dst.blocks, range(9))
        return altkv.write(target.groups[0], 0, rows, rows, slots), target.groups[1]

    given = on(mesh, np.ones((2, 2, 8), np.float32)), on(mesh, np.int32([7, 2]))
    with altkv.watch_pallas() as runs:
        traced = jax.jit(step).trace(source, target, *given)
    assert [run.lowering for run in runs] == ["mosaic_gpu"] * 2
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "@mosaic_gpu" in text
    assert "all_gather" not in text


def test_tp_comes_from_the_sharding():
    mesh = mesh_of(data=1, a=2, b=2)
    latent = {"layers": 1, "kv_heads": 1, "v_head_dim": 0}
    latents = [on(mesh, np.zeros((2, 4, 8), np.float32))]
    for tp, axes in [(1, ()), (2, ("a",)), (4, ("a", "b"))]:
        cache = altkv.ShardedJaxCache.adopt(oracle.spec(**latent, tp=tp), latents, axes="BND")
        assert (cache.tp_axes, [one.rank for one in cache.ranks]) == (axes, list(range(tp)))
    pages = on(mesh, np.zeros((2, 4, 4, 2, 128), jnp.bfloat16), None, None, ("data", "b"))
    cache = altkv.ShardedJaxCache.adopt(oracle.spec(layers=1, dtype="bf16", layout="tpu"), [pages])
    assert [one.arrays[0].device for one in cache.ranks] == list(mesh.devices[0, 0])


def test_bad_input():
    mesh, spec = mesh_of(a=2, b=2), oracle.spec(layers=1)

    def pages(*partition, heads=4, mesh=mesh):
        return [on(mesh, np.zeros((2, heads, 4, 16), np.float32), *partition)]

    def adopt(arrays, spec=spec, **options):
        return altkv.ShardedJaxCache.adopt(spec, arrays, **{"axes": "BHNC"} | options)

    def two(*arrays, **options):
        groups = [oracle.spec(layers=1, layer_names=[name]) for name in "xy"]
        return adopt(arrays, altkv.MixedSpec(groups), **options)

    cache, rows, narrow = adopt(pages(None, "a")), jnp.ones((1, 2, 8)), jnp.ones((1, 4, 7))
    elsewhere = adopt(pages(None, "m", mesh=mesh_of(m=4)))
    donated = adopt(pages(None, "a"))
    donated.arrays[0].delete()
    for call, match in [
        (lambda: adopt(pages("a")), "dimension 0 .* only dimension 1, its heads"),
        (lambda: adopt(pages(None, "a", heads=8)), "in one device's shard, with tp=2: K of"),
        (lambda: adopt(pages(None, "a"), oracle.spec(layers=1, tp=8)), "leave tp out"),
        (lambda: adopt(pages(None, "a"), oracle.spec(layers=1, tp=2, dcp=2)), "dcp=2"),
        (lambda: adopt(pages(None, "a"), axes=None), "axes must be the meaning"),
        (lambda: adopt([jnp.zeros((2, 4, 4, 16))]), "give each a NamedSharding"),
        (lambda: jax.jit(adopt)(pages(None, "a")), "adopt outside it"),
        (lambda: two(pages(None, "a"), pages(None, "b")), "two different ranks"),
        (lambda: two(pages(None, ("a", "b")), pages(None, "a", heads=2)), "same on each 2"),
        (lambda: two(pages(None, "a"), elsewhere.arrays), "on one mesh, not on 2"),
        (lambda: two(pages(None, "a")), "each of 2 groups"),
        (lambda: two(pages(), pages(), k_scale={2: 1}), "k_scale names group 2"),
        (lambda: two(pages(), pages()).with_group(0, cache), "later state of groups"),
        (lambda: cache.groups, "only the cache of a MixedSpec"),
        (lambda: cache.with_arrays(pages(None, "b")).ranks, "keep its sharding"),
        (lambda: altkv.JaxCache.adopt(spec, cache.arrays, axes="BHNC"), "ShardedJaxCache.adopt"),
        (lambda: altkv.write(cache, 0, rows, rows, [0]), "all the model's heads"),
        (lambda: altkv.write(cache, 0, narrow, narrow, [0]), r"\(1, 4, 7\), .* 8 channels"),
        (lambda: altkv.read(cache, 0, [8]), "past the cache's last"),
        (lambda: altkv.read(donated, 0, [0]), "was donated"),
        (lambda: altkv.reshard(cache, [2], cache, [0], range(4)), "names block 2"),
        (lambda: altkv.reshard(cache, [1], elsewhere, [0], range(4)), "works on one mesh"),
        (lambda: altkv.reshard(cache, [1], cache.ranks[0], [0], range(4)), "one of its ranks"),
        (lambda: altkv.Sender(cache, model="m"), "one of its ranks"),
    ]:
        with pytest.raises(altkv.AltKVError, match=match):
            call()
