"""Adapters' contents, and the commands that wait for them. Engines load them in another file."""

import hashlib
import json
import os
import shutil
import threading
from concurrent.futures import wait

import pytest
import torch
from vllm.lora.request import LoRARequest, _TensorLoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager

from altkv.core.identity import Identity, first_difference
from altkv.transfer.engine.adapters import CONFIG_FILE, WEIGHT_FILES, Adapter
from altkv.transfer.engine.tickets import SignedTicket
from altkv.vllm_plugin.adapters import AdapterGate
from altkv.vllm_plugin.compat.adapters import AdapterWatch
from altkv.vllm_plugin.metadata import Receive, Send, StepCommands
from ranks import WAIT

PROMPT = Identity("digest", {"tokens": "3"})
TICKET = SignedTicket("ticket", ["127.0.0.1:1"], 3)


def save(folder, weights=b"first", **config):
    folder.mkdir(exist_ok=True)
    (folder / CONFIG_FILE).write_text(json.dumps({"r": 8, "lora_alpha": 8} | config))
    (folder / WEIGHT_FILES[0]).write_bytes(weights)
    return folder


class Rank:
    """A worker with one adapter number. vLLM's loader is replaced by `while_loading`."""

    def __init__(self):
        self.watch = AdapterWatch()
        self.gate = AdapterGate(self.watch)
        self.loaded = set()
        self.steps = 0
        self.while_loading = lambda: None

    def list_adapters(self):
        return self.loaded

    def load(self, folder, request=None):
        WorkerLoRAManager._load_adapter(self, request or LoRARequest("ad", 1, str(folder)))
        self.loaded.add(1)
        self.adapter = Adapter(1, str(folder))

    def step(self, **commands):
        self.steps += 1
        return self.gate.admit(StepCommands(step=self.steps, edits_blocks=False, **commands))

    def finish_hashing(self):
        assert wait([self.watch.registry.on_disk(str)], WAIT).done

    def send(self, first_step=None):
        return Send("r", "ticket", PROMPT, [[1]], 3, self.adapter, first_step or self.steps + 1)

    def receive(self):
        return Receive("r", TICKET, PROMPT, [[1]], range(3), self.adapter)

    def identity(self, direction="sends", **options):
        command = self.send(**options) if direction == "sends" else self.receive()
        ready = getattr(self.step(**{direction: [command]}), direction)
        self.finish_hashing()
        (command,) = ready + getattr(self.step(), direction)
        assert command.digest.name == PROMPT.name
        return command.digest


@pytest.fixture
def rank(monkeypatch):
    monkeypatch.setattr(WorkerLoRAManager, "_load_adapter", lambda rank, _: rank.while_loading())
    rank = Rank()
    yield rank
    rank.gate.close()


@pytest.fixture
def hashing(monkeypatch):
    """No file is hashed until this event is set."""
    allowed, file_digest = threading.Event(), hashlib.file_digest

    def when_allowed(*arguments):
        assert threading.current_thread() is not threading.main_thread()
        assert allowed.wait(WAIT)
        return file_digest(*arguments)

    monkeypatch.setattr(hashlib, "file_digest", when_allowed)
    yield allowed
    allowed.set()


def weights_of(identity):
    return identity.facts["adapter weights"]


def sha256(weights):
    return f"sha256 {hashlib.sha256(weights).hexdigest()}"


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({}, None),
        ({"base_model_name_or_path": "/elsewhere", "use_rslora": False, "lora_alpha": 8.0}, None),
        ({"weights": b"other"}, "adapter weights"),
        ({"lora_alpha": 16}, "adapter config"),
        ({"alpha_pattern": {"k_proj": 2}}, "adapter config"),
    ],
)
def test_adapter_is_known_by_its_contents_at_any_path(rank, tmp_path, change, field):
    rank.load(save(tmp_path / "a"))
    sent = rank.identity()
    rank.load(save(tmp_path / "b", **change))
    difference = first_difference(sent, rank.identity("receives"))
    assert (difference and difference.field) == field


def test_files_count_only_once_the_engine_loads_them(rank, tmp_path):
    rank.load(save(tmp_path))
    rank.finish_hashing()
    before = os.stat(tmp_path / WEIGHT_FILES[0])
    save(tmp_path, b"later")
    os.utime(tmp_path / WEIGHT_FILES[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weights_of(rank.identity()) == weights_of(rank.identity("receives")) == sha256(b"first")

    rank.loaded.clear()  # evicted, so that decode would load it again
    assert weights_of(rank.identity()) == sha256(b"first")
    assert weights_of(rank.identity("receives")) == sha256(b"later")
    rank.load(tmp_path)
    assert weights_of(rank.identity()) == sha256(b"later")


def test_failed_reload_leaves_the_adapter_as_it_was(rank, tmp_path):
    rank.load(save(tmp_path))
    rank.while_loading = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        rank.load(save(tmp_path / "bad", b"bad"))
    assert weights_of(rank.identity()) == sha256(b"first")


def test_prompt_that_was_computed_across_a_change_matches_nothing(rank, tmp_path):
    rank.load(save(tmp_path / "a"))
    first_step = rank.step().step
    rank.load(save(tmp_path / "same"))
    assert weights_of(rank.identity(first_step=first_step)) == sha256(b"first")
    first_step = rank.step().step
    rank.load(save(tmp_path / "other", b"other"))
    assert "replaced while" in weights_of(rank.identity(first_step=first_step))
    assert weights_of(rank.identity()) == sha256(b"other")


@pytest.mark.parametrize("when", ["loaded", "hashed"])
def test_files_that_are_written_as_they_are_read_match_nothing(rank, tmp_path, hashing, when):
    if when == "loaded":
        rank.while_loading = lambda: save(tmp_path, b"a longer one")
    rank.load(save(tmp_path))
    if when == "hashed":
        save(tmp_path, b"a longer one")
    hashing.set()
    assert "changed as they were read: load it again" in weights_of(rank.identity())


def test_folder_may_be_removed_once_it_is_loaded(rank, tmp_path, hashing):
    rank.load(save(tmp_path / "a"))
    shutil.rmtree(tmp_path / "a")
    hashing.set()
    assert weights_of(rank.identity()) == sha256(b"first")
    rank.loaded.clear()
    first, second = rank.identity("receives"), rank.identity("receives")
    assert "unreadable" in weights_of(first)
    assert first_difference(first, second)


def test_adapter_from_memory_is_known_by_its_tensors(rank):
    def identity(value):
        request = _TensorLoRARequest(
            "ad", 1, "none", _lora_tensors={"a": torch.full((2,), value)}, _peft_config={"r": 8}
        )
        rank.load("none", request)
        return rank.identity()

    assert identity(1.0) == identity(1.0) != identity(2.0)


def test_steps_go_on_while_an_adapter_is_hashed(rank, tmp_path, hashing):
    rank.load(save(tmp_path))
    plain = Send("plain", "other", PROMPT, [[2]], 3)
    commands = rank.step(
        previews=[rank.send(), plain], sends=[rank.send(), plain], receives=[rank.receive()]
    )
    assert (commands.previews, commands.sends, commands.receives) == ([plain], [plain], [])
    assert not rank.step().sends

    hashing.set()
    rank.finish_hashing()
    commands = rank.step(previews=[rank.send()])
    ready = commands.previews + commands.sends + commands.receives
    assert [weights_of(command.digest) for command in ready] == [sha256(b"first")] * 3
    assert commands.edits_blocks


def test_waiting_commands_end_on_an_abort_and_on_new_weights(rank, tmp_path, hashing):
    rank.load(save(tmp_path))
    rank.step(sends=[rank.send()], receives=[rank.receive()])
    rank.gate.spoil_waiting("of new weights")
    commands = rank.step(aborts=[TICKET])
    assert [receive.signed.cause for receive in commands.receives] == ["aborted"]
    assert commands.releases == [TICKET]
    assert "of new weights" in weights_of(commands.sends[0].digest)
