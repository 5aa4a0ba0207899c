"""The Pallas kernels for chips that are not here: lowered, interpreted or compiled ahead."""

import dataclasses
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
import torch

import altkv
import oracle
from altkv.bridge.dlpack import array_of
from altkv.check.numbers import one_nan
from altkv.core.layout import Layout
from altkv.pallas_kernels import tiled
from altkv.pallas_kernels.operands import LaunchSpec, MemoryView

pytestmark = pytest.mark.slow


def on_chip(cache, chip):
    return altkv.JaxCache(dataclasses.replace(cache._static, chip=chip), cache.arrays)


def write_and_reshard(src, dst, key, value, slots):
    src = altkv.write(src, 1, key, value, slots)
    return src, altkv.reshard(src, [1, 0], dst, [0], range(3, 20))


def trace(chip, dtypes, layouts, sharding=None, width=128):
    """Both operations on half of Llama 3 8B's heads, with no arrays."""

    def cache(**fields):
        spec = oracle.spec(kv_heads=8, head_dim=width, **fields)
        scale = {"k_scale": 7} if spec.scaled else {}
        return on_chip(altkv.JaxCache.allocate(spec, spec.tp - 1, num_blocks=2, **scale), chip)

    src, dst = (
        cache(dtype=dtypes[0], layout=layouts[0], block_size=16),
        cache(dtype=dtypes[-1], layout=layouts[1], block_size=32, tp=2),
    )
    rows = jnp.zeros((5, 8, width), jnp.float32 if dtypes[0] == "fp32" else jnp.bfloat16)
    arguments = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding),
        (src, dst, rows, rows, jnp.arange(5)),
    )
    return jax.jit(write_and_reshard, donate_argnums=(0, 1)).trace(*arguments)


@pytest.mark.parametrize(
    ("dtypes", "layouts", "width"),
    [
        (["bf16"], ("HND", "NHD"), 128),
        (["e4m3", "e5m2"], ("LBNKDH", "HND"), 46),
        (["fp32"], ("NHD", "HND"), 1),
    ],
    ids=str,
)
def test_mosaic_gpu_lowers_any_shape_with_no_gpu(dtypes, layouts, width):
    with altkv.watch_pallas() as runs:
        traced = trace("gpu", dtypes, layouts, width=width)
    assert [run.lowering for run in runs] == ["mosaic_gpu"] * 2
    calls = re.findall("custom_call @.*", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert ["@mosaic_gpu" in call for call in calls] == [True] * 2
    # Only the cache is written. Were a source taken to be too, XLA would copy it.
    assert [call.count("output_operand_alias<") for call in calls] == [1] * 2


@pytest.mark.parametrize("gib", [1, 3, 5])
def test_an_older_gpu_takes_the_triton_lowering_unless_that_would_wrap_round(gib):
    spec = oracle.spec(layers=1, kv_heads=1, head_dim=64, dtype="fp8")
    shape = spec.shape((gib << 30) // (64 * 8))
    key, value = Layout.parse("HND").dense(shape)
    view = MemoryView(shape.elements, 1, key.strides, (key.offsets, value.offsets))
    arguments = LaunchSpec("reshard", 16, 2, 1, 64, None), view, view, "old_gpu"
    if gib == 3:
        with pytest.raises(altkv.AltKVError, match="fp8 cache of 2 to 4 GiB"):
            tiled.plan(*arguments)
    else:
        assert tiled.plan(*arguments)[0].lowering == "triton"


@pytest.mark.parametrize(
    ("dtype", "to", "layouts"),
    [
        ("bf16", "bf16", ("NHD", "LKBNHD")),
        ("fp8_e4m3", "bf16", ("BLNHC", "tpu")),
        ("fp32", "fp32", ("LBKNHD", "BLNHC")),
    ],
)
def test_the_tpu_form_in_the_tpu_interpreter(dtype, to, layouts):
    scales = {"k_scale": [[1] * 4, [0.5, 7, 2, 3]], "v_scale": 0.1} if "fp8" in dtype else {}
    src = oracle.blank(oracle.spec(dtype=dtype, layout=layouts[0], block_size=16), **scales)
    dst_spec = oracle.spec(dtype=to, layout=layouts[1], block_size=32, tp=2)
    dst = oracle.blank(dst_spec, rank=1)
    source = oracle.spec(dtype="bf16" if scales else dtype)
    rows, slots = oracle.rows(source, oracle.model_values(source, 4), 1), [20, -1, 2, 128]

    caches = [on_chip(altkv.JaxCache.from_torch(c), "tpu_interpreter") for c in (src, dst)]
    with altkv.watch_pallas() as runs:
        results = [
            cache.to_torch() for cache in write_and_reshard(*caches, *map(array_of, rows), slots)
        ]
    assert {run.lowering for run in runs} == {"tpu_interpreter"}
    altkv.write(src, 1, *rows, slots, backend="torch")
    altkv.reshard(src, [1, 0], dst, [0], range(3, 20), backend="torch")
    for result, expected in zip(results, (src, dst), strict=True):
        actual, wanted = (oracle.bits(c.buffer.view(c.dtype)) for c in (result, expected))
        if expected.spec.dtype != src.spec.dtype:
            actual, wanted = (one_nan(bits, expected.spec.dtype) for bits in (actual, wanted))
        assert torch.equal(actual, wanted)


def test_a_tpu_refuses_head_major_pages():
    with pytest.raises(altkv.AltKVError, match="use a token-major layout"):
        trace("tpu", ["bf16"], ("HND", "NHD"))


def compile_for_tpus():
    from jax.experimental import topologies

    for topology in ("v5e:2x2", "v6e:2x2"):
        device = topologies.get_topology_desc(topology, "tpu").devices[0]
        for dtypes in (["bf16"], ["fp32"], ["e4m3"], ["bf16", "e4m3"], ["e4m3", "fp16"]):
            layouts = ("NHD", "LKBNHD" if len(dtypes) == 1 else "tpu")
            traced = trace("tpu", dtypes, layouts, jax.sharding.SingleDeviceSharding(device))
            print(traced.lower().compile().as_text().count('custom_call_target="tpu_custom_call"'))


@pytest.mark.skipif(
    not os.environ.get("ALTKV_TEST_LIBTPU"),
    reason="opt-in: install jax[tpu], set ALTKV_TEST_LIBTPU=1",
)
def test_the_tpu_form_compiles_with_libtpu():
    """libtpu would ask a cloud metadata server about the machine, so it gets no network."""
    env = os.environ | {"TPU_SKIP_MDS_QUERY": "1", "JAX_PLATFORMS": "cpu"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    script = "import test_pallas_chips; test_pallas_chips.compile_for_tpus()"
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", script]
    assert subprocess.check_output(command, env=env, text=True).split() == ["2"] * 10
