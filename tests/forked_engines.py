"""`vllm serve` and SGLang's server for tests: on the CPU, a fork of `fork_server`."""

import atexit
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from altkv.harness.engine import ENVIRONMENT, Engine, Server
from altkv.harness.sglang_engine import SGLANG_ENVIRONMENT, SglangEngine, sglang_python
from ranks import wait_for

FORK_SERVER = [sys.executable, str(Path(__file__).with_name("fork_server.py"))]
OLDER_VLLM = Path(__file__).parent.parent / ".venv" / "vllm-0.34"


def start_engine(name, model, arguments, env, log, port=0):
    """Takes and gives what `Engine` does. With `OLDER_VLLM=1` in `env`, it is of vLLM 0.34."""
    if env.get("OLDER_VLLM"):
        env = with_older_vllm(env)
    kind = ForkedEngine if env.get("ALTKV_CPU") == "1" else Engine
    return kind(name, model, arguments, env, log, port)


def start_sglang(name, model, arguments, env, log, port=0, **options):
    """Takes and gives what `SglangEngine` does."""
    kind = ForkedSglang if env.get("ALTKV_CPU") == "1" else SglangEngine
    return kind(name, model, arguments, env, log, port, **options)


def with_older_vllm(env):
    assert OLDER_VLLM.is_dir(), "`make test-long` installs vLLM 0.34"
    rest = env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, [str(OLDER_VLLM), rest]))}


@functools.cache
def fork_server(older=False):
    """The socket of the server that `ALTKV_FORK_SERVER` names, or of one for this process."""
    if not older and (given := os.environ.get("ALTKV_FORK_SERVER")):
        return given
    return serve_forks(
        sys.executable, "vllm", with_older_vllm(ENVIRONMENT) if older else ENVIRONMENT
    )


@functools.cache
def sglang_fork_server():
    """Likewise for `ALTKV_SGLANG_FORK_SERVER`."""
    given = os.environ.get("ALTKV_SGLANG_FORK_SERVER")
    return given or serve_forks(sglang_python(), "sglang", ENVIRONMENT | SGLANG_ENVIRONMENT)


def serve_forks(python, engine, env):
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "socket")
    command = [python, FORK_SERVER[1], "serve", path, engine]
    stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | env))
    wait_for(lambda: os.path.exists(path), "the fork server's socket")
    return path


class Forked(Server):
    """A server whose processes descend from the fork server, and not from the watchdog."""

    def _with_session_file(self, env, log):
        self._session_file = log.with_suffix(".session")
        self._session_file.unlink(missing_ok=True)
        return env | {"FORK_SESSION_FILE": str(self._session_file)}

    def processes(self):
        with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
            if super().processes():
                return psutil.Process(int(os.readlink(self._session_file))).children(recursive=True)
        return []


class ForkedEngine(Forked, Engine):
    """`through` is a module that is to run vLLM's, and its first arguments."""

    def __init__(self, name, model, arguments, env, log, port=0, through=()):
        server = fork_server(older=True) if env.get("OLDER_VLLM") else fork_server()
        command = [*FORK_SERVER, "run", server, *through, "vllm.entrypoints.cli.main", "serve"]
        env = self._with_session_file(env, log)
        Server.__init__(self, name, [*command, model, *arguments], env, log, port)


class ForkedSglang(Forked, SglangEngine):
    """`through` is a module that is to run SGLang's, and its first arguments."""

    def __init__(self, name, model, arguments, env, log, port=0, through=(), **options):
        client = [sglang_python(), FORK_SERVER[1], "run", sglang_fork_server(), *through]
        env = self._with_session_file(env, log)
        super().__init__(name, model, arguments, env, log, port, **options | {"launcher": client})
