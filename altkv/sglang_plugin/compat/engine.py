"""An SGLang server's arguments and ranks, as altkv reads them."""

import json
import os
from typing import Any, TypeVar

import torch.distributed as dist
from sglang.srt import runtime_context as context
from sglang.srt.environ import envs
from sglang.srt.utils.network import get_local_ip_auto
from sglang.srt.utils.process_group import broadcast_pyobj

from altkv.errors import AltKVError
from altkv.transfer.control.addresses import resolve
from altkv.transfer.engine.listening import PortRun, advertised_host
from altkv.transfer.engine.settings import Settings, parse_settings
from altkv.transfer.protocol.links import Address

SETTINGS_VARIABLE = "ALTKV_SETTINGS"
HOST_VARIABLE = "SGLANG_HOST_IP"

Value = TypeVar("Value")


def is_prefill() -> bool:
    """Return whether this server prefills."""
    return bool(context.get_disagg().disaggregation_mode == "prefill")


def serves_adapters() -> bool:
    """Return whether requests may name LoRA adapters."""
    return bool(context.get_lora().enable_lora)


def check_arguments() -> None:
    """Raise `AltKVError` if the server has a feature under which a cache would not move exactly."""
    if envs.SGLANG_RUST_SERVER.get():  # first, as it looks up the backend before the rest is known
        raise AltKVError("altkv needs SGLang's Python server: unset SGLANG_RUST_SERVER")
    disagg, parallel, memory = context.get_disagg(), context.get_parallel(), context.get_memory()
    if disagg.disaggregation_mode not in ("prefill", "decode"):
        raise AltKVError("altkv needs --disaggregation-mode prefill or decode")
    features = {
        "--pp-size": parallel.pp_size > 1,
        "--attn-cp-size": parallel.attn_cp_size > 1,
        "--dcp-size": parallel.dcp_size > 1,
        "--enable-kv-cache-sharding": parallel.enable_kv_cache_sharding,
        "--speculative-algorithm": context.get_spec().speculative_algorithm,
        "--enable-unified-memory": memory.enable_unified_memory,
        "--enable-hisparse": memory.enable_hisparse,
        "--enable-hierarchical-cache on decode": (
            memory.enable_hierarchical_cache and not is_prefill()
        ),
        "--enable-pd-role-switch": disagg.enable_pd_role_switch,
        "--disaggregation-enable-kv-checksum (altkv has its own)": (
            disagg.disaggregation_enable_kv_checksum
        ),
    }
    if used := [flag for flag, is_on in features.items() if is_on]:
        raise AltKVError(f"altkv does not support SGLang's {', '.join(used)}: leave that out")
    read_settings()


def read_settings() -> Settings:
    """Return what `ALTKV_SETTINGS` holds, or raise `AltKVError` if it is bad."""
    try:
        given = json.loads(os.environ.get(SETTINGS_VARIABLE) or "{}")
    except ValueError as error:
        raise AltKVError(f"{SETTINGS_VARIABLE} must be a JSON object: {error}") from None
    settings = parse_settings(given, SETTINGS_VARIABLE)
    if settings.bidirectional_kv_xfer or (given or {}).get("transfer_mode") == "pull":
        raise AltKVError(
            f"SGLang always pushes, and only from prefill to decode: leave transfer_mode and "
            f"bidirectional_kv_xfer out of {SETTINGS_VARIABLE}"
        )
    return settings


def own_host() -> str:
    """Return the address on which this rank listens, or raise `AltKVError` if none would do."""
    host = os.environ.get(HOST_VARIABLE) or os.environ.get("HOST_IP") or context.get_serving().host
    spans_nodes = context.get_parallel().nnodes > 1
    return advertised_host(host, HOST_VARIABLE, get_local_ip_auto, spans_nodes=spans_nodes)


def directory_address(host: str) -> Address:
    """Return where prefill's directory is, given the host of the server's first rank."""
    return resolve(host, context.get_disagg().disaggregation_bootstrap_port)


class Ranks:
    """This rank's place among those that share its requests: SGLang's attention TP group.

    Attributes:
        replica: Which data-parallel replica that group is.
    """

    def __init__(self) -> None:
        parallel = context.get_parallel()
        self.rank: int = parallel.attn_tp_rank
        self.count: int = parallel.attn_tp_size
        self.replica: int = parallel.dp_rank or 0
        self._group = parallel.attn_tp_group
        self._all_groups = parallel.tp_group

    def port(self, settings: Settings) -> int:
        """Return where this rank's sender listens. 0 takes a free port."""
        if settings.first_port is None:
            return 0
        ports = PortRun(settings.first_port, self.count, has_directory=False)
        return ports.rank_port(self.replica, self.rank)

    def labels(self) -> dict[str, object]:
        """Return the labels of this rank's metrics."""
        return {
            "model_name": context.get_serving().served_model_name,
            "engine_type": context.get_disagg().disaggregation_mode,
            "tp_rank": context.get_parallel().tp_rank,
            "dp_rank": self.replica,
        }

    def share(self, value: Value) -> Value:
        """Return rank 0's value. All ranks call this together."""
        if self.count == 1:
            return value
        group = self._group
        shared: Value = broadcast_pyobj(value, group.rank, group.cpu_group, src=group.ranks[0])
        return shared

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's value. All ranks call this together."""
        return _gather(value, self._group)

    def first_of_server(self, value: Value) -> Value:
        """Return the value of the first rank of all the replicas that attention is split into."""
        return _gather(value, self._all_groups)[0]


def _gather(value: Value, group: Any) -> list[Value]:
    values = [value] * group.world_size
    if group.world_size > 1:
        dist.all_gather_object(values, value, group=group.cpu_group)
    return values
