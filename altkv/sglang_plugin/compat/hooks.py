"""Every place at which altkv steps into SGLang. They are set only in a server that uses altkv."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

from altkv.errors import AltKVError
from altkv.sglang_plugin import BACKEND, SERIES
from altkv.sglang_plugin.compat import engine, last_token, receiver, requeue, sender
from altkv.sglang_plugin.compat.manager import KVManager
from altkv.sglang_plugin.middleware import TransferParams
from altkv.transfer.engine.push.params import write_push_params

Hook = Callable[..., Any]

_PREFILL = "disaggregation.prefill.PrefillBootstrapQueue"
_DECODE = "disaggregation.decode.DecodePreallocQueue"
_TRANSFERS = "disaggregation.decode.DecodeTransferQueue"
_SCHEDULER = "managers.scheduler.Scheduler"
_PARTS = "managers.scheduler_components"
_BATCH = "disaggregation.decode_schedule_batch_mixin.ScheduleBatchDisaggregationDecodeMixin"
_WEIGHTS = f"{_PARTS}.weight_updater.SchedulerWeightUpdaterManager"
_LORA = "lora.lora_manager.LoRAManager"


def install() -> None:
    """Check the server's arguments, and set this process's hooks.

    Raises:
        AltKVError: If altkv cannot serve with those arguments, or a hook does not fit this SGLang.
    """
    engine.check_arguments()
    hooks: dict[str, Hook] = {
        "disaggregation.utils.get_kv_class": _get_kv_class,
        f"{_PARTS}.request_receiver.SchedulerRequestReceiver.wait_for_progress": _rest,
        f"{_WEIGHTS}._observe_weight_load": _load_weights,
    }
    if engine.is_prefill():
        hooks |= {
            f"{_PREFILL}._init_kv_manager": _start_manager,
            f"{_PREFILL}.create_sender": sender.create_sender,
            f"{_SCHEDULER}.run_batch": sender.run_batch,
            f"{_SCHEDULER}.checkpoint_disagg_prefill": sender.checkpoint,
        }
    else:
        results = f"{_PARTS}.batch_result_processor.SchedulerBatchResultProcessor"
        hooks |= {
            f"{_DECODE}._init_kv_manager": _start_manager,
            f"{_DECODE}._create_receiver_and_enqueue": receiver.create_receiver,
            f"{_SCHEDULER}.process_decode_queue": receiver.process_decode_queue,
            f"{_TRANSFERS}._poll_with_metadata_gate": requeue.poll_transfers,
            f"{_TRANSFERS}.move_transferred": requeue.move_transferred,
            "disaggregation.utils.pre_alloc_fill_len": last_token.fill_length,
            f"{_DECODE}._match_prefix_and_lock": last_token.match_prefix,
            f"{results}.commit_handoff_token": last_token.commit_token,
            f"{_BATCH}.process_prebuilt": last_token.seed_first_step,
            "mem_cache.common.release_kv_cache": last_token.release_pages,
        }
    if engine.serves_adapters():
        hooks |= {
            f"{_LORA}.load_lora_weights": _load_adapter,
            f"{_LORA}.load_lora_weights_from_tensors": _load_adapter_from_tensors,
        }
    for target, hook in hooks.items():
        wrap(f"sglang.srt.{target}", hook)
    _add_middleware()


def wrap(target: str, hook: Hook) -> None:
    """Have `hook` called in the place of a function, with the original as its first argument.

    `HookRegistry.apply_hooks` would only log a failure, and would pass over a function that another
    plugin has hooked.

    Raises:
        AltKVError: If there is no such function, or its parameters do not begin with the hook's.
    """
    try:
        found = list(inspect.signature(pkgutil.resolve_name(target)).parameters)
        _, *parameters = inspect.signature(hook).parameters.values()
        named = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
        takes_more = len(named) < len(parameters)
        if (found[: len(named)] if takes_more else found) != named:
            raise TypeError(f"it takes {found}, not {named}")
        source = HookSource(BACKEND, BACKEND)
        HookRegistry._apply_target(target, [(HookType.AROUND, hook, source)])
    except Exception as error:
        raise AltKVError(
            f"altkv cannot hook {target} ({error}): use a release of SGLang {SERIES} that this "
            "altkv supports, or upgrade altkv"
        ) from error


def _get_kv_class(original: Hook, transfer_backend: Any, class_type: Any) -> Any:
    classes = {
        "manager": KVManager,
        "sender": sender.KVSender,
        "receiver": receiver.KVReceiver,
        "bootstrap_server": _NoBootstrapServer,
    }
    if transfer_backend.value == BACKEND and class_type.value in classes:
        return classes[class_type.value]
    return original(transfer_backend, class_type)


class _NoBootstrapServer:
    """The directory has that port. It runs beside the scheduler, which saves a hop."""

    def __init__(self, host: str, port: int) -> None:
        pass


def _start_manager(original: Hook, self: Any) -> KVManager:
    """SGLang gives a manager only addresses, and altkv needs the tensors and the model."""
    manager: KVManager = original(self)
    manager.start(self.scheduler)
    return manager


def _rest(original: Hook, self: Any) -> None:
    original(self)
    if KVManager.running:
        KVManager.running.rank.rest()


def _load_weights(original: Hook, self: Any, source: str) -> Any:
    """End every request first, as each was identified with the old weights."""
    assert KVManager.running is not None
    KVManager.running.rank.abort_all("the engine has loaded new weights: send the request again")
    return original(self, source)


def _load_adapter(original: Hook, self: Any, lora_ref: Any) -> None:
    assert KVManager.running is not None
    with KVManager.running.prompts.adapters.loading(lora_ref):
        original(self, lora_ref)


def _load_adapter_from_tensors(original: Hook, self: Any, lora_ref: Any, tensors: Any) -> None:
    assert KVManager.running is not None
    original(self, lora_ref, tensors)
    KVManager.running.prompts.adapters.loaded_from_memory(lora_ref, tensors)


def _add_middleware() -> None:
    """It goes inside SGLang's own, so it sees only requests that passed the API key's check."""
    server = sys.modules.get("sglang.srt.entrypoints.http_server")
    if server is None:  # this is a scheduler, or an engine without HTTP
        return
    push_params = None
    if engine.is_prefill():
        admission = engine.read_settings().admission()
        directory = engine.directory_address(engine.own_host())
        push_params = partial(write_push_params, directory, admission=admission)
    router = server.app.router
    router.middleware_stack = TransferParams(router.middleware_stack, push_params)
