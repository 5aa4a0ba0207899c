"""Which LoRA adapters a vLLM worker loads. vLLM does not tell a connector, so this watches."""

from concurrent.futures import Future
from functools import partial
from typing import Any

from vllm.lora import request as lora_requests
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import WorkerLoRAManager

from altkv.transfer.engine.adapters import Adapter, AdapterContents, AdapterRegistry

_FROM_MEMORY = getattr(lora_requests, "_TensorLoRARequest", ())  # from vLLM 0.35


class AdapterWatch:
    """Records each adapter that this process loads, until it is closed.

    Every load goes through one method of vLLM's: at start-up, on request, in place, and again after
    an eviction. Use this on the worker's thread.
    """

    def __init__(self) -> None:
        self.registry = AdapterRegistry()
        self._manager: Any = None
        self._load = WorkerLoRAManager._load_adapter

        def load_and_record(manager: Any, request: Any) -> Any:
            self._manager = manager
            number = request.lora_int_id
            if isinstance(request, _FROM_MEMORY):
                adapter = self._load(manager, request)
                tensors = dict(request._lora_tensors)
                self.registry.loaded_from_memory(number, request._peft_config, tensors)
                return adapter
            with self.registry.loading(number, get_adapter_absolute_path(request.lora_path)):
                return self._load(manager, request)

        WorkerLoRAManager._load_adapter = load_and_record

    def last_used(self, adapter: Adapter) -> Future[AdapterContents]:
        """Return the contents that the adapter's requests last ran with."""
        return self.registry.last_loaded(adapter.number) or self._on_disk(adapter)

    def next_used(self, adapter: Adapter) -> Future[AdapterContents]:
        """Return the contents that its requests will run with. vLLM reloads an evicted one."""
        if self._manager and adapter.number in self._manager.list_adapters():
            return self.last_used(adapter)
        return self._on_disk(adapter)

    def close(self) -> None:
        """Stop watching."""
        WorkerLoRAManager._load_adapter = self._load
        self.registry.close()

    def _on_disk(self, adapter: Adapter) -> Future[AdapterContents]:
        return self.registry.on_disk(partial(get_adapter_absolute_path, adapter.path))


def watch_adapters(vllm_config: Any) -> AdapterWatch | None:
    """Start to watch, if the engine serves adapters."""
    return AdapterWatch() if vllm_config.lora_config else None
