"""Released senders and receivers, in a process of their own, against today's over NIXL."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import all_ranks
import altkv
from all_ranks import TOKENS, AllRanks

pytestmark = pytest.mark.long

OPTIONS = {"model": "m", "staging_bytes": 1 << 16}  # so small that a request takes many chunks
SECRET = "sixteen characters"


def attention(**fields):
    defaults = {"layers": 2, "layer_names": ["0", "1"], "kv_heads": 4, "head_dim": 32}
    return defaults | {"dtype": "bf16", "layout": "HND", "block_size": 8} | fields


def mla(**fields):
    return attention(kv_heads=1, head_dim=144, v_head_dim=0, **fields)


def hybrid(tp, conv_order, **fields):
    """Full attention, a window, and Mamba 2 with one group, which TP replicates."""
    window = attention(layers=1, layer_names=["2"], window=21, tp=tp, **fields)
    state = {"layers": 1, "layer_names": ["3"], "tp": tp, "conv_order": conv_order}
    state |= {"conv_sections": [(4, 16), (1, 32), (1, 32)], "conv_rows": 3, "conv_dtype": "bf16"}
    state |= {"ssm_heads": 4, "ssm_width": 512, "ssm_dtype": "fp32"}
    return [attention(tp=tp, **fields), window, state]


class Case(NamedTuple):
    """`nbytes` is what all the receiving ranks need. `dtype` is the narrower side's."""

    prefill: list
    decode: list
    nbytes: int
    dtype: torch.dtype = torch.bfloat16


HEAD = 2 * TOKENS * 2 * 32 * 2  # layers, tokens, K and V, channels, bytes
LATENTS = 2 * TOKENS * 144 * 2
WINDOW = 20 * 4 * 2 * 32 * 2  # tokens 80 to 99, which begin a block on both sides
STATE = 3 * 128 * 2 + 4 * 512 * 4
CASES = {
    "tp-2-to-3": Case(
        [attention(kv_heads=6, tp=2)],
        [attention(kv_heads=6, tp=3, layout="NHD", block_size=32, kernel_block=16)],
        6 * HEAD,
    ),
    "replicated-heads": Case([attention(kv_heads=2, tp=4)], [attention(kv_heads=2)], 2 * HEAD),
    "mla-4-to-1": Case([mla(tp=4)], [mla(block_size=16)], LATENTS),
    "mla-4-to-2": Case([mla(tp=4)], [mla(tp=2)], 2 * LATENTS),
    "bf16-to-fp8": Case(
        [attention()], [attention(dtype="fp8_e4m3", tp=2)], 2 * HEAD, torch.float8_e4m3fn
    ),
    "fp8-to-bf16": Case(
        [attention(dtype="fp8_e4m3")], [attention()], 2 * HEAD, torch.float8_e4m3fn
    ),
    "hybrid": Case(
        hybrid(2, "ND"), hybrid(1, "DN", layout="NHD", block_size=16), 4 * HEAD + WINDOW + STATE
    ),
    "pp-to-dcp": Case([attention(pp=2)], [attention(tp=2, dcp=2, interleave=4)], 4 * HEAD),
    "dcp-to-tp": Case([attention(tp=4, dcp=2)], [attention(tp=2)], 4 * HEAD),
}
PLAIN = Case([attention()], [attention(layout="NHD")], 4 * HEAD)


class ReleasedRanks:
    """An `AllRanks` in the child process."""

    def __init__(self, connection):
        self._connection = connection

    def __getattr__(self, method):
        def call(*arguments):
            self._connection.send((method, arguments))
            result, cause = self._connection.recv()
            if cause:
                raise altkv.AltKVError(result, cause=cause)
            return result

        return call


@pytest.fixture(scope="module")
def released(released_package):
    connection, child_end = multiprocessing.Pipe()
    command = [sys.executable, all_ranks.__file__, str(child_end.fileno())]
    env = os.environ | {"PYTHONPATH": str(released_package)}
    with subprocess.Popen(command, env=env, pass_fds=[child_end.fileno()]), connection:
        child_end.close()
        ranks = ReleasedRanks(connection)
        assert Path(ranks.location()).is_relative_to(released_package)
        yield ranks


@pytest.fixture(params=["released-to-current", "current-to-released"])
def sides(request, released):
    """The sending side and the receiving side."""
    with contextlib.closing(released), contextlib.closing(AllRanks()) as current:
        yield (released, current) if request.param == "released-to-current" else (current, released)


def move(sides, case, sending=None, receiving=None, digest="prompt"):
    prefill, decode = sides
    sending = OPTIONS | (sending or {})
    receiving = OPTIONS | (receiving or {})
    senders = prefill.offer(case.prefill, case.dtype, sending, "ticket", "prompt")
    nbytes, wrong = decode.receive(case.decode, case.dtype, receiving, "ticket", digest, senders)
    assert (nbytes, wrong) == (case.nbytes, 0)
    prefill.wait_until_released()


@pytest.mark.parametrize("name", CASES)
def test_every_value_arrives_exactly(sides, name):
    move(sides, CASES[name])


@pytest.mark.parametrize(
    ("sending", "receiving"),
    [
        ({"secret": SECRET}, {"secret": SECRET}),
        ({"checksum": False}, {"checksum": False}),
        ({"checksum": False}, {"checksum": True}),
        ({"checksum": True}, {"checksum": False}),
    ],
    ids=["secret", "no-checksum", "receivers-checksum", "senders-checksum"],
)
def test_options(sides, sending, receiving):
    move(sides, PLAIN, sending, receiving)


@pytest.mark.parametrize("backends", [("triton", "torch"), ("torch", "triton"), ("triton",) * 2])
def test_checksums_agree_where_triton_moves_narrow_rows_of_k_and_v_as_one(sides, backends):
    """The release moves them apart. Like int4's, these rows have 68 bytes."""
    narrow = attention(head_dim=34)
    case = Case([narrow], [narrow | {"layout": "NHD"}], 4 * HEAD // 32 * 34)
    move(sides, case, *({"backend": backend, "checksum": True} for backend in backends))


@pytest.mark.parametrize(
    ("difference", "cause"),
    [
        ({"sending": {"secret": SECRET}, "receiving": {"secret": SECRET.upper()}}, "denied"),
        ({"receiving": {"model": "another"}}, "refused"),
        ({"digest": "another"}, "ticket"),
    ],
    ids=["secret", "model", "digest"],
)
def test_what_the_release_refuses_is_still_refused(sides, difference, cause):
    with pytest.raises(altkv.AltKVError) as refusal:
        move(sides, PLAIN, **difference)
    assert refusal.value.cause == cause
