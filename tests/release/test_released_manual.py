"""What the release told its users to write or type works, unchanged, on today's code."""

import os
import pkgutil
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from manual import pages_in, python_of

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
FLAT_WRITER = "altkv check --kernel examples/flat_writer.py:write"
ONE_CASE = """'{"cache":{"layout":"LKBHND","block_size":4},"heads":2}'"""

# These run as written. Each has its exit status, and a pattern for what it prints.
AS_WRITTEN = {
    "altkv --version": (0, r"^altkv \d"),
    "altkv plan": (0, "vllm serve"),
    "altkv plan --device cpu": (0, "ALTKV_CPU=1"),
    "altkv plan --decode backend=trition": (2, r"Did you mean triton\?"),
    "altkv plan --model llama-3-8b --prefill tp=2 --decode tp=4,layout=NHD,block=64,dtype=fp8": (
        0,
        "--kv-cache-dtype fp8",
    ),
    "altkv plan --model llama-3-8b --tokens 8192 --prefill tp=2 "
    "--decode tp=4,layout=NHD,block=64": (0, "8,192 tokens, 1.1 GB"),
    "altkv transfer": (0, "every byte is exact"),
    "altkv transfer --model llama-3-8b --tokens 8192 --decode tp=2,layout=NHD,block=64": (
        0,
        "1.1 GB.*every byte is exact",
    ),
    "altkv generate distilbert/distilgpt2 --prefill layout=NHD,block=32 --decode tp=2": (
        0,
        r"moved +5 tokens.*The capital of France is \w",
    ),
    "altkv check": (0, "pallas +40 passed"),
    f"{FLAT_WRITER} --dtype bf16": (1, "FAILED.*written as NHD"),
    f"{FLAT_WRITER} --device cpu --case {ONE_CASE}": (1, "64 of 128 values wrong"),
    "altkv bench reshard --quick --plot reshard.png": (0, "torch indexing"),
    "altkv bench transfer --quick --json --plot transfer.png": (0, '"benchmark": "transfer"'),
    "altkv doctor": (0, "Problems: none"),
    "UCX_TLS=tcp altkv doctor": (0, "over TCP.*Problems: none"),
}

# These take many minutes on two cores, so each gets one more option, which overrides its own.
# A check then runs two cases. A benchmark is loaded and lists its cases, but times none.
TWO_CASES = ("--cases 2", 0, "2 passed")
NO_CASE = ("--case none-such", 2, "no case has 'none-such'")
SHORTENED = {
    "altkv check --cases 200": TWO_CASES,
    "altkv check --cases 2000": TWO_CASES,
    "altkv bench": NO_CASE,
    "altkv bench write": NO_CASE,
    "altkv bench handover": NO_CASE,
    "altkv bench transfer --case shuffled": NO_CASE,
}

# These have a blank for the user to fill. `test_every_option_remains` covers them.
FORMS = {
    r"altkv bench [write\|reshard\|transfer\|handover]",
    "altkv check --backend NAME --cases 2000",
    "altkv check --kernel module:function",
    "altkv check --layout NAME",
    "altkv check --vllm-backend NAME",
    "altkv generate [MODEL]",
}
COMMANDS = ("plan", "transfer", "generate", "check", "bench", "doctor")


def commands_in(page):
    """The `altkv` commands in a page's code blocks and between its backticks."""
    text = page.read_text()
    command = rf"(?:\w+=\w+ )?altkv (?:{'|'.join(COMMANDS)}|--version)\b[^`#\n]*"
    in_blocks = re.findall(rf"^(?:\$ | +replay +)?({command})", text, re.M)
    inline = re.findall(rf"`({command})`", text)
    return {match.strip() for match in in_blocks + inline}


def test_every_command_in_the_manual_is_listed_here(released_source):
    written = set().union(*map(commands_in, pages_in(released_source)))
    assert written == {*AS_WRITTEN, *SHORTENED, *FORMS}


def assert_runs(command, folder, status, pattern):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=os.environ | {"PATH": path},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert result.returncode == status, result.stdout
    assert re.search(pattern, result.stdout, re.S), result.stdout


@pytest.fixture
def folder(released_source, tmp_path):
    """Where commands run. It has the release's examples, but not its code."""
    (tmp_path / "examples").symlink_to(released_source / "examples")
    return tmp_path


@pytest.mark.parametrize("command", AS_WRITTEN)
def test_command(folder, command):
    assert_runs(command, folder, *AS_WRITTEN[command])
    for plot in re.findall(r"--plot (\S+)", command):
        assert (folder / plot).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("command", SHORTENED)
def test_long_command_starts(folder, command):
    option, status, pattern = SHORTENED[command]
    assert_runs(f"{command} {option}", folder, status, pattern)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_remains(released_package, folder, command):
    def options(env):
        arguments = [sys.executable, "-m", "altkv", command, "--help"]
        text = subprocess.check_output(arguments, cwd=folder, env=os.environ | env, text=True)
        return set(re.findall(r"^  (--[\w-]+)", text, re.M))

    released = options({"PYTHONPATH": str(released_package)})
    assert "--json" in released
    assert released <= options({})


def test_examples(released_source, folder):
    """`flat_writer.py` runs with the commands, and `route_request.py` with the engines."""
    scripts = {
        "two_processes.py": r"\[20480, 20480\] bytes",
        "adopt_tensors.py": "changed the keys",
    }
    released = {script.name for script in released_source.glob("examples/*")}
    assert released - {"__pycache__"} == {*scripts, "flat_writer.py", "route_request.py"}
    for script, pattern in scripts.items():
        assert_runs(shlex.join([sys.executable, f"examples/{script}"]), folder, 0, pattern)


def test_python(released_source):
    """The pages carry their own assertions."""
    pages = [page for page in pages_in(released_source) if python_of(page)]
    assert len(pages) == 7
    for page in pages:
        exec(compile(python_of(page), page, "exec"), {})


def test_every_public_name_and_signature_remains(released_source):
    """`test_public.py` holds today's list to the code."""
    released = (released_source / "tests" / "public_api.txt").read_text().splitlines()
    current = (ROOT / "tests" / "public_api.txt").read_text().splitlines()
    assert set(released) - set(current) == set()


def entry_points(root):
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    groups = project["entry-points"] | {"console_scripts": project["scripts"]}
    return {(group, name): target for group in groups for name, target in groups[group].items()}


def test_every_entry_point_and_module_path_remains(released_source):
    released = entry_points(released_source)
    assert released.keys() <= entry_points(ROOT).keys()
    for target in [*released.values(), "altkv.vllm_plugin.connector:AltKVConnector"]:
        assert callable(pkgutil.resolve_name(target))

    text = "\n".join(page.read_text() for page in pages_in(released_source))
    names = set(re.findall(r"\baltkv(?:\.\w+)+", text))
    assert {"altkv.bridge", "altkv.pallas_kernels", "altkv.triton_kernels"} < names
    for name in names:
        pkgutil.resolve_name(name)
