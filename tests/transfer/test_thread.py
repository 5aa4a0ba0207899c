"""The transfer thread: the order of its commands, its pace, and what may not stop or outlive it."""

import asyncio
import gc
import math
import weakref
from types import SimpleNamespace

import pytest

import altkv
import oracle
from altkv.transfer import endpoint, pace
from altkv.transfer.commands import FENCES_PER_TURN, Command, CommandQueue
from pairs import WAIT


class Gate:
    """A fence that the test opens."""

    def __init__(self, is_open=False):
        self.is_open, self.looks = is_open, 0

    def done(self):
        self.looks += 1
        return self.is_open


def test_commands_keep_their_order_within_a_ticket_only():
    queue, ran, gate = CommandQueue(), [], Gate()
    for name, fence in [("a1", gate), ("b1", None), ("a2", None), ("c1", Gate(True)), ("b2", None)]:
        queue.put(Command(name[0], fence, lambda now, name=name: ran.append(name)))
    assert (queue.run_due(0), ran, len(queue)) == (True, ["b1", "c1", "b2"], 2)
    assert not queue.run_due(0)
    gate.is_open = True
    assert (queue.run_due(0), ran[3:], len(queue)) == (True, ["a1", "a2"], 0)


def test_turn_looks_at_few_fences_and_reaches_every_one():
    queue, ran, shut, last = CommandQueue(), [], Gate(), Gate()
    for n in range(1000):
        queue.put(Command(str(n), last if n == 999 else shut, ran.append))
    queue.run_due(0)
    last.is_open, shut.looks = True, 0
    turns = math.ceil(1000 / FENCES_PER_TURN)
    for _ in range(turns):
        queue.run_due(0)
    assert len(ran) == 1
    assert shut.looks < turns * FENCES_PER_TURN


def test_unfenced_receive_overtakes_another_tickets_fence(pair, monkeypatch):
    both, gate = pair(), Gate()
    both.offer("fenced")
    both.offer("unfenced")
    monkeypatch.setattr(endpoint, "Fence", lambda device: gate)
    (fenced,) = both.receive("fenced", range(4))
    assert both.receive("unfenced", range(4, 8), after_queued_work=False)[0].result(WAIT)
    assert not fenced.done()
    gate.is_open = True
    assert fenced.result(WAIT)


@pytest.fixture
def fake_time(monkeypatch):
    fake = SimpleNamespace(now=0.0, naps=[])
    monkeypatch.setattr(
        pace, "time", SimpleNamespace(monotonic=lambda: fake.now, sleep=fake.naps.append)
    )
    return fake


def rests(fake_time, thread, times, activity=pace.Activity.IDLE, *, fenced=False):
    """What the thread does at the end of turns that find nothing, after one that worked."""
    thread.note_activity()
    thread.rest(activity, fenced=fenced)
    start, kinds = fake_time.now, []
    for seconds in times:
        fake_time.now = start + seconds
        wait = thread.rest(activity, fenced=fenced)
        kinds.append(wait or ("nap" if fake_time.naps else "spin"))
        fake_time.naps.clear()
    return kinds


def test_thread_spins_then_naps_then_blocks(fake_time):
    times = [1e-4, 2e-4, 3.1e-4, 9e-4, 2e-3]
    before = ["spin", "spin", "nap", "nap"]
    assert rests(fake_time, pace.Pace(on_gpu=True), times) == [*before, pace.TICK_SECONDS]
    for activity in (pace.Activity.WAITING, pace.Activity.LISTENING):
        assert rests(fake_time, pace.Pace(on_gpu=True), times, activity) == [*before, "nap"]
    assert rests(fake_time, pace.Pace(on_gpu=True), times, fenced=True) == [*before, "nap"]
    assert rests(fake_time, pace.Pace(on_gpu=False), times[:2]) == ["nap", "nap"]


def test_thread_that_was_kept_waiting_stops_spinning_for_a_while(fake_time):
    thread = pace.Pace(on_gpu=True)
    assert rests(fake_time, thread, [1e-5, 2e-4], pace.Activity.WAITING) == ["spin", "nap"]
    assert rests(fake_time, thread, [1e-5], pace.Activity.WAITING) == ["nap"]
    assert rests(fake_time, thread, [1e-5], fenced=True) == ["nap"]
    # A message wakes it, so it need not poll for one.
    assert rests(fake_time, thread, [1e-5], pace.Activity.LISTENING) == [pace.LISTEN_SECONDS]
    assert rests(fake_time, thread, [1e-5]) == [pace.TICK_SECONDS]
    fake_time.now += pace.CROWDED_SECONDS
    assert rests(fake_time, thread, [1e-5]) == ["spin"]


def test_thread_blocks_at_once_after_its_last_request(fake_time):
    thread = pace.Pace(on_gpu=True)
    thread.note_activity()
    assert thread.rest(pace.Activity.DONE, fenced=False) == pace.TICK_SECONDS
    assert rests(fake_time, thread, [1e-5], pace.Activity.DONE, fenced=True) == ["spin"]


def test_clock_leaves_out_time_for_which_the_thread_did_not_run(fake_time):
    clock = pace.Clock()
    fake_time.now = 0.25
    assert clock.read() == 0.25
    fake_time.now = 600
    assert clock.read() == 1.25


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError, KeyboardInterrupt])
def test_whatever_a_callback_raises_ends_nothing(pair, error, caplog):
    def callback(future):
        raise error

    both, later = pair(), []
    (lease,), (bystander,) = both.offer("held"), both.receive("late", range(4))
    (received,), (released,) = both.receive("t", range(4, 8)), both.offer("released")
    received.add_done_callback(callback)
    released.add_done_callback(callback)
    both.receivers[0].release("released", both.addresses)
    both.offer("t")
    assert (received.result(WAIT), released.result(WAIT)) == (4 * 512, None)
    assert not bystander.done()
    assert not lease.done()
    bystander.add_done_callback(callback)
    bystander.add_done_callback(later.append)
    both.offer("late")
    assert bystander.result(WAIT) == 4 * 512
    both.move()
    assert later == [bystander]
    assert "done-callback raised" in caplog.text


def test_thread_that_ends_by_any_exception_fails_its_futures(pair):
    def stop(chunk):
        raise SystemExit

    both = pair()
    both.senders[0].faults.once("write", stop)
    leases = both.offer("bystander") + both.offer("t")
    both.receive("t")
    both.assert_refused(leases, "SystemExit", altkv.TransferError)


def test_closed_endpoints_free_their_caches_with_no_garbage_collection():
    spec = oracle.spec()
    src, dst = (altkv.PagedCache.allocate(spec, num_blocks=8) for _ in range(2))
    gc.collect()
    gc.disable()
    try:
        with altkv.Sender(src, model="m") as sender, altkv.Receiver(dst, model="m") as receiver:
            futures = [sender.offer(ticket, [1, 2], 7) for ticket in ("moves", "fails", "stands")]
            futures.append(receiver.receive("moves", [sender.address], [3, 4], range(7)))
            futures.append(receiver.receive("fails", [sender.address] * 2, [5, 6], range(7)))
            assert [bool(future.exception(WAIT)) for future in futures[3:]] == [False, True]
            futures.append(receiver.receive("waits", [sender.address], [3, 4], range(7)))
        tensors = (src.buffer, dst.buffer, sender._staging.memory, receiver._staging.memory)
        references = [weakref.ref(thing) for thing in (src, dst, *tensors)]
        del src, dst, sender, receiver, tensors
        assert [reference() for reference in references] == [None] * 6
    finally:
        gc.enable()
