"""The plugin's `Worker` with no engine: real endpoints, on vLLM's real tensors."""

import contextlib
import socket
import threading
from dataclasses import replace

import pytest
import torch
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights

import altkv
from altkv.transfer.engine.identity import prompt_identity
from altkv.transfer.engine.rank import RankEndpoints
from altkv.transfer.engine.tickets import SignedTicket
from altkv.vllm_plugin.compat.engine import read_worker_config
from altkv.vllm_plugin.compat.weights import WeightLoad, watch_weights
from altkv.vllm_plugin.metadata import Receive, Send, StepCommands, WorkerReport
from altkv.vllm_plugin.staging import StagingReservation
from altkv.vllm_plugin.worker import Worker
from cache_plans import CHANGES, FULL, PAGE, adopted, engine, group, rows
from ranks import wait_for

CPU = torch.device("cpu")
TOKENS = 8
PROMPT = prompt_identity(range(TOKENS))
SENT_BLOCKS, RECEIVED_BLOCKS = [5, 2], [9, 3]
REQUEST_BYTES = 2 * 2 * TOKENS * 16 * 2  # layers, heads, tokens, channels, and float16


def configs(role, dtype="auto", **options):
    page = replace(PAGE, dtype=torch.uint8) if dtype == "fp8" else PAGE
    return engine(group(FULL, page, "a", "b"), dtype=dtype, role=role, **options)


class Rank:
    """A worker, and the calls that vLLM makes of it."""

    def __init__(self, role, starts_late=False, **options):
        self.config, plan = configs(role, **options)
        self.layers = self.config.compilation_config.static_forward_context
        self.tensors, cache = adopted(self.config, plan)
        worker_config = read_worker_config(self.config, rank=0)
        staging = StagingReservation().take(CPU, [1 << 16] * sum(worker_config.roles), 0)
        self.worker = Worker(
            worker_config, cache, model="m", staging=staging, starts_late=starts_late
        )
        watch_weights(self.config, cache.layer_names, self.worker.on_weight_load)
        self.ended = []
        self.report = WorkerReport()

    def step(self, **commands):
        self.worker.start(StepCommands(**commands))
        self.worker.end_step()
        self.ended += self.worker.take_ended()
        self.report = self.report.aggregate(self.worker.take_report() or WorkerReport())

    def end_of(self, request_id):
        """Step until the request has been reported, which must happen once."""

        def reports():
            self.step()
            return [ended for ended in self.ended if ended.request_id == request_id]

        wait_for(reports, f"request {request_id}")
        (ended,) = reports()
        return ended

    def finish_loading_weights(self):
        finalize_model_weights(torch.nn.ModuleDict(self.layers))

    def values(self, name, blocks):
        """The real values of a layer's rows."""
        stored = rows(self.tensors[name], blocks, PAGE.block_size)
        if stored.dtype != torch.uint8:
            return stored.float()
        layer = self.layers[name]
        keys, values = stored.view(torch.float8_e4m3fn).float().chunk(2, dim=-1)
        return torch.cat([keys * layer._k_scale.view(-1, 1, 1), values * layer._v_scale], dim=-1)

    def fill(self, value):
        for name, pages in self.tensors.items():
            if pages.dtype == torch.uint8:
                layer = self.layers[name]
                keys, values = pages.view(torch.float8_e4m3fn).chunk(2, dim=-1)
                keys.copy_(value / layer._k_scale.view(-1, 1, 1))
                values.copy_(value / layer._v_scale)
            else:
                pages.fill_(value)


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start(role, **options):
            rank = Rank(role, **options)
            stack.callback(rank.worker.close)
            return rank

        yield start


@pytest.fixture
def prefill(start):
    return start("kv_producer")


@pytest.fixture
def decode(start):
    return start("kv_consumer", layout="BLNHC")


def send(name):
    return Send(name, f"ticket-{name}", PROMPT, [SENT_BLOCKS], TOKENS)


def ticket(name, prefill):
    return SignedTicket(f"ticket-{name}", [prefill.worker.address], TOKENS)


def receive(name, prefill, blocks=RECEIVED_BLOCKS):
    return Receive(name, ticket(name, prefill), PROMPT, [blocks], range(TOKENS))


def move(name, prefill, decode):
    prefill.step(sends=[send(name)])
    decode.step(receives=[receive(name, prefill)])
    assert decode.end_of(name).error == ""
    assert prefill.end_of(name).error == ""


def test_a_request_moves_and_each_side_reports_it_once(prefill, decode):
    assert decode.worker.address is None
    move("r", prefill, decode)
    for name in "ab":
        assert torch.equal(decode.values(name, RECEIVED_BLOCKS), prefill.values(name, SENT_BLOCKS))
    ((request_id, outcome),) = decode.report.receives
    assert (request_id, outcome.nbytes, outcome.failure) == ("r", REQUEST_BYTES, None)
    assert [request_id for request_id, _ in prefill.report.sends] == ["r"]
    assert (prefill.report.sent_bytes, decode.report.sent_bytes) == (REQUEST_BYTES, 0)
    _, used, _ = decode.report.staging[-1]
    assert used == 0 < max(peak for _, _, peak in decode.report.staging)
    assert decode.worker.take_report() is None


def test_a_preview_serves_decode_before_prefill_hears_that_the_request_ended(prefill, decode):
    prefill.step(previews=[send("r")])
    decode.step(receives=[receive("r", prefill)])
    assert decode.end_of("r").outcome.nbytes == REQUEST_BYTES
    prefill.step()
    assert not prefill.ended
    prefill.step(sends=[send("r")])
    assert prefill.end_of("r").error == ""


def test_beside_hisparse_an_offer_waits_for_its_steps_end(start, decode):
    """HiSparse's connector copies earlier rows to their blocks once the step has begun."""
    prefill = start("kv_producer", starts_late=True)
    prefill.worker.start(StepCommands(sends=[send("r")]))
    decode.step(receives=[receive("r", prefill)])
    move("other", start("kv_producer"), start("kv_consumer"))  # time enough to read too early
    prefill.fill(3)
    prefill.worker.end_step()
    assert decode.end_of("r").error == ""
    assert (decode.values("a", RECEIVED_BLOCKS) == 3).all()


def test_a_withdrawn_preview_is_not_served_or_reported(prefill, decode):
    prefill.step(previews=[send("r")])
    prefill.step(withdrawals=["ticket-r"])
    move("later", prefill, decode)
    decode.step(receives=[receive("r", prefill)])
    assert decode.end_of("r").outcome.failure
    prefill.step()
    assert [ended.request_id for ended in prefill.ended] == ["later"]


def test_a_refused_receive_fails_alone_and_frees_prefills_blocks(prefill, decode):
    prefill.step(sends=[send("bad")])
    unreadable = replace(receive("unreadable", prefill), signed=altkv.AltKVError("no ticket"))
    decode.step(receives=[receive("bad", prefill, blocks=[9, 99]), unreadable])
    assert decode.end_of("bad").outcome.failure == "refused"
    assert decode.end_of("unreadable").error == "no ticket"
    assert prefill.end_of("bad").error == ""
    move("good", prefill, decode)


def test_a_held_request_that_is_given_up_frees_prefills_blocks(prefill, decode):
    prefill.step(sends=[send("r")])
    decode.step(holds=[ticket("r", prefill)])
    decode.step(releases=[ticket("r", prefill)])
    assert prefill.end_of("r").error == ""
    assert prefill.report.sent_bytes == 0


def test_an_aborted_receive_is_reported(prefill, decode):
    decode.step(receives=[receive("r", prefill)])  # which waits for an offer
    decode.step(aborts=[ticket("r", prefill)])
    assert decode.end_of("r").outcome.failure == "aborted"


def test_a_producer_that_is_asked_to_receive_says_so(prefill):
    signed = ticket("r", prefill)
    prefill.step(holds=[signed], receives=[receive("r", prefill)], aborts=[signed])
    assert "is a kv_producer" in prefill.end_of("r").error


def test_only_an_idle_step_waits_and_only_for_a_transfer(prefill, decode, monkeypatch):
    waits = []
    monkeypatch.setattr(RankEndpoints, "wait_for_an_end", lambda _, seconds: waits.append(seconds))
    decode.step(idle=True)
    decode.step(receives=[receive("r", prefill)])
    assert not waits
    decode.step(idle=True)
    assert len(waits) == 1


def test_rank_zero_takes_the_side_channel_port(monkeypatch):
    config, _ = configs("kv_producer")
    config.parallel_config.data_parallel_index = 2
    assert read_worker_config(config, rank=0).port == 0
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", "5600")
    assert [read_worker_config(config, rank).port for rank in (0, 1)] == [5602, 0]
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", "high")
    with pytest.raises(altkv.AltKVError, match="must be a port's number, not 'high'"):
        read_worker_config(config, rank=0)


def test_closing_ends_both_roles(start):
    before = set(threading.enumerate())
    rank = start("kv_both")
    move("r", rank, start("kv_both"))
    started = set(threading.enumerate()) - before
    rank.worker.close()
    assert sum(not thread.is_alive() for thread in started) == len(started) // 2
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(rank.worker.address.split(":"))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("narrow", ["prefill", "decode"])
def test_transfers_follow_the_scales_of_new_weights(start, narrow, change):
    prefill = start("kv_producer", dtype="fp8" if narrow == "prefill" else "auto")
    decode = start("kv_consumer", dtype="fp8" if narrow == "decode" else "auto")
    move("before", prefill, decode)

    reloaded = prefill if narrow == "prefill" else decode
    scale = torch.tensor([4.0, 2.0] if change == "replaced" else 4.0)  # that may be for each head
    CHANGES[change](reloaded.layers["b"], scale)
    reloaded.finish_loading_weights()
    prefill.fill(8.0)
    move("after", prefill, decode)
    for name in "ab":
        assert decode.values(name, RECEIVED_BLOCKS).unique().tolist() == [8.0]


def test_no_step_reads_a_scale(start):
    """On a GPU, that would wait for the device."""
    prefill, decode = start("kv_producer", dtype="fp8"), start("kv_consumer", dtype="fp8")
    CHANGES["in place"](decode.layers["a"], torch.tensor(4.0))
    decode.finish_loading_weights()
    for layer in [*prefill.layers.values(), *decode.layers.values()]:
        del layer._k_scale, layer._v_scale
    move("r", prefill, decode)


def test_a_reload_with_an_unusable_scale_fails(start):
    decode = start("kv_consumer", dtype="fp8")
    CHANGES["in place"](decode.layers["a"], torch.tensor(0.0))
    with pytest.raises(altkv.AltKVError, match="k_scale must be positive"):
        decode.finish_loading_weights()


def test_offers_of_the_old_weights_are_withdrawn(prefill, decode):
    prefill.step(sends=[send("sent")], previews=[send("previewed")])
    prefill.finish_loading_weights()
    prefill.step(sends=[send("previewed")])
    assert "new weights" in prefill.end_of("sent").error
    assert prefill.end_of("previewed").outcome.failure == "aborted"
    for name in ("sent", "previewed"):
        decode.step(receives=[receive(name, prefill)])
        assert decode.end_of(name).outcome.failure
    move("new", prefill, decode)


def test_receives_from_before_new_weights_fail_even_if_their_bytes_have_landed(prefill, decode):
    prefill.step(sends=[send("landed")])
    receives = [receive("landed", prefill), receive("waiting", prefill, blocks=[1, 4])]
    decode.worker.start(StepCommands(receives=receives))
    assert prefill.end_of("landed").error == ""
    decode.finish_loading_weights()
    for name in ("landed", "waiting"):
        assert "new weights" in decode.end_of(name).error
    move("new", prefill, decode)


def test_an_engine_that_reloads_from_another_path_trades_only_with_its_like(prefill, decode):
    def reload(rank, path):
        rank.config.model_config.model = path  # as vLLM's reload does
        rank.finish_loading_weights()

    reload(prefill, "second/path")
    prefill.step(sends=[send("unlike")])
    decode.step(receives=[receive("unlike", prefill)])
    assert "second/path" in decode.end_of("unlike").error
    reload(decode, "second/path")
    move("alike", prefill, decode)


def test_a_layer_with_no_hook_of_its_own_is_watched_and_gets_none():
    """vLLM loads a layer that has the hook in another order."""
    config, _ = configs("kv_producer")
    recurrent = config.compilation_config.static_forward_context["state"] = torch.nn.Module()
    loads = []
    watch_weights(config, ["state"], loads.append)
    finalize_model_weights(recurrent)
    assert loads == [WeightLoad("state", None, "first/path")]
    assert not hasattr(recurrent, "process_weights_after_loading")
