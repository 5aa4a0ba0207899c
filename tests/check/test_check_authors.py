"""What a kernel's author can say about it, and what the checker says back."""

import dataclasses
import inspect
import json

import pytest
import torch

import altkv
import faulty_jax_kernels
import faulty_kernels
import triton_writer
from altkv.check.kinds import draw_cases
from altkv.check.limits import OMISSIONS, Limits, omit
from altkv.check.run import kernel_target, run_check
from altkv.check.signatures import SIGNATURES


def report(kernel, **options):
    with pytest.raises(altkv.CheckFailed) as caught:
        altkv.check_kernel(kernel, **options)
    return caught.value.report


@pytest.fixture
def in_tests(monkeypatch, request):
    """Where a worker process finds the kernels by name."""
    monkeypatch.chdir(request.config.rootpath / "tests")


def test_the_default_cases_have_head_sizes_that_are_no_multiple_of_16():
    sizes = {case.head_size for case in draw_cases(0, 200, SIGNATURES["flash"].scope)}
    assert sizes >= {32, 64, 72, 80, 96, 100, 120, 128, 256}


def test_a_kernel_is_given_only_what_it_says_that_it_takes():
    limits = {
        "head_sizes": [72],
        "block_sizes": [24],
        "layouts": ["LKBNHD"],
        "without": ["padding", "strided-rows"],
    }
    assert altkv.check_kernel(faulty_kernels.only_one_shape, cases=19, **limits).ok
    for name in limits:
        others = {key: value for key, value in limits.items() if key != name}
        assert report(faulty_kernels.only_one_shape, cases=2, **others).failures


def test_a_head_may_be_as_wide_as_any_latent_in_vllm():
    scope = Limits.parse(head_sizes=1088).narrow(SIGNATURES["mla"].scope)
    assert {(case.head_size, case.rope_size) for case in draw_cases(0, 30, scope)} == {(1088, 64)}


def test_a_shrunk_case_keeps_within_the_limits():
    limits = {"head_sizes": 100, "block_sizes": 24, "dtypes": "fp16"}
    (failure,) = report(faulty_kernels.swaps_k_and_v, cases=1, **limits).failures
    case = json.loads(failure.case)
    assert (case["head_size"], case["cache"]["block_size"], case["dtype"]) == (100, 24, "float16")


@pytest.mark.parametrize("name", OMISSIONS)
def test_each_omission_leaves_out_something_that_is_otherwise_drawn(name):
    def cases(limits):
        scopes = [limits.narrow(SIGNATURES[each].scope) for each in ("mla", "gather")]
        return [case for scope in scopes for case in draw_cases(2, 40, scope)]

    assert any(omit(case, [name]) != case for case in cases(Limits()))
    assert all(omit(case, [name]) == case for case in cases(Limits.parse(without=name)))


def test_a_tolerance_forgives_one_step_and_nothing_else():
    options = {"cases": 12, "dtypes": ["fp8", "fp8_e5m2"]}
    (failure,) = report(faulty_kernels.truncates, **options).failures
    assert "--tolerance 1" in failure.cause
    assert "tolerance" in str(altkv.check_kernel(faulty_kernels.truncates, tolerance=1, **options))
    for name, cause in [
        ("no_clamp", "no clamp"),
        ("no_scale", "scale"),
        ("flat_hnd", "own strides"),
    ]:
        failure = report(getattr(faulty_kernels, name), tolerance=1, **options).failures[0]
        assert (cause in failure.cause, "--tolerance 1 " in failure.replay) == (True, True)


def test_a_tolerance_does_not_apply_to_a_copy():
    def flips_the_last_bit(key, *rest):
        faulty_kernels.correct((key.view(torch.int16) ^ 1).view(key.dtype), *rest)

    assert report(flips_the_last_bit, cases=1, dtypes="bf16", tolerance=1).failures


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC", "LHBNC"])
@pytest.mark.parametrize("order", ["NHD", "HND"])
def test_a_cause_never_blames_the_order_that_the_cache_has(order, layout):
    kernel = getattr(faulty_kernels, f"flat_{order.lower()}")
    (failure,) = report(kernel, cases=4, layouts=layout, dtypes="bf16").failures
    other = {"NHD": "HND", "HND": "NHD"}[order]
    assert "index it by its own strides" in failure.cause
    assert f"written as {other}" not in failure.cause
    if (order == "NHD") == (layout == "LBNHC"):
        assert f"taken to be contiguous, though in {layout} K and V alternate" in failure.cause


@pytest.mark.parametrize(
    ("kernel", "options", "match"),
    [
        (faulty_kernels.asks_the_gpu, {}, "cannot run here: it needs a GPU"),
        (faulty_kernels.fp8_needs_a_gpu, {}, "cannot run here in 2 of its cases, and passed 3"),
        (faulty_jax_kernels.not_interpreted, {"signature": "jax", "cases": 1}, "interpret=True"),
        *(
            pytest.param(f"triton_writer:{name}", {"cases": 1}, match, marks=pytest.mark.slow)
            for name, match in [
                ("uses_assembly", "cannot run here: it needs a GPU"),
                ("uses_libdevice", "(?s)it needs a GPU.*libdevice.div_rn"),
                ("autotunes", "needs a GPU to autotune"),
            ]
        ),
    ],
)
def test_a_kernel_that_cannot_run_here_is_not_called_wrong(kernel, options, match, in_tests):
    with pytest.raises(altkv.AltKVError, match=match):
        altkv.check_kernel(kernel, **{"cases": 5} | options)


def test_a_fault_is_still_a_failure_where_other_cases_cannot_run():
    def kernel(key, value, *rest):
        faulty_kernels.fp8_needs_a_gpu(value, key, *rest)

    (tally,) = report(kernel, cases=5).results
    assert (tally.failed, tally.not_run) == (3, 2)


@pytest.mark.long
def test_vllms_triton_writer_cannot_run_on_the_cpu(run_here):
    kernel = "vllm.v1.attention.ops.triton_reshape_and_cache_flash:triton_reshape_and_cache_flash"
    status, _, error = run_here("check", "--kernel", kernel, "--device", "cpu", "--cases", "10")
    assert (status, "cannot run here" in error) == (2, True)


def last_line_of(function):
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getfile(function)}, line {first + len(lines) - 1}: {lines[-1].strip()}"


def test_a_traceback_ends_at_the_authors_line():
    (failure,) = report(faulty_kernels.misuses_torch, cases=1).failures
    assert failure.detail.startswith("RuntimeError: einsum")
    assert failure.detail.splitlines()[1:] == [last_line_of(faulty_kernels.misuses_torch)]


@pytest.mark.slow
def test_a_traceback_reaches_into_a_triton_kernel(in_tests):
    (failure,) = report("triton_writer:raises_in_its_kernel", cases=1).failures
    launch, inside = failure.detail.splitlines()[-2:]
    assert launch.endswith("bad_tile[(1,)](key)")
    assert inside.endswith("tl.load(rows + tl.arange(0, 3))")


@pytest.mark.slow
def test_a_compilers_error_gives_its_reason_and_the_authors_line():
    target = kernel_target(triton_writer.fails_to_compile, "flash")
    (failure,) = run_check([target], "cpu", cases=1, seed=0, replay="{}").failures
    reason, _, caller, inside = failure.detail.splitlines()
    assert reason.startswith("CompilationError: ")
    assert "axis" in reason
    assert caller == "in calls_a_bad_helper: tl.store(rows, bad_helper(rows))"
    assert inside.startswith("in bad_helper: return tl.sum(")


def test_a_misaligned_address_is_not_blamed_on_the_strides_that_led_to_it():
    (failure,) = report(faulty_kernels.misaligned_store, cases=4, head_sizes=100).failures
    assert failure.cause.startswith("a vector load or store is misaligned")


@pytest.mark.gpu
def test_a_real_misaligned_address_is_named(in_tests):
    target = kernel_target("triton_writer:misaligned_load", "flash")
    (failure,) = run_check([target], "cuda", cases=1, seed=0, replay="{}").failures
    assert failure.cause.startswith("a vector load or store is misaligned")
    assert "torch/" not in failure.detail


@pytest.mark.long
def test_several_jobs_give_the_same_report(in_tests):
    one, three = (report("faulty_kernels:flat_nhd", cases=12, jobs=jobs) for jobs in (1, 3))
    assert dataclasses.replace(one, seconds=0) == dataclasses.replace(three, seconds=0)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"signature": "mal"}, "unknown signature 'mal'"),
        ({"signature": "mla"}, "must take .kv_c, k_pe"),
        ({"head_sizes": [0]}, "a head size must be"),
        ({"block_sizes": "16"}, "a block size must be"),
        ({"without": "pading"}, "Did you mean padding"),
        ({"tolerance": 2}, "tolerance must be"),
        ({"jobs": 2}, "give the kernel by name"),
        ({"layouts": "tpu"}, "layout tpu cannot be tried"),
        ({"layouts": "rocm", "v_head_sizes": 64}, "layout rocm cannot be tried"),
        ({"layouts": "rocm", "head_sizes": 100, "cases": 2}, "a multiple of 16"),
    ],
)
def test_bad_input(options, match):
    with pytest.raises(altkv.AltKVError, match=match):
        altkv.check_kernel(faulty_kernels.correct, **options)


def test_a_signature_needs_a_kernel(run_here):
    status, _, error = run_here("check", "--signature", "mla")
    assert (status, "give --kernel too" in error) == (2, True)
