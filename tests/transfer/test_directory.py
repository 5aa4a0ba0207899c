"""What a directory does for an engine that lists a request by its id alone."""

import pytest

from altkv.transfer.engine.identity import prompt_identity
from altkv.transfer.engine.push import messages as m
from altkv.transfer.engine.push.directory import Directory

PREFILL, DECODE = 0, 1
ANY = m.request_key("id", None)
ONE, OTHER = (m.request_key("id", prompt_identity([token])) for token in (1, 2))


@pytest.fixture
def sent():
    return []


@pytest.fixture
def directory(sent):
    return Directory(lambda peer, message: sent.append(message), seconds=10)


@pytest.mark.parametrize(
    ("announced", "asked", "found"),
    [
        (ANY, ONE, True),
        (ONE, ANY, True),
        (ONE, OTHER, False),
        (ANY, m.request_key("", None), False),
    ],
)
def test_any_prompt_matches_those_of_its_request(directory, sent, announced, asked, found):
    directory.handle(DECODE, m.Ask(7, asked), 0)
    directory.handle(PREFILL, m.Announce(3, announced), 0)
    directory.handle(PREFILL, m.Offered(3, {"ticket": 1}), 0)
    assert (m.Found(7, {"ticket": 1}) in sent) == found


def test_prefills_reason_is_kept_for_each_prompt_that_comes_in_time(directory, sent):
    directory.handle(PREFILL, m.Announce(3, ANY), 0)
    directory.handle(PREFILL, m.Withdraw(3, "too long"), 0)
    for number, key in enumerate([ONE, OTHER]):
        directory.handle(DECODE, m.Ask(number, key), 9)
    directory.tick(11)
    directory.handle(DECODE, m.Ask(2, ONE), 11)
    assert sent == [m.Missing(0, "too long"), m.Missing(1, "too long")]
