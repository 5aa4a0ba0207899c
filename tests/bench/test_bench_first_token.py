"""`altkv bench first-token`: its arithmetic and its checks. No test depends on a time."""

import contextlib
import os

import pytest
import torch

import altkv
from altkv.bench import deployments, engines, first_token
from altkv.bench.deployments import TimedAnswer
from altkv.bench.first_token import FirstTokenCase
from altkv.bench.report import BenchReport
from forked_engines import start_engine

CPU = torch.device("cpu")


def rows_of(case, answers):
    rows = first_token.summarise(case, deployments.SETUPS["cpu"], answers)
    return {row["case"]: row for row in BenchReport("first-token", CPU, rows).as_json()["rows"]}


def test_one_engine_is_a_limit_and_not_a_peer():
    seconds = {"altkv": 4, "altkv, in turn": 3, "peer": 6, "one engine": 1, "ceiling": 2}
    answers = {
        name: [TimedAnswer([at, 9], None if name == "one engine" else at / 2, None)]
        for name, at in seconds.items()
    }
    first, prefill = rows_of(FirstTokenCase("used", 1024), answers).values()
    assert (first["best_peer"], first["speedup"], first["of_ceiling"]) == ("peer", 1.5, 0.5)
    assert prefill["case"] == "used pool, 1024 tokens: prefill's answer"
    assert prefill["microseconds"]["altkv"]["median"] == 2e6
    assert "one engine" not in prefill["microseconds"]


def test_a_load_gives_the_median_and_the_tail_of_first_tokens_and_of_gaps():
    answers = [TimedAnswer([n, n + 2 * n], 0, None) for n in range(101)]
    rows = rows_of(FirstTokenCase("used", None), {"altkv": answers})
    assert {name: row["microseconds"]["altkv"]["median"] / 1e6 for name, row in rows.items()} == {
        "under load: first token": 50,
        "under load: first token, 99th percentile": 99,
        "under load: between tokens": 100,
        "under load: between tokens, 99th percentile": 198,
    }


def test_a_stock_pair_that_fails_in_its_second_turn_keeps_no_figures(monkeypatch):
    def take_turn(setup, pool, tokens, contender, turn):
        if contender.name == engines.PULL.name and turn:
            raise altkv.TransferError("it died")
        return [TimedAnswer([1], None, None)]

    monkeypatch.setattr(first_token, "_one_at_a_time", take_turn)
    report = BenchReport("first-token", CPU)
    contest = first_token.Contest(report, contextlib.ExitStack(), print)
    for connector in (engines.ALTKV_CONNECTOR, engines.PULL):
        contest.deployments.append(deployments.Deployment(connector))
        contest.deployments[-1].contenders.append(deployments.Contender(connector.name, None, None))
    (row,) = contest.time(FirstTokenCase("used", 128))
    assert (set(row.timings), report.missing) == ({"altkv"}, {engines.PULL.name: "it died"})


@pytest.mark.long
@pytest.mark.skipif(os.getenv("ALTKV_ALL_ENGINES") != "1", reason="set ALTKV_ALL_ENGINES=1")
def test_every_contender_is_checked_and_then_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "Engine", start_engine)
    monkeypatch.setattr(first_token, "ROUNDS", 1)
    cases = [
        FirstTokenCase("used", 128),
        FirstTokenCase("used", None),
        FirstTokenCase("used", 128, tcp=True),
    ]
    report = BenchReport("first-token", CPU)
    with contextlib.ExitStack() as stack:
        contest = first_token.Contest(report, stack, lambda message: None)
        contest.start(cases, tmp_path)
        contest.check(cases)
        alone, loaded, tcp = (contest.time(case)[0] for case in cases)
        assert not report.missing
        assert set(alone.timings) == set(loaded.timings)
        assert set(alone.timings) == {
            "altkv",
            "altkv, in turn",
            "altkv, unlike layouts",
            engines.PULL.name,
            engines.PUSH.name,
            "one engine",
            "ceiling",
        }
        assert set(tcp.timings) == {"altkv", "NixlConnector, host buffer", "one engine"}

        # The ceiling delivers nothing, so under any other name it must fail the check.
        (ceiling,) = (one for one in contest.deployments if one.connector.name == "ceiling")
        ceiling.contenders[0].name = "impostor"
        with pytest.raises(altkv.TransferError, match="ceiling's log-probabilities are off"):
            contest.check(cases)
