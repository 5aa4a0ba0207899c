"""`altkv bench handover`: its arithmetic, its checks and its pools. No test depends on a time."""

import json
import os
import subprocess
import sys

import pytest
import torch

import altkv
from altkv.bench import engines, handover
from altkv.bench.pair import EngineCounts, HandoverRound
from altkv.bench.report import BenchReport
from altkv.bench.traffic import gaps_before_joining
from altkv.harness.engine import Engine

CPU = torch.device("cpu")
real_engines = pytest.mark.skipif(
    os.getenv("ALTKV_ALL_ENGINES") != "1", reason="set ALTKV_ALL_ENGINES=1"
)


def samples(*seconds, step, runs=(3, 4), gaps=()):
    rounds = [HandoverRound(100, 100 + wait, step, runs) for wait in seconds]
    return handover.Samples(rounds, list(gaps), [EngineCounts(0, 0, 64 * len(rounds), 0, 0)])


def rows_of(case, taken):
    rows, remark = handover.summarise(case, 64, taken)
    return BenchReport("handover", CPU, rows, {}).as_json()["rows"], remark


def test_the_step_of_an_engine_with_nothing_to_receive_is_taken_off_every_contender():
    taken = {"altkv": samples(3, 4, 5, step=3), "peer": samples(10, step=1)}
    taken["ceiling"] = samples(3, 3, step=2, runs=None)
    (row,), remark = rows_of(handover.HandoverCase("used", 128), taken)
    assert (row["speedup"], row["of_ceiling"], row["less_microseconds"]) == (4, 0.5, 2e6)
    assert row["microseconds"]["altkv"] == {"median": 2e6, "low": 1.5e6, "high": 2.5e6}
    assert row["contenders"]["altkv"]["raw_microseconds"] == [3e6, 4e6, 5e6]
    assert "3 and 4 runs" in remark


def test_a_step_longer_than_a_handover_is_left_in_and_the_report_says_so():
    taken = {"altkv": samples(1, step=1), "peer": samples(4, step=1)}
    taken["ceiling"] = samples(3, step=2, runs=None)
    (row,), remark = rows_of(handover.HandoverCase("used", 128), taken)
    assert (row["speedup"], row["less_microseconds"]) == (4, 0)
    assert "varies too much" in remark


def test_the_other_requests_longest_wait_in_each_round_has_a_row_of_its_own():
    waits = {"altkv": [[1, 2], [4, 1]], "peer": [[1, 9, 1], [9]], "ceiling": [[1], [1]]}
    taken = {name: samples(5, 5, step=1, gaps=gaps) for name, gaps in waits.items()}
    (first, second), _ = rows_of(handover.HandoverCase("used", 128, handover.DECODE_BUSY), taken)
    assert first["contenders"]["altkv"]["others_mean_gap_microseconds"] == 2e6
    assert (second["microseconds"]["altkv"]["median"], second["speedup"]) == (3e6, 3)


@pytest.mark.parametrize(
    ("start", "end", "gaps"), [(2, 20.5, [2, 3, 4]), (2, 19.5, [2, 3, 4]), (11, 20, [4])]
)
def test_gaps_stop_before_the_step_that_the_new_request_joins(start, end, gaps):
    assert gaps_before_joining([0, 1, 3, 6, 10, 20, 30], start, end) == gaps


@pytest.mark.slow
def test_vllms_pool_hands_out_its_free_blocks_in_the_order_asked_for():
    from vllm.v1.core.block_pool import BlockPool

    from altkv.bench.pool_scheduler import arrange, count_runs

    pool = BlockPool(num_gpu_blocks=8, enable_caching=True, hash_block_size=16)
    (held,) = pool.get_new_blocks(1)
    for order, runs in [([5, 6, 7, 0, 1, 4, 2, 3], 3), (range(8), 1)]:
        arrange(pool, order)
        blocks = pool.get_new_blocks(6)
        table = [block.block_id for block in blocks]
        assert table == [block for block in order if block not in (0, held.block_id)]
        assert count_runs(table) == runs
        pool.free_blocks(reversed(blocks))


@real_engines
@pytest.mark.slow
def test_command(device, tmp_path):
    options = ["--quick", "--device", device, "--plot", tmp_path / "plot.svg", "--json"]
    output = subprocess.check_output([sys.executable, "-m", "altkv", "bench", "handover", *options])
    report = json.loads(output)
    assert all("--quick" in why or "GPU" in why for why in report["missing"].values())
    for row in report["rows"]:
        assert set(row["microseconds"]) == {"altkv", row["best_peer"], "ceiling"}
        assert row["case"] in (tmp_path / "plot.svg").read_text()
    by_altkv, by_peer = (row["contenders"][name] for name in ("altkv", row["best_peer"]))
    assert by_altkv["block_runs"] == by_peer["block_runs"]
    assert min(by_altkv["block_runs"]) > 4
    assert by_peer["descriptors"] >= max(by_peer["block_runs"]) * engines.SETUPS[device].spec.layers


@real_engines
@pytest.mark.slow
def test_a_peer_that_cannot_start_is_missing_and_the_rest_go_on(tmp_path, monkeypatch):
    unknown = engines.ConnectorChoice("unknown", "NoSuchConnector")
    monkeypatch.setattr(handover, "CONNECTORS", [engines.ALTKV_CONNECTOR, unknown, engines.PUSH])
    monkeypatch.setattr(handover, "TURNS", 1)
    cases = [handover.HandoverCase("fresh", 128, load) for load in handover.TURN_SECONDS]
    report = BenchReport("handover", CPU)
    handover.fill(report, cases, tmp_path, print)
    assert list(report.missing) == ["unknown"]
    assert "NoSuchConnector" in report.missing["unknown"]
    assert report.contenders == [
        "altkv",
        engines.PUSH.name,
        f"{engines.PUSH.name}, early",
        "ceiling",
    ]
    assert len(report.rows) == 4
    assert report.rows[0].facts["contenders"]["altkv"]["block_runs"] == [1, 1]


@real_engines
@pytest.mark.slow
def test_a_connector_that_delivers_the_wrong_cache_is_never_timed(tmp_path, monkeypatch):
    def spoiling(name, model, arguments, env, log):
        config = json.loads(arguments[-1]) | {"kv_connector_module_path": "spoiling_connector"}
        env = env | {"SPOIL_FLAG": str(tmp_path / "spoil")}
        return Engine(name, model, [*arguments[:-1], json.dumps(config)], env, log)

    (tmp_path / "spoil").touch()
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(os.path.dirname(__file__)), prepend=os.pathsep)
    monkeypatch.setattr(engines, "Engine", spoiling)
    monkeypatch.setattr(handover, "CONNECTORS", [engines.ALTKV_CONNECTOR])
    report = BenchReport("handover", CPU)
    with pytest.raises(altkv.TransferError, match="log-probabilities are off"):
        handover.fill(report, [handover.HandoverCase("fresh", 128)], tmp_path, print)
    assert not report.rows
