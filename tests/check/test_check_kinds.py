"""The checker's cases for the rarer kinds of cache."""

import pytest
from msgspec.structs import replace

import altkv
from altkv.check.cases import PART_BYTES
from altkv.check.draw import draw_case
from altkv.check.kinds import PLAIN_CASES, draw_cases, draw_special_case
from altkv.check.scope import Scope, parse_case
from altkv.check.trial import Target, Trials
from altkv.core import retention
from altkv.core.formats import NumberFormat


def test_53_cases_start_with_the_plain_ones_and_have_every_format_and_kind():
    cases = draw_cases(0, 53, Scope())
    assert cases[:PLAIN_CASES] == [draw_case(0, index, Scope()) for index in range(PLAIN_CASES)]
    assert {case.dtype for case in cases} >= set(PART_BYTES)
    features = {name for case in cases for name in case.features}
    assert features >= {"planes", "chunked attention", "compression"}
    states = {(bool(case.state.conv), bool(case.state.heads)) for case in cases if case.state}
    assert len(states) == 3
    assert all(parse_case(case.to_json(), Scope()) == case for case in cases)


def test_a_run_can_be_narrowed_to_one_of_these_formats():
    scope = Scope(dtypes=(), special_dtypes=("nvfp4",))
    assert [case.dtype for case in draw_cases(0, 6, scope)] == ["nvfp4"] * 6
    with pytest.raises(altkv.AltKVError, match="layout tpu cannot hold the planes of nvfp4"):
        draw_cases(0, 1, replace(scope, layouts=("tpu",)))


def planes_reversed(real):
    return lambda *arguments: real(*arguments)[::-1]


@pytest.mark.parametrize(
    ("feature", "owner", "name", "spoil"),
    [
        ("chunked attention", retention.ChunkedAttention, "first_needed", lambda _: lambda _, n: n),
        ("compression", retention.Compressed, "live", lambda _: lambda *_: range(1)),
        ("planes", NumberFormat, "part_widths", planes_reversed),
    ],
)
def test_they_pass_until_a_fault_is_planted(feature, owner, name, spoil, monkeypatch):
    drawn = [draw_special_case(0, index, Scope()) for index in range(16)]
    cases = [case for case in drawn if feature in case.features and not case.far]
    trials, target = Trials("cpu"), Target("backend", "torch")
    assert not any(trials.run(target, case).verdict for case in cases)
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    assert any(trials.run(target, case).verdict for case in cases)
