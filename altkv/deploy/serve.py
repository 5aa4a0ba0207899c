"""How to tell `vllm serve` to be one side, and what it cannot be told."""

import json
import math
import os
import shlex
import unicodedata
from collections.abc import Iterator
from dataclasses import replace

from altkv.core.chunks import STAGING_BYTES
from altkv.core.formats import FORMATS, UNQUANTISED
from altkv.core.groups import sections_of
from altkv.core.layout import VLLM_LAYOUTS
from altkv.core.spec import Shard
from altkv.deploy.configs import Cache, Layer, Recurrent
from altkv.deploy.sides import CONV_NAMES, Side, staging_bytes

ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
PORTS = {"prefill": "8100", "decode": "8200"}
ROUTER_COMMAND = "vllm-router --vllm-pd-disaggregation \\\n " + "".join(
    f" --{role} http://127.0.0.1:{port}" for role, port in PORTS.items()
)
# A printed command leaves these out.
DEFAULTS = {
    ("--tensor-parallel-size", "1"),
    ("--pipeline-parallel-size", "1"),
    ("--decode-context-parallel-size", "1"),
    ("--cp-kv-cache-interleave-size", "1"),
    ("--kv-cache-dtype", "auto"),
    ("--attention-backend", "auto"),
}
VLLM_DTYPES = {"fp8_ds_mla_v4": "fp8_ds_mla"}  # where its name is not altkv's
# The attention backend that writes each format with inline scales, in a model of keys and values.
WRITERS = {"nvfp4": "FLASHINFER"} | {
    f"{values}_per_token_head": "TRITON_ATTN" for values in ("int4", "int8", "fp8")
}
NOT_EXTENSIBLE = ("LHBNC", "BHLNC")  # with a connector, vLLM refuses to grow a cache in these
LINE_WIDTH = 92
GPU_BLOCK_MULTIPLE = 16  # what vLLM's attention kernels take
STATE_CHUNK = 256  # vLLM rounds a hybrid model's block up to its chunk, which is at most this
SPARE_BLOCKS = 4
CPU_ANSWER_TOKENS = 1024  # what an engine on the CPU has room for, after the planned request
CPU_CACHE_BYTES = 1 << 28  # at least
CPU_SSM_DTYPE = "float32"  # vLLM forces it on some processors, so the commands ask for it on all


def side_arguments(side: Side, staging: int | None = None, *, push: bool = False) -> list[str]:
    """Return the flags that give an engine this side's cache, and join it to altkv.

    Each flag is followed by its value. `staging` is the bytes of a rank, if not the default. With
    `push`, a prefill engine streams its requests.
    """
    connector: dict[str, object] = {"kv_connector": "AltKVConnector", "kv_role": ROLES[side.role]}
    settings: dict[str, object] = {"staging_bytes": staging} if staging else {}
    if push and side.role == "prefill":
        settings["transfer_mode"] = "push"
    if settings:
        connector["kv_connector_extra_config"] = settings
    return [
        *("--tensor-parallel-size", str(side.tp)),
        *("--pipeline-parallel-size", str(side.pp)),
        *("--decode-context-parallel-size", str(side.dcp)),
        *("--cp-kv-cache-interleave-size", str(side.interleave)),
        *("--block-size", str(side.block)),
        *("--dtype", side.compute_dtype),
        *("--kv-cache-dtype", _vllm_dtype(side)),
        *("--attention-backend", _attention_backend(side)),
        *("--kv-transfer-config", json.dumps(connector)),
    ]


def _vllm_dtype(side: Side) -> str:
    if side.dtype in UNQUANTISED and not side.model.quantised_cache:
        return "auto"
    return VLLM_DTYPES.get(side.dtype, side.dtype)


def _attention_backend(side: Side) -> str:
    """altkv's writer works out no inline scales, and knows nothing of sparse attention."""
    if side.model.needs.kernels:
        return "auto"
    return WRITERS.get(side.dtype, "CUSTOM")


def side_environment(side: Side) -> dict[str, str]:
    """Return the part of a side for which vLLM has no flags. An empty value means the default."""
    return {
        "VLLM_KV_CACHE_LAYOUT": side.layout,
        "VLLM_SSM_CONV_STATE_LAYOUT": CONV_NAMES[side.conv],
        "ALTKV_BACKEND": side.backend or "",
        "ALTKV_KERNEL_BLOCK": str(side.kernel_block or ""),
    }


def gpu_numbers(side: Side, sides: tuple[Side, Side]) -> range:
    """Return the GPUs of one of `sides` on a single host: prefill's first, and then decode's."""
    first = 0 if side is sides[0] else sides[0].spec.ranks
    return range(first, first + side.spec.ranks)


def cache_bytes(side: Side, tokens: int) -> int:
    """Return a `--kv-cache-memory-bytes` that is sure to hold a request of so many tokens."""
    token_bytes = 0  # of the widest layer, as vLLM pads the others' pages to match
    state_bytes = 0
    for section in sections_of(side.spec):
        spec = section.spec
        size = spec.token_bytes(Shard(("one layer",), spec.heads(0)))
        if section.state:
            state_bytes += size * spec.block_size
        else:
            token_bytes = max(token_bytes, size)
    block = math.lcm(side.block, STATE_CHUNK) if state_bytes else side.block
    slots = (tokens // block + SPARE_BLOCKS) * block
    layer_bytes = slots * token_bytes + SPARE_BLOCKS * state_bytes
    groups = side.model.groups.values()
    padding = 2 if len(groups) > 1 else 1  # vLLM also pads its groups to the longest
    return padding * layer_bytes * sum(map(len, groups))


def serve_command(side: Side, sides: tuple[Side, Side], device: str, num_tokens: int) -> str:
    """Return a line for a shell, which starts `side` beside the other of `sides` on one host.

    On the CPU, the engine is sized for a request of `num_tokens` and its answer.
    """
    env = {name: value for name, value in side_environment(side).items() if value}
    if not side.model.recurrent:
        del env["VLLM_SSM_CONV_STATE_LAYOUT"]
    if device == "cpu":
        env["ALTKV_CPU"] = "1"
    else:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpu_numbers(side, sides)))

    staging = staging_bytes(sides, device)
    arguments = side_arguments(
        side, staging if staging > STAGING_BYTES[device] else None, push=True
    )
    flags = [("--host", "127.0.0.1"), ("--port", PORTS[side.role])]
    flags += zip(arguments[::2], arguments[1::2], strict=True)

    words = [f"{name}={quoted(value)}" for name, value in env.items()]
    words.append(f"vllm serve {quoted(side.model.name)}")
    words += [f"{flag} {quoted(value)}" for flag, value in flags if (flag, value) not in DEFAULTS]
    if device == "cpu":
        words += _cpu_flags(side, num_tokens + CPU_ANSWER_TOKENS)
    if device == "cpu" or side.backend == "pallas":
        words.append("--enforce-eager")
    if side.layout in NOT_EXTENSIBLE:
        words.append("--no-enable-extensible-kv-cache")
    if side.model.needs.remote_code:
        words.append("--trust-remote-code")
    return wrapped(words)


def _cpu_flags(side: Side, tokens: int) -> list[str]:
    """vLLM does not start unless its cache holds a request of the longest length that it takes."""
    model = side.model
    length = tokens if tokens <= (model.context or 0) else "auto"
    size = max(CPU_CACHE_BYTES, cache_bytes(side, tokens))
    flags = [f"--max-model-len {length}", f"--kv-cache-memory-bytes {size}"]
    if model.recurrent:
        flags.append(f"--mamba-ssm-cache-dtype {CPU_SSM_DTYPE}")
    if model.needs.multimodal:  # the CPU platform has no attention for images
        flags.append("--language-model-only")
    return flags


def on_device(side: Side, device: str) -> Side:
    """Return `side` with the caches that the command for that device gives it."""
    if device != "cpu":
        return side

    def widened(cache: Cache) -> Cache:
        return replace(cache, ssm_dtype=CPU_SSM_DTYPE) if isinstance(cache, Recurrent) else cache

    layers: list[Layer] = [
        tuple(map(widened, layer)) if isinstance(layer, tuple) else layer and widened(layer)
        for layer in side.model.layers
    ]
    return replace(side, model=side.model._replace(layers=tuple(layers)))


def quoted(word: str) -> str:
    """Return `word` as one word of a command that is printed for pasting into a shell."""
    if not any(map(is_unprintable, word)):
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def is_unprintable(char: str) -> bool:
    """Whether a terminal would obey this character, or could not print it."""
    return unicodedata.category(char) in ("Cc", "Cs")


def wrapped(words: list[str]) -> str:
    """Return the words of a command, in lines that a shell joins again."""
    lines = [words[0]]
    for word in words[1:]:
        if len(lines[-1]) + len(word) < LINE_WIDTH:
            lines[-1] += f" {word}"
        else:
            lines.append(f"  {word}")
    return " \\\n".join(lines)


def side_problems(side: Side, device: str) -> Iterator[str]:
    """Yield what vLLM cannot be told of `side`, or would refuse only after a slow start."""
    yield from _shape_problems(side)
    yield from _own_kernel_problems(side)
    yield from _dtype_problems(side, device)
    yield from _cpu_problems(side) if device == "cpu" else _gpu_problems(side)


def _shape_problems(side: Side) -> Iterator[str]:
    model = side.model
    if side.layout not in VLLM_LAYOUTS:
        yield f"vLLM has no layout {side.layout}: use HND, NHD, {', '.join(VLLM_LAYOUTS)}"
    if model.heads % side.tp:
        yield f"tp={side.tp} does not divide the model's {model.heads} attention heads"
    if side.block % side.interleave:
        yield f"vLLM needs interleave={side.interleave} to divide block={side.block}"
    if side.kernel_block not in (None, side.block) and not side.layout.startswith("LB"):
        yield f"vLLM cannot split the blocks of layout {side.layout}: use HND or NHD"
    if side.dcp == 1:
        return
    for cache in model.attention:
        if cache.window or cache.attention_chunk:
            yield "vLLM has no DCP for sliding windows or chunks: leave dcp out"
        least = cache.kv_heads * side.dcp
        if side.tp < least:
            yield f"vLLM needs tp={least} for dcp={side.dcp} on {cache.kv_heads} KV heads"


def _own_kernel_problems(side: Side) -> Iterator[str]:
    kernels = side.model.needs.kernels
    if kernels is None:
        return
    if side.layout in VLLM_LAYOUTS and side.layout not in kernels.layouts:
        yield f"this model's kernels cannot read {side.layout}: use {', '.join(kernels.layouts)}"
    splits = side.layout.startswith("LB") and side.block % kernels.block == 0
    fits = splits or side.block == kernels.block
    if not fits or side.kernel_block not in (None, kernels.block):
        yield f"this model's kernels read blocks of {kernels.block}: use block={kernels.block}"


def _dtype_problems(side: Side, device: str) -> Iterator[str]:
    kernels = side.model.needs.kernels
    if kernels:
        if device == "cuda" and side.dtype not in kernels.dtypes:
            known = ", ".join(kernels.dtypes)
            yield f"altkv knows no kernel that reads {side.dtype} in this model: use {known}"
    elif side.dtype in WRITERS:
        writer = WRITERS[side.dtype]
        if device != "cuda" or side.kernel_block:
            yield f"only vLLM's {writer} writes {side.dtype}: use a GPU, and no kernel_block"
        if any(cache.latent for cache in side.model.attention):
            yield f"vLLM cannot keep an MLA latent in {side.dtype}: use fp8"
    elif FORMATS[side.dtype].opaque:
        yield f"vLLM keeps {side.dtype} only for sparse attention: use fp8"
    if side.dtype == "float16" and side.model.needs.wide_range:
        yield "vLLM does not run this model in float16, which it overflows: use bf16"
    if side.dtype == "float32" and side.model.quantised_cache:
        yield "vLLM cannot keep a float32 cache for a checkpoint that asks for fp8: use bf16"


def _cpu_problems(side: Side) -> Iterator[str]:
    if side.model.needs.gpu_for:
        yield f"the model has {side.model.needs.gpu_for}, which the CPU platform lacks: use a GPU"
    dtypes = (*UNQUANTISED, "fp8_ds_mla") if side.model.needs.kernels else UNQUANTISED
    if side.dtype not in dtypes and any(cache.latent for cache in side.model.attention):
        yield f"the CPU platform cannot keep an MLA latent in {side.dtype}: use bf16"


def _gpu_problems(side: Side) -> Iterator[str]:
    for name, size in (("block", side.block), ("kernel_block", side.kernel_block or 0)):
        if size % GPU_BLOCK_MULTIPLE:
            yield f"on a GPU, {name} must be a multiple of {GPU_BLOCK_MULTIPLE}, not {size}"
    if side.dtype == "fp8_e5m2":
        yield "vLLM's attention kernels cannot read fp8_e5m2: use fp8_e4m3"
