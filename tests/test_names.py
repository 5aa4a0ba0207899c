"""The package's shape: few loose modules, and one meaning for each class name."""

import ast
import os
from collections import defaultdict
from pathlib import Path

import altkv

PACKAGE = Path(altkv.__file__).parent


def test_at_most_four_modules_lie_outside_a_subpackage():
    loose = sorted(path.name for path in PACKAGE.glob("*.py"))
    assert "errors.py" in loose
    assert len(loose) <= 4, loose


def test_no_class_name_is_used_twice():
    places = defaultdict(list)
    for folder, _, files in os.walk(PACKAGE, followlinks=True):  # the kernels' folders are links
        for path in (Path(folder, file) for file in files if file.endswith(".py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.ClassDef):
                    places[node.name.lstrip("_")].append(str(path.relative_to(PACKAGE)))
    assert any(path.startswith("triton_kernels") for paths in places.values() for path in paths)
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
