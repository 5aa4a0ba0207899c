"""Tickets and digests."""

from types import SimpleNamespace

import pytest
import torch

import altkv
from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.tickets import SignedTicket, prompt_digest, read_params, write_params


def test_digest_covers_all_that_a_cache_depends_on():
    def image(name, offset):
        return [
            SimpleNamespace(identifier=name, mm_position=SimpleNamespace(offset=offset, length=1))
        ]

    plain = {"prompt_token_ids": [1, 2], "mm_features": []}
    plain |= dict.fromkeys(["lora_request", "cache_salt", "prompt_embeds"])
    changes = [
        {},
        {"prompt_token_ids": [2, 1]},
        {"cache_salt": "salt"},
        *({"lora_request": SimpleNamespace(lora_name=name)} for name in ("salt", "other")),
        *({"mm_features": image(*where)} for where in [("a", 0), ("b", 0), ("a", 1)]),
        *({"prompt_embeds": torch.full((2, 4), value)} for value in (1.0, 2.0)),
    ]
    digests = [prompt_digest(SimpleNamespace(**plain | change)) for change in changes]
    assert len(set(digests)) == len(changes)
    assert digests[0] == prompt_digest(SimpleNamespace(**plain))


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
