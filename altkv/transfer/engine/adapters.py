"""Identifies LoRA adapters by their contents, on a thread of its own."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

from altkv.transfer.engine.identity import fact_text, hash_tensors, unknown

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")  # first wins
REMEMBERED_FILES = 4096

WEIGHTS_FIELD = "adapter weights"
CONFIG_FIELD = "adapter config"


class Adapter(NamedTuple):
    """An adapter as a request names it. An engine holds one set of weights for each `number`."""

    number: int
    path: str


class AdapterContents(NamedTuple):
    """What an adapter holds.

    Attributes:
        facts: For a prompt's identity.
        changed_after: The last step that ran with other contents under this number, or -1.
    """

    facts: Mapping[str, str]
    changed_after: int = -1

    def facts_since(self, step: int) -> Mapping[str, str]:
        """Return the facts of a cache that was computed from `step` on."""
        if step <= self.changed_after:
            return unknown_facts("it was replaced while this prompt was computed")
        return self.facts


class _FileVersion(NamedTuple):
    device: int
    inode: int
    size: int
    modified: int
    changed: int  # which, unlike `modified`, a tool that copies files cannot set

    @classmethod
    def of(cls, file: Path | int) -> "_FileVersion":
        stat = os.stat(file)
        return cls(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


class _OpenFile(NamedTuple):
    """It stays readable if its path is replaced or removed."""

    stream: BufferedReader
    version: _FileVersion


class AdapterRegistry:
    """Knows the contents of the adapters that a rank has loaded.

    Call it from the thread that loads adapters and runs steps. No method reads a file there. The
    futures do not fail: an adapter that cannot be identified gets facts that equal no others.

    Attributes:
        step: The number of the last step that has begun. The caller keeps it up to date.
    """

    def __init__(self) -> None:
        self.step = -1
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="altkv-adapters")
        self._loaded: dict[int, Future[AdapterContents]] = {}
        self._hashes: dict[_FileVersion, str] = {}  # only that thread uses it

    @contextlib.contextmanager
    def loading(self, number: int, folder: str) -> Iterator[None]:
        """Surround the engine's loading of a folder. Nothing is recorded if that raises."""
        try:
            versions = [_FileVersion.of(path) for path in _adapter_files(folder)]
        except OSError:
            versions = []  # the engine is about to say what is wrong
        yield
        try:
            files = _open_files(folder)
        except OSError as error:
            self._record(number, partial(unknown_facts, f"it is unreadable: {error.strerror}"))
        else:
            self._record(number, partial(self._read_facts, files, versions))

    def loaded_from_memory(
        self, number: int, config: Mapping[str, Any], tensors: Mapping[str, Any]
    ) -> None:
        """Record an adapter that has no files."""
        self._record(number, lambda: _facts(config, hash_tensors(tensors)))

    def last_loaded(self, number: int) -> Future[AdapterContents] | None:
        """Return what was last loaded under a number, or None if nothing was."""
        return self._loaded.get(number)

    def on_disk(self, locate: Callable[[], str]) -> Future[AdapterContents]:
        """Return what loading a folder would give now. `locate` finds it, and may be slow."""

        def read() -> Mapping[str, str]:
            files = _open_files(locate())
            return self._read_facts(files, [file.version for file in files])

        return self._thread.submit(lambda: AdapterContents(_or_unknown(read)))

    def close(self) -> None:
        """Drop the work that has not begun."""
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _record(self, number: int, read: Callable[[], Mapping[str, str]]) -> None:
        earlier = self._loaded.get(number)
        step = self.step

        def identify() -> AdapterContents:
            facts = _or_unknown(read)
            if earlier is None:
                return AdapterContents(facts)
            before = earlier.result()  # it is done, as the thread works in order
            return before if before.facts == facts else AdapterContents(facts, step)

        self._loaded[number] = self._thread.submit(identify)

    def _read_facts(self, files: list[_OpenFile], loaded: list[_FileVersion]) -> Mapping[str, str]:
        config, weights = files
        with config.stream, weights.stream:
            settings = json.load(config.stream)
            digest = self._hashes.get(weights.version)
            if digest is None:
                digest = hashlib.file_digest(weights.stream, "sha256").hexdigest()
            if [file.version for file in files] != loaded or any(map(_was_written, files)):
                return unknown_facts("its files changed as they were read: load it again")
        self._hashes[weights.version] = digest
        if len(self._hashes) > REMEMBERED_FILES:
            del self._hashes[next(iter(self._hashes))]
        return _facts(settings, digest)


def _adapter_files(folder: str) -> list[Path]:
    candidates = [Path(folder, name) for name in WEIGHT_FILES]
    weights = next((path for path in candidates if path.is_file()), candidates[0])
    return [Path(folder, CONFIG_FILE), weights]


def _open_files(folder: str) -> list[_OpenFile]:
    with contextlib.ExitStack() as opened:
        streams = [opened.enter_context(path.open("rb")) for path in _adapter_files(folder)]
        opened.pop_all()
    return [_OpenFile(stream, _FileVersion.of(stream.fileno())) for stream in streams]


def _was_written(file: _OpenFile) -> bool:
    now = _FileVersion.of(file.stream.fileno())
    return (now.size, now.modified) != (file.version.size, file.version.modified)


def _facts(config: Mapping[str, Any], weights_hash: str) -> Mapping[str, str]:
    """The rest of a PEFT config says how the adapter was trained, and from which path."""
    scaling = {name: config.get(name) for name in ("r", "lora_alpha", "use_rslora", "use_dora")}
    for name in ("rank_pattern", "alpha_pattern"):  # the first match wins, so their order counts
        scaling[name] = list((config.get(name) or {}).items())
    return {
        WEIGHTS_FIELD: f"sha256 {weights_hash}",
        CONFIG_FIELD: fact_text({name: value for name, value in scaling.items() if value}),
    }


def unknown_facts(reason: str) -> Mapping[str, str]:
    """Return an adapter's facts that equal no others."""
    return {WEIGHTS_FIELD: unknown(reason)}


def _or_unknown(read: Callable[[], Mapping[str, str]]) -> Mapping[str, str]:
    try:
        return read()
    except Exception as error:  # whatever it is, only this adapter's requests may fail of it
        return unknown_facts(f"it is unreadable: {error}")
