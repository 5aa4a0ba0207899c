"""The connector against vLLM's real cache groups, tensors, allocators and requests."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm import SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    HiddenStateCacheSpec,
    KVCacheGroup,
    MambaSpec,
    get_kv_quant_mode,
)
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.utils import allocate_kv_cache

import altkv
from altkv.transfer.control.auth import Admission
from altkv.vllm_plugin.engine_cache import adopt_cache
from altkv.vllm_plugin.scheduler import Scheduler
from altkv.vllm_plugin.prompt_rules import PromptRules
from altkv.vllm_plugin.support import check_supported

FULL = managers.FullAttentionManager.config()
WINDOW = managers.SlidingWindowManager.config(sliding_window=8)
RECURRENT = managers.MambaManager.config(enable_prefix_caching=True)
PAGE = AttentionSpec(block_size=4, num_kv_heads=2, head_size=8, dtype=torch.float16)
STATE = MambaSpec(4, shapes=((3, 8), (2, 4, 2)), dtypes=(torch.float16, torch.float32))


def group(policy, page, *names, **options):
    return KVCacheGroup(dict.fromkeys(names or "a", page), policy, page.block_size, **options)


def engine(*groups, tp=1, heads=2, layout="LBHNC", dtype="auto", drafts="", pcp=1):
    """The part of a `VllmConfig` that the connector reads, and vLLM's plan for these groups."""
    layers = {
        name: SimpleNamespace(
            get_attn_backend=lambda: TritonAttentionBackend,
            kv_cache_dtype=dtype,
            is_draft_layer=name in drafts,
            sliding_window=None,
            _k_scale=torch.tensor(0.5),
            _v_scale=torch.tensor(4.0),
        )
        for one in groups
        for name in one.layer_names
    }
    sizes = {"tensor": tp, "pipeline": 1, "decode_context": 1, "prefill_context": pcp}
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(**{f"{k}_parallel_size": n for k, n in sizes.items()}),
        model_config=SimpleNamespace(
            model_arch_config=SimpleNamespace(total_num_kv_heads=heads, per_layer_overrides=None),
            get_sliding_window=lambda: None,
        ),
        cache_config=SimpleNamespace(
            get_resolved_kv_cache_layout=lambda: KVCacheLayout[layout],
            prefix_cache_retention_interval=None,
        ),
        attention_config=SimpleNamespace(hisparse_config=None),
        compilation_config=SimpleNamespace(static_forward_context=layers),
        speculative_config=None,
        num_reprefillable_tokens=0,
        num_hash_lookahead_tokens=0,
    )
    plan = get_kv_cache_config_from_groups(config, list(groups), 16)
    plan.kv_cache_layout, plan.hash_block_size = layout, groups[0].block_size
    return config, plan


def worker(config, plan, rank=0, kernel_block=None):
    """vLLM's tensors, full of random bytes, and the connector's view of them."""

    def noise(size):
        return torch.randint(0, 64, (size,), dtype=torch.int8)  # finite in every format

    layout, sizes = KVCacheLayout[plan.kv_cache_layout], kernel_block and [kernel_block]
    tensors = allocate_kv_cache(plan, torch.device("cpu"), layout, sizes, allocate=noise)
    return tensors, adopt_cache(config, plan, tensors, stage=0, tp_rank=rank)


def rows(tensor, blocks, block_size):
    """`[heads, tokens, channels]`, of whole blocks of a table."""
    pages = tensor.unflatten(0, (-1, block_size // tensor.shape[2]))[blocks]
    return pages.flatten(0, 1).transpose(0, 1).flatten(1, 2)


def move(source, target, src_blocks, dst_blocks, tokens):
    tables = source.tables([src_blocks]), target.tables([dst_blocks])
    altkv.reshard(source.cache, tables[0], target.cache, tables[1], range(tokens))


@pytest.mark.parametrize(
    ("one", "match"),
    [
        (group(managers.CrossAttentionManager.config(), PAGE), "under CrossAttentionManager"),
        (group(FULL, HiddenStateCacheSpec(**vars(PAGE))), "know HiddenStateCacheSpec"),
        (group(FULL, replace(PAGE, num_head_slots=4)), "one row for each token and head"),
        (group(FULL, replace(PAGE, tokens_per_state=2)), "one row for each token and head"),
        (group(FULL, PAGE, enable_kv_transfer=False), "vLLM rebuilds that group"),
        (group(WINDOW.replace_params(bounded_replay=True), PAGE), "vLLM rebuilds that group"),
        (group(RECURRENT, replace(STATE, shapes=((3, 8),))), "one conv state and one SSM state"),
    ],
)
def test_groups_that_cannot_be_moved_are_refused(one, match):
    config, plan = engine(group(FULL, PAGE), group(WINDOW, PAGE, "b"))
    check_supported(config, plan)
    plan.kv_cache_groups.append(one)
    with pytest.raises(altkv.AltKVError, match=f"cache group 2, as .*{match}"):
        check_supported(config, plan)


def test_engines_that_cannot_be_described_are_refused():
    with pytest.raises(altkv.AltKVError, match="prefill_context_parallel_size=1, not 2"):
        check_supported(*engine(group(FULL, PAGE), pcp=2))
    for configs, match in [
        (engine(group(FULL, PAGE), dtype="nvfp4"), "format of --kv-cache-dtype nvfp4"),
        (engine(group(FULL, PAGE), dtype="fp8_e5m2"), "TRITON_ATTN stores e4m3"),
        (engine(group(FULL, PAGE), tp=2), "2 KV heads on each of 2 ranks but 2 in the model"),
        (engine(group(RECURRENT, STATE)), "state of Mamba 2.* but a is a SimpleNamespace"),
    ]:
        with pytest.raises(altkv.AltKVError, match=match):
            worker(*configs)


@pytest.mark.parametrize(
    ("dtype", "stored", "v_size"),
    [
        ("int8_per_token_head", torch.int8, 8),
        ("fp8_per_token_head", torch.uint8, 8),
        ("auto", torch.float16, 4),
    ],
)
def test_rows_cross_tp_layout_kernel_blocks_and_padding(dtype, stored, v_size):
    page = replace(PAGE, dtype=stored, head_size_v=v_size, kv_quant_mode=get_kv_quant_mode(dtype))
    page = TritonAttentionBackend.customize_spec(page)
    sent, source = worker(*engine(group(FULL, page, "a", "b"), layout="BLNHC", dtype=dtype))
    half = replace(page, num_kv_heads=1, block_size=6, page_size_padded=192)
    for rank in range(2):
        got, target = worker(*engine(group(FULL, half, "b", "a"), tp=2, dtype=dtype), rank, 2)
        storage = torch.empty(0, dtype=torch.int8).set_(got["a"].untyped_storage())
        before = storage.clone()
        move(source, target, [5, 2, 7], [9, 3], 12)
        for name in "ab":
            assert torch.equal(rows(got[name], [9, 3], 6)[0], rows(sent[name], [5, 2, 7], 4)[rank])
        changed = (storage != before).nonzero().flatten()
        assert set((changed // 192 % 16).tolist()) == {9, 3}
        assert (changed % 64).max() < 2 * half.state_content_size_bytes


def test_layers_scales_apply_and_a_draft_layer_is_left_alone():
    sent, source = worker(*engine(group(FULL, PAGE)))
    narrow = group(FULL, replace(PAGE, dtype=torch.uint8), "a", "d")
    got, target = worker(*engine(narrow, dtype="fp8", drafts="d"))
    draft = got["d"].clone()
    move(source, target, [5], [9], 4)
    scales = torch.tensor([0.5, 4.0]).repeat_interleave(8)
    expected = (sent["a"][5] / scales).to(torch.float8_e4m3fn)
    assert torch.equal(got["a"][9], expected.view(torch.uint8))
    assert torch.equal(got["d"], draft)


class Core:
    """The connector's scheduler, called in the order in which vLLM's calls it."""

    def __init__(self, policy, page, drafter=None):
        config, plan = engine(group(policy, page))
        config.speculative_config = drafter
        self.block = page.block_size
        self.manager = KVCacheManager(plan, 64, self.block, self.block)
        self.scheduler = Scheduler(Admission(None, None), PromptRules(config, plan))
        self.scheduler.senders = ["127.0.0.1:1"]
        self.scheduler.manager = self.manager

    def step(self, **fields):
        return self.scheduler.take_commands(replace(SchedulerOutput.make_empty(), **fields))

    def compute(self, request, count):
        self.manager.allocate_slots(request, count)
        work = self.step(num_scheduled_tokens={"r": count})
        request.num_computed_tokens += count
        return work

    def finish(self, request, status=RequestStatus.FINISHED_LENGTH_CAPPED):
        request.status, computed = status, request.num_computed_tokens
        self.manager.remove_skipped_blocks("r", computed, request.num_prompt_tokens)
        blocks = self.manager.get_block_ids_for_computed_tokens("r", computed)
        return self.scheduler.finished(request, blocks)[1]

    def add(self, length, params, media=None, **sampling):
        init_none_hash(sha256)
        extra = {"kv_transfer_params": params}
        request = Request(
            "r",
            list(range(length)),
            SamplingParams(extra_args=extra, **{"max_tokens": 9} | sampling),
            None,
            mm_features=media,
            block_hasher=get_request_block_hasher(self.block, sha256),
        )
        self.scheduler.add(request)
        return request

    def prefill(self, length, **options):
        request = self.add(length, {"do_remote_decode": True}, **options)
        self.compute(request, request.num_tokens)
        return request, self.finish(request), self.step().sends[0]

    def load(self, length, params):
        request = self.add(length, params)
        count = self.scheduler.tokens_to_load(request, 0)
        options = {"num_external_computed_tokens": count, "delay_cache_blocks": True}
        self.manager.allocate_slots(request, 0, **options)
        self.scheduler.allocated(request, self.manager.get_block_ids("r"), count)
        self.manager.cache_blocks(request, count)
        return self.step().receives[0]


@pytest.mark.parametrize(
    ("policy", "page", "moved"), [(FULL, PAGE, 10), (WINDOW, PAGE, 9), (RECURRENT, STATE, 9)]
)
def test_decode_does_not_take_in_the_last_token_twice(policy, page, moved):
    prefill, decode = Core(policy, page), Core(policy, page)
    request, params, send = prefill.prefill(10)
    assert (request.num_tokens, send.num_tokens) == (moved, moved)
    assert request.max_tokens == (9 if policy is FULL else 1)
    receive = decode.load(10, params)
    assert (receive.tokens, receive.digest) == (range(moved), send.digest)
    if policy is RECURRENT:
        for core, work in [(prefill, send), (decode, receive)]:
            assert work.blocks == [core.manager.get_block_ids("r")[0][2:]] != [[0]]


@pytest.mark.parametrize(
    ("length", "options"),
    [
        (1, {}),
        (10, {"prompt_logprobs": 1}),
        (10, {"media": [MultiModalFeatureSpec(None, "image", "x", PlaceholderRange(6, 4))]}),
    ],
    ids=["one token", "prompt logprobs", "ends in an image"],
)
def test_prompt_that_cannot_be_cut_is_left_to_decode(length, options):
    request, params, send = Core(RECURRENT, STATE).prefill(length, **options)
    assert (request.num_tokens, send.num_tokens) == (length, 0)
    decode = Core(RECURRENT, STATE)
    request = decode.add(length, params, **options)
    assert decode.scheduler.tokens_to_load(request, 0) == 0
    decode.scheduler.allocated(request, [[]], 0)
    assert [remote.ticket for remote in decode.step().releases] == [send.ticket]


@pytest.mark.parametrize(("sent_block", "hit"), [(8, 16), (16, 16), (2, 0), (6, 0)])
def test_window_block_with_an_unsent_head_serves_no_prefix_hit(sent_block, hit):
    """Of 21 tokens, the window needs those from 14. A hit at 16 would need them from 9."""
    _, params, _ = Core(WINDOW, replace(PAGE, block_size=sent_block)).prefill(22)
    decode = Core(WINDOW, replace(PAGE, block_size=8))
    decode.load(22, params)
    assert decode.manager.get_computed_blocks(decode.add(22, None))[1] == hit


@pytest.mark.parametrize(("policy", "page"), [(FULL, PAGE), (WINDOW, PAGE), (RECURRENT, STATE)])
def test_workers_get_the_offer_with_the_last_chunk(policy, page):
    core = Core(policy, page)
    request = core.add(22, {"do_remote_decode": True}, max_tokens=1)
    assert not core.compute(request, 4).previews
    (preview,) = core.compute(request, request.num_tokens - 4).previews
    assert not core.step().idle  # its output is still to come
    assert core.finish(request)["altkv"]["ticket"] == preview.ticket
    work = core.step()
    assert (work.sends, work.withdrawals, work.idle) == ([preview], [], True)


@pytest.mark.parametrize("fate", ["aborted", "preempted", "moved"])
def test_preview_that_no_longer_holds_is_withdrawn(fate):
    core = Core(FULL, PAGE)
    request = core.add(10, {"do_remote_decode": True}, max_tokens=1)
    (first,) = core.compute(request, 10).previews
    if fate == "aborted":
        assert core.finish(request, RequestStatus.FINISHED_ABORTED) is None
        work = core.step()
        assert (work.withdrawals, work.sends) == ([first.ticket], [])
        return
    core.manager.free(request)
    core.manager.block_pool.get_new_blocks(3)
    request.num_computed_tokens = 0
    if fate == "preempted":
        withdrawals = core.compute(request, 10).withdrawals
    else:  # with no step that shows it
        core.manager.allocate_slots(request, 10)
        request.num_computed_tokens, withdrawals = 10, []
    ticket, work = core.finish(request)["altkv"]["ticket"], core.step()
    assert withdrawals + work.withdrawals == [first.ticket]
    assert work.sends[0].ticket == ticket != first.ticket
    assert work.sends[0].blocks == list(core.manager.get_block_ids("r")) != first.blocks


def test_receive_waits_for_any_step_that_could_touch_its_blocks():
    assert Core(FULL, PAGE, drafter=object()).step().edits_blocks
    assert Core(RECURRENT, STATE).step().edits_blocks
    core = Core(FULL, PAGE)
    steps = {}, {"new_block_ids_to_zero": [3]}, {"kv_cache_block_copies": [(3, 4)]}
    assert [core.step(**fields).edits_blocks for fields in steps] == [False, True, True]
