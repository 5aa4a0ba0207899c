"""`altkv generate`: complete a prompt on real vLLM prefill and decode engines joined by altkv."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from altkv.cli.configs import Model
from altkv.cli.engine import Engine, stop_all, wait_until_ready
from altkv.cli.holders import cache_bytes
from altkv.cli.sides import Side
from altkv.errors import AltKVError, TransferError
from altkv.layout import VLLM_LAYOUTS
from altkv.plan import check_compatible
from altkv.spec import ITEMSIZES
from altkv.vllm_plugin.version import check_version

ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
GPU_BLOCK_MULTIPLE = 16  # what vLLM's attention kernels take


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]
    prompt_tokens: int
    bytes_transferred: int


def run_generate(
    model: Model,
    sides: tuple[Side, Side],
    *,
    prompt: str,
    max_tokens: int,
    device: str,
    progress: Callable[[str], None],
) -> Result:
    check_version()
    check_compatible(sides[0].spec, sides[1].spec)
    for side in sides:
        _check_servable(model, side, device)
    if not prompt:
        raise AltKVError("--prompt is empty: give some text to complete")
    # A token is at least a byte of the prompt, besides a few special ones.
    capacity = len(prompt.encode(errors="replace")) + max_tokens + 16

    # The logs are kept if an error message points to them.
    logs, keep_logs = Path(tempfile.mkdtemp(prefix="altkv-")), False
    engines: list[Engine] = []
    try:
        for side in sides:
            arguments = serve_arguments(model, side, capacity)
            if device == "cuda":  # vLLM checks that this share is free, though it takes no more
                arguments += ["--gpu-memory-utilization", "0.1"]
            env = serve_environment(side, _gpus(side, sides) if device == "cuda" else None)
            engines.append(Engine(side.role, model.name, arguments, env, logs / f"{side.role}.log"))
        wait_until_ready(engines, progress)
        progress("Generating")
        response = hand_over(*engines, prompt=prompt, max_tokens=max_tokens, ignore_eos=True)
        progress("Stopping the engines")
    except AltKVError:
        keep_logs = True
        raise
    finally:
        stop_all(engines)
        if not keep_logs:
            shutil.rmtree(logs)
    return Result(
        text=response["choices"][0]["text"],
        token_ids=response["choices"][0]["token_ids"],
        prompt_tokens=response["usage"]["prompt_tokens"],
        bytes_transferred=response["kv_transfer_params"]["bytes_transferred"],
    )


def hand_over(prefill: Engine, decode: Engine, **request: Any) -> Any:
    """Do what a router does for one greedy request, and return decode's response."""
    request = {"temperature": 0, "repetition_penalty": 1, "return_token_ids": True} | request
    first = prefill.complete(
        **request | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    )
    response = decode.complete(**request, kv_transfer_params=first["kv_transfer_params"])
    if not (response.get("kv_transfer_params") or {}).get("bytes_transferred"):
        raise TransferError(f"decode answered without receiving the cache: see {decode.log}")
    return response


def serve_arguments(model: Model, side: Side, capacity: int) -> list[str]:
    """`vllm serve` flags for one side, with a cache that holds `capacity` tokens."""
    fp8 = ITEMSIZES.get(side.dtype, 1) == 1
    connector = {"kv_connector": "AltKVConnector", "kv_role": ROLES[side.role]}
    return [
        *("--tensor-parallel-size", str(side.tp)),
        *("--block-size", str(side.block)),
        *("--dtype", model.dtype if fp8 else side.dtype),
        *("--kv-cache-dtype", side.dtype if fp8 else "auto"),
        *("--kv-cache-memory-bytes", str(cache_bytes(side, 0, capacity + side.block))),
        *("--max-model-len", "auto"),
        *("--max-num-seqs", "4"),
        *("--attention-backend", "CUSTOM"),
        *("--kv-transfer-config", json.dumps(connector)),
        "--enforce-eager",
    ]


def serve_environment(side: Side, gpus: list[str] | None) -> dict[str, str]:
    env = {"VLLM_KV_CACHE_LAYOUT": side.layout, "ALTKV_BACKEND": side.backend or ""}
    if gpus is None:
        threads = max(1, len(os.sched_getaffinity(0)) // (2 * side.tp))
        # `vllm serve` would spawn, and each worker would then import vLLM all over again.
        env["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        return env | {"ALTKV_CPU": "1", "OMP_NUM_THREADS": str(threads)}
    return env | {"ALTKV_CPU": "0", "CUDA_VISIBLE_DEVICES": ",".join(gpus)}


def _gpus(side: Side, sides: tuple[Side, Side]) -> list[str]:
    """Prefill takes the first GPUs and decode the next, wrapping round if there are too few."""
    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = named.split(",") if named else [str(index) for index in range(count)]
    first = 0 if side is sides[0] else sides[0].tp
    return [visible[(first + rank) % count] for rank in range(side.tp)]


def _check_servable(model: Model, side: Side, device: str) -> None:
    on_gpu = device == "cuda"
    if side.layout not in VLLM_LAYOUTS:
        problem = f"vLLM has no layout {side.layout}: use HND, NHD, {', '.join(VLLM_LAYOUTS)}"
    elif (side.pp, side.dcp, side.kernel_block, side.conv) != (1, 1, None, "ND"):
        problem = "generate takes no pp, dcp, kernel_block or conv"
    elif model.heads % side.tp:
        problem = f"tp={side.tp} does not divide the model's {model.heads} attention heads"
    elif on_gpu and side.tp > torch.cuda.device_count():
        problem = f"vLLM needs a GPU for each of {side.tp} ranks: lower tp or pass --device cpu"
    elif on_gpu and side.block % GPU_BLOCK_MULTIPLE:
        problem = f"on a GPU, block must be a multiple of {GPU_BLOCK_MULTIPLE}, not {side.block}"
    elif on_gpu and side.dtype == "fp8_e5m2":
        problem = "vLLM's attention kernels cannot read fp8_e5m2: use fp8_e4m3"
    else:
        return
    raise AltKVError(f"--{side.role}: {problem}")
