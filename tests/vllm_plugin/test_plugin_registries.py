"""Every cache kind, attention backend and cache dtype that vLLM has is resharded or opaque.

Each case starts from vLLM's own plan and tensors and moves a block. The exceptions are listed with
the check of vLLM's that stops `NixlConnector` too.
"""

import dataclasses
import functools
import importlib
import inspect
import re
import typing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.config.cache import CacheDType
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.ops import rocm_octave
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import (
    DS_MLA_STATE_CONTENT_BYTES,
    AttentionSpec,
    MLAAttentionSpec,
    get_kv_quant_mode,
)

from altkv.vllm_plugin.compat.page_formats import BACKENDS
from altkv.vllm_plugin.compat.recurrent import RECURRENT_LAYERS
from altkv.vllm_plugin.compat.support import check_supported
from cache_plans import FULL, PAGE, STATE, Layer, adopted, engine, group, move

pytestmark = pytest.mark.slow

SOURCES = Path(vllm.__file__).parent
# Where vLLM refuses these whatever the connector.
NO_CONNECTOR = Scheduler.__init__, "Encoder-decoder models are not currently supported with KV"
REFUSED = {"CrossAttentionManager": NO_CONNECTOR}
# vLLM fills these from HiSparse's host pages, and keeps them from every connector.
REBUILT = {
    "HiSparseHotManager",
    "HiSparseResidentManager",
    "HiSparsePageSpec",
    "HiSparseHotPageSpec",
}
OPAQUE_MANAGERS = {"CircularBufferManager", "SinkFullAttentionManager"}
OPAQUE_DTYPES = re.compile(r"fp8_inc|mxfp4_mla|turboquant_.*|octave_.*|ultraquant_.*")


def subclasses(base):
    """`{name: module}` of a class's descendants in all of vLLM's source, with nothing imported."""
    names, found = {base}, {}
    while more := {n: m for n, m, bases in classes() if n not in names and names & bases}:
        found |= more
        names |= set(more)
    return {name: module for name, module in found.items() if not name.startswith("_")}


@functools.cache
def classes():
    """The name, module and bases of each class in vLLM."""
    pattern = re.compile(r"^class (\w+)\(([^)]*)\)", re.MULTILINE)
    rows = []
    for path in SOURCES.rglob("*.py"):
        module = ".".join(path.relative_to(SOURCES.parent).with_suffix("").parts)
        if "third_party" not in module:
            found = pattern.findall(path.read_text())
            rows += [(name, module, set(re.findall(r"\w+", bases))) for name, bases in found]
    return rows


def is_refused_by_vllm(name):
    if name not in REFUSED:
        return False
    where, message = REFUSED[name]
    assert message in inspect.getsource(where)
    return True


def moves_as_opaque(one, **settings):
    """Move a block between two such engines, and return whether it went as opaque pages."""
    configs = engine(one, num_blocks=3, **settings)
    check_supported(*configs)
    (sent, source), (got, target) = adopted(*configs), adopted(*configs)
    move(source, target, [1], [2], one.block_size)
    assert torch.equal(got["a"][2].view(torch.uint8), sent["a"][1].view(torch.uint8))
    return any(getattr(group, "opaque", None) for group in source.cache.spec.groups)


def test_every_cache_manager():
    found = subclasses("SingleTypeKVCacheManager")
    assert len(found) >= 12
    opaque = set()
    for name in found.keys() - {"MambaManager"} - REBUILT:
        if is_refused_by_vllm(name):
            continue
        manager = getattr(managers, name)
        fields = dataclasses.fields(manager.Params)
        needed = {field.name: 64 for field in fields if field.default is dataclasses.MISSING}
        if moves_as_opaque(group(manager.config(**needed), PAGE)):
            opaque.add(name)
    assert opaque == OPAQUE_MANAGERS


def test_every_kind_of_page():
    found = subclasses("KVCacheSpec")
    assert len(found) >= 7
    resharded = set()
    for name, module in found.items():
        if name in REBUILT:
            continue
        kind = getattr(importlib.import_module(module), name)
        if name == "MambaSpec":  # of a layer that is not among `RECURRENT_LAYERS`
            one = group(managers.MambaManager.config(enable_prefix_caching=False), STATE)
        else:
            one = group(FULL, kind(4, num_kv_heads=1, head_size=8, dtype=torch.float16))
        if not moves_as_opaque(one):
            resharded.add(name)
    assert resharded == {"AttentionSpec", "MLAAttentionSpec"}


def test_every_recurrent_layer_has_a_row():
    found = subclasses("MambaBase")
    bases = {base for name, _, bases in classes() if name in found for base in bases}
    assert found.keys() - bases <= RECURRENT_LAYERS.keys() <= found.keys()


def backend_at(path):
    """The class, or if only a GPU can import it, one of that name that leaves a spec as it is."""
    module, name = path.rsplit(".", 1)
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, RuntimeError, AttributeError):
        members = {"__module__": module, "is_mla": classmethod(lambda _: "MLA" in name)}
        return type(name, (AttentionBackend,), members)


def page_for(backend, dtype):
    """The spec that `Attention` or `MLAAttention` would ask for."""
    stored = kv_cache_dtype_str_to_dtype(dtype, SimpleNamespace(dtype=torch.bfloat16))
    common = {"block_size": 16, "dtype": stored, "kv_quant_mode": get_kv_quant_mode(dtype)}
    if "deepseek_v4." in backend.__module__:
        content = 584 if stored == torch.uint8 else None
        page = MLAAttentionSpec(
            num_kv_heads=1, head_size=512, state_content_bytes=content, **common
        )
    elif backend.is_mla():
        content = DS_MLA_STATE_CONTENT_BYTES.get(dtype)
        page = MLAAttentionSpec(
            num_kv_heads=1, head_size=576, state_content_bytes=content, **common
        )
    else:
        page = AttentionSpec(num_kv_heads=2, head_size=128, **common)
    return backend.customize_spec(page)


def test_every_attention_backend_with_every_dtype_that_it_takes(monkeypatch):
    monkeypatch.setattr(rocm_octave, "registered_rope_dim", lambda head_size: 64)  # a model's
    paths = {member.value for member in AttentionBackendEnum if member.value}
    paths.add("vllm.models.minimax_m3.nvidia.sparse_attention_msa.MiniMaxM3SparseMSANvfp4Backend")
    resharded = {}
    for path in sorted(paths):
        backend = backend_at(path)
        for dtype in backend.supported_kv_cache_dtypes:
            layer = Layer(dtype, backend=backend)
            layer.impl = SimpleNamespace(nvfp4_trtllm=False)
            if not moves_as_opaque(group(FULL, page_for(backend, dtype)), layers={"a": layer}):
                resharded.setdefault(path, set()).add(dtype)
    assert resharded.keys() == paths & BACKENDS.keys()

    dtypes = set(typing.get_args(CacheDType))
    assert set().union(*resharded.values()) == dtypes - set(filter(OPAQUE_DTYPES.fullmatch, dtypes))


def test_every_dtype_that_is_not_resharded_is_opaque_under_a_known_backend_too():
    for dtype in filter(OPAQUE_DTYPES.fullmatch, typing.get_args(CacheDType)):
        assert moves_as_opaque(
            group(FULL, dataclasses.replace(PAGE, dtype=torch.uint8)), dtype=dtype
        )


def test_each_row_of_the_backends_names_a_class():
    for path in BACKENDS:
        module, name = path.rsplit(".", 1)
        if module.startswith("vllm."):
            source = (SOURCES.parent / module.replace(".", "/")).with_suffix(".py").read_text()
            assert re.search(rf"^(class {name}\(|{name} = )", source, re.MULTILINE), path
