"""The last release, taken from this repository's history."""

import subprocess
import sys
from pathlib import Path

import pytest

RELEASED_COMMIT = "800820b09b1ecd725a8e688e75d68476f5e21134"  # 0.1.0


@pytest.fixture(scope="session")
def released_source(tmp_path_factory):
    """The folder of the released commit's files."""
    command = ["git", "archive", RELEASED_COMMIT]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.fail(
            f"these tests need commit {RELEASED_COMMIT}, so run them in a clone with its whole "
            f"history (git fetch --unshallow): {archive.stderr.decode()}",
            pytrace=False,
        )
    folder = tmp_path_factory.mktemp("released-source")
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="session")
def released_package(released_source, tmp_path_factory):
    """A folder that, first on `PYTHONPATH`, gives the release's modules and entry points."""
    folder = tmp_path_factory.mktemp("released-package")
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
    command += ["--no-deps", "--no-index", "--no-build-isolation", released_source]
    subprocess.run(command, check=True)
    return folder
