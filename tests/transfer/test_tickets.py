"""The ticket that passes through a router."""

import pytest

import altkv
from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.tickets import SignedTicket, read_params, write_params


def test_ticket_and_signature_are_those_of_the_released_version():
    released = {
        "ticket": "t",
        "senders": ["127.0.0.1:1", "[::1]:2"],
        "tokens": 5,
        "kept_from": 2,
        "signature": "24af94145d39b40d5e3843dc2b1a127f8d6dd2ffd00123201758c078f8f66c7e",
    }
    params = {"do_remote_prefill": True, "do_remote_decode": False, "altkv": released}
    admission = Admission("s" * 16, None)
    assert write_params(SignedTicket("t", released["senders"], 5, 2), admission) == params
    assert read_params(params, admission) == SignedTicket(**released)


@pytest.mark.parametrize(
    "change",
    [
        {"ticket": None},
        {"ticket": "line\nbreak"},
        {"ticket": "\ud800"},
        {"ticket": "x" * 257},
        {"senders": []},
        {"senders": "127.0.0.1:1"},
        {"senders": ["127.0.0.1:1"] * 1025},
        {"senders": ["prefill.invalid:1"]},
        {"senders": ["127.0.0.1:65536"]},
        {"senders": ["[::1%\ud800]:1"]},
        {"tokens": -1},
        {"kept_from": "all"},
        {"signature": "not hex"},
        {"signature": "00"},
    ],
    ids=lambda change: ascii(change)[:40],
)
def test_kv_transfer_params_are_validated(change):
    nobody = Admission(None, None)
    params = write_params(SignedTicket("t", ["127.0.0.1:1", "[::1]:2"], 5), nobody)
    assert read_params(params, nobody).ticket == "t"
    with pytest.raises(altkv.AltKVError, match="no usable 'altkv' entry"):
        read_params({"altkv": params["altkv"] | change}, nobody)
