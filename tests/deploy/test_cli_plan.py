"""`altkv plan`, held to what transfers and vLLM really do."""

import contextlib
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from altkv.core.chunks import STAGING_BYTES
from altkv.core.layout import VLLM_LAYOUTS
from altkv.deploy.configs import Attention, Model
from altkv.deploy.models import PRESETS
from altkv.deploy.nixl_connector import judge
from altkv.deploy.plan import run_plan
from altkv.deploy.sides import parse_side
from altkv.transfer.data.staging import Staging
from pairs import Pair

TWELVE_HEADS = Model("m", 12, "float32", (Attention(12, 8),) * 2)


def sides_of(model, prefill, decode):
    return parse_side("prefill", prefill, model), parse_side("decode", decode, model)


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
def test_chunks_and_wires_are_those_that_a_receiver_unpacks(monkeypatch, prefill, decode):
    monkeypatch.setitem(STAGING_BYTES, "cpu", 1 << 16)
    plan = run_plan(sides := sides_of(TWELVE_HEADS, prefill, decode), 100, "cpu")
    seen, unpack = defaultdict(list), Staging.unpack

    def counting(staging, wire, slot, *arguments, **options):
        form = tuple(wire.overlap.shard.heads), wire.layout, wire.overlap.match.wire_spec.dtype
        seen[form].append(len(slot.tokens))
        return unpack(staging, wire, slot, *arguments, **options)

    monkeypatch.setattr(Staging, "unpack", counting)
    with contextlib.ExitStack() as stack:
        pool = {"staging_bytes": plan.staging_bytes}
        pair = Pair(stack, sides[0].spec, sides[1].spec, 100, sender=pool, receiver=pool)
        assert pair.move() == plan.bytes_transferred
    assert plan.chunks > len(plan.pieces)
    for move in plan.pieces:
        lengths = seen.pop((move.heads, move.wire_layout, move.wire_dtype))
        assert (sum(lengths), max(lengths) <= move.chunk_tokens) == (move.tokens.count, True)
        # Senders that compete for a pool may get shorter chunks, depending on who is first.
        assert len(lengths) >= move.chunks if prefill else len(lengths) == move.chunks
    assert not seen


def test_the_commands_give_each_side_its_flags_and_gpus():
    sides = sides_of(PRESETS["deepseek-v3"], "tp=2,pp=2,layout=LHBNC", "dcp=2,block=64,dtype=fp8")
    prefill, decode = (
        " ".join(shlex.split(serve.command.replace("\\\n", "")))
        for serve in run_plan(sides, 1, "cuda").serve.values()
    )
    assert prefill == (
        "VLLM_KV_CACHE_LAYOUT=LHBNC CUDA_VISIBLE_DEVICES=0,1,2,3 "
        "vllm serve deepseek-ai/DeepSeek-V3 --host 127.0.0.1 --port 8100 "
        "--tensor-parallel-size 2 --pipeline-parallel-size 2 --block-size 16 --dtype bfloat16 "
        "--attention-backend CUSTOM "
        '--kv-transfer-config {"kv_connector": "AltKVConnector", "kv_role": "kv_producer"} '
        "--no-enable-extensible-kv-cache"
    )
    for part in ("DEVICES=4,5 ", "context-parallel-size 2", "dtype fp8_e4m3", "kv_consumer"):
        assert part in decode


def test_tokens_too_large_for_the_default_staging():
    wide = TWELVE_HEADS._replace(layers=(Attention(12, 65536),) * 2)
    plan = run_plan(sides_of(wide, "", ""), 9, "cpu")
    assert plan.staging_bytes > STAGING_BYTES["cpu"]
    assert all(f'"staging_bytes": {plan.staging_bytes}' in s.command for s in plan.serve.values())


def vllm_accepts(prefill, decode):
    """Run the checks of vLLM's own handshake, on a worker that has only what they read."""
    from vllm.distributed.kv_transfer.kv_connector.utils import EngineTransferInfo, TransferTopology
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker

    def page(side):
        return side.spec.token_bytes(side.spec.holding(0)) * side.block

    heads, mla = decode.spec.kv_heads, decode.spec.v_head_dim == 0
    topology = TransferTopology(0, decode.tp, decode.block, "d", mla, False, heads, [], decode.dcp)
    topology.register_remote_engine(
        "p",
        EngineTransferInfo(
            remote_tp_size=prefill.tp,
            remote_block_size=prefill.block,
            remote_block_len=page(prefill),
            remote_physical_blocks_per_logical=1,
            remote_dcp_size=prefill.dcp,
        ),
    )
    worker = Unset(
        transfer_topo=topology,
        dcp_size=decode.dcp,
        block_size=decode.block,
        kv_cache_layout=decode.layout,
        use_mla=mla,
        kv_transfer_config=Unset(),
        block_len_per_layer=[page(decode)],
        dst_num_blocks={"p": 1},
        _physical_blocks_per_logical_kv_block=1,
        _remote_stages={"p": {}},
        _layer_specs={},
        _head_sharded_draft_regions=(),
        _is_region_replicated=lambda region: mla,
    )
    remote = Unset(
        engine_id="p",
        block_size=prefill.block,
        kv_cache_layout=prefill.layout,
        block_lens=[page(prefill)],
        block_strides=[page(prefill)],
        kv_caches_base_addr=[0],
        num_blocks=1,
        physical_blocks_per_logical_kv_block=1,
    )
    validate = base_worker.NixlBaseConnectorWorker._validate_remote_agent_handshake
    try:
        validate(worker, remote, prefill.tp, prefill.dcp)
    except (AssertionError, RuntimeError):
        return False
    return True


class Unset(SimpleNamespace):
    def __getattr__(self, name):
        return None


@pytest.mark.slow
@pytest.mark.parametrize("mla", [False, True], ids=["gqa", "mla"])
def test_the_verdict_is_that_of_vllms_own_handshake(mla):
    model = TWELVE_HEADS._replace(layers=(Attention(1, 8, 0) if mla else Attention(6, 8),))
    ranks = [f"tp={n}" for n in (1, 2, 3, 6, 12)] + [f"dcp={n}" for n in (2, 3, 6) if mla]
    layouts = ("HND", "NHD") if mla else VLLM_LAYOUTS
    texts = [f"{r},layout={x},block={b}" for r in ranks for x in layouts for b in (16, 32, 48)]
    prefills, decodes = zip(*(sides_of(model, text, text) for text in texts), strict=True)
    verdicts = Counter()
    for sides in itertools.product(prefills, decodes):
        verdicts[accepted := judge(*sides).accepted] += 1
        assert accepted == vllm_accepts(*sides), list(map(str, sides))
    assert min(verdicts[True], verdicts[False]) > 100


@pytest.mark.parametrize(
    ("model", "prefill", "decode", "accepted", "reason"),
    [
        ("llama-3-8b", "pp=2", "", True, None),
        ("llama-3-8b", "", "pp=2", False, "no pipeline parallelism on decode"),
        ("llama-3-8b", "pp=2,layout=BLHNC", "layout=BLHNC", False, "with layers outermost"),
        ("llama-3-8b", "", "dtype=fp8", False, "cannot convert bfloat16 to fp8_e4m3"),
        ("llama-3-8b", "", "layout=NHD", False, "enable_permute_local_kv"),
        ("llama-3-8b", "layout=tpu", "layout=tpu", False, "vLLM has no layout tpu"),
        ("llama-3-8b", "block=64,kernel_block=16", "", True, None),
        ("llama-3-8b", "", "tp=16,dcp=2", False, "DCP only for MLA"),
        ("deepseek-v3", "", "tp=4,dcp=2", False, "dcp to be 1 or equal to tp"),
        ("deepseek-v3", "", "layout=BLHNC", False, "the same on prefill"),
        ("deepseek-v3", "layout=BLHNC", "", True, None),
        ("nemotron-h-8b", "", "", False, "needs conv=DN"),
        ("nemotron-h-8b", "conv=DN", "conv=DN", True, None),
        ("nemotron-h-8b", "conv=DN,pp=2", "conv=DN", False, "this model's kinds of layer"),
        ("nemotron-h-8b", "conv=DN", "conv=DN,tp=2", None, "enlarges each side's blocks"),
    ],
)
def test_what_vllm_checks_elsewhere(model, prefill, decode, accepted, reason):
    verdict = judge(*sides_of(PRESETS[model], prefill, decode))
    assert verdict.accepted is accepted
    assert [reason in given for given in verdict.reasons] == [True] * bool(reason)


@pytest.mark.slow
def test_the_picture(run_here, tmp_path):
    from altkv.cli.plan_plot import block_cells

    specs = [
        side.spec for side in sides_of(TWELVE_HEADS, "tp=6,block=2", "tp=6,block=2,layout=KNHBD")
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


def test_repeated_side_adds_up_and_a_side_that_cannot_start_is_not_accepted(run_here):
    def planned(*arguments):
        return json.loads(run_here("plan", "--model", "llama-3-8b", "--json", *arguments)[1])

    assert planned("--decode", "tp=2", "--decode", "block=32") == planned("--decode=tp=2,block=32")
    assert planned()["nixl_connector"]["accepted"]
    assert planned("--prefill=block=8", "--decode=block=8")["nixl_connector"] == {
        "accepted": None,
        "reasons": ["prefill cannot start, as below", "decode cannot start, as below"],
    }
