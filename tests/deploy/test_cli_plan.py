"""`altkv plan`, held to what a transfer really does."""

import contextlib
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from family_configs import MODEL_TYPES

from altkv.core.chunks import STAGING_BYTES
from altkv.deploy.configs import Attention, Model
from altkv.deploy.plan import run_plan
from altkv.deploy.sides import parse_side, parse_sides
from altkv.transfer.data.staging import Staging
from pairs import Pair

TWELVE_HEADS = Model("m", 12, "float32", (Attention(12, 8),) * 2)


def test_it_imports_no_torch():
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); "
    code += "from altkv.cli.main import main; main()"
    command = [sys.executable, "-c", code, "plan", "--decode", "tp=2,backend=pallas"]
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=env)
    assert "........######## 4-7" in done.stdout
    assert "altkv.core.chunks" in (loaded := set(done.stderr.split()))
    assert not loaded & {"torch", "triton", "numpy", "jax", "nixl", "vllm"}


def test_json(run_here):
    arguments = "plan --model llama-3-8b --tokens 8192 --prefill tp=2 --decode tp=4,layout=NHD"
    plan = json.loads(run_here(*arguments.split(), "--json")[1])
    assert plan["bytes_transferred"] == sum(piece["bytes"] for piece in plan["pieces"]) == 1 << 30
    routes = [(piece["sender"], piece["receiver"], piece["heads"]) for piece in plan["pieces"]]
    assert routes == [(0, 0, [0, 1]), (0, 1, [2, 3]), (1, 2, [4, 5]), (1, 3, [6, 7])]
    assert plan["descriptors"] == 32 * 8 * 8192
    assert plan["nixl_connector"]["accepted"] is False


def test_layers_tokens_and_states_are_drawn(run_here):
    out = run_here("plan", "--model", "nemotron-h", "--prefill", "pp=2", "--decode", "dcp=2")[1]
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert "rank 1 rank 1 ████████████████ 0-7 29, 40 500 of 1-999 4.1 MB 1" in rows
    assert "rank 0 rank 1 ········████████ 64-127 12 of 0-24 ssm state 25.2 MB 1" in rows
    assert "# decode cannot start: vLLM needs tp=16 for dcp=2 on 8 KV heads" in rows


@pytest.mark.parametrize(("prefill", "decode"), [("", "layout=LKBHND"), ("tp=3", "tp=2,block=5")])
def test_chunks_and_their_formats_are_those_that_a_receiver_unpacks(monkeypatch, prefill, decode):
    monkeypatch.setitem(STAGING_BYTES, "cpu", 1 << 16)
    plan = run_plan(sides := parse_sides(TWELVE_HEADS, [prefill], [decode]), 100, "cpu")
    seen, unpack = defaultdict(list), Staging.unpack

    def counting(staging, chunk_format, extent, *arguments, **options):
        form = (
            tuple(chunk_format.overlap.shard.heads),
            chunk_format.layout,
            chunk_format.overlap.match.wire_spec.dtype,
        )
        seen[form].append(len(extent.tokens))
        return unpack(staging, chunk_format, extent, *arguments, **options)

    monkeypatch.setattr(Staging, "unpack", counting)
    with contextlib.ExitStack() as stack:
        pool = {"staging_bytes": plan.staging_bytes}
        pair = Pair(stack, sides[0].spec, sides[1].spec, 100, sender=pool, receiver=pool)
        assert pair.move() == plan.bytes_transferred
    assert plan.chunks > len(plan.pieces)
    for piece in plan.pieces:
        lengths = seen.pop((piece.heads, piece.wire_layout, piece.wire_dtype))
        assert (sum(lengths), max(lengths) <= piece.chunk_tokens) == (piece.tokens.count, True)
        # Senders that compete for a pool may get shorter chunks, depending on who is first.
        assert len(lengths) >= piece.chunks if prefill else len(lengths) == piece.chunks
    assert not seen


@pytest.mark.parametrize("stages", [(15, 15, 16, 15), (1, 2, 2, 1), (2, 2, 1), (4, 4)])
def test_layers_are_dealt_to_stages_as_vllm_deals_them(stages):
    """vLLM gives one more to the last stage but one, then to the one before, and so on."""
    model = TWELVE_HEADS._replace(layers=TWELVE_HEADS.layers[:1] * sum(stages))
    assert parse_side("prefill", f"pp={len(stages)}", model).spec.stages == stages


@pytest.mark.slow
def test_the_picture(run_here, tmp_path):
    from altkv.cli.plan_plot import block_cells

    specs = [
        side.spec
        for side in parse_sides(TWELVE_HEADS, ["tp=6,block=2"], ["tp=6,block=2,layout=KNHBD"])
    ]
    (hnd, unit), (knh, _) = map(block_cells, specs)
    cube = list(itertools.product(range(2), repeat=3))
    assert (unit, hnd[:, 1:].tolist()) == (8, [[h, n, k] for h, n, k in cube])
    assert knh[:, 1:].tolist() == [[h, n, k] for k, n, h in cube]

    (folder := tmp_path / "$\\oops{$").mkdir()  # matplotlib's own markup, and malformed
    (folder / "config.json").write_text('{"n_layer": 2, "n_head": 12, "n_embd": 96}')
    file, sides = tmp_path / "plan.svg", ["--prefill", "tp=3", "--decode", "tp=4,pp=2,dcp=2"]
    assert run_here("plan", "--model", str(folder), *sides, "--plot", str(file))[0] == 0
    assert all(text in file.read_text() for text in (folder.name, "rank 7", "decode: LBHNC"))


def test_the_manual_shows_what_it_prints(run_here):
    page = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    shown = re.findall(r"^\$ altkv (plan .*?)\n(.*?)```", page, re.S | re.M)
    assert shown
    for command, output in shown:
        assert "".join(run_here(*shlex.split(command))[1:]) == output


def test_the_manual_lists_the_families_that_it_knows():
    page = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    table = page.split("| layers | `model_type` |")[1].split("\n\n")[0]
    assert set(re.findall(r"`(.*?)`", table)) - {"text_config"} == set(MODEL_TYPES)


def test_repeated_side_adds_up_and_a_side_that_cannot_start_is_not_accepted(run_here):
    def planned(*arguments):
        return json.loads(run_here("plan", "--model", "llama-3-8b", "--json", *arguments)[1])

    assert planned("--decode", "tp=2", "--decode", "block=32") == planned("--decode=tp=2,block=32")
    assert planned()["nixl_connector"]["accepted"]
    assert planned("--prefill=block=8", "--decode=block=8")["nixl_connector"] == {
        "accepted": None,
        "reasons": ["prefill cannot start, as below", "decode cannot start, as below"],
    }
