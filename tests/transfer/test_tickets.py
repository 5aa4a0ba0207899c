"""The ticket that passes through a router."""

import itertools

import pytest
from google.protobuf import json_format, struct_pb2

import altkv
from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.push.params import read_push_params, write_push_params
from altkv.transfer.engine.tickets import (
    SignedTicket,
    join_params,
    params_of_prompt,
    read_params,
    write_params,
)
from altkv.transfer.protocol.links import Address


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
        {"tokens": 5.5},
        {"tokens": "5"},
        {"tokens": float("inf")},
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


def through_protobuf(params):
    return json_format.MessageToDict(json_format.ParseDict(params, struct_pb2.Struct()))


def test_a_ticket_and_a_directory_survive_protobuf():
    admission = Admission("s" * 16, None)
    params = write_params(SignedTicket("t", ["127.0.0.1:1"], 5, 2), admission)
    params |= write_push_params(Address("127.0.0.1", 5700), "id", admission)
    passed = through_protobuf(params)
    assert type(passed["altkv"]["tokens"]) is type(passed["remote_port"]) is float
    assert read_params(passed, admission) == read_params(params, admission)
    assert read_push_params(passed, admission) == read_push_params(params, admission)


@pytest.mark.parametrize("kept", list(itertools.product([False, True], repeat=3)))
def test_each_prompt_gets_its_own_ticket_back(kept):
    nobody = Admission(None, None)
    each = [
        write_params(SignedTicket(f"t{n}", ["127.0.0.1:1"], 5), nobody) if has_ticket else {}
        for n, has_ticket in enumerate(kept)
    ]
    joined = join_params([params | {"bytes_transferred": 7} for params in each])
    assert (joined["bytes_transferred"], "do_remote_prefill" in joined) == (21, any(kept))
    if any(kept[1:]):
        entries = [params_of_prompt(joined, index).get("altkv") for index in range(4)]
        assert entries == [*(params.get("altkv") for params in each), None]


@pytest.mark.parametrize("first", [None, {"remote_block_ids": [1]}])
def test_another_connectors_response_is_left_as_it_is(first):
    assert join_params([first, {"remote_block_ids": [2]}]) == first
