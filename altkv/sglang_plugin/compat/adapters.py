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
        self._contents: dict[str, tuple[dict[str, str], Future[AdapterContents]]] = {}  # by id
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
        manager = self._manager
        if not (manager and lora_id in manager.lora_refs and lora_id in self._contents):
            return lora_id, unknown_facts("it is not loaded")
        applied, contents = self._contents[lora_id]
        return manager.lora_refs[lora_id].lora_name, {**applied, **contents.result().facts}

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
        applied = _applied_parts(
            self._manager.loras[reference.lora_id], self._manager.target_modules
        )
        self._contents[reference.lora_id] = applied, contents


def _applied_parts(adapter: Any, targets: set[str]) -> dict[str, str]:
    """Return which of an adapter's weights SGLang applies, as vLLM's settings would say that.

    It skips some with only a warning, such as those of `v_proj` in an adapter without `q_proj`.
    """
    names = [name for layer in adapter.layers for name in layer.weights]
    names += adapter.embedding_layers
    skipped = sorted(name for name in names if not any(target in name for target in targets))
    no_limit = fact_text(set())
    limit = fact_text(f"all but {', '.join(skipped)}") if skipped else no_limit
    facts = {"lora_target_modules": limit}
    if adapter.embedding_layers:  # or else that setting makes no difference
        facts["enable_lora_embedding_modules"] = fact_text(True)
    return facts
