"""The plugin against vLLM's real classes and tensors, with no engine."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.config import KVTransferConfig
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheTensor,
    compute_layout_strides,
    create_kv_cache_views,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

import altkv
import oracle
from altkv.core.layout import VLLM_LAYOUTS
from altkv.vllm_cpu.attention import TorchImpl
from altkv.vllm_cpu.mla import TorchMLAImpl
from altkv.vllm_plugin.compat import version
from altkv.vllm_plugin.compat.engine import read_roles, read_settings
from altkv.vllm_plugin.pages import AXES
from cache_plans import CHANGES, Layer

PAGE = {"block_size": 4, "num_kv_heads": 3, "head_size": 8}


def vllm_tensors(layout, dtype, device):
    """Two layers of five blocks, as vLLM lays them over one allocation."""
    page = AttentionSpec(**PAGE, dtype=dtype)
    layer_stride, block_stride, *_ = compute_layout_strides(page, 5, 2, layout)
    raw = torch.zeros(2 * 5 * page.page_size_bytes, dtype=torch.int8, device=device)
    placement = KVCacheTensor(len(raw), ["a", "b"], layer_stride, block_stride)
    return create_kv_cache_views(raw, page, 5, layout, placement)


def test_altkvs_list_of_layouts_is_vllms():
    assert set(VLLM_LAYOUTS) == {layout.name for layout in KVCacheLayout}


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("layout", KVCacheLayout, ids=lambda layout: layout.name)
def test_cache_update_honours_every_layout(target, monkeypatch, layout, kv_cache_dtype):
    monkeypatch.setenv("ALTKV_BACKEND", target.backend)
    fp8, device = kv_cache_dtype == "fp8", target.device
    tensors = vllm_tensors(layout, torch.uint8 if fp8 else torch.bfloat16, device)
    key, value = torch.randn(2, 3, 3, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    k_scale, v_scale = torch.tensor(0.5), torch.tensor([1.0, 2.0, 4.0])
    layer = SimpleNamespace(_k_scale=k_scale.to(device), _v_scale=v_scale.to(device))
    TorchImpl(6, 8, 1.0, 3, None, None, kv_cache_dtype).do_kv_cache_update(
        layer, key.to(device), value.to(device), tensors[1], torch.tensor([13, -1, 2]).to(device)
    )

    rows = torch.cat([key, value], dim=-1)
    if fp8:
        rows = torch.cat([key / k_scale, value / v_scale[:, None]], dim=-1).to(torch.float8_e4m3fn)
    expected = torch.zeros_like(oracle.bits(torch.stack(tensors)))
    expected[1, [3, 0], :, [1, 2]] = oracle.bits(rows)[[0, 2]]
    assert torch.equal(oracle.bits(torch.stack(tensors)), expected)

    # vLLM's name for the layout means to altkv what it means to vLLM.
    spec = oracle.spec(kv_heads=3, layout=layout.name, dtype="fp8" if fp8 else "bf16")
    dense = altkv.PagedCache.allocate(spec, num_blocks=5, device=device)
    adopted = altkv.PagedCache.adopt(spec, tensors, axes=AXES)
    altkv.reshard(adopted, range(5), dense, range(5), range(20), backend=target.backend)
    assert torch.equal(dense.buffer, adopted.buffer)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_latent_update_joins_its_two_pieces(target, monkeypatch, kv_cache_dtype):
    monkeypatch.setenv("ALTKV_BACKEND", target.backend)
    fp8, device = kv_cache_dtype == "fp8", target.device
    cache = torch.zeros(5, 4, 24, dtype=torch.uint8 if fp8 else torch.bfloat16, device=device)
    slots, scale = torch.tensor([13, -1, 2], device=device), torch.tensor(0.5, device=device)
    attention = TorchMLAImpl(scale=1.0, kv_lora_rank=16, kv_cache_dtype=kv_cache_dtype)
    # On a GPU the second write is launched without checks, as those in a CUDA graph are.
    for latents in torch.randn(2, 3, 24, generator=torch.Generator().manual_seed(0)).bfloat16():
        compressed, rope = latents.to(device).split([16, 8], dim=-1)
        attention.do_kv_cache_update(compressed, rope[:, None], cache, slots, kv_cache_dtype, scale)
        rows = (latents / 0.5).to(torch.float8_e4m3fn) if fp8 else latents
        expected = torch.zeros_like(oracle.bits(cache))
        expected[[3, 0], [1, 2]] = oracle.bits(rows)[[0, 2]]
        assert torch.equal(oracle.bits(cache), expected)


@pytest.mark.parametrize("change", CHANGES)
def test_cache_update_follows_new_scales(target, monkeypatch, change):
    monkeypatch.setenv("ALTKV_BACKEND", target.backend)
    pages = vllm_tensors(KVCacheLayout.LBHNC, torch.uint8, target.device)[0]
    layer = Layer("fp8", is_draft_layer=False).to(target.device)
    attention = TorchImpl(6, 8, 1.0, 3, None, None, "fp8")
    eights = torch.full((1, 3, 8), 8.0, dtype=torch.bfloat16, device=target.device)
    slots = torch.tensor([0], device=target.device)

    def stored_keys():
        attention.do_kv_cache_update(layer, eights, eights, pages, slots)
        return set(pages[0, :, 0, :8].view(torch.float8_e4m3fn).float().flatten().tolist())

    # On a GPU the second write is launched without checks.
    assert [stored_keys(), stored_keys()] == [{16.0}, {16.0}]
    CHANGES[change](layer, torch.tensor(4.0, device=target.device))
    assert stored_keys() == {2.0}


def test_kernel_block_setting(monkeypatch):
    from altkv.vllm_plugin.attention.gpu import TritonBackend

    monkeypatch.setenv("ALTKV_KERNEL_BLOCK", "32")
    assert TritonBackend.get_supported_kernel_block_sizes() == [32]
    for text in ("24", "0", "-16", "big"):
        monkeypatch.setenv("ALTKV_KERNEL_BLOCK", text)
        with pytest.raises(altkv.AltKVError, match=f"is '{text}': use a multiple of 16"):
            TritonBackend.get_supported_kernel_block_sizes()


def test_settings():
    def pools(role, **extra):
        config = KVTransferConfig("AltKVConnector", kv_role=role, kv_connector_extra_config=extra)
        return read_settings(config).staging_sizes(read_roles(config), "cuda")

    assert pools("kv_consumer") == [512 << 20]
    assert pools("kv_both", staging_bytes=1 << 20) == [1 << 19] * 2
    with pytest.raises(altkv.AltKVError, match=r"unknown field `stage`.*staging_bytes"):
        pools("kv_producer", stage=1)
    with pytest.raises(altkv.AltKVError, match="lease_seconds"):
        pools("kv_producer", lease_seconds="long")
    with pytest.raises(altkv.AltKVError, match="at least 16 characters") as refusal:
        pools("kv_producer", secret="hunter2")
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(altkv.AltKVError, match="allowed_peers must list"):
        pools("kv_producer", allowed_peers=["prefill.invalid"])


@pytest.mark.parametrize(
    "module", ["vllm_plugin.attention.gpu", "vllm_plugin.connector", "vllm_cpu.platform"]
)
def test_another_vllm_gets_a_clear_message(monkeypatch, module):
    monkeypatch.setattr(version, "installed", lambda package: "0.33.1")
    monkeypatch.delitem(sys.modules, f"altkv.{module}", raising=False)
    with pytest.raises(altkv.AltKVError, match=r"needs vLLM 0\.35 or 0\.34, but vLLM 0\.33\.1 is"):
        __import__(f"altkv.{module}")


@pytest.mark.parametrize(
    ("installed", "supported"),
    [
        ("0.35.0", True),
        ("0.35.2+cu130", True),
        ("0.35.1rc1.dev7+g1234abc", True),
        ("0.34.9", True),
        ("0.33.9", False),
        ("0.350.0", False),
        ("unknown", False),
        (None, False),
    ],
)
def test_supported_versions(monkeypatch, installed, supported):
    monkeypatch.setattr(version, "installed", lambda package: installed)
    assert version.is_supported() is supported


@pytest.mark.slow
def test_installing_changes_nothing_for_a_vllm_that_does_not_ask():
    script = """
import os, sys
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

register_backend(AttentionBackendEnum.CUSTOM, "another.Backend")
load_general_plugins()
assert AttentionBackendEnum.CUSTOM.get_path() == "another.Backend"
assert "altkv" not in type(current_platform).__module__
assert "TRITON_INTERPRET" not in os.environ
assert not {"altkv.ops.api", "altkv.transfer", "altkv.vllm_plugin.connector"} & set(sys.modules)
print(KVConnectorFactory.get_connector_class_by_name("AltKVConnector").__module__)
"""
    env = {key: value for key, value in os.environ.items() if key != "ALTKV_CPU"}
    output = subprocess.check_output([sys.executable, "-P", "-c", script], env=env, text=True)
    assert output.splitlines()[-1] == "altkv.vllm_plugin.connector"
