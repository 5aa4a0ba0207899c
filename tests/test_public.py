"""What users may rely on: the exported names and their signatures, and the wheel's contents.

After a deliberate change, run this file to write `public_api.txt` again.
"""

import dataclasses
import glob
import importlib
import inspect
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import altkv
import altkv.bridge

ROOT = Path(__file__).parent.parent
PINNED = Path(__file__).with_name("public_api.txt")
EXPORTED = {altkv: [*altkv.__all__, "JaxCache"], altkv.bridge: altkv.bridge.__all__}


def signature(function):
    """Without annotations, whose text differs between versions of Python."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    )


def describe(name, value):
    if not inspect.isclass(value):
        yield f"{name}{signature(value)}" if inspect.isfunction(value) else name
        return
    altkv_bases = [base for base in value.__mro__ if base.__module__.startswith("altkv")]
    has_constructor = any("__init__" in vars(base) for base in altkv_bases)
    yield f"class {name}{signature(value) if has_constructor else ''}"
    if issubclass(value, Exception):
        yield f"{name} is a {value.__base__.__name__}"
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    members = {member for base in altkv_bases for member in vars(base)} - {f.name for f in fields}
    for member in sorted(members):
        if not member.startswith("_") or member == "__enter__":
            attribute = getattr(value, member)
            yield f"{name}.{member}{signature(attribute) if callable(attribute) else ''}"


def public_api():
    return [
        line
        for module, names in EXPORTED.items()
        for name in sorted(names)
        for line in describe(f"{module.__name__}.{name}", getattr(module, name))
    ]


def test_names_and_signatures_are_as_pinned():
    assert public_api() == PINNED.read_text().splitlines()


def test_the_manual_uses_only_exported_names():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]
    used = {name for page in pages for name in re.findall(r"\baltkv\.(\w+)", page.read_text())}
    modules = {path.stem for path in (ROOT / "altkv").iterdir()}
    assert used - modules <= {*EXPORTED[altkv], "__version__"}


@pytest.mark.slow
def test_the_wheel(tmp_path):
    source = tmp_path / "source"
    ignored = shutil.ignore_patterns(".*", "build", "dist", "shared", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignored)
    build = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=source, check=True)
    info = f"altkv-{altkv.__version__}.dist-info"
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        names, entry_points = set(wheel.namelist()), wheel.read(f"{info}/entry_points.txt").decode()

    assert {name.split("/")[0] for name in names} == {"altkv", info}
    files = glob.glob("altkv/**/*.py", root_dir=source, recursive=True)  # through the links
    assert {name for name in names if name.startswith("altkv/")} == {*files, "altkv/py.typed"}
    assert "altkv/triton_kernels/write_kernel.py" in names
    targets = re.findall(r"^altkv = (.*):(.*)", entry_points, re.M)
    assert len(targets) == 3
    assert all(callable(getattr(importlib.import_module(module), name)) for module, name in targets)


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
