"""The contents of the LoRA adapters that an SGLang rank has loaded."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import huggingface_hub
import psutil

from altkv.transfer.engine.adapters import (
    CONFIG_FILE,
    WEIGHT_FILES,
    AdapterContents,
    AdapterRegistry,
    unknown_facts,
)
from altkv.transfer.engine.identity import fact_text

# SGLang applies all of an adapter or rejects it. vLLM has settings that leave parts out.
APPLIED_WHOLE = {
    "lora_target_modules": fact_text(set()),
    "enable_lora_embedding_modules": fact_text(True),
}


def hub_folder(repository: str, revision: str | None, file: str) -> str:
    """Return the folder of a hub's file that has been downloaded."""
    path = huggingface_hub.hf_hub_download(
        repository, file, revision=revision, local_files_only=True
    )
    return os.path.dirname(path)


class Adapters:
    """Hashes each adapter as it is loaded, on a thread of its own."""

    def __init__(self, runner: Any) -> None:
        self._manager = getattr(runner, "lora_manager", None)
        self._registry = AdapterRegistry()
        self._contents: dict[str, Future[AdapterContents]] = {}  # by SGLang's id
        if self._manager:
            for reference in self._manager.lora_refs.values():
                self._hash(reference, unchanged_since=psutil.Process().create_time())

    @contextlib.contextmanager
    def loading(self, reference: Any) -> Iterator[None]:
        """Surround SGLang's loading of an adapter's files."""
        started = time.time()
        yield
        self._hash(reference, unchanged_since=started)

    def loaded_from_memory(self, reference: Any, tensors: Mapping[str, Any]) -> None:
        """Record an adapter that has no files."""
        assert self._manager is not None
        config = self._manager.configs[reference.lora_id].hf_config
        self._registry.loaded_from_memory(0, config, tensors)
        contents = self._registry.last_loaded(0)
        assert contents is not None
        self._record(reference, contents)

    def describe(self, lora_id: str | None) -> tuple[str | None, Mapping[str, str]]:
        """Return the name and the facts of a request's adapter. This waits for its hash."""
        if lora_id is None:
            return None, {}
        reference = self._manager.lora_refs.get(lora_id) if self._manager else None
        if reference is None or lora_id not in self._contents:
            return lora_id, unknown_facts("it is not loaded")
        return reference.lora_name, {**APPLIED_WHOLE, **self._contents[lora_id].result().facts}

    def _hash(self, reference: Any, unchanged_since: float) -> None:
        def locate() -> str:
            folder = reference.lora_path
            if not os.path.isdir(folder):
                return hub_folder(folder, None, CONFIG_FILE)
            files = (Path(folder, name) for name in (CONFIG_FILE, *WEIGHT_FILES))
            if any(file.exists() and file.stat().st_ctime > unchanged_since for file in files):
                raise OSError("its files changed as SGLang loaded them, so load it again")
            return str(folder)

        self._record(reference, self._registry.on_disk(locate))

    def _record(self, reference: Any, contents: Future[AdapterContents]) -> None:
        assert self._manager is not None
        loaded = self._manager.lora_refs
        self._contents = {key: value for key, value in self._contents.items() if key in loaded}
        self._contents[reference.lora_id] = contents
