"""`altkv doctor`: each check passes here, and fails when its fault is made."""

import json
import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from altkv import AltKVError
from altkv.backends import MODULES
from altkv.doctor import device as gpu
from altkv.doctor import plugin, versions
from altkv.doctor.finding import run_isolated
from altkv.doctor.transfer import check_transfer

ROOT = Path(__file__).parents[2]


def pretend_installed(monkeypatch, folder, name, version):
    (info := folder / f"{name}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(folder)


def assert_finding(finding, status, detail, remedy):
    assert (finding.status, detail in finding.detail) == (status, True), finding
    assert remedy in finding.remedy


@pytest.mark.slow
def test_a_sound_installation(device):
    env = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    env.pop("UCX_TLS", None)
    command = [sys.executable, "-P", "-m", "altkv", "doctor", "--json"]
    result = json.loads(subprocess.check_output(command, env=env))
    findings = {finding["check"]: finding["status"] for finding in result["findings"]}
    assert (result["ok"], findings.pop("GPU") == "ok") == (True, device == "cuda")
    checks = ["NIXL", "vLLM plugin", *(f"{name} kernels" for name in MODULES)]
    assert [findings[check] for check in checks] == ["ok"] * len(checks)


@pytest.mark.slow
def test_nixl_over_tcp(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    assert_finding(check_transfer("cpu"), "warning", "B/s, over TCP", "unset UCX_TLS")


def test_a_torch_that_does_not_load_is_reported(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudart.so is missing')")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    command, env = [sys.executable, "-m", "altkv", "doctor"], os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, env=env, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert re.search(r"PROBLEM .*libcudart.so is missing\n +reinstall torch", done.stdout)


@pytest.mark.parametrize(
    ("name", "version", "status", "remedy"),
    [
        ("torch", "2.9.1+cu128", "problem", "pip install 'torch==2.14.*'"),
        ("triton", "4.0.0", "warning", "pip install 'triton==3.8.*'"),
        ("triton", "nightly", "warning", "pip install 'triton==3.8.*'"),
        ("vllm", "0.33.2", "problem", "pip install 'vllm==0.35.*'"),
        ("vllm", "0.36.0rc1", "warning", "pip install 'vllm==0.35.*'"),
    ],
)
def test_an_untested_version(monkeypatch, tmp_path, name, version, status, remedy):
    pretend_installed(monkeypatch, tmp_path, name, version)
    findings = {finding.check: finding for finding in versions.check_versions()}
    assert_finding(findings[name], status, version, remedy)


def test_missing_packages(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    findings = {finding.check: finding for finding in versions.check_versions()}
    assert_finding(findings["nixl"], "problem", "not installed", "pip install 'nixl==1.5.*'")
    assert_finding(findings["jax"], "absent", "not installed", "altkv[jax]")
    assert_finding(plugin.find_obstacle(), "absent", "needs vLLM 0.35", "altkv[vllm]")


def test_the_tested_versions_start_at_the_required_ones_and_cover_the_pinned_ones():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [project["dependencies"], *project["optional-dependencies"].values()]
    least = dict(re.findall(r"'([\w-]+)>=([\d.]+)", str(wanted)))
    least["python"] = project["requires-python"].removeprefix(">=")
    pinned = dict(re.findall(r"(\S+)==(\S+)", (ROOT / "constraints.txt").read_text()))
    for name, (oldest, newest) in versions.TESTED.items():
        assert oldest == least[name]
        assert versions.series(pinned.get(name, oldest)) <= versions.series(newest)


def test_a_plugin_that_vllm_would_not_load(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_PLUGINS", "other,altkv")
    assert plugin.find_obstacle() is None
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    assert_finding(plugin.find_obstacle(), "problem", "VLLM_PLUGINS='other'", "add altkv")
    pretend_installed(monkeypatch, tmp_path, "altkv", "0")  # a copy with no entry points
    assert_finding(plugin.find_obstacle(), "problem", "entry point", "install altkv with pip")


@pytest.mark.slow
def test_another_plugin_that_has_taken_the_backend(monkeypatch):
    from vllm.v1.attention.backends import registry

    custom = registry.AttentionBackendEnum.CUSTOM
    monkeypatch.setitem(registry._ATTN_OVERRIDES, custom, "another.Backend")
    assert_finding(plugin.check_plugin(), "warning", "CUSTOM is another.Backend", "VLLM_PLUGINS")


def test_a_shadowing_triton_kernels(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert plugin.check_shadow().status == "ok"
    (tmp_path / "triton_kernels").mkdir()
    assert_finding(plugin.check_shadow(), "warning", "python -m", "PYTHONSAFEPATH=1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert_finding(plugin.check_shadow(), "warning", "shadows", f"remove {tmp_path}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    assert_finding(plugin.check_shadow(), "problem", "shadows", "out of PYTHONPATH")


@pytest.mark.parametrize(
    ("visible", "cuda", "status", "detail", "remedy"),
    [
        ("", "13.0", "warning", "hidden by CUDA_VISIBLE_DEVICES", "unset"),
        ("0", None, "problem", "built without CUDA", "a CUDA build"),
        ("0", "13.0", "problem", "built for CUDA 13.0, cannot use it", "update the driver"),
    ],
)
def test_a_gpu_that_torch_cannot_use(monkeypatch, tmp_path, visible, cuda, status, detail, remedy):
    monkeypatch.setattr(gpu, "DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu.check_gpu().status == "absent"
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert_finding(gpu.check_gpu(), status, detail, remedy)


def test_a_kernel_that_moves_nothing(monkeypatch):
    assert gpu.check_kernels("torch", "cpu").status == "ok"
    monkeypatch.setattr("altkv.backends.torch_backend.write", lambda *args, **options: None)
    with pytest.raises(AltKVError, match="wrong bytes"):
        gpu.check_kernels("torch", "cpu")


@pytest.mark.slow
def test_a_check_that_raises_crashes_or_hangs(monkeypatch):
    with pytest.raises(AltKVError, match="ValueError: invalid literal"):
        run_isolated(int, "x")
    with pytest.raises(AltKVError, match="crashed with exit status 3"):
        run_isolated(os._exit, 3)
    monkeypatch.setattr("altkv.doctor.finding.PATIENCE_SECONDS", 0.01)
    with pytest.raises(AltKVError, match="it hung"):
        run_isolated(signal.pause)
