"""`altkv bench`: what it reports and what it refuses to. No test here depends on a time."""

import importlib
import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import altkv
import oracle
from altkv.bench import BENCHMARKS, reshard, sglang, transfer, write
from altkv.bench.descriptors import contiguous_runs
from altkv.bench.report import BenchReport, BenchRow, Timing
from altkv.core.formats import FORMATS, OPAQUE
from altkv.transfer.protocol.messages import FIRST_DTYPES

CPU = torch.device("cpu")


def test_speedup_is_over_the_best_peer_and_never_over_altkv_or_the_ceiling():
    times = {"altkv": 4, "altkv Pallas": 1, "slow": 40, "fast": 8, "ceiling": 3}
    rows = [BenchRow("a", 1, {name: Timing.of([t - 1, t, t + 1]) for name, t in times.items()})]
    rows.append(BenchRow("alone", 1, {"altkv": Timing(1, 1, 1)}))
    first, alone = BenchReport("write", CPU, rows, {}).as_json()["rows"]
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
    monkeypatch.setattr(write._WriteWorkload, "with_indexing", lambda work, layer: None)
    with pytest.raises(altkv.TransferError, match="torch indexing gave the wrong bytes"):
        write.measure_case(write.WriteCase(2048, heads=1, head_dim=64), CPU, {})


@pytest.mark.parametrize(
    ("bench", "case"),
    [
        (write, write.WriteCase(2048, heads=1, head_dim=64)),
        (reshard, reshard.ReshardCase("bf16 to e4m3")),
    ],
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
        bench.measure_case(case, CPU, {})


def test_a_peer_that_is_not_installed_is_reported_as_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, reshard.POSTPROCESS.partition(":")[0], None)
    monkeypatch.setitem(reshard.TOKENS, "cpu", 64)
    row = reshard.measure_case(reshard.ReshardCase("HND to NHD"), CPU, missing := {})
    assert list(row.timings) == ["altkv", "torch indexing", "ceiling"]
    assert list(missing) == ["vLLM's post-processing"]


@pytest.mark.slow
def test_command(device, tmp_path):
    options = ["--quick", "--case", "NHD, shuffled pool, 16", "--device", device]
    command = [sys.executable, "-m", "altkv", "bench", "transfer", *options]
    report = json.loads(subprocess.check_output([*command, "--plot", tmp_path / "a.svg", "--json"]))
    (row,) = report["rows"]
    assert {"altkv", "altkv, no checksum", "NIXL descriptors", "ceiling"} <= set(
        row["microseconds"]
    )
    # Each of 16 tokens has 8 heads in 32 layers, and a head's K and V are 512 bytes.
    assert (row["descriptors"], row["longest_run_bytes"], row["bytes"]) == (4096, 512, 2 << 20)
    assert report["idle_percent"] is not None
    assert row["case"] in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("what", "case", "nbytes"),
    [("write", "16 tokens, 8 x 128, bf16, HND", 16 * 4096), ("reshard", "bf16 to e4m3", 6 << 20)],
)
def test_a_kernels_benchmark_prints_its_table(what, case, nbytes, device, run_here, monkeypatch):
    monkeypatch.setitem(reshard.TOKENS, device, 64)
    options = [what, "--quick", "--case", case, "--device", device]
    (row,) = json.loads(run_here("bench", *options, "--json")[1])["rows"]
    assert (row["case"], row["bytes"]) == (case, nbytes)
    assert {"altkv", "torch indexing", "ceiling"} <= set(row["microseconds"])
    status, out, _ = run_here("bench", *options)
    assert (status, f"| {case} |" in out, "case, in µs" in out) == (0, True, True)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_benchmark_has_cases_whose_names_differ(name):
    benchmark = importlib.import_module(f"altkv.bench.{name.replace('-', '_')}")
    for device, quick in itertools.product(("cpu", "cuda"), (False, True)):
        names = [str(case) for case in benchmark.cases(torch.device(device), quick)]
        assert len(set(names)) == len(names) > 1


@pytest.mark.slow
def test_a_transfer_that_leaves_out_one_descriptor_is_never_timed(monkeypatch):
    monkeypatch.setattr(transfer, "contiguous_runs", lambda *args: contiguous_runs(*args)[1:])
    report = BenchReport("transfer", CPU)
    with pytest.raises(altkv.TransferError, match="NIXL descriptors gave the wrong bytes"):
        transfer.measure(report, [transfer.TransferCase("HND", "used", 16)], print)
    assert not report.rows


@pytest.mark.slow
def test_partial_blocks_streams_and_tcp_each_have_a_checked_row(device, monkeypatch):
    monkeypatch.setattr(transfer, "ROUNDS", 1)
    monkeypatch.setattr(transfer, "FEWEST_ROUNDS", 1)
    case = transfer.TransferCase("NHD", "shuffled", 13)
    report = BenchReport("transfer", torch.device("cuda:0" if device == "cuda" else device))
    transfer.measure(report, [case, case._replace(streamed=True), case._replace(tcp=True)], print)
    partial, streamed, tcp = report.rows
    assert [row.nbytes for row in report.rows] == [13 << 17] * 3
    assert partial.best_peer.startswith("NIXL descriptors")
    assert list(streamed.timings) == ["altkv", "altkv, by layers", "altkv, all at once"]
    assert (tcp.case, tcp.best_peer) == ("HND to NHD, over TCP, 13 tokens", "4 plain sockets")


def test_each_case_option_adds_rows_and_one_that_fits_none_is_refused(run_here, monkeypatch):
    chosen = []
    monkeypatch.setattr(transfer, "measure", lambda report, cases, progress: chosen.extend(cases))
    options = ["bench", "transfer", "--device", "cpu", "--case", "tcp, 128", "--case"]
    assert run_here(*options, " 13 tokens")[0] == 0
    assert [(case.tokens, case.tcp) for case in chosen] == [(13, False), (128, True)]
    status, _, error = run_here(*options, "udp")
    assert (status, "no case has 'udp'" in error) == (2, True)


def test_sglang_is_reported_as_missing_where_it_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, sglang.MODULE, None)
    monkeypatch.setitem(reshard.TOKENS, "cpu", 64)
    row = reshard.measure_case(
        reshard.ReshardCase("NHD to staging, 4 of 8 heads"), CPU, missing := {}
    )
    assert list(row.timings) == ["altkv", "torch indexing", "ceiling"]
    assert list(missing) == ["SGLang's staging"]


@pytest.mark.parametrize(
    "case", [write.WriteCase(16, dtype="fp8"), write.WriteCase(16, 1, write.LATENT)]
)
def test_host_time_is_of_a_call_that_writes_as_vllm_would(case, monkeypatch):
    monkeypatch.setitem(write.MAX_ROTATED_LAYERS, "cpu", 2)
    work = write._WriteWorkload(case, CPU)
    assert torch.equal(
        work.result_of(write._altkv_in_vllm(work, {})), work.result_of(work.with_indexing)
    )


def test_every_format_that_only_moves_to_its_like_has_a_row(monkeypatch):
    measured = {fields.get("dtype") for sides in reshard.SIDES.values() for fields in sides}
    newer = {name for name, row in FORMATS.items() if row.opaque} - FIRST_DTYPES - {OPAQUE}
    assert newer <= measured
    monkeypatch.setitem(reshard.FORMAT_TOKENS, "cpu", 64)
    row = reshard.measure_case(reshard.ReshardCase("format nvfp4"), CPU, {})
    assert row.nbytes == 64 * 32 * 8 * 2 * (64 + 8)
