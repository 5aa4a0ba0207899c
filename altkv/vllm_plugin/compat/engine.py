"""An engine's settings, and a worker's place in it: its rank, its address and its GPU."""

import os
import threading
from typing import Any, NamedTuple

import msgspec
import torch
from vllm.distributed import model_parallel_is_initialized
from vllm.distributed.parallel_state import get_node_count
from vllm.utils import jit_monitor
from vllm.utils.network_utils import get_ip

from altkv.errors import AltKVError
from altkv.transfer.control.addresses import is_loopback
from altkv.transfer.engine.listening import PortRun, advertised_host
from altkv.transfer.engine.settings import Roles, Settings, parse_settings
from altkv.vllm_plugin.compat.ranks import stage_ranks
from altkv.vllm_plugin.nixl_settings import translate

TRANSFER_THREAD_PREFIX = "altkv-"
HOST_VARIABLE = "VLLM_NIXL_SIDE_CHANNEL_HOST"


class WorkerConfig(NamedTuple):
    """What a rank's transfers depend on.

    Attributes:
        model_path: The name or path that the model was loaded from.
        host: The rank's own address.
        port: Where it listens, or 0 for a free port.
        steps_alone: Whether a step that is empty here is empty on every rank. With pipeline or data
            parallelism it can be part of other ranks' real one.
        splits_batches: Whether a step may run as micro-batches, each through every layer.
    """

    settings: Settings
    roles: Roles
    model_path: str
    host: str
    port: int
    steps_alone: bool
    splits_batches: bool


class DirectoryConfig(NamedTuple):
    """Where the directory of a prefill engine in push mode is, and whether this replica runs it."""

    host: str
    port: int
    runs_here: bool


def read_settings(transfer_config: Any) -> Settings:
    """Return the settings in a `KVTransferConfig`, or raise `AltKVError` if one is bad."""
    source = "kv_connector_extra_config for AltKVConnector"
    settings = parse_settings(translate(transfer_config.kv_connector_extra_config or {}), source)
    if settings.bidirectional_kv_xfer and not transfer_config.is_kv_producer:
        return msgspec.structs.replace(settings, lease_seconds=settings.decoder_kv_blocks_ttl)
    return settings


def buffer_device(vllm_config: Any) -> str:
    """Return `kv_buffer_device`, which is the platform's device unless the user has set it."""
    return str(vllm_config.kv_transfer_config.kv_buffer_device)


def read_roles(transfer_config: Any) -> Roles:
    """Return what a `KVTransferConfig`'s `kv_role` and settings ask for."""
    if read_settings(transfer_config).bidirectional_kv_xfer:
        return Roles(sends=True, receives=True)
    return Roles(sends=transfer_config.is_kv_producer, receives=transfer_config.is_kv_consumer)


def read_worker_config(vllm_config: Any, rank: int, *, port_is_taken: bool = False) -> WorkerConfig:
    """Return the config of one of an engine's ranks.

    Args:
        port_is_taken: Whether `VLLM_NIXL_SIDE_CHANNEL_PORT` is another connector's.

    Raises:
        AltKVError: If a setting or a `VLLM_NIXL_SIDE_CHANNEL_*` variable is bad.
    """
    parallel = vllm_config.parallel_config
    roles = read_roles(vllm_config.kv_transfer_config)
    settings = read_settings(vllm_config.kv_transfer_config)
    host = side_channel_host()
    if roles.sends:
        spans_nodes = model_parallel_is_initialized() and get_node_count() > 1
        host = advertised_host(host, HOST_VARIABLE, get_ip, spans_nodes=spans_nodes)
    port = 0  # tickets carry every rank's address, so any port serves
    if roles.sends and (ports := _port_run(settings, parallel)):
        port = ports.rank_port(parallel.data_parallel_index, rank)
    elif roles.sends and rank == 0 and not port_is_taken:
        port = _side_channel_port(parallel.data_parallel_index)

    one_replica = parallel.data_parallel_size == 1 and not parallel.enable_elastic_ep
    steps_alone = one_replica and parallel.pipeline_parallel_size == 1
    path = model_path(vllm_config)
    return WorkerConfig(settings, roles, path, host, port, steps_alone, parallel.use_ubatching)


def read_directory_config(vllm_config: Any) -> DirectoryConfig:
    """Return where a replica announces its requests.

    A router knows one directory for each URL, so the replicas behind a URL share the first one's.
    vLLM does not tell a dense model's replicas of one another, so they must be given its port.

    Raises:
        AltKVError: If they were not.
    """
    parallel = vllm_config.parallel_config
    ports = _port_run(read_settings(vllm_config.kv_transfer_config), parallel)
    index = parallel.data_parallel_index
    is_shared = not parallel.data_parallel_external_lb  # or each replica has a URL of its own
    if is_shared and index and not ports:
        raise AltKVError(
            'with data parallelism, "transfer_mode": "push" needs a port on which the replicas '
            'meet: add to kv_connector_extra_config a run of free ones, as in "first_port": 5700'
        )
    host = side_channel_host()
    if is_shared and not is_loopback(host) and not is_loopback(parallel.data_parallel_master_ip):
        host = parallel.data_parallel_master_ip
    else:
        host = advertised_host(host, HOST_VARIABLE, get_ip, spans_nodes=False)
    port = ports.directory_port(0 if is_shared else index) if ports else 0
    return DirectoryConfig(host, port, runs_here=not (is_shared and index))


def _port_run(settings: Settings, parallel: Any) -> PortRun | None:
    if settings.first_port is None:
        return None
    ranks = stage_ranks(parallel) * parallel.pipeline_parallel_size
    return PortRun(settings.first_port, ranks, has_directory=settings.transfer_mode == "push")


def side_channel_host() -> str:
    """Return this engine's own address."""
    return os.environ.get(HOST_VARIABLE, "127.0.0.1")


def model_path(vllm_config: Any) -> str:
    """Return the name or path that the model was last loaded from."""
    return str(vllm_config.model_config.model)


def _side_channel_port(data_parallel_index: int) -> int:
    text = os.environ.get("VLLM_NIXL_SIDE_CHANNEL_PORT") or "0"
    if not text.strip().isdecimal():
        raise AltKVError(f"VLLM_NIXL_SIDE_CHANNEL_PORT must be a port's number, not {text!r}")
    return int(text) + data_parallel_index if int(text) else 0


def worker_gpu() -> torch.device | None:
    """Return this process's GPU, or None if it is not a worker that has one."""
    if torch.cuda.is_initialized() and model_parallel_is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return None


def profiled_step_bytes(vllm_config: Any, gpu: torch.device) -> int:
    """Return the memory that vLLM's largest step takes and gives back, or 0 if it was not measured.

    Call this after vLLM's profiling run and before the cache is allocated, while torch's record of
    the peak is still that run's.
    """
    cache_config = vllm_config.cache_config
    if cache_config.kv_cache_memory_bytes or cache_config.enable_extensible_kv_cache:
        return 0
    return torch.cuda.max_memory_allocated(gpu) - torch.cuda.memory_allocated(gpu)


def exempt_transfers_from_jit_monitor() -> None:
    """Keep vLLM from taking a transfer thread's compile for one that delays a step.

    After warm-up, vLLM warns of each Triton compile in the process, or with `--jit-monitor-mode
    error` fails it. But the endpoints start after warm-up, and what a peer needs is known only once
    it connects. Every other thread stays monitored.
    """
    if not jit_monitor.is_active():
        return
    from triton import knobs

    monitor = knobs.runtime.jit_post_compile_hook
    if monitor is None:  # vLLM leaves Triton alone where it finds no driver
        return

    def on_compile(**details: Any) -> Any:
        if threading.current_thread().name.startswith(TRANSFER_THREAD_PREFIX):
            return None
        return monitor(**details)

    knobs.runtime.jit_post_compile_hook = on_compile
