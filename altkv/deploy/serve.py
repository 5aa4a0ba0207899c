"""How to tell `vllm serve` to be one side, and what it cannot be told."""

import json
import os
import shlex
import unicodedata
from collections.abc import Iterator

from altkv.core.chunks import STAGING_BYTES
from altkv.core.formats import UNQUANTISED
from altkv.core.groups import fills_every_stage, sections_of
from altkv.core.layout import VLLM_LAYOUTS
from altkv.core.spec import INLINE_BYTES
from altkv.deploy.configs import Attention
from altkv.deploy.sides import CONV_NAMES, Side, staging_bytes

ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
PORTS = {"prefill": "8100", "decode": "8200"}
ROUTER_COMMAND = "vllm-router --vllm-pd-disaggregation \\\n " + "".join(
    f" --{role} http://127.0.0.1:{port}" for role, port in PORTS.items()
)
DEFAULTS = {
    ("--tensor-parallel-size", "1"),
    ("--pipeline-parallel-size", "1"),
    ("--decode-context-parallel-size", "1"),
    ("--cp-kv-cache-interleave-size", "1"),
    ("--kv-cache-dtype", "auto"),
}
NOT_EXTENSIBLE = ("LHBNC", "BHLNC")  # with a connector, vLLM refuses to grow a cache in these
LINE_WIDTH = 92
GPU_BLOCK_MULTIPLE = 16  # what vLLM's attention kernels take


def side_arguments(side: Side, staging: int | None = None) -> list[str]:
    """The flags that give an engine this side's cache, and join it to altkv."""
    model = side.model
    quantised = side.dtype not in UNQUANTISED
    connector: dict[str, object] = {"kv_connector": "AltKVConnector", "kv_role": ROLES[side.role]}
    if staging:
        connector["kv_connector_extra_config"] = {"staging_bytes": staging}
    return [
        *("--tensor-parallel-size", str(side.tp)),
        *("--pipeline-parallel-size", str(side.pp)),
        *("--decode-context-parallel-size", str(side.dcp)),
        *("--cp-kv-cache-interleave-size", str(side.interleave)),
        *("--block-size", str(side.block)),
        *("--dtype", model.dtype if quantised else side.dtype),
        *("--kv-cache-dtype", side.dtype if quantised else "auto"),
        # altkv's kernel does not work out inline scales.
        *("--attention-backend", "TRITON_ATTN" if side.dtype in INLINE_BYTES else "CUSTOM"),
        *("--kv-transfer-config", json.dumps(connector)),
    ]


def side_environment(side: Side) -> dict[str, str]:
    """The part of a side for which vLLM has no flags."""
    return {
        "VLLM_KV_CACHE_LAYOUT": side.layout,
        "VLLM_SSM_CONV_STATE_LAYOUT": CONV_NAMES[side.conv],
        "ALTKV_BACKEND": side.backend or "",
        "ALTKV_KERNEL_BLOCK": str(side.kernel_block or ""),
    }


def gpu_numbers(side: Side, sides: tuple[Side, Side]) -> range:
    """Prefill takes the first GPUs, and decode the next."""
    first = 0 if side is sides[0] else sides[0].spec.ranks
    return range(first, first + side.spec.ranks)


def serve_command(side: Side, sides: tuple[Side, Side], device: str) -> str:
    """A line for a shell, which starts this side beside the other on one host."""
    env = {name: value for name, value in side_environment(side).items() if value}
    if not side.model.recurrent:
        del env["VLLM_SSM_CONV_STATE_LAYOUT"]
    if device == "cpu":
        env["ALTKV_CPU"] = "1"
    else:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpu_numbers(side, sides)))

    staging = staging_bytes(sides, device)
    given = side_arguments(side, staging if staging > STAGING_BYTES[device] else None)
    pairs = [pair for pair in zip(given[::2], given[1::2], strict=True) if pair not in DEFAULTS]
    pairs = [("--host", "127.0.0.1"), ("--port", PORTS[side.role]), *pairs]
    words = [f"{name}={quoted(value)}" for name, value in env.items()]
    words += [f"vllm serve {quoted(side.model.name)}", *(f"{a} {quoted(b)}" for a, b in pairs)]
    if device == "cpu" or side.backend == "pallas":
        words.append("--enforce-eager")
    if side.layout in NOT_EXTENSIBLE:
        words.append("--no-enable-extensible-kv-cache")
    return _wrapped(words)


def quoted(word: str) -> str:
    """Return `word` as one word of a command that is printed for pasting into a shell."""
    if not any(map(is_unprintable, word)):
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def is_unprintable(char: str) -> bool:
    """Whether a terminal would obey this character, or could not print it."""
    return unicodedata.category(char) in ("Cc", "Cs")


def _wrapped(words: list[str]) -> str:
    lines = [words[0]]
    for word in words[1:]:
        if len(lines[-1]) + len(word) < LINE_WIDTH:
            lines[-1] += f" {word}"
        else:
            lines.append(f"  {word}")
    return " \\\n".join(lines)


def side_problems(side: Side, device: str) -> Iterator[str]:
    """What vLLM cannot be told, or would refuse only after a slow start."""
    model = side.model
    if side.layout not in VLLM_LAYOUTS:
        yield f"vLLM has no layout {side.layout}: use HND, NHD, {', '.join(VLLM_LAYOUTS)}"
    if model.heads % side.tp:
        yield f"tp={side.tp} does not divide the model's {model.heads} attention heads"
    if not fills_every_stage(sections_of(side.spec)):
        yield f"with pp={side.pp}, a stage has no layer with a cache: use fewer stages"
    if side.block % side.interleave:
        yield f"vLLM needs interleave={side.interleave} to divide block={side.block}"
    if side.kernel_block not in (None, side.block) and not side.layout.startswith("LB"):
        yield f"vLLM cannot split the blocks of layout {side.layout}: use HND or NHD"
    if side.dtype == "fp8_ds_mla":
        yield "vLLM keeps fp8_ds_mla only for sparse attention, which altkv cannot move: use fp8"
    if side.dtype in INLINE_BYTES and (device != "cuda" or side.kernel_block):
        yield f"only vLLM's TRITON_ATTN writes {side.dtype}: use a GPU, and no kernel_block"
    for kind in model.groups:
        if side.dcp > 1 and isinstance(kind, Attention):
            if kind.window:
                yield "vLLM has no DCP for sliding windows: leave dcp out"
            if side.tp < (least := kind.kv_heads * side.dcp):
                yield f"vLLM needs tp={least} for dcp={side.dcp} on {kind.kv_heads} KV heads"
    if device != "cuda":
        return
    for name, size in (("block", side.block), ("kernel_block", side.kernel_block or 0)):
        if size % GPU_BLOCK_MULTIPLE:
            yield f"on a GPU, {name} must be a multiple of {GPU_BLOCK_MULTIPLE}, not {size}"
    if side.dtype == "fp8_e5m2":
        yield "vLLM's attention kernels cannot read fp8_e5m2: use fp8_e4m3"
