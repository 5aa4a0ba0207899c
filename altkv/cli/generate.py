"""`altkv generate`: complete a prompt on real vLLM prefill and decode engines joined by altkv."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from altkv.cli.configs import Model
from altkv.cli.serve import side_arguments, side_environment, side_problems
from altkv.cli.sides import Side
from altkv.errors import AltKVError, TransferError
from altkv.groups import sections_of
from altkv.plan import check_compatible
from altkv.servers.engine import CPU_ENVIRONMENT, Engine, log_folder, stop_all, wait_until_ready
from altkv.spec import Holding
from altkv.vllm_plugin.version import check_version

STATE_CHUNK = 256  # vLLM rounds a hybrid model's block up to its chunk, which is at most this
SPARE_BLOCKS = 4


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
        if problem := next(_problems(side, device), None):
            raise AltKVError(f"--{side.role}: {problem}")
    if not prompt:
        raise AltKVError("--prompt is empty: give some text to complete")
    # A token is at least a byte of the prompt, besides a few special ones.
    capacity = len(prompt.encode(errors="replace")) + max_tokens + 16

    engines: list[Engine] = []
    with log_folder() as logs, contextlib.ExitStack() as stack:
        stack.callback(stop_all, engines)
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
        if response["usage"]["prompt_tokens"] == 1:
            raise AltKVError("decode runs this model's last token itself: give a longer prompt")
        raise TransferError(f"decode answered without receiving the cache: see {decode.log}")
    return response


def serve_arguments(model: Model, side: Side, capacity: int) -> list[str]:
    """`vllm serve` flags for one side, with a cache that holds `capacity` tokens."""
    return [
        *side_arguments(side),
        *("--kv-cache-memory-bytes", str(_cache_bytes(side, capacity))),
        *("--max-model-len", "auto"),
        *("--max-num-seqs", "4"),
        "--enforce-eager",
    ]


def _cache_bytes(side: Side, capacity: int) -> int:
    """vLLM pads the pages of a mixed model to the largest, and its groups to the longest."""
    row, state = 0, 0
    for section in sections_of(side.spec):
        spec = section.spec
        size = spec.token_bytes(Holding(("one layer",), spec.heads(0)))
        if section.state:
            state += size * spec.block_size
        else:
            row = max(row, size)
    block = math.lcm(side.block, STATE_CHUNK) if state else side.block
    layer = (capacity // block + SPARE_BLOCKS) * block * row + SPARE_BLOCKS * state
    padding = 2 if len(side.model.groups) > 1 else 1
    return padding * layer * sum(map(bool, side.model.layers))


def serve_environment(side: Side, gpus: list[str] | None) -> dict[str, str]:
    env = side_environment(side)
    if gpus is None:
        threads = max(1, len(os.sched_getaffinity(0)) // (2 * side.spec.ranks))
        return env | CPU_ENVIRONMENT | {"OMP_NUM_THREADS": str(threads)}
    return env | {"ALTKV_CPU": "0", "CUDA_VISIBLE_DEVICES": ",".join(gpus)}


def _gpus(side: Side, sides: tuple[Side, Side]) -> list[str]:
    """Prefill takes the first GPUs and decode the next, wrapping round if there are too few."""
    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = named.split(",") if named else [str(index) for index in range(count)]
    first = 0 if side is sides[0] else sides[0].spec.ranks
    return [visible[(first + rank) % count] for rank in range(side.spec.ranks)]


def _problems(side: Side, device: str) -> Iterator[str]:
    yield from side_problems(side, device)
    if device == "cuda" and (ranks := side.spec.ranks) > torch.cuda.device_count():
        yield f"vLLM needs a GPU for each of {ranks} ranks: use fewer, or pass --device cpu"
