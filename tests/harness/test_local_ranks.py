"""The harness of `altkv transfer`: its ranks, its byte oracle and its check of memory."""

from dataclasses import replace

import pytest
import torch

import altkv
import oracle
from altkv.core.groups import sections_of
from altkv.deploy.configs import Attention, Model, Recurrent
from altkv.deploy.models import PRESETS
from altkv.deploy.plan import run_plan
from altkv.deploy.sides import parse_side, parse_sides
from altkv.harness.ranks import memory, pattern, transfer
from altkv.harness.ranks.group import RankGroup
from altkv.harness.ranks.rank import RankConfig

# Both sides differ in every respect that applies: (prefill, decode, bytes of 8,192 tokens).
DIFFERING = {
    "llama-3-8b": (
        "tp=2,dcp=2,interleave=3,layout=rocm,block=96,kernel_block=16",
        "pp=3,layout=NHD,block=40,kernel_block=8,dtype=fp8",
        1 << 29,
    ),
    "llama-3-70b": (
        "pp=3,layout=tpu,block=32,dtype=e5m2",
        "tp=2,dcp=2,layout=rocm-shuffle,block=64,kernel_block=16,dtype=fp16",
        80 << 24,
    ),
    "qwen3-0.6b": (
        "tp=2,layout=BLNHC,block=5,dtype=e4m3",
        "tp=2,dcp=2,interleave=16,pp=2,layout=LKHBND,block=32,kernel_block=8,dtype=e5m2",
        28 << 24,
    ),
    "gemma-3-27b": (
        "pp=2,layout=NHD,block=64,kernel_block=16",
        "tp=4,dcp=2,interleave=4,layout=LKBHND,block=12,dtype=fp8",
        (10 * 8192 + 52 * 1024) << 12,
    ),
    "deepseek-v3": (
        "tp=2,pp=2,layout=BLND,block=64,kernel_block=32",
        "tp=3,dcp=3,interleave=2,dtype=fp8",
        61 * 576 * 8192,
    ),
    "nemotron-h-8b": (
        "tp=2,conv=DN,layout=NHD,block=528,kernel_block=16,dtype=fp16",
        "tp=2,dcp=2,pp=2,block=1056,kernel_block=32,dtype=fp8",
        (4 << 24) + 24 * (3 * 10240 * 2 + (4 << 20)),
    ),
}


def differing_sides(preset, num_layers=None):
    model = PRESETS[preset]._replace(layers=PRESETS[preset].layers[:num_layers])
    prefill, decode, _ = DIFFERING[preset]
    return parse_side("prefill", prefill, model), parse_side("decode", decode, model)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_has_a_plan_between_sides_that_differ_in_everything(preset):
    prefill, decode = differing_sides(preset)
    plan = altkv.plan_transfer(prefill.spec, decode.spec, range(8192))
    assert plan.nbytes == DIFFERING[preset][2]


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        pytest.param("torch", "cpu", marks=pytest.mark.slow),
        pytest.param("pallas", "cpu", marks=pytest.mark.long),  # JAX holds both sides
        pytest.param("pallas", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_transfer_of_every_other_kind_of_cache(backend, device):
    tokens = 300
    latent = Attention(1, 512, 0, part="latent", dtype="fp8_ds_mla_v4", tokens_per_slot=128)
    compressor = Attention(1, 64, 0, window=8, part="compressor", dtype="float32", block=4)
    unfilled = replace(latent, part="unfilled", tokens_per_slot=512, block=512)
    indexer = Attention(1, 128, 0, part="indexer", dtype="fp8_indexer")
    layers = (
        (Attention(2, 32, attention_chunk=256), indexer),
        (latent, unfilled, compressor),
        Recurrent(conv_sections=((4, 16),), conv_rows=2),
        Recurrent(ssm_heads=2, ssm_width=64, ssm_dtype="float32"),
        *[None] * 4,  # all of decode's second stage
    )
    prefill, decode = (
        f"dtype=nvfp4,block=128,tp=2,backend={backend}",
        f"dtype=nvfp4,block=256,layout=BLNHC,conv=DN,pp=2,backend={backend}",
    )
    sides = parse_sides(Model("m", 2, "bfloat16", layers), [prefill], [decode])
    result = transfer.run_transfer(*sides, tokens, device, print)
    assert (result.exact, result.wrong_bytes) == (True, 0)
    assert result.bytes_transferred == run_plan(sides, tokens, device).bytes_transferred


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "num_layers", "tokens", "device"),
    [
        ("gemma-3-27b", 6, 1101, "cpu"),  # long enough for both sides' windows to drop blocks
        ("nemotron-h-8b", 20, 37, "cpu"),
        *(pytest.param(preset, None, 8192, "cuda", marks=pytest.mark.gpu) for preset in PRESETS),
    ],
)
def test_a_transfer_between_sides_that_differ_in_everything(preset, num_layers, tokens, device):
    sides = differing_sides(preset, num_layers)
    result = transfer.run_transfer(*sides, tokens, device, print)
    assert (result.exact, result.wrong_bytes) == (True, 0)
    plan = run_plan(sides, tokens, device)
    assert plan.bytes_transferred == result.bytes_transferred
    assert plan.staging_bytes == result.staging_bytes


@pytest.mark.slow
def test_a_ranks_refusal_names_the_rank():
    absent = [RankConfig("decode", 1, (oracle.spec(), oracle.spec()), (1,), "cpu")]
    refusal = pytest.raises(altkv.AltKVError, match="decode rank 1: with tp=1, rank must be")
    with refusal, RankGroup(absent) as group:
        group.call(absent, "wipe")


@pytest.mark.parametrize("layout", ["BKHLND", "rocm-shuffle", "tpu"])
def test_the_check_sees_one_wrong_byte_anywhere(layout):
    spec = oracle.spec(layout=layout, tp=2, layers=1, window=6)
    cache, blocks = oracle.blank(spec, rank=1, num_blocks=4), [3, 2, 0]
    expected = pattern.Pattern(*sections_of(spec) * 2, 10, cache.device)
    slots, zeros = oracle.slots_of(spec, blocks, range(12)), torch.zeros(2, 2, 8)
    values = torch.stack(expected.sent(1, "0"))
    assert len(oracle.bits(values).unique()) == values.numel()
    altkv.write(cache, 0, *values[:, 4:], slots[4:10])
    altkv.write(cache, 0, zeros, zeros, slots[10:])

    def wrong_bytes():
        return expected.wrong_bytes(1, "0", next(pattern.paged_layers(cache)), blocks)

    assert wrong_bytes() == 0
    for position in range(0, len(cache.buffer), len(cache.buffer) // 97):
        cache.buffer[position] ^= 1
        assert wrong_bytes() == 1
        cache.buffer[position] ^= 1


def test_a_containers_limit_is_what_is_free(run_here, monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text(f"{2 << 30}\n")
    (tmp_path / "memory.stat").write_text(f"anon {1 << 30}\nfile {1 << 30}\nshmem {1 << 29}\n")
    monkeypatch.setattr(memory, "CGROUP", tmp_path)
    status, _, err = run_here("transfer", "--tokens", "4000", "--device", "cpu")
    assert (status, "on cpu and 0.5 GiB is free: use fewer --tokens" in err) == (2, True)
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.free_bytes("cpu") > 1 << 29


def test_each_gpu_must_hold_its_ranks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    free = {"cuda:0": 80 << 30, "cuda:1": 1 << 30}
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free[device], 80 << 30))
    sides = [parse_side(role, "", PRESETS["llama-3-8b"]) for role in ("prefill", "decode")]
    with pytest.raises(altkv.AltKVError, match=r"need 1\.7 GiB on cuda:1 and 1\.0 GiB is free"):
        transfer.run_transfer(*sides, 8192, "cuda", print)
