"""`altkv bench`: what it reports and what it refuses to. No test here depends on a time."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import altkv
import oracle
from altkv.bench import reshard, sglang, write
from altkv.bench.descriptors import contiguous_runs
from altkv.bench.report import Report, Row, Timing

CPU = torch.device("cpu")


def test_speedup_is_over_the_best_peer_and_never_over_altkv_or_the_ceiling():
    times = {"altkv": 4, "altkv Pallas": 1, "slow": 40, "fast": 8, "ceiling": 3}
    rows = [Row("a", 1, {name: Timing.of([t - 1, t, t + 1]) for name, t in times.items()})]
    rows.append(Row("alone", 1, {"altkv": Timing(1, 1, 1)}))
    first, alone = Report("write", CPU, rows, {}).as_json()["rows"]
    assert (first["speedup"], first["best_peer"], first["of_ceiling"]) == (2, "fast", 0.75)
    assert first["microseconds"]["fast"] == {"median": 8, "low": 7.5, "high": 8.5}
    assert alone["speedup"] is None


@pytest.mark.parametrize(("layout", "lengths"), [("HND", [2048, 1024] * 2), ("NHD", None)])
def test_descriptors_move_the_request_in_the_fewest_runs(layout, lengths):
    specs, tables = (oracle.spec(), oracle.spec(layout=layout)), ([1, 2, 4], [3, 4, 0])
    src, dst, expected = (oracle.blank(spec, num_blocks=5) for spec in (*specs, specs[1]))
    src.buffer.random_()
    altkv.reshard(src, tables[0], expected, tables[1], range(12))
    runs = contiguous_runs(specs, 5, tables)
    for source, target, length in runs:
        dst.buffer[target : target + length] = src.buffer[source : source + length]
    assert torch.equal(dst.buffer, expected.buffer)
    assert not (np.diff(runs[:, :2], axis=0) == runs[:-1, 2:]).all(1).any()
    assert lengths in (None, runs[:, 2].tolist())


def test_a_contender_that_is_wrong_is_never_timed(monkeypatch):
    monkeypatch.setattr(write._Scene, "indexing", lambda scene, layer: None)
    with pytest.raises(altkv.TransferError, match="torch indexing gave the wrong bytes"):
        write.run(write.Case(2048, heads=1, head_dim=64), CPU, {})


@pytest.mark.parametrize(
    ("bench", "case"),
    [(write, write.Case(2048, heads=1, head_dim=64)), (reshard, reshard.Case("bf16 to e4m3"))],
    ids=["write", "reshard"],
)
def test_a_kernel_that_is_right_only_at_first_is_never_timed(bench, case, monkeypatch):
    name, calls = bench.__name__.rpartition(".")[2], itertools.count()

    def right_once(*arguments, backend=None):
        if backend == "torch" or not next(calls):
            getattr(altkv, name)(*arguments, backend=backend)

    monkeypatch.setattr(bench, name, right_once)
    monkeypatch.setitem(reshard.TOKENS, "cpu", 64)
    with pytest.raises(altkv.TransferError, match="altkv gave the wrong bytes"):
        bench.run(case, CPU, {})


def test_a_peer_that_is_not_installed_is_reported_as_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, reshard.POSTPROCESS.partition(":")[0], None)
    monkeypatch.setitem(reshard.TOKENS, "cpu", 64)
    row = reshard.run(reshard.Case("HND to NHD"), CPU, missing := {})
    assert list(row.timings) == ["altkv", "torch indexing", "ceiling"]
    assert list(missing) == ["vLLM's post-processing"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "case", "peer"),
    [
        ("write", "2048 tokens, 8 x 128, bf16, NHD", "torch indexing"),
        ("reshard", "bf16 to e4m3", "torch indexing"),
        ("transfer", "NHD, shuffled pool, 16", "NIXL descriptors"),
    ],
)
def test_command(what, case, peer, device, tmp_path):
    options = ["--quick", "--case", case, "--device", device, "--plot", tmp_path / "plot.svg"]
    output = subprocess.check_output(
        [sys.executable, "-m", "altkv", "bench", what, *options, "--json"]
    )
    (row,) = json.loads(output)["rows"]
    assert {"altkv", peer, "ceiling"} <= set(row["microseconds"])
    medians = [row["microseconds"][name]["median"] for name in (row["best_peer"], "altkv")]
    assert row["speedup"] == medians[0] / medians[1]
    assert row.get("longest_run_bytes") == (512 if what == "transfer" else None)
    assert row["case"] in (tmp_path / "plot.svg").read_text()


def test_sglang_is_reported_as_missing_where_it_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, sglang.MODULE, None)
    monkeypatch.setitem(reshard.TOKENS, "cpu", 64)
    row = reshard.run(reshard.Case("NHD to staging, 4 of 8 heads"), CPU, missing := {})
    assert list(row.timings) == ["altkv", "torch indexing", "ceiling"]
    assert list(missing) == ["SGLang's staging"]


@pytest.mark.parametrize("case", [write.Case(16, dtype="fp8"), write.Case(16, 1, write.LATENT)])
def test_host_time_is_of_a_call_that_writes_as_vllm_would(case, monkeypatch):
    monkeypatch.setitem(write.MAX_LAYERS, "cpu", 2)
    scene = write._Scene(case, CPU)
    assert torch.equal(scene.result_of(write._in_vllm(scene, {})), scene.result_of(scene.indexing))
