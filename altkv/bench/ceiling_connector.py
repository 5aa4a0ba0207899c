"""The ceiling of `altkv bench first-token`: a vLLM connector that moves nothing.

Decode takes its blocks and waits, as it does with any connector. It goes on as soon as prefill has
finished the request, which prefill signals by making a file. Its answers are nonsense.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)

IDLE_WAIT_SECONDS = 0.004  # an idle engine would otherwise look only once a millisecond


@dataclass
class SignalFiles(KVConnectorMetadata):
    """From the scheduler to the worker: the file that each new load waits for, by request."""

    files: dict[str, str]
    idle: bool


class CeilingConnector(KVConnectorBase_V1):
    """Both requests name the file, as `signal` in their `kv_transfer_params`."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._files: dict[str, str] = {}  # the scheduler's new loads, or the worker's open ones
        self._was_computing = False
        self._may_wait = False
        self._just_reported = False

    def get_num_new_matched_tokens(self, request: Any, cached: int) -> tuple[int, bool]:
        loads = bool((request.kv_transfer_params or {}).get("do_remote_prefill"))
        return (request.num_prompt_tokens - cached if loads else 0), loads

    def update_state_after_alloc(self, request: Any, blocks: Any, num_tokens: int) -> None:
        if num_tokens:
            request.kv_transfer_params["do_remote_prefill"] = False
            self._files[request.request_id] = request.kv_transfer_params["signal"]

    def build_connector_meta(self, scheduler_output: Any) -> SignalFiles:
        computing = bool(scheduler_output.total_num_scheduled_tokens)
        loads = SignalFiles(self._files, idle=not (computing or self._was_computing))
        self._files = {}
        self._was_computing = computing
        return loads

    def request_finished(self, request: Any, blocks: Any) -> tuple[bool, None]:
        if (request.kv_transfer_params or {}).get("do_remote_decode"):
            Path(request.kv_transfer_params["signal"]).touch()
        return False, None

    def bind_connector_metadata(self, loads: SignalFiles) -> None:
        super().bind_connector_metadata(loads)
        self._files |= loads.files
        self._may_wait = loads.idle and not self._just_reported

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        deadline = time.monotonic() + (IDLE_WAIT_SECONDS if self._may_wait and self._files else 0)
        self._may_wait = False
        while True:
            ended = {request for request, file in self._files.items() if os.path.exists(file)}
            if ended or time.monotonic() >= deadline:
                break
            time.sleep(2e-5)
        for request in ended:
            os.unlink(self._files.pop(request))
        self._just_reported = bool(ended)
        return None, ended

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def start_load_kv(self, *arguments: Any, **options: Any) -> None:
        pass

    def wait_for_layer_load(self, *arguments: Any) -> None:
        pass

    def save_kv_layer(self, *arguments: Any, **options: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
