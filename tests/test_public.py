"""What users may rely on: the exported names and their signatures, and the wheel's contents.

`public_api.txt` only grows: a signature that gains an option keeps its earlier line too. After a
deliberate change, run this file to add the new lines.
"""

import ast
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
JAX_CACHES = ["JaxCache", "JaxMixedCache", "JaxStateCache", "ShardedJaxCache"]
EXPORTED = {altkv: [*altkv.__all__, *JAX_CACHES], altkv.bridge: altkv.bridge.__all__}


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


def name_of(line):
    return line.partition("(")[0]


def parameters(line):
    """`{name: (its position or None, its default or None)}`"""
    text = line[len(name_of(line)) :].replace("<factory>", "factory")
    found = ast.parse(f"def f{text}: pass").body[0].args
    defaults = [None] * (len(found.args) - len(found.defaults)) + found.defaults
    places = [*range(len(found.args)), *[None] * len(found.kwonlyargs)]
    rows = zip(found.args + found.kwonlyargs, places, defaults + found.kw_defaults, strict=True)
    return {name.arg: (place, default and ast.unparse(default)) for name, place, default in rows}


def still_works(earlier, line):
    """Whether every call that fits the earlier signature means the same under this one."""
    old, new = parameters(earlier), parameters(line)
    kept = all(
        name in new and place == new[name][0] and default in (None, new[name][1])
        for name, (place, default) in old.items()
    )
    return kept and all(new[name][1] is not None for name in new.keys() - old.keys())


def test_names_and_signatures_are_as_pinned():
    pinned, lines = PINNED.read_text().splitlines(), public_api()
    assert [line for line in pinned if line in lines] == lines
    by_name = {name_of(line): line for line in lines}
    for earlier in set(pinned) - set(lines):
        assert still_works(earlier, by_name[name_of(earlier)]), earlier


@pytest.mark.parametrize(
    ("line", "works"),
    [
        ("f(a, b=1, d=3, *, c=2, e=4)", True),
        ("f(a, b=2, *, c)", False),
        ("f(a, b, *, c)", False),
        ("f(b=1, a=0, *, c)", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, c, d)", False),
    ],
)
def test_which_changes_of_a_signature_keep_its_callers(line, works):
    assert still_works("f(a, b=1, *, c)", line) == works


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
    targets = re.findall(r"^altkv\w* = (.*):(.*)", entry_points, re.M)
    assert len(targets) == 6
    assert all(callable(getattr(importlib.import_module(module), name)) for module, name in targets)


if __name__ == "__main__":
    order = {name_of(line): place for place, line in enumerate(public_api())}
    every = dict.fromkeys([*PINNED.read_text().splitlines(), *public_api()])
    PINNED.write_text("\n".join(sorted(every, key=lambda line: order[name_of(line)])) + "\n")
