"""Compare a side's caches with those that vLLM builds from the flags that `plan` prints for it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from altkv.core.groups import StateSpec, groups_of
from altkv.core.spec import Shard
from altkv.deploy.configs.shapes import BLOCK_COMPACT
from altkv.deploy.serve import side_arguments
from altkv.deploy.sides import DEFAULT_BLOCK
from serving import python_path


def as_planned(side):
    """The side in the form that `vllm_caches.py` prints."""
    caches = []
    for group, layers in zip(groups_of(side.spec), side.model.groups.values(), strict=True):
        row = _state(group) if isinstance(group, StateSpec) else _pages(group)
        caches += [[layer, *row] for layer in layers]
    kernels = side.model.needs.kernels
    return {
        "least_block": kernels.block if kernels else DEFAULT_BLOCK,
        "compact_layouts": sorted(kernels.layouts if kernels else BLOCK_COMPACT),
        "folder": side.model.name,
        "dtype": side.compute_dtype,
        "caches": sorted(caches, key=str),
    }


def _state(group):
    sizes = [
        section.token_bytes(Shard(("one",), section.heads(0))) * section.block_size
        for section in group.section_specs
    ]
    convs = len(group.conv_sections)
    return ["MambaManager", *filter(None, (sum(sizes[:convs]), sum(sizes[convs:])))]


def _pages(spec):
    manager = "FullAttentionManager"
    if spec.window or spec.attention_chunk:
        manager = "SlidingWindowManager" if spec.window else "ChunkedLocalAttentionManager"
    row_bytes = sum(spec.widths) * spec.itemsize
    tokens = spec.window or spec.attention_chunk, spec.tokens_per_slot
    return [manager, spec.kv_heads, row_bytes, *tokens, spec.block_size * spec.tokens_per_slot]


def save_flags(side, *more):
    Path(side.model.name, "flags.json").write_text(json.dumps([*side_arguments(side), *more]))


def built_by_vllm(sides, with_auto_dtype=()):
    """What vLLM builds for each side, whose model must be a folder of its own."""
    for side in sides:
        save_flags(side)
    for side in with_auto_dtype:
        save_flags(side, "--kv-cache-dtype", "auto")
    return ask_vllm("vllm_caches", [side.model.name for side in (*sides, *with_auto_dtype)])


def ask_vllm(module, folders):
    """The answer for each folder of a module that builds vLLM's models, in a process of its own."""
    env = os.environ | {"PYTHONPATH": python_path(Path(__file__).parent)}
    command = [sys.executable, "-m", module, *folders]
    output = subprocess.check_output(command, text=True, env=env)
    answers = [json.loads(line) for line in output.splitlines()]
    assert [answer["folder"] for answer in answers] == folders
    return answers
