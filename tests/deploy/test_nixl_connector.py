"""The verdict on `NixlConnector`, held to vLLM's own checks."""

import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from family_configs import config_of

from altkv.core.layout import VLLM_LAYOUTS
from altkv.deploy.configs import Attention, Model, read_config
from altkv.deploy.models import PRESETS
from altkv.deploy.nixl_connector import judge
from altkv.deploy.sides import parse_sides

SAMPLE = 150


def vllm_accepts(prefill, decode):
    """Run the checks of vLLM's own handshake, on a worker that has only what they read.

    If vLLM comes to read anything else, this raises `AttributeError`.
    """
    from vllm.distributed.kv_transfer.kv_connector.utils import EngineTransferInfo, TransferTopology
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker, metadata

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
    worker = SimpleNamespace(
        transfer_topo=topology,
        dcp_size=decode.dcp,
        block_size=decode.block,
        kv_cache_layout=decode.layout,
        use_mla=mla,
        use_host_buffer=False,
        backend_name="FLASH_ATTN",
        kv_transfer_config=SimpleNamespace(enable_permute_local_kv=False),
        block_len_per_layer=[page(decode)],
        dst_num_blocks={"p": 1},
        _TRANSFER_MODE="pull",
        _has_mamba=False,
        enable_permute_local_kv=False,
        _splits_padded_kernel_rows=False,
        _is_hma_required=False,
        _dcp_replicated_groups=(),
        _physical_blocks_per_logical_kv_block=1,
        _remote_stages={"p": {}},
        _layer_specs={},
        _head_sharded_draft_regions=(),
        _is_region_replicated=lambda region: mla,
    )
    remote = metadata.NixlAgentMetadata(
        engine_id="p",
        agent_metadata=b"",
        kv_caches_base_addr=[0],
        device_id=0,
        num_blocks=1,
        block_lens=[page(prefill)],
        block_strides=[page(prefill)],
        kv_cache_layout=prefill.layout,
        block_size=prefill.block,
        ssm_sizes=(0, 0),
        attn_backend_name="FLASH_ATTN",
        physical_blocks_per_logical_kv_block=1,
    )
    validate = base_worker.NixlBaseConnectorWorker._validate_remote_agent_handshake
    try:
        validate(worker, remote, prefill.tp, prefill.dcp)
    except (AssertionError, RuntimeError):
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("mla", [False, True], ids=["gqa", "mla"])
def test_the_verdict_is_that_of_vllms_own_handshake(mla):
    model = Model("m", 12, "float32", (Attention(1, 8, 0) if mla else Attention(6, 8),))
    ranks = [f"tp={n}" for n in (1, 2, 3, 6, 12)] + [f"dcp={n}" for n in (2, 3, 6) if mla]
    layouts = ("HND", "NHD") if mla else VLLM_LAYOUTS
    texts = [f"{r},layout={x},block={b}" for r in ranks for x in layouts for b in (16, 32, 48)]
    pairs = list(itertools.product(texts, repeat=2))
    # Most pairs differ in layout, which hides every other rule. So most are drawn from the rest.
    one_layout = [(a, b) for a, b in pairs if a.split(",")[1] == b.split(",")[1]]
    sample = random.Random(0).sample
    verdicts = Counter()
    for prefill, decode in sample(pairs, SAMPLE) + sample(one_layout, 2 * SAMPLE):
        sides = parse_sides(model, [prefill], [decode])
        accepted = judge(*sides).accepted
        assert accepted == vllm_accepts(*sides), (prefill, decode)
        verdicts[accepted] += 1
    assert min(verdicts[True], verdicts[False]) > SAMPLE // 5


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
        ("llama-3-8b", "dtype=nvfp4", "dtype=nvfp4,tp=2", False, "heads of an nvfp4 cache"),
        ("lfm2", "conv=DN", "conv=DN", False, "Mamba 2 and of delta nets"),
        ("bailing_hybrid", "", "", False, "Mamba 2 and of delta nets"),
        ("kimi_linear", "conv=DN", "conv=DN", True, None),
        ("kimi_linear", "conv=DN", "conv=DN,dcp=2", False, "equal dcp"),
        ("deepseek_v4", "", "", True, None),
        ("deepseek_v4", "", "tp=2", None, "may pad"),
    ],
)
def test_what_vllm_checks_elsewhere(model, prefill, decode, accepted, reason):
    model = PRESETS.get(model) or read_config("m", config_of(model))
    verdict = judge(*parse_sides(model, [prefill], [decode]))
    assert verdict.accepted is accepted
    assert [reason in given for given in verdict.reasons] == [True] * bool(reason)
