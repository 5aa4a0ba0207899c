"""`altkv check`: it passes what is right, and catches, shrinks and explains what is not."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from msgspec.structs import replace

import altkv
import faulty_kernels
from altkv.backends import numpy_copy, reference
from altkv.cache import base, state, tables
from altkv.check import worker
from altkv.check.cases import FLOATS, FP8, INLINE_BYTES, PART_BYTES, Case
from altkv.check.causes import needed_feature
from altkv.check.draw import draw_case
from altkv.check.run import BACKEND_CASES, run_check
from altkv.check.scope import Scope, check_case, parse_case
from altkv.check.shrink import shrink
from altkv.check.signatures import SIGNATURES, Signature, written_layer
from altkv.check.subjects import KernelSubject
from altkv.check.trial import Target, Trials
from altkv.core.formats import FORMATS
from altkv.core.layout import PACKED, VLLM_LAYOUTS, Slots
from altkv.core.retention import SlidingWindow
from altkv.core.spec import Shard

TESTS = Path(__file__).parents[1]
FLASH_SCOPE = SIGNATURES["flash"].scope


def command(*arguments, cwd=TESTS):
    done = subprocess.run(
        [sys.executable, "-m", "altkv", "check", *arguments],
        capture_output=True,
        text=True,
        cwd=cwd,
    )
    assert "altkv/cli/main.py" not in done.stderr  # a traceback of ours, where vLLM may log its own
    return done.returncode, done.stdout


def failures(kernel, **options):
    with pytest.raises(altkv.CheckFailed) as caught:
        altkv.check_kernel(kernel, **options)
    return caught.value.report.failures


@pytest.mark.slow
def test_the_three_backends_agree(device):
    status, out = command("--json", "--device", device, "--cases", "53")
    report = json.loads(out)
    assert (status, report["ok"], report["failures"]) == (0, True, [])
    assert {r["name"]: r["passed"] for r in report["results"]} == dict.fromkeys(
        ["torch", "triton", "pallas"], 53
    )
    ran = {name for names in report["lowerings"] for name in names.split("+")}
    assert ran == {"cpu": {"interpreter"}, "cuda": {"mosaic_gpu"}}[device]


def test_a_correct_kernel_passes(device):
    (tally,) = altkv.check_kernel(faulty_kernels.correct, device=device).results
    assert (tally.passed, tally.failed, tally.not_run) == (200, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("flat_nhd", "written as NHD, though the cache is LKBHND"),
        ("heads_adjacent", "written as NHD, though the cache is LKBHND"),
        ("flat_hnd", "written as HND, though the cache is LKBNHD"),
        ("dense_blocks", "use the cache's block stride"),
        ("offsets_32_bit", "32-bit offsets"),
        ("writes_padding", "such as -1, is padding"),
        ("swaps_k_and_v", "K and V are swapped"),
        ("k_scale_for_both", "K's scale is used for V too"),
        ("no_clamp", "no clamp"),
        ("no_scale", "the scale is not applied"),
        ("multiplies", "multiplied by the scale"),
        ("truncates", "round to nearest even"),
        ("reciprocal", "divide exactly"),
        ("loses_nan", "NaN does not stay NaN"),
        ("always_e4m3", "stored as fp8_e4m3, though the cache is fp8_e5m2"),
        ("refuses_fp8", "pass --dtype bf16"),
        ("contiguous_rows", "taken to be contiguous"),
        ("counts_rows", "more rows than slots"),
        ("power_of_two", "stops before channel 32 of 40"),
        ("whole_vectors", "stops before channel 96 of 100"),
        ("writes_a_copy", "nothing was written"),
        ("scales_in_place", "writes to its inputs"),
        ("inverts_scales", "writes to its inputs"),
        ("cleans_values", "copied bit for bit"),
        ("value_by_keys_strides", "need not have the same strides"),
    ],
)
def test_planted_faults_are_caught_with_the_defaults(name, cause):
    first = failures(getattr(faulty_kernels, name))[0]
    assert cause in first.cause
    small = parse_case(first.case, FLASH_SCOPE)
    assert (small.layers, small.heads <= 2, len(small.slots) <= 2) == (1, True, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "detail"),
    [
        ("first_1024_values", "but nothing was written there"),
        ("first_128_tokens", "token 128"),
        ("slots_16_bit", "it went to"),
    ],
)
def test_faults_that_only_size_reveals(name, detail):
    assert detail in failures(getattr(faulty_kernels, name), cases=30)[0].detail


def test_a_suites_own_torch_defaults_change_nothing():
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            assert altkv.check_kernel(faulty_kernels.correct, cases=10).ok
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
def test_a_correct_triton_kernel_passes_fp8_too(device):
    assert altkv.check_kernel("triton_writer:write", device=device, cases=20).ok


@pytest.mark.slow
def test_a_script_checks_the_file_beside_it_and_leaves_no_process(tmp_path):
    """The script has no main guard, and a correct module of the same name is installed."""
    start = (
        "import subprocess; print(subprocess.Popen(['sleep', '600']).pid, file=open('pid', 'w'))"
    )
    (tmp_path / "faulty_kernels.py").write_text(f"{start}\ndef correct(*arguments): pass")
    (tmp_path / "script.py").write_text(
        "import altkv; altkv.check_kernel('faulty_kernels:correct', cases=3)"
    )
    env = os.environ | {"PYTHONPATH": str(TESTS), "PYTHONSAFEPATH": "1"}
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=env, capture_output=True, timeout=300
    )
    assert b"likely  nothing was written" in done.stderr
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE


def test_a_failure_is_told_in_the_caches_own_terms():
    (failure,) = failures(faulty_kernels.heads_adjacent, cases=12, dtypes=["bf16"])
    assert "K of layer 0, token 0, head 1, channel 0" in failure.detail
    assert "belongs in K of layer 0, slot 0, head 1, channel 0" in failure.detail
    assert "it went to K of layer 0, slot 1, head 0, channel 0" in failure.detail


@pytest.mark.slow
def test_a_crash_is_a_failure_that_replays():
    options = ["--device", "cpu", "--cases", "2", "--json"]
    status, out = command("--kernel", "faulty_kernels:segfaults", *options)
    (failure,) = json.loads(out)["failures"]
    assert (status, failure["detail"]) == (1, "the process crashed with SIGSEGV")
    assert json.loads(failure["case"]) == {"heads": 2}

    replay = shlex.split(failure["replay"])[2:]
    status, out = command(*replay)
    assert (status, "SIGSEGV" in out) == (1, True)
    assert command(*replay, "--kernel", f"{TESTS}/faulty_kernels.py:correct", cwd="/")[0] == 0


@pytest.mark.slow
def test_a_hang_is_a_failure(monkeypatch):
    monkeypatch.setattr(worker, "CASE_SECONDS", 0.5)
    target = Target("kernel", "faulty_kernels:hangs")
    (failure,) = run_check([target], "cpu", cases=1, seed=0, replay="{}").failures
    assert "it hung" in failure.detail


@pytest.mark.gpu
def test_an_illegal_address_on_the_gpu_is_a_failure():
    target = Target("kernel", "faulty_kernels:illegal_address")
    (failure,) = run_check([target], "cuda", cases=1, seed=0, replay="{}").failures
    assert "CUDA error" in failure.detail


@pytest.mark.slow
def test_the_example_triton_kernel_is_interpreted_and_its_bug_found():
    example = TESTS.parent / "examples" / "flat_writer.py"
    status, out = command("--kernel", f"{example}:write", "--dtype", "bf16", "--cases", "12")
    assert (status, "written as NHD" in out) == (1, True)


def test_a_fault_in_a_backends_reshard_is_caught(monkeypatch):
    def from_token_0(expand):
        return lambda s, *device: expand(Slots(s.blocks, s.block_size, range(len(s))), *device)

    trials, target = Trials("cpu"), Target("backend", "torch")
    drawn = (draw_case(0, n, Scope()) for n in range(50))
    cases = [case for case in drawn if case.tokens[0] and "DCP" not in case.features]
    assert not any(trials.run(target, case).verdict for case in cases)
    monkeypatch.setattr(reference, "expand", from_token_0(reference.expand))
    monkeypatch.setattr(numpy_copy, "expand_on_host", from_token_0(numpy_copy.expand_on_host))
    assert {trials.run(target, case).verdict.symptom for case in cases} == {"misplaced"}


def with_spec(**fields):
    """For a function of a section: call it as if the section's spec had these fields."""
    return lambda real: (
        lambda section, *rest: real(
            dataclasses.replace(section, spec=dataclasses.replace(section.spec, **fields)), *rest
        )
    )


def with_runs_adjacent(region):
    """As if nothing lay between the runs of a split channel axis."""
    channel = dataclasses.replace(region.strides.channel, run_stride=region.strides.channel.run)
    return region._replace(strides=dataclasses.replace(region.strides, channel=channel))


@pytest.mark.parametrize(
    ("feature", "owner", "name", "spoil"),
    [
        (
            "conversion",
            reference,
            "convert",
            lambda real: lambda v, s, d: real(v, s.flip(0), d),
        ),
        ("a window", SlidingWindow, "live", lambda real: lambda *given: real(*given)[1:]),
        ("DCP", tables, "local_positions", with_spec(interleave=5)),
        (
            "pipeline stages",
            Shard,
            "locate",
            lambda real: lambda held, shard: real(Shard(shard.layers, held.heads), shard),
        ),
        (
            "kernel blocks",
            altkv.CacheSpec,
            "shape",
            lambda real: (
                lambda spec, *rest: real(
                    dataclasses.replace(spec, kernel_block=None) if spec.kernel_block else spec,
                    *rest,
                )
            ),
        ),
        (
            "a packed layout",
            reference,
            "page_view",
            lambda real: lambda region, layer: real(with_runs_adjacent(region), layer),
        ),
        ("recurrent state", state, "_conv_rows", lambda real: lambda *given: real(*given).flip(1)),
        (
            "several groups",
            base,
            "read_table",
            lambda real: (
                lambda name, blocks, *rest, **named: real(
                    name, blocks[::-1] if name == "src_blocks[1]" else blocks, *rest, **named
                )
            ),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_any_feature_is_caught_with_the_defaults(
    monkeypatch, feature, owner, name, spoil
):
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    trials, target = Trials("cpu"), Target("backend", "torch")
    cases = (draw_case(0, n, Scope()) for n in range(BACKEND_CASES))
    failing = next(case for case in cases if trials.run(target, case).verdict)
    small, minimal = shrink(failing, Scope(), lambda case: bool(trials.run(target, case).verdict))
    assert minimal
    assert feature in needed_feature(small)


def test_the_defaults_have_every_feature_and_a_longer_run_every_pair():
    features = [draw_case(0, n, Scope()).features for n in range(1000)]
    every = {*itertools.chain(*features)}
    assert len(every) == 10
    assert {*itertools.chain(*features[:BACKEND_CASES])} == every
    met = {frozenset(pair) for names in features for pair in itertools.combinations(names, 2)}
    pairs = set(map(frozenset, itertools.combinations(every, 2)))
    assert pairs - met == {frozenset(["conversion", "inline scales"])}  # which is refused


@pytest.mark.parametrize("scope", [Scope(), FLASH_SCOPE], ids=["backends", "kernels"])
def test_cases_are_seeded_valid_and_survive_json(scope):
    cases = [draw_case(7, index, scope) for index in range(1000)]
    assert cases[:20] == [draw_case(7, index, scope) for index in range(20)]
    assert cases[:20] != [draw_case(8, index, scope) for index in range(20)]
    for case in cases:
        check_case(case, scope)
        assert parse_case(case.to_json(), scope) == case
    met = {(case.cache.layout, case.dtype) for case in cases}
    assert met >= {(layout, dtype) for layout in VLLM_LAYOUTS for dtype in scope.dtypes}


@pytest.mark.parametrize(
    ("scope", "digest"),
    [(Scope(), "d3818274f03f7402"), (FLASH_SCOPE, "c3ebf07b9b8030d1")],
    ids=["backends", "kernels"],
)
def test_the_default_seed_draws_the_cases_that_the_release_drew(scope, digest):
    cases = "\n".join(draw_case(0, index, scope).to_json() for index in range(200))
    assert hashlib.sha256(cases.encode()).hexdigest()[:16] == digest


def test_the_oracle_knows_the_size_of_every_number_format():
    known = {*FLOATS, *FP8, *INLINE_BYTES, *PART_BYTES}
    assert known == set(FORMATS) - {"opaque"}  # whose rows are bytes with no meaning
    for dtype in known:
        case = Case(dtype=dtype, head_size=FORMATS[dtype].latent_channels or 128, v_head_size=0)
        assert case.widths == case.spec(case.cache).widths


def test_a_signature_is_only_a_row_of_the_table():
    """This one takes K and V as one tensor, and slots of either width."""

    def arguments(oracle, inputs):
        return torch.stack([inputs.key, inputs.value]), written_layer(oracle, inputs), inputs.slots

    def correct(rows, cache, slots):
        widths.add(slots.dtype)
        real = slots[slots >= 0].long()
        size = cache.shape[2]
        cache[:, real // size, real % size] = rows[:, : len(slots)][:, slots >= 0]

    def swapped(rows, cache, slots):
        correct(rows.flip(0), cache, slots)

    def check(kernel):
        target = Target("kernel", kernel.__name__, loaded=KernelSubject(kernel, signature))
        return run_check([target], "cpu", cases=8, seed=0)

    widths = set()
    scope = replace(FLASH_SCOPE, dtypes=("bfloat16",), int32_slots=True, allows=None)
    signature = Signature(("rows", "cache", "slots"), scope, arguments)
    assert check(correct).ok
    assert widths == {torch.int32, torch.int64}
    assert [failure.cause for failure in check(swapped).failures] == ["K and V are swapped"]


@pytest.mark.parametrize("layout", PACKED)
def test_a_scope_of_one_packed_layout_still_draws_valid_cases(layout):
    scope = Scope(layouts=(layout,))
    for index in range(130):
        check_case(case := draw_case(0, index, scope), scope)
        assert {cache.layout for cache in case.caches} == {layout}


def test_a_kernel_is_given_only_what_the_signature_allows():
    def watchful(key, value, key_cache, value_cache, slots, kv_cache_dtype, k_scale, v_scale):
        blocks, size, heads, width = key_cache.shape
        assert key.shape == value.shape
        assert key.stride()[1:] == value.stride()[1:] == (width, 1)
        assert key_cache.stride() == value_cache.stride()
        assert (key.shape[1:], key_cache.stride(3)) == ((heads, width), 1)
        assert key_cache.dtype == (key.dtype if kv_cache_dtype == "auto" else torch.uint8)
        assert (slots.dtype, k_scale.dtype, v_scale.shape) == (torch.int64, torch.float32, ())
        assert 0 < len(slots) <= len(key)
        assert -1 <= slots.min() <= slots.max() < blocks * size
        faulty_kernels.correct(
            key, value, key_cache, value_cache, slots, kv_cache_dtype, k_scale, v_scale
        )

    assert altkv.check_kernel(watchful, seed=1).ok


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "options", "match"),
    [
        (lambda key, value: None, {}, "must take .key, value, key_cache"),
        (7, {}, "a kernel is a function"),
        ("faulty_kernels", {}, "write module:function"),
        ("faulty_kernels:missing", {}, "has no attribute 'missing'"),
        ("no_such_module:write", {}, "No module named 'no_such_module'"),
        ("no_such_file.py:write", {}, "there is no file"),
        (faulty_kernels.correct, {"layouts": ["DKNHBL"]}, "layout DKNHBL cannot be tried"),
        (faulty_kernels.correct, {"seed": -1}, "seed must be"),
    ],
)
def test_bad_input(kernel, options, match):
    with pytest.raises(altkv.AltKVError, match=match):
        altkv.check_kernel(kernel, **options)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"colour":1}',
        '{"heads":0}',
        '{"slots":[0,0]}',
        '{"slots":[5]}',
        '{"layer":1}',
        '{"k_scale":2}',
        '{"cache":{"far":true}}',
        '{"cache":{"blocks":65536,"block_size":65536}}',
    ],
)
def test_bad_replays(text):
    with pytest.raises(altkv.AltKVError, match="cannot replay"):
        parse_case(text, FLASH_SCOPE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("CUSTOM", "cpu"),
        pytest.param("CUSTOM", "cuda", marks=pytest.mark.gpu),
        pytest.param("TRITON_ATTN", "cuda", marks=pytest.mark.gpu),
        pytest.param("FLASH_ATTN", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_vllm_backends_write_where_they_say(name, where):
    options = ["--device", where, "--dtype", "bf16", "--cases", "24", "--json"]
    status, out = command("--vllm-backend", name, *options)
    assert status == 0
    passed = {result["name"]: result["passed"] for result in json.loads(out)["results"]}
    assert passed == {f"{name} {layout}": 4 for layout in VLLM_LAYOUTS}


@pytest.mark.slow
def test_a_vllm_backend_that_declares_a_layout_it_cannot_write():
    status, out = command("--vllm-backend", "flat_backend:FlatBackend", "--device", "cpu", "--json")
    report = json.loads(out)
    failed = {result["name"].split()[1]: result["failed"] > 0 for result in report["results"]}
    assert (status, failed) == (1, {"LBNHC": False, "LBHNC": True})
    assert "written as NHD, though the cache is LBHNC" in report["failures"][0]["cause"]
