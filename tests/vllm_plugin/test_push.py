"""Push mode between engines that the test steps, with vLLM's real scheduler and real transfers."""

import contextlib
import itertools
import logging
import threading
import time
from types import SimpleNamespace

import pytest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

import altkv
from altkv.transfer.engine import listening
from altkv.transfer.engine.identity import Media, prompt_identity
from altkv.transfer.engine.push.messages import request_key
from altkv.transfer.engine.rank import RankEndpoints
from altkv.transfer.protocol import health
from altkv.vllm_plugin.compat.engine import read_directory_config
from altkv.vllm_plugin.compat.weights import WeightLoad
from altkv.vllm_plugin.publisher import band_ends
from cache_plans import FULL, WINDOW
from ranks import wait_for
from serving import free_ports
from stepped import BLOCK, SteppedEngine, model_config

SECRET = "a secret of the two engines"
PREFILL = {"do_remote_decode": True}
ROUTER_KEEPS = ("do_remote_prefill", "remote_engine_id", "remote_host", "remote_port")
LAYER_BYTES = 2 * 16 * 2  # of one token: heads, channels and float16
DONE, FAILED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ERROR
LOADING = RequestStatus.WAITING_FOR_REMOTE_KVS

_first_tokens = itertools.count(1000)


def prompt(length):
    """One that shares no prefix with any other."""
    return [next(_first_tokens), *range(1, length)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_config(tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(model):
    with contextlib.ExitStack() as stack:

        def start(role, settings=None, **options):
            mode = {"transfer_mode": "push"} if role == "kv_producer" else {}
            engine = SteppedEngine(
                model, role, {"secret": SECRET, **mode, **(settings or {})}, **options
            )
            stack.callback(engine.close)
            return engine

        yield start


@pytest.fixture
def errors(monkeypatch):
    """What the workers log of loads that fail."""
    messages = []
    logger = logging.getLogger("vllm.altkv.vllm_plugin.worker")
    for level in ("info", "error"):
        monkeypatch.setattr(logger, level, lambda text, *values: messages.append(text % values))
    return messages


class Pair:
    """Two engines behind what vllm-router does, once it has had an answer that says push."""

    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode
        self.ids = map("header{}".format, itertools.count())
        self.learn_identity()

    def learn_identity(self):
        """The router's first request goes to one engine after the other, and loses its ticket."""
        header, tokens = next(self.ids), prompt(3)
        first = self.to_prefill(header, tokens)
        run_until(first.is_finished, self.prefill)
        response = self.prefill.responses[f"cmpl-{header}-0"]
        assert response["transfer_mode"] == "push"
        self.identity = {key: response[key] for key in ROUTER_KEEPS}
        self.finish(self.to_decode(header, tokens))

    def to_prefill(self, header, tokens, name="cmpl-{}-0", **options):
        return self.prefill.add(name.format(header), tokens, PREFILL, **options)

    def to_decode(self, header, tokens, name="cmpl-{}-0", **options):
        params = self.identity | {"remote_request_id": header}
        return self.decode.add(name.format(header), tokens, params, **options)

    def send(self, tokens, **options):
        header = next(self.ids)
        return self.to_prefill(header, tokens, **options), self.to_decode(header, tokens, **options)

    def finish(self, *requests, status=DONE):
        """Step both engines until they are idle. The lease is too long to be what frees blocks."""
        engines = self.prefill, self.decode
        run_until(lambda: not any(one.scheduler.has_requests() for one in engines), *engines)
        assert [request.status for request in requests] == [status] * len(requests)
        assert [one.used_blocks for one in engines] == [0, 0]
        monitor = self.prefill.scheduler.connector._monitor
        assert not any([monitor._pinned, monitor._offers, monitor._streams, monitor._computing])

    def landed(self):
        """The bytes that decode has unpacked, of any request."""
        return self.decode.worker._endpoints._receiver.stats().bytes_moved

    def let_decode_run(self, point=None):
        """For long enough to take whatever has been published, and to use it if that is all."""
        for _ in range(25):
            self.decode.step()
            time.sleep(0.002)


def run_until(condition, *engines):
    def step():
        for engine in engines:
            engine.step()
        return condition()

    wait_for(step, "the engines", pause=0.001)


@pytest.fixture
def pair(start):
    def pair(prefill=None, decode=None, **both):
        return Pair(
            start("kv_producer", **both, **(prefill or {})),
            start("kv_consumer", **both, **(decode or {})),
        )

    return pair


def test_each_step_leaves_whole_and_the_last_by_bands(pair):
    site = pair(prefill={"budget": 16})
    before = site.landed()
    _, load = site.send(prompt(42))

    def has_landed(layer_tokens):
        run_until(lambda: site.landed() - before >= layer_tokens * LAYER_BYTES, site.decode)
        assert site.landed() - before == layer_tokens * LAYER_BYTES

    for step in range(2):
        site.prefill.step(at=lambda point, n=step: point == "d" and has_landed(n * 16 * 4))
        has_landed((step + 1) * 16 * 4)
    layers_sent = {"a": 0, "b": 2, "c": 3, "d": 4}
    site.prefill.step(
        at=lambda point: point in "abcd" and has_landed(128 + 10 * layers_sent[point])
    )
    site.finish(load)
    assert site.decode.computed["cmpl-header1-0"] == 1
    assert site.decode.responses["cmpl-header1-0"] == {"bytes_transferred": 42 * 4 * LAYER_BYTES}


@pytest.mark.parametrize(
    ("layers", "tokens", "ends"),
    [
        (32, 1024, [32]),
        (32, 1025, [16, 30, 32]),
        (6, 8192, [3, 5, 6]),
        (2, 1 << 16, [1, 2]),
        (1, 1 << 16, [1]),
    ],
)
def test_a_step_of_more_than_a_chunk_has_a_few_bands_and_the_last_is_small(layers, tokens, ends):
    assert band_ends(layers, tokens * 4096, 128 << 20) == ends


def test_only_bands_are_published(pair, monkeypatch):
    site = pair(layers={"abcdefghij": FULL})
    publish, bands = RankEndpoints.publish, []

    def record(self, ticket, tables, stop, layers):
        bands.append("".join(layers))
        publish(self, ticket, tables, stop, layers)

    monkeypatch.setattr(RankEndpoints, "publish", record)
    monkeypatch.setattr(RankEndpoints, "announce_end", lambda *_: bands.append("ending"))
    for length in (4, 1):
        site.finish(*site.send(prompt(length)))
    assert bands == ["abcde", "fghi", "ending", "j", "ending", "abcdefghij"]


@pytest.mark.parametrize(
    ("options", "hooks"),
    [
        ({}, False),
        ({"micro_batches": 2}, True),
        ({"drafts": "d"}, True),
        ({"layers": {"ac": WINDOW, "bd": FULL}, "budget": 12}, True),
    ],
    ids=["full graph", "micro-batches", "drafter", "windows"],
)
def test_a_decode_that_is_quick_reads_nothing_too_soon(pair, options, hooks):
    site = pair(**options)
    first, load = site.send(prompt(34))
    while not first.is_finished():
        site.prefill.step(at=site.let_decode_run, hooks=hooks)
    site.finish(load)
    assert site.decode.computed["cmpl-header1-0"] == 1


def test_a_prefix_hit_on_what_the_same_step_computes_waits_for_that_step(pair):
    site = pair()
    shared = prompt(32)
    site.prefill.add("local", shared, None)
    _, load = site.send([*shared, 5, 6])
    site.prefill.step(at=site.let_decode_run)
    assert site.prefill.computed["cmpl-header1-0"] == 2
    site.finish(load)


def test_a_step_that_follows_another_connectors_failed_load_does_not_leave(pair, monkeypatch):
    """Under `MultiConnector`, vLLM hears of the failure only from that step's output."""
    site = pair(prefill={"policy": "recompute"})
    scheduler = site.prefill.scheduler
    first, load = site.send(prompt(3 * BLOCK))
    with monkeypatch.context() as patch:
        patch.setattr(scheduler.connector, "get_num_new_matched_tokens", lambda *_: (BLOCK, False))
        patch.setattr(site.prefill, "_layer", lambda *_: None)  # what it computes is wrong
        step, output = site.prefill.run(at=site.let_decode_run)
    (table,) = scheduler.kv_cache_manager.get_block_ids(first.request_id)
    output.kv_connector_output.invalid_block_ids = {table[0]}
    site.prefill.take_output(step, output)
    site.finish(first, load)
    assert site.decode.computed["cmpl-header1-0"] == 1


def test_prefix_hits_on_both_sides(pair):
    site = pair()
    shared = prompt(16)
    site.finish(*site.send(shared))
    site.finish(*site.send([*shared, 5, 6]))
    assert site.prefill.computed["cmpl-header2-0"] == 2
    assert site.decode.responses["cmpl-header2-0"] == {"bytes_transferred": 2 * 4 * LAYER_BYTES}


def test_a_preempted_requests_blocks_are_not_reused_while_decode_may_read_them(pair):
    """vLLM zeroes them for their next owner before the worker hears of the preemption."""
    site = pair(prefill={"blocks": 6})
    tokens = prompt(4 * BLOCK)
    site.prefill.add("local", prompt(2 * BLOCK), None, max_tokens=BLOCK)
    first = site.to_prefill("h", tokens)
    site.prefill.run()  # the next step is scheduled ahead of this one's output
    load = site.to_decode("h", tokens)
    finder = site.decode.scheduler.connector._scheduler.loads._finder
    wait_for(lambda: finder._answers, "decode to have the ticket")

    def decode_reads_now(point):
        if point == "zeroed":
            assert first.num_preemptions == 1
            run_until(load.is_finished, site.decode)

    site.prefill.run(at=decode_reads_now)
    assert load.status == DONE
    assert site.decode.computed["cmpl-h-0"] == 1


def start_and_preempt(site, header, tokens, with_decode):
    site.prefill.add("local", prompt(3), None, max_tokens=3 * BLOCK)
    first = site.to_prefill(header, tokens)
    site.prefill.step()
    load = with_decode and site.to_decode(header, tokens)
    if with_decode:
        run_until(lambda: load.status == LOADING, site.decode)
    while not first.num_preemptions:
        site.prefill.step()
    return first, load


TIGHT = {"blocks": 8, "budget": 5, "scheduler_reserve_full_isl": False}


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_load_that_has_begun_starts_again_after_a_preemption(pair, errors, policy):
    site = pair(prefill=TIGHT, decode={"policy": policy})
    first, load = start_and_preempt(site, "h", prompt(7 * BLOCK), with_decode=True)
    site.finish(first, load)
    assert errors[-1].endswith("the sender preempted the request")
    assert site.decode.computed["cmpl-h-0"] == 1
    assert site.decode.scheduler.recompute_kv_load_failures == (policy == "recompute")
    local = site.prefill.computed["local"]
    assert local == 3 + 3 * BLOCK - 1  # so it was not preempted too, while those blocks were held


def wait_for_a_new_ticket(site):
    first, load = start_and_preempt(site, "h", prompt(7 * BLOCK), with_decode=True)
    run_until(lambda: load.status == RequestStatus.WAITING, site.decode)
    return first, load


def test_a_preempted_request_leaves_decodes_blocks_to_other_loads(pair, start):
    site = pair(prefill=TIGHT, decode={"blocks": 8})
    _, waiting = wait_for_a_new_ticket(site)
    other = start("kv_producer", {"transfer_mode": "pull"})
    tokens = prompt(7 * BLOCK)
    run_until(other.add("other", tokens, PREFILL).is_finished, other)
    load = site.decode.add("other", tokens, other.responses["other"])
    run_until(load.is_finished, other, site.decode)
    assert (load.status, waiting.status) == (DONE, RequestStatus.WAITING)
    site.finish(waiting)


@pytest.mark.parametrize("by", ["prefill", "decode", "decode, before it has heard"])
def test_a_preempted_request_can_be_aborted(pair, by):
    site = pair(prefill=TIGHT)
    if by == "decode, before it has heard":
        first, load = start_and_preempt(site, "h", prompt(7 * BLOCK), with_decode=True)
    else:
        first, load = wait_for_a_new_ticket(site)
    if by == "prefill":
        site.prefill.abort(first)
        site.finish(load, status=FAILED)
    else:
        site.decode.abort(load)
        site.finish(first)


def test_a_load_whose_outcome_is_lost_is_not_trusted(pair):
    site = pair(prefill=TIGHT)
    _, load = start_and_preempt(site, "h", prompt(7 * BLOCK), with_decode=True)
    site.decode.connector.build_connector_worker_meta = lambda: None
    run_until(load.is_finished, site.decode)
    assert site.decode.computed["cmpl-h-0"] == 7 * BLOCK


def test_an_idle_decode_has_one_empty_step_in_flight(pair):
    site = pair()
    requests = site.send(prompt(9))
    step = site.decode.run()
    assert not site.decode.scheduler.should_schedule()
    site.decode.take_output(*step)
    assert site.decode.scheduler.should_schedule()
    site.finish(*requests)


def test_a_preempted_request_streams_again_for_a_decode_that_has_no_ticket_yet(pair):
    site = pair(prefill=TIGHT)
    tokens = prompt(7 * BLOCK)
    start_and_preempt(site, "h", tokens, with_decode=False)
    site.finish(site.to_decode("h", tokens))
    assert site.decode.computed["cmpl-h-0"] == 1


def test_a_request_that_prefill_has_only_queued_takes_none_of_decodes_blocks(pair):
    """Each engine has room for one. Were the later one to take decode's, neither would move."""
    site = pair(blocks=5)
    earlier, later = prompt(4 * BLOCK), prompt(4 * BLOCK)
    firsts = site.to_prefill("earlier", earlier), site.to_prefill("later", later)
    waiting = site.to_decode("later", later)
    run_until(firsts[0].is_finished, site.prefill, site.decode)
    site.let_decode_run()
    assert site.decode.used_blocks == 0
    site.finish(waiting, site.to_decode("earlier", earlier))


def test_only_an_announced_request_is_waited_for_past_the_timeout(pair, errors):
    site = pair()
    site.decode.scheduler.connector._scheduler.loads._finder.close()
    loads = site.decode.scheduler.connector._scheduler.loads
    loads._finder = loads._new_finder(timeout=1.0)
    _, announced = site.send(prompt(9))
    unannounced = site.to_decode("nobody's", prompt(9))
    run_until(unannounced.is_finished, site.decode)
    assert "no request with this id and prompt was announced in 1 s" in errors[-1]
    site.let_decode_run()
    site.finish(announced)


def test_lookups_in_a_silent_directory_do_not_each_wait(pair, errors, monkeypatch):
    monkeypatch.setattr(health, "GRACE_SECONDS", 0)
    site = pair()
    loads = site.decode.scheduler.connector._scheduler.loads
    loads._finder.close()
    finder = loads._finder = loads._new_finder(timeout=1.0)
    woken = threading.Event()
    announcer = site.prefill.scheduler.connector._scheduler.pushes._announcer
    announcer._submit(lambda now: woken.wait(60))
    for message in ("nothing arrived for 1 s", "it is stuck"):
        run_until(site.to_decode(next(site.ids), prompt(9)).is_finished, site.decode)
        assert message in errors[-1]
    woken.set()
    wait_for(lambda: not finder._stuck.addresses(), "the directory to answer")
    site.finish(*site.send(prompt(9)))


@pytest.mark.parametrize("when", ["before decode asks", "queued", "streaming"])
def test_an_abort_on_prefill_fails_the_load(pair, errors, when):
    site = pair(prefill={"budget": 8})
    tokens = prompt(20)
    first = site.to_prefill("h", tokens)
    if when == "before decode asks":
        site.prefill.abort(first)
    load = site.to_decode("h", tokens)
    if when == "streaming":
        site.prefill.step()
        run_until(lambda: load.status == LOADING, site.decode)
    site.let_decode_run()
    site.prefill.abort(first)
    site.finish(load, status=FAILED)
    assert "aborted" in errors[-1]


@pytest.mark.parametrize("when", ["rejected", "rejected early", "queued", "streaming", "paused"])
def test_a_request_that_decode_gives_up_frees_prefills_blocks(pair, when):
    site = pair(prefill={"budget": 8})
    tokens = prompt(20)
    if when == "rejected early":
        site.to_decode("h", [0], name="the body's id", rejected=True)
        site.let_decode_run()
    first = site.to_prefill("h", tokens)
    if when == "rejected":
        run_until(first.is_finished, site.prefill)
        site.to_decode("h", [0], name="the body's id", rejected=True)
    elif when != "rejected early":
        load = site.to_decode("h", tokens)
        if when == "streaming":
            site.prefill.step()
            run_until(lambda: load.status == LOADING, site.decode)
        if when == "paused":
            site.decode.scheduler.set_pause_state(PauseState.PAUSED_NEW)
        else:
            site.decode.abort(load)
    site.finish(first)


def test_a_prefill_that_dies_fails_the_load_and_its_successor_is_found(pair, start, errors):
    site = pair()
    _, load = site.send(prompt(9))
    site.let_decode_run()
    site.prefill.close()
    run_until(load.is_finished, site.decode)
    assert load.status == FAILED
    assert "no connection" in errors[-1]

    site.prefill = start("kv_producer")
    site.learn_identity()
    site.finish(*site.send(prompt(9)))


def test_a_halted_prefill_ends_its_streams_and_keeps_its_queue(pair):
    site = pair(prefill={"budget": 8})
    (_, streaming), (_, queued) = site.send(prompt(20)), site.send(prompt(20))
    site.prefill.step()
    run_until(lambda: streaming.status == LOADING, site.decode)
    site.prefill.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    run_until(lambda: not site.prefill.scheduler.has_requests(), site.prefill)  # so it has paused
    run_until(streaming.is_finished, site.decode)
    assert streaming.status == FAILED
    site.prefill.scheduler.set_pause_state(PauseState.UNPAUSED)
    site.finish(queued)


def test_new_weights_end_a_stream(pair):
    site = pair(prefill={"budget": 8})
    _, load = site.send(prompt(20))
    site.prefill.step()
    site.prefill.worker.on_weight_load(
        WeightLoad("a", None, site.prefill.worker._config.model_path)
    )
    site.finish(load, status=FAILED)
    site.finish(*site.send(prompt(20)))


def test_samples_share_one_stream(pair):
    site = pair()
    before = site.landed()
    site.finish(*site.send(prompt(18), n=3))
    assert site.landed() - before == 18 * 4 * LAYER_BYTES
    assert site.decode.computed["cmpl-header1-0"] == 1 + 2 + 2


@pytest.mark.parametrize("n", [1, 2])
def test_a_router_that_sends_one_after_the_other_needs_only_the_released_keys(pair, n):
    site = pair(prefill={"budget": 8})
    tokens = prompt(20)
    site.to_prefill("h", tokens, n=n)
    run_until(lambda: not site.prefill.scheduler.has_unfinished_requests(), site.prefill)
    response = site.prefill.responses["cmpl-h-0"]
    params = {key: response[key] for key in ("do_remote_prefill", "altkv")}
    site.finish(site.decode.add("another id", tokens, params))
    assert site.decode.computed["another id"] == 1


def test_pull_mode_starts_no_thread_and_says_nothing_of_push(start):
    prefill = start("kv_producer", {"transfer_mode": "pull"})
    first = prefill.add("cmpl-h-0", prompt(9), PREFILL)
    run_until(first.is_finished, prefill)
    keys = prefill.responses["cmpl-h-0"].keys() - {"remote_prefill_cached_tokens"}  # vLLM's own
    assert keys == {"do_remote_prefill", "do_remote_decode", "altkv"}
    assert prefill.scheduler.connector._scheduler.pushes is None


@pytest.mark.parametrize(
    ("engine", "sampling"),
    [({}, {"max_tokens": 2}), ({"parallel": {"enable_fault_tolerance": True}}, {})],
    ids=["more tokens", "masked faults"],
)
def test_a_request_that_is_not_streamed_is_offered_at_its_end(pair, engine, sampling):
    site = pair(prefill={"budget": 8, **engine})
    tokens = prompt(12)
    first, load = site.to_prefill("h", tokens, **sampling), site.to_decode("h", tokens)
    while not first.is_finished():
        site.prefill.step(at=lambda point: point == "drafted" and site.let_decode_run())
        assert site.decode.used_blocks == 0
    site.finish(load)
    assert site.decode.computed["cmpl-h-0"] == 1


@pytest.mark.parametrize("name", ["cmpl-{}-0", "chatcmpl-{}", "generate-tokens-{}", "resp_1"])
def test_a_repeated_id_gets_each_request_its_own_cache(pair, name):
    site = pair()
    tokens = prompt(9)
    requests = [(tokens, None), (prompt(9), None), (tokens, "salt"), (tokens, None)]
    for tokens, salt in requests:
        site.to_prefill("same-7", tokens, name, salt=salt)
    loads = [site.to_decode("same-7", one, name, salt=salt) for one, salt in reversed(requests)]
    site.finish(*loads)
    assert site.decode.computed[name.format("same-7")] == len(requests)


def test_requests_with_no_id_are_told_apart_by_their_media():
    """With an id they need not be, and the ranks can then say that the media differ."""
    cat, dog = (prompt_identity([5] * 9, media=[Media(n, n, 0, 8)]) for n in ("cat", "dog"))
    assert request_key("", cat) != request_key("", dog)
    assert request_key("h", cat) == request_key("h", dog)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"remote_port": 9}, "does not prove this side's secret"),
        ({"remote_engine_id": "altkv:"}, "has no secret"),
        ({"remote_host": "a name"}, "do not name a prefill engine in push mode"),
        ({"remote_port": None}, "do not name a prefill engine in push mode"),
        ({"remote_engine_id": "NixlConnector's"}, "has no usable 'altkv' entry"),
    ],
)
def test_decode_connects_only_where_prefill_signed(pair, errors, change, message):
    site = pair()
    site.identity |= change
    site.finish(site.to_decode("h", prompt(9)), status=FAILED)
    assert message in errors[-1]
    assert len(site.decode.scheduler.connector._scheduler.loads._finder._by_address) == 1


def test_one_identity_covers_every_data_parallel_replica(start):
    settings = {"first_port": free_ports(4)}
    replicas = [start("kv_producer", settings, replica=index) for index in range(2)]
    site = Pair(replicas[1], start("kv_consumer"))
    for site.prefill in replicas:
        site.finish(*site.send(prompt(9)))
    first, load = site.send(prompt(9))
    site.decode.abort(load)
    site.finish(first)


def test_where_the_replicas_meet(monkeypatch):
    def config(index, port, external=False):
        parallel = SimpleNamespace(
            tensor_parallel_size=2,
            decode_context_parallel_size=1,
            pipeline_parallel_size=1,
            data_parallel_index=index,
            data_parallel_external_lb=external,
            data_parallel_master_ip="192.0.2.1",
        )
        settings = {"transfer_mode": "push", "first_port": port}
        transfer = SimpleNamespace(kv_connector_extra_config=settings)
        return read_directory_config(
            SimpleNamespace(parallel_config=parallel, kv_transfer_config=transfer)
        )

    assert config(0, None) == ("127.0.0.1", 0, True)
    with pytest.raises(altkv.AltKVError, match="first_port"):
        config(1, None)
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "192.0.2.2")
    monkeypatch.setattr(listening, "_is_local", lambda address: address.ip == "192.0.2.2")
    assert config(1, 5700) == ("192.0.2.1", 5702, False)
    assert config(1, 5700, external=True) == ("192.0.2.2", 5705, True)
