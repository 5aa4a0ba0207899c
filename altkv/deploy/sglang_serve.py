"""How to tell `sglang serve` to be one side, and what it cannot be told."""

import json
from collections.abc import Iterator

from altkv.core.chunks import STAGING_BYTES
from altkv.core.formats import UNQUANTISED
from altkv.core.groups import MixedSpec, StateSpec
from altkv.core.validate import cdiv
from altkv.deploy.serve import CPU_ANSWER_TOKENS, PORTS, SPARE_BLOCKS, gpu_numbers, quoted, wrapped
from altkv.deploy.sides import SGLANG_CONV, SGLANG_LAYOUT, Side, staging_bytes

BOOTSTRAP_PORT = 8998  # SGLang's default
ROUTER_COMMAND = (
    "python -m sglang_router.launch_router --pd-disaggregation \\\n"
    "  --host 127.0.0.1 --prometheus-host 127.0.0.1 \\\n"
    f"  --prefill http://127.0.0.1:{PORTS['prefill']} {BOOTSTRAP_PORT}"
    f" --decode http://127.0.0.1:{PORTS['decode']}"
)
CPU_ARGUMENTS = ["--device", "cpu", "--attention-backend", "torch_native", "--sleep-on-idle"]
DTYPES = (*UNQUANTISED, "fp8_e4m3", "fp8_e5m2")
RESERVED_TOKENS = 512  # that decode keeps free for each request's answer
STATE_SLOTS = 32  # of recurrent state. A request may hold five, with the radix cache's
# A printed command leaves these out.
DEFAULTS = {("--tp-size", "1"), ("--kv-cache-dtype", "auto")}


def side_arguments(side: Side) -> list[str]:
    """Return the flags that give a server this side's cache, and join it to altkv.

    Each flag is followed by its value.
    """
    is_auto = side.dtype in UNQUANTISED and not side.model.quantised_cache
    return [
        *("--tp-size", str(side.tp)),
        *("--page-size", str(side.block)),
        *("--dtype", side.compute_dtype),
        *("--kv-cache-dtype", "auto" if is_auto else side.dtype),
        *("--disaggregation-mode", side.role),
        *("--disaggregation-transfer-backend", "altkv"),
    ]


def side_environment(side: Side, staging: int | None = None) -> dict[str, str]:
    """Return the part of a side for which SGLang has no flags. An empty value means the default.

    `staging` is the bytes of a rank, if not the default.
    """
    env = {
        "ALTKV_BACKEND": side.backend or "",
        "ALTKV_SETTINGS": json.dumps({"staging_bytes": staging}) if staging else "",
    }
    for group in side.spec.groups if isinstance(side.spec, MixedSpec) else [side.spec]:
        if isinstance(group, StateSpec):  # whose dtypes do not follow --dtype
            env["SGLANG_MAMBA_CONV_DTYPE"] = group.conv_dtype
            if group.ssm_heads:
                env["SGLANG_MAMBA_SSM_DTYPE"] = group.ssm_dtype
    return env


def pool_arguments(side: Side, tokens: int) -> list[str]:
    """Return the flags for small pools that are sure to hold a request of so many tokens."""
    # Windowed layers get a pool of their own, which is smaller.
    margin = 2 if any(cache.window for cache in side.model.attention) else 1
    pages = margin * (cdiv(tokens + RESERVED_TOKENS, side.block) + SPARE_BLOCKS)
    arguments = ["--max-total-tokens", str(pages * side.block)]
    if side.model.recurrent:
        arguments += ["--max-mamba-cache-size", str(STATE_SLOTS)]
    return arguments


def serve_command(side: Side, sides: tuple[Side, Side], device: str, num_tokens: int) -> str:
    """Return a line for a shell, which starts `side` beside the other of `sides` on one host.

    On the CPU, the server is sized for a request of `num_tokens` and its answer.
    """
    staging = staging_bytes(sides, device)
    env = side_environment(side, staging if staging > STAGING_BYTES[device] else None)
    env["SGLANG_HOST_IP"] = "127.0.0.1"
    if device == "cpu":
        env["ALTKV_CPU"] = "1"
    else:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpu_numbers(side, sides)))
    arguments = ["--host", "127.0.0.1", "--port", PORTS[side.role], *side_arguments(side)]
    flags = zip(arguments[::2], arguments[1::2], strict=True)

    words = [f"{name}={quoted(value)}" for name, value in env.items() if value]
    words.append(f"sglang serve --model-path {quoted(side.model.name)}")
    words += [f"{flag} {quoted(value)}" for flag, value in flags if (flag, value) not in DEFAULTS]
    if device == "cpu":
        words.append(" ".join(CPU_ARGUMENTS))
        words.append(" ".join(pool_arguments(side, num_tokens + CPU_ANSWER_TOKENS)))
    if side.model.needs.remote_code:
        words.append("--trust-remote-code")
    return wrapped(words)


def side_problems(side: Side, device: str) -> Iterator[str]:
    """Yield what SGLang cannot be told of `side`, or would refuse only after a slow start."""
    yield from _model_problems(side, device)
    yield from _shape_problems(side)
    yield from _dtype_problems(side, device)


def _model_problems(side: Side, device: str) -> Iterator[str]:
    model = side.model
    kinds = {
        "recurrent state without attention": not model.attention,
        "sparse attention": model.needs.kernels is not None,
        "attention in chunks": any(cache.attention_chunk for cache in model.attention),
    }
    for kind in filter(kinds.get, kinds):
        yield f"altkv does not move SGLang's pools for {kind}: use engine=vllm"
    if device == "cpu" and model.needs.gpu_for:
        yield f"the model has {model.needs.gpu_for}, which the CPU platform lacks: use a GPU"


def _shape_problems(side: Side) -> Iterator[str]:
    if side.layout != SGLANG_LAYOUT:
        yield f"SGLang's layout is {SGLANG_LAYOUT}, not {side.layout}: leave layout out"
    if side.model.recurrent and side.conv != SGLANG_CONV:
        yield f"SGLang's conv state is {SGLANG_CONV}, not {side.conv}: leave conv out"
    if side.model.heads % side.tp:
        yield f"tp={side.tp} does not divide the model's {side.model.heads} attention heads"
    for key in ("pp", "dcp", "interleave"):
        if getattr(side, key) > 1:
            yield f"altkv does not support {key}={getattr(side, key)} in SGLang: leave {key} out"
    if side.kernel_block not in (None, side.block):
        yield "SGLang does not split its pages: leave kernel_block out"


def _dtype_problems(side: Side, device: str) -> Iterator[str]:
    if side.dtype not in DTYPES:
        yield f"altkv moves no SGLang pool of {side.dtype}: use {', '.join(DTYPES)}"
    elif side.dtype in ("float16", "float32") and side.model.quantised_cache:
        yield f"SGLang cannot keep {side.dtype} for a checkpoint that asks for fp8: use bf16"
    elif side.compute_dtype == "float32" and device == "cuda":
        yield "SGLang's default GPU kernels do not run a model in float32: use bf16, or the CPU"
