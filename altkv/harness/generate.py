"""`altkv generate`: complete a prompt on real prefill and decode engines joined by altkv."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from altkv.core.plan import check_compatible
from altkv.deploy.configs import Model
from altkv.deploy.plan import find_problems
from altkv.deploy.serve import gpu_numbers
from altkv.deploy.sides import ENGINES, Side
from altkv.errors import AltKVError
from altkv.harness.engine import Engine, Server, log_folder, stop_all, wait_until_ready
from altkv.harness.router import hand_over
from altkv.harness.sglang_engine import SglangEngine, sglang_python, sglang_version
from altkv.harness.small_engines import small_arguments, small_environment, small_sglang_arguments
from altkv.vllm_plugin.compat.version import check_version


@dataclass(frozen=True)
class GenerateResult:
    """What `altkv generate` reports. The fields are its JSON keys."""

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
    python: str | None = None,
) -> GenerateResult:
    """Start an engine for each side, complete one prompt through both, and stop them.

    Args:
        model: The model that both serve.
        sides: Prefill's and decode's.
        prompt: The text to complete.
        max_tokens: How many tokens to generate, greedily.
        device: "cpu" or "cuda".
        progress: Called with a line about each stage.
        python: The one that has SGLang, if not where `sglang_python` looks.

    Raises:
        AltKVError: An engine is missing, cannot run its side, did not start or refused the prompt.
        TransferError: An engine failed, or the cache did not arrive.
    """
    if any(side.engine == "vllm" for side in sides):
        check_version()
    check_compatible(sides[0].spec, sides[1].spec)
    for side in sides:
        problem = next(_problems(side, device), None)
        if problem:
            raise AltKVError(f"--{side.role}: {problem}")
    if not prompt:
        raise AltKVError("--prompt is empty: give some text to complete")
    if any(side.engine == "sglang" for side in sides):
        python = sglang_python(python)
        sglang_version(python)
    # A token is at least a byte of the prompt, besides a few special ones.
    capacity = len(prompt.encode(errors="replace")) + max_tokens + 16

    engines: list[Server] = []
    with log_folder() as logs, contextlib.ExitStack() as stack:
        stack.callback(stop_all, engines)
        for side in sides:
            env = small_environment(side, _gpus(side, sides) if device == "cuda" else None)
            log = logs / f"{side.role}.log"
            engines.append(start_side(side, capacity, device, env, log, python))
        wait_until_ready(engines, progress)
        progress("Generating")
        response = hand_over(*engines, prompt=prompt, max_tokens=max_tokens, ignore_eos=True)
        progress("Stopping the engines")
    return GenerateResult(
        text=response["choices"][0]["text"],
        token_ids=response["choices"][0]["token_ids"],
        prompt_tokens=response["usage"]["prompt_tokens"],
        bytes_transferred=response["kv_transfer_params"]["bytes_transferred"],
    )


def start_side(
    side: Side, capacity: int, device: str, env: dict[str, str], log: Path, python: str | None
) -> Server:
    """Start a side's engine without waiting, with room for `capacity` tokens."""
    model = side.model.name
    if side.engine == "sglang":
        arguments = small_sglang_arguments(side, capacity, device)
        launcher = sglang_python(python), "-m"
        return SglangEngine(side.role, model, arguments, env, log, launcher=launcher)
    arguments = small_arguments(side, capacity)
    if device == "cuda":  # vLLM checks that this fraction is free, though it takes no more
        arguments += ["--gpu-memory-utilization", "0.1"]
    return Engine(side.role, model, arguments, env, log)


def _gpus(side: Side, sides: tuple[Side, Side]) -> list[str]:
    """Return a side's `CUDA_VISIBLE_DEVICES`. With too few GPUs, the two sides share them."""
    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = named.split(",") if named else [str(index) for index in range(count)]
    return [visible[number % count] for number in gpu_numbers(side, sides)]


def _problems(side: Side, device: str) -> Iterator[str]:
    yield from find_problems(side, device)
    ranks = side.spec.ranks
    if device == "cuda" and ranks > torch.cuda.device_count():
        engine = ENGINES[side.engine]
        yield f"{engine} needs a GPU for each of {ranks} ranks: use fewer, or pass --device cpu"
