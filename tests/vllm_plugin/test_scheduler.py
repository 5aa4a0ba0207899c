"""The connector's scheduler against vLLM's real cache groups, allocators and requests."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.config import LoRAConfig, MultiModalConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.parallel_sampling import ParentRequest
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, MambaSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.request import Request, RequestStatus

from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.rank import Outcome
from altkv.vllm_plugin.compat import scheduling
from altkv.vllm_plugin.compat.requests import EngineRequest, keep_client_ids
from altkv.vllm_plugin.metadata import WorkerReport
from altkv.vllm_plugin.prompt_rules import PromptRules
from altkv.vllm_plugin.scheduler import Scheduler

FULL = managers.FullAttentionManager.config()
WINDOW = managers.SlidingWindowManager.config(sliding_window=8)
RECURRENT = managers.MambaManager.config(enable_prefix_caching=True)
PAGE = AttentionSpec(block_size=4, num_kv_heads=2, head_size=8, dtype=torch.float16)
STATE = MambaSpec(4, shapes=((3, 8), (2, 4, 2)), dtypes=(torch.float16, torch.float32))


PREFILL = {"do_remote_decode": True}


class Core:
    """The connector's scheduler over one cache group, called in the order that vLLM calls it."""

    def __init__(self, policy=FULL, page=PAGE, drafter=None):
        self.config = SimpleNamespace(
            model_config=SimpleNamespace(
                get_sliding_window=lambda: None, multimodal_config=MultiModalConfig()
            ),
            cache_config=SimpleNamespace(
                get_resolved_kv_cache_layout=lambda: KVCacheLayout.LBHNC,
                prefix_cache_retention_interval=None,
            ),
            attention_config=SimpleNamespace(hisparse_config=None),
            lora_config=LoRAConfig(),
            parallel_config=SimpleNamespace(enable_fault_tolerance=False, all2all_backend=""),
            speculative_config=None,
            num_prefill_lookahead_tokens=0,
            num_hash_lookahead_tokens=0,
        )
        self.config.model_config.hf_image_processor_config = {}
        self.block = page.block_size
        group = KVCacheGroup({"a": page}, policy, self.block)
        self.plan = get_kv_cache_config_from_groups(self.config, [group], 16)
        self.plan.hash_block_size = self.block
        self.config.speculative_config = drafter
        self.manager = KVCacheManager(self.plan, 64, self.block, self.block)
        rules = PromptRules(scheduling.read_scheduling_config(self.config, self.plan))
        self.scheduler = Scheduler(Admission(None, None), rules, new_finder=None)
        self.scheduler.senders = ["127.0.0.1:1"]
        self.scheduler.manager = scheduling.BlockManager(self.manager)
        scheduling.watch_pauses(self.manager, self.scheduler.set_paused)
        keep_client_ids()
        init_none_hash(sha256)

    def view(self, request):
        return EngineRequest(request, self.config, self.plan)

    def step(self, **fields):
        output = replace(SchedulerOutput.make_empty(), **fields)
        return self.scheduler.take_commands(scheduling.read_step(output))

    def pause(self, state):
        VllmScheduler.set_pause_state(SimpleNamespace(kv_cache_manager=self.manager), state)

    def compute(self, request, count):
        self.manager.allocate_slots(request, count)
        if not request.num_computed_tokens:
            self.scheduler.allocated(self.view(request), [], 0)
        commands = self.step(num_scheduled_tokens={request.request_id: count})
        request.num_computed_tokens += count
        return commands

    def finish(self, request, status=RequestStatus.FINISHED_LENGTH_CAPPED):
        request.status = status
        name, computed = request.request_id, request.num_computed_tokens
        self.manager.remove_skipped_blocks(name, computed, request.num_prompt_tokens)
        blocks = self.manager.get_block_ids_for_computed_tokens(name, computed)
        return self.scheduler.finished(self.view(request), blocks)[1]

    def add_samples(self, length, params, client_id="r", media=None, adapter=None, **sampling):
        """A client's request, named and split into samples as vLLM's API server does it."""
        extra = {"kv_transfer_params": params}
        message = EngineCoreRequest(
            request_id=client_id,
            prompt_token_ids=np.arange(length, dtype=np.int32),
            mm_features=media,
            sampling_params=SamplingParams(extra_args=extra, **{"max_tokens": 9} | sampling),
            pooling_params=None,
            arrival_time=0.0,
            lora_request=adapter,
            cache_salt=None,
            data_parallel_rank=None,
        )
        InputProcessor.assign_request_id(message)
        parent, requests = ParentRequest(message), []
        for index in range(parent.n):
            if parent.n > 1:
                message.request_id, message.sampling_params = parent.get_child_info(index)
            hasher = get_request_block_hasher(self.block, sha256)
            requests.append(Request.from_engine_core_request(message, hasher))
            self.scheduler.add(self.view(requests[-1]))
        return requests

    def add(self, length, params, **options):
        (request,) = self.add_samples(length, params, **options)
        return request

    def prefill(self, length, **options):
        request = self.add(length, PREFILL, **options)
        self.compute(request, request.num_tokens)
        return request, self.finish(request), self.step().sends[0]

    def tokens_to_load(self, request):
        return self.scheduler.tokens_to_load(self.view(request), 0)

    def tables(self, request):
        return list(self.manager.get_block_ids(request.request_id))

    def start_load(self, request):
        count = self.tokens_to_load(request)
        options = {"num_external_computed_tokens": count, "delay_cache_blocks": True}
        self.manager.allocate_slots(request, 0, **options)
        self.scheduler.allocated(self.view(request), self.tables(request), count)
        request.status = RequestStatus.WAITING_FOR_REMOTE_KVS
        self.manager.cache_blocks(request, count)
        return self.step()

    def load(self, length, params):
        return self.start_load(self.add(length, params)).receives[0]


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
        for core, command in [(prefill, send), (decode, receive)]:
            (table,) = core.manager.get_block_ids(command.request_id)
            assert command.blocks == [table[2:]] != [[0]]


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
    assert decode.tokens_to_load(request) == 0
    decode.scheduler.allocated(decode.view(request), [[]], 0)
    assert [signed.ticket for signed in decode.step().releases] == [send.ticket]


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
    request = core.add(22, PREFILL, max_tokens=1)
    assert not core.compute(request, 4).previews
    (preview,) = core.compute(request, request.num_tokens - 4).previews
    assert not core.step().idle  # its output is still to come
    assert core.finish(request)["altkv"]["ticket"] == preview.ticket
    commands = core.step()
    assert (commands.sends, commands.withdrawals, commands.idle) == ([preview], [], True)


def test_host_pages_are_offered_only_with_a_later_step(monkeypatch):
    monkeypatch.setattr(scheduling, "has_host_pages", lambda plan: True)
    core = Core()
    request = core.add(10, PREFILL, max_tokens=1)
    assert not core.compute(request, 10).previews
    ticket = core.finish(request)["altkv"]["ticket"]
    assert [send.ticket for send in core.step().sends] == [ticket]


@pytest.mark.parametrize("fate", ["aborted", "preempted", "moved"])
def test_preview_that_no_longer_holds_is_withdrawn(fate):
    core = Core(FULL, PAGE)
    request = core.add(10, PREFILL, max_tokens=1)
    (first,) = core.compute(request, 10).previews
    if fate == "aborted":
        assert core.finish(request, RequestStatus.FINISHED_ABORTED) is None
        commands = core.step()
        assert (commands.withdrawals, commands.sends) == ([first.ticket], [])
        return
    core.manager.free(request)
    core.manager.block_pool.get_new_blocks(3)
    request.num_computed_tokens = 0
    if fate == "preempted":
        withdrawals = core.compute(request, 10).withdrawals
    else:  # with no step that shows it
        core.manager.allocate_slots(request, 10)
        request.num_computed_tokens, withdrawals = 10, []
    ticket, commands = core.finish(request)["altkv"]["ticket"], core.step()
    assert withdrawals + commands.withdrawals == [first.ticket]
    assert commands.sends[0].ticket == ticket != first.ticket
    assert commands.sends[0].blocks == core.tables(request) != first.blocks


def test_receive_waits_for_any_step_that_could_touch_its_blocks():
    assert Core(FULL, PAGE, drafter=object()).step().edits_blocks
    assert Core(RECURRENT, STATE).step().edits_blocks
    core = Core(FULL, PAGE)
    steps = {}, {"new_block_ids_to_zero": [3]}, {"kv_cache_block_copies": [(3, 4)]}
    assert [core.step(**fields).edits_blocks for fields in steps] == [False, True, True]


@pytest.mark.parametrize("bare", ["0", "1"], ids=["random suffix", "bare id"])
def test_client_id_that_looks_like_a_sample_is_a_request_of_its_own(monkeypatch, bare):
    monkeypatch.setenv("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", bare)
    prefill, decode = Core(), Core()
    tickets = []
    for client_id in ("0_abc", "7_abc"):
        _, params, send = prefill.prefill(10, client_id=client_id)
        request = decode.add(10, params, client_id=client_id)
        assert decode.tokens_to_load(request) == 10
        tickets.append(send.ticket)
    assert len(set(tickets)) == 2


@pytest.mark.parametrize("client_id", ["abc", "7_abc", "0_0_0"])
def test_samples_share_one_offer_and_wait_for_the_first_ones_load(client_id):
    prefill, decode = Core(), Core()
    responses = []
    for sample in reversed(prefill.add_samples(10, PREFILL, client_id=client_id, n=3)):
        prefill.compute(sample, 10)
        responses.append(prefill.finish(sample))
    assert responses == [responses[0]] * 3

    samples = decode.add_samples(10, responses[0], client_id=client_id, n=3)
    assert [decode.tokens_to_load(sample) for sample in samples] == [10, None, None]
    decode.start_load(samples[0])
    report = WorkerReport(receives=[(samples[0].request_id, Outcome())])
    decode.scheduler.update(scheduling.StepResults(report, [], [samples[0].request_id]))
    assert decode.tokens_to_load(samples[1]) == 0


@pytest.mark.parametrize("state", [PauseState.PAUSED_NEW, PauseState.PAUSED_ALL])
def test_paused_decode_releases_the_tickets_of_queued_requests(state):
    prefill, decode = Core(), Core()
    params = [prefill.prefill(10)[1] for _ in range(5)]
    queued, loading, deferred = (decode.add(10, one) for one in params[:3])
    assert len(decode.start_load(loading).holds) == 2
    deferred.status = RequestStatus.WAITING_FOR_REMOTE_KVS  # vLLM starts its load a step later
    assert not decode.scheduler.needs_a_step()

    decode.pause(state)
    late = decode.add(10, params[3])
    assert decode.scheduler.needs_a_step()
    commands = decode.step()
    released = [signed.ticket for signed in commands.releases]
    assert released == [params[index]["altkv"]["ticket"] for index in (0, 3)]
    assert not commands.aborts
    assert not decode.scheduler.needs_a_step()

    decode.pause(PauseState.UNPAUSED)
    requests = queued, late, deferred, decode.add(10, params[4])
    assert [decode.tokens_to_load(request) for request in requests] == [0, 0, 10, 10]
    assert decode.finish(queued) == {"bytes_transferred": 0}


def test_commands_name_the_adapter_and_keep_the_lease_held_while_it_is_hashed():
    prefill, decode = Core(), Core()
    adapter = LoRARequest("ad", 3, "/adapter")
    request = prefill.add(10, PREFILL, adapter=adapter)
    prefill.step()  # in which it still waits
    first = prefill.compute(request, 4)
    prefill.compute(request, 6)
    params = prefill.finish(request)
    (send,) = prefill.step().sends
    assert (send.adapter, send.first_step) == ((3, "/adapter"), first.step)
    assert first.step == 1

    commands = decode.start_load(decode.add(10, params, adapter=adapter))
    assert commands.receives[0].adapter == (3, "/adapter")
    assert commands.holds == [commands.receives[0].signed]
    assert not decode.start_load(decode.add(10, params)).holds
