"""Start an SGLang server on loopback, with the Python of SGLang's own environment."""

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from altkv.errors import AltKVError
from altkv.harness.engine import Server, reserve_port
from altkv.sglang_plugin import check_version

IMPORT_SECONDS = 600
PYTHON_VARIABLE = "ALTKV_SGLANG_PYTHON"
SGLANG_ENVIRONMENT = {
    "SGLANG_HOST_IP": "127.0.0.1",
    # Otherwise each health check generates a token, and takes a second.
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
}
SGLANG_CPU_ENVIRONMENT = {"ALTKV_CPU": "1", "OMP_NUM_THREADS": "1"}


def find_sglang_python(given: str | None = None) -> str | None:
    """Return the Python that has SGLang, or None if there is no sign of one.

    That is `given`, or else `ALTKV_SGLANG_PYTHON`, or else that of a `.venv-sglang` beside this
    environment, or else this one if it has SGLang.

    Raises:
        AltKVError: The one that was named is not a program.
    """
    if named := given or os.environ.get(PYTHON_VARIABLE):
        if found := shutil.which(os.path.expanduser(named)):
            return os.path.abspath(found)  # not resolved: the link's place is the environment
        source = "--sglang-python" if given else PYTHON_VARIABLE
        raise AltKVError(f"{source} is {named!r:.200}, which is no program: name SGLang's Python")
    beside = Path(sys.prefix).parent / ".venv-sglang" / "bin" / "python"
    if beside.exists():
        return str(beside)
    return sys.executable if importlib.util.find_spec("sglang") else None


def sglang_python(given: str | None = None) -> str:
    """Return what `find_sglang_python` does, but raise `AltKVError` in the place of None."""
    python = find_sglang_python(given)
    if python is None:
        raise AltKVError(
            "SGLang was not found: run `make sglang` in altkv's checkout, or name the Python that "
            f"has SGLang and altkv with --sglang-python or {PYTHON_VARIABLE}"
        )
    return python


def sglang_version(python: str) -> str:
    """Return the version of that Python's SGLang, without the wait for its import.

    Raises:
        AltKVError: It has none, or one that altkv does not support.
    """
    version = ask_python(python, "import importlib.metadata as m; print(m.version('sglang'))", {})
    check_version(version)
    return version


def ask_python(python: str, code: str, env: Mapping[str, str]) -> str:
    """Run `code` in SGLang's Python, and return the last line that it prints.

    Raises:
        AltKVError: It failed, or printed nothing.
    """
    try:
        done = subprocess.run(
            [python, "-P", "-c", code],
            env=os.environ | SGLANG_ENVIRONMENT | dict(env),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=IMPORT_SECONDS,
        )
    except OSError as error:
        raise AltKVError(f"{python} does not run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise AltKVError(f"{python} has not loaded SGLang after {IMPORT_SECONDS} s") from None
    if done.returncode or not done.stdout.strip():
        why = done.stderr.strip().rpartition("\n")[2] or "it prints nothing"
        raise AltKVError(f"{python} does not load SGLang: {why:.300}")
    return done.stdout.strip().rpartition("\n")[2]


class SglangEngine(Server):
    """A `Server` that runs SGLang's `launch_server --model-path MODEL ARGUMENTS...`.

    Args:
        launcher: What runs a module of SGLang's, if not `sglang_python()` with `-m`.
        bootstrap_port: Where decode engines find it as a prefill, or 0 for any free port.
    """

    product = "SGLang"

    def __init__(
        self,
        name: str,
        model: str,
        arguments: Sequence[str],
        env: Mapping[str, str],
        log: Path,
        port: int = 0,
        *,
        launcher: Sequence[str] = (),
        bootstrap_port: int = 0,
    ) -> None:
        command = [*(launcher or (sglang_python(), "-m")), "sglang.launch_server"]
        self._other_ports = [reserve_port(bootstrap_port), reserve_port()]
        self.bootstrap_port, ranks_port = (one.getsockname()[1] for one in self._other_ports)
        command += ["--model-path", model, "--enable-metrics", "--nccl-port", str(ranks_port)]
        command += ["--disaggregation-bootstrap-port", str(self.bootstrap_port)]
        super().__init__(name, [*command, *arguments], SGLANG_ENVIRONMENT | dict(env), log, port)

    def received_bytes(self) -> int:
        """Return what altkv has put into its ranks' pools so far."""
        return round(self.metrics().total("altkv_bytes_total", direction="receive"))

    def begin_stop(self) -> None:
        """Tell the watchdog to end it, without waiting."""
        super().begin_stop()
        for reservation in self._other_ports:
            reservation.close()
