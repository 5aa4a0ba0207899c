"""The vLLM engines that the benchmarks compare. Only their connectors differ."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from altkv.bench.report import ALTKV, CEILING, ONE_ENGINE
from altkv.bench.traffic import BACKGROUND_REQUESTS
from altkv.bench.workload import BLOCK, LLAMA
from altkv.core.spec import CacheSpec
from altkv.deploy.serve import ROLES
from altkv.harness.engine import CPU_ENVIRONMENT, Engine, reserve_port
from altkv.harness.model import save_seeded

POOL_BLOCKS = 2048


@dataclass(frozen=True)
class ConnectorChoice:
    """vLLM's KV connector or SGLang's transfer backend, with the settings that it is timed at."""

    name: str
    kind: str | None  # the engine's name for it, or None for an engine without one
    env: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # further keys of --kv-transfer-config

    @property
    def is_stock(self) -> bool:
        """Whether it is a peer of altkv's, without which a benchmark can go on."""
        return not self.name.startswith((ALTKV, CEILING, ONE_ENGINE))

    @property
    def pushes(self) -> bool:
        """Whether decode's request may be sent before prefill has answered."""
        return self.kind == "NixlPushConnector" or self.settings.get("transfer_mode") == "push"


ALTKV_CONNECTOR = ConnectorChoice(ALTKV, "AltKVConnector")
PULL = ConnectorChoice("NixlConnector", "NixlConnector")
IPC = ConnectorChoice(
    "NixlConnector, IPC reads", "NixlConnector", {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
)
# On an H100, its default of no threads takes twice as long over 1 GiB of a used pool.
PUSH = ConnectorChoice(
    "NixlPushConnector, 4 threads", "NixlPushConnector", settings={"num_threads": 4}
)
CONNECTORS = [ALTKV_CONNECTOR, PULL, IPC, PUSH]


class EngineSetup(NamedTuple):
    """What all the engines on one kind of device have in common."""

    spec: CacheSpec
    sizes: tuple[int, ...]  # of the prompts, in tokens
    flags: list[str]
    env: dict[str, str]
    pool_tokens: int = POOL_BLOCKS * BLOCK

    @property
    def token_bytes(self) -> int:
        """The size of one token's cache."""
        return self.spec.token_bytes(self.spec.holding(0))

    @property
    def long_prompt(self) -> int:
        """The tokens of two prefill steps, so that one is to come when another request ends."""
        return 2 * self.sizes[-1]


_GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
SETUPS = {
    "cuda": EngineSetup(
        CacheSpec(**LLAMA),
        (128, 1024, 8192),
        [
            *("--attention-backend", "TRITON_ATTN"),
            *("--compilation-config", json.dumps(_GRAPHS)),
            *("--gpu-memory-utilization", "0.05"),  # vLLM checks that this is free
            *("--scheduler-cls", "altkv.bench.pool_scheduler.AsyncArrangedScheduler"),
            "--async-scheduling",
        ],
        {"ALTKV_CPU": "0"},
    ),
    "cpu": EngineSetup(
        CacheSpec(layers=4, kv_heads=2, head_dim=128, dtype="float32", layout="HND"),
        (128, 1024),
        [
            *("--attention-backend", "CUSTOM"),
            *("--scheduler-cls", "altkv.bench.pool_scheduler.ArrangedScheduler"),
            "--enforce-eager",
        ],
        CPU_ENVIRONMENT,
    ),
}


def save_model(setup: EngineSetup, folder: Path, device: str = "cpu", **config: Any) -> str:
    """Save a Llama with the setup's cache, and return its path. `config` may make it larger."""
    spec = setup.spec
    settings = {
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.kv_heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "hidden_size": 256,
        "intermediate_size": 256,
        "max_position_embeddings": setup.pool_tokens * 3 // 4,
    }
    return save_seeded("llama", settings | config, folder, device)


def start_engine(
    stack: contextlib.ExitStack,
    connector: ConnectorChoice,
    role: str,
    setup: EngineSetup,
    model: str,
) -> Engine:
    """Start an engine without waiting for it. The caller stops it.

    Args:
        stack: Holds the port of the stock connectors' side channel.
        connector: The engine's KV connector.
        role: "prefill" or "decode".
        setup: The device's flags and cache.
        model: The path from `save_model`. The engine's log goes beside it.
    """
    transfer = {
        "kv_connector": connector.kind,
        "kv_role": ROLES[role],
        "kv_load_failure_policy": "fail",
        "kv_connector_extra_config": connector.settings,
        **connector.options,
    }
    arguments = [
        *("--dtype", setup.spec.dtype),
        *("--block-size", str(setup.spec.block_size)),
        *("--kv-cache-memory-bytes", str(setup.pool_tokens * setup.token_bytes)),
        *("--max-num-batched-tokens", str(setup.sizes[-1])),
        *("--max-num-seqs", str(BACKGROUND_REQUESTS + 8)),
        *setup.flags,
    ]
    if connector.kind:
        arguments += ["--kv-transfer-config", json.dumps(transfer)]
    side_channel_port = stack.enter_context(reserve_port()).getsockname()[1]
    env = {
        "VLLM_KV_CACHE_LAYOUT": "HND",  # which the stock connectors ask for
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_channel_port),
        "UCX_NET_DEVICES": "lo",
        "OMP_NUM_THREADS": "1",
    }
    name = f"{connector.name} {role}"
    return Engine(name, model, arguments, env | setup.env | connector.env, log_of(name, model))


def log_of(name: str, model: str) -> Path:
    """Return the log of the engine that has this name, beside the path from `save_model`."""
    return Path(model).with_name("-".join(re.sub("[,']", "", name).split()) + ".log")
