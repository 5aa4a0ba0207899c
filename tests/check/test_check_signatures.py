"""Each signature passes a right kernel, and names the fault that is planted in a wrong one."""

import json
import shlex

import pytest
import torch

import altkv
import faulty_jax_kernels
import faulty_kernels
import faulty_mla_kernels
from altkv.check.kinds import draw_cases
from altkv.check.scope import parse_case
from altkv.check.signatures import SIGNATURES

# Every new shape is compiled, so these keep a JAX kernel's cases few and alike.
SMALL = {"signature": "jax", "head_sizes": 32, "block_sizes": 4}
SEED = 2  # whose first cases have far blocks and padded entries


def failures(kernel, **options):
    with pytest.raises(altkv.CheckFailed) as caught:
        altkv.check_kernel(kernel, **options)
    return caught.value.report.failures


def passes(kernel, cases, **options):
    (tally,) = altkv.check_kernel(kernel, cases=cases, **options).results
    return tally.passed == cases


@pytest.mark.parametrize("signature", SIGNATURES)
def test_cases_are_valid_and_survive_json(signature):
    scope = SIGNATURES[signature].scope
    for case in draw_cases(3, 200, scope):
        assert parse_case(case.to_json(), scope) == case


def test_a_case_of_one_signature_is_refused_by_the_others():
    scopes = {name: SIGNATURES[name].scope for name in ("flash", "mla", "gather")}
    for name, scope in scopes.items():
        (case,) = draw_cases(0, 1, scope)
        for other in scopes.keys() - {name}:
            with pytest.raises(altkv.AltKVError, match="cannot replay"):
                parse_case(case.to_json(), scopes[other])


def test_an_mla_writer_is_given_what_vllm_gives(device):
    def watchful(kv_c, k_pe, cache, slots, kv_cache_dtype, scale):
        _, size, width = cache.shape
        assert kv_c.shape[1] + k_pe.shape[1] == width
        assert (kv_c.stride(1), k_pe.stride(1), cache.stride(2)) == (1, 1, 1)
        assert cache.dtype == (kv_c.dtype if kv_cache_dtype == "auto" else torch.uint8)
        assert (slots.dtype, scale.dtype) == (torch.int64, torch.float32)
        sizes.add((kv_c.shape[1], k_pe.shape[1]))
        rows.add((kv_c.is_contiguous(), k_pe.is_contiguous()))
        gaps.add((cache.stride(0) > size * cache.stride(1), cache.stride(1) > width))
        faulty_mla_kernels.write(kv_c, k_pe, cache, slots, kv_cache_dtype, scale)

    sizes, rows, gaps = set(), set(), set()
    assert passes(watchful, 19, signature="mla", device=device)
    assert sizes == {(512, 64), (256, 64), (512, 0)}
    assert rows >= {(True, True), (True, False), (False, False)}
    assert gaps >= {(False, False), (True, False), (True, True)}


def test_a_gather_is_given_what_vllm_gives(device):
    def watchful(cache, dst, tables, cu_seq_lens, token_to_seq, count, dtype, scale, starts):
        indices = (tables, cu_seq_lens, token_to_seq, starts)
        assert all(t.dtype == torch.int32 and t.is_contiguous() for t in indices)
        assert len(tables) == len(starts) == len(cu_seq_lens) - 1
        assert len(dst) >= count == len(token_to_seq) == cu_seq_lens[-1]
        assert (dst.stride(), cache.stride(2)) == ((cache.shape[2], 1), 1)
        assert cache.dtype == (dst.dtype if dtype == "auto" else torch.uint8)
        # vLLM's kernel moves 16 bytes at a time.
        steps = [
            cache.data_ptr(),
            dst.data_ptr(),
            *(n * cache.itemsize for n in cache.stride()[:2]),
        ]
        assert not any(step % 16 for step in steps)
        faulty_mla_kernels.gather(
            cache, dst, tables, cu_seq_lens, token_to_seq, count, dtype, scale, starts
        )

    assert passes(watchful, 25, signature="gather", device=device)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("write_dense_blocks", "use the cache's block stride"),
        ("write_dense_entries", "use the cache's token stride"),
        ("write_rope_first", "k_pe is stored before kv_c"),
        ("write_no_rope", "k_pe is never written"),
        ("write_contiguous_rope", "kv_c and k_pe are taken to be contiguous"),
        ("write_unscaled_rope", "the scale is not applied to k_pe"),
        ("write_padding", "such as -1, is padding"),
        ("write_32_bit", "32-bit offsets"),
        ("gather_dense_blocks", "use the cache's block stride"),
        ("gather_dense_entries", "use the cache's token stride"),
        ("gather_from_token_0", "seq_starts is ignored"),
        ("gather_aligned", "seq_starts is rounded down"),
        ("gather_first_table", "the first block table"),
        ("gather_unscaled", "the scale is not applied"),
        ("gather_as_e4m3", "read as fp8_e4m3, though the cache is fp8_e5m2"),
        ("gather_full_blocks", "last block is left out unless it is full"),
        ("gather_clears_dst", "outside the first num_tokens rows"),
        pytest.param("gather_32_bit", "32-bit offsets", marks=pytest.mark.long),
    ],
)
def test_a_planted_fault_is_the_one_cause_given(name, cause):
    signature = "mla" if name.startswith("write") else "gather"
    kernel = getattr(faulty_mla_kernels, name)
    (failure,) = failures(kernel, signature=signature, cases=18, seed=SEED)
    assert cause in failure.cause


@pytest.mark.long
def test_a_failure_replays_with_its_signature(run_here, monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath / "tests")
    (failure,) = failures(faulty_mla_kernels.gather_unscaled, signature="gather", cases=5)
    status, out, _ = run_here(*shlex.split(failure.replay)[1:], "--json")
    (again,) = json.loads(out)["failures"]
    assert (status, again["detail"], again["cause"]) == (1, failure.detail, failure.cause)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cases", "options"),
    [
        ("correct", 5, {"signature": "jax"}),
        ("pallas", 1, SMALL),
        ("head_major", 1, SMALL | {"layouts": "KHBND"}),
        ("tpu", 2, SMALL | {"layouts": "tpu", "dtypes": ["bf16", "fp8"]}),
    ],
)
def test_a_right_jax_writer_passes(name, cases, options, device):
    kernel, tolerance = getattr(faulty_jax_kernels, name), int(device == "cuda")  # for XLA's `/`
    assert passes(kernel, cases, device=device, tolerance=tolerance, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "cause"),
    [
        ("wraps_padding", "bf16", "such as -1, is padding"),
        pytest.param(
            "as_hnd", "bf16", "written as HND, though the cache is LKBNHD", marks=pytest.mark.long
        ),
        ("no_scale", "fp8", "the scale is not applied"),
        ("returns_old_values", "bf16", "V is never written"),
        ("returns_one", "bf16", "must return the new caches"),
        pytest.param("returns_float32", "bf16", "must return the new", marks=pytest.mark.long),
    ],
)
def test_a_planted_fault_in_a_jax_writer(name, dtype, cause):
    kernel = getattr(faulty_jax_kernels, name)
    (failure,) = failures(kernel, cases=1, seed=3, dtypes=dtype, **SMALL)
    assert cause in failure.cause


def test_rocms_layouts_are_tried_when_they_are_named(device):
    plain, shuffled = map(faulty_kernels.rocm_writer, (False, True))
    assert passes(plain, 10, layouts="rocm", device=device)
    assert passes(shuffled, 10, layouts="rocm-shuffle", device=device)
    (failure,) = failures(plain, cases=3, layouts="rocm-shuffle")
    assert failure.cause == "V is written as in rocm, though the cache is rocm-shuffle"


def test_v_of_another_size_lies_right_after_k(device):
    def watchful(key, value, key_cache, value_cache, *rest):
        assert (key.shape[2], value.shape[2]) in [(192, 128), (192, 256)]
        assert value_cache.data_ptr() == key_cache.data_ptr() + 192 * key_cache.itemsize
        assert key_cache.stride() == value_cache.stride()
        assert min(key_cache.stride()[1:3]) == 192 + value.shape[2]
        faulty_kernels.correct(key, value, key_cache, value_cache, *rest)

    assert passes(watchful, 9, head_sizes=192, v_head_sizes=[128, 256], device=device)
    (failure,) = failures(faulty_kernels.v_as_wide_as_k, cases=6, head_sizes=64, v_head_sizes=96)
    assert failure.cause == "it stops before channel 64 of 96"
    (failure,) = failures(faulty_kernels.dense_blocks, cases=1, head_sizes=64, v_head_sizes=96)
    assert "use the cache's block stride" in failure.cause
