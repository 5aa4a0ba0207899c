"""The connector's scheduler against vLLM's real cache groups, allocators and requests."""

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
    KVCacheGroup,
    MambaSpec,
)
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.request import Request, RequestStatus

from altkv.transfer.control.auth import Admission
from altkv.vllm_plugin.prompt_rules import PromptRules
from altkv.vllm_plugin.scheduler import Scheduler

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
