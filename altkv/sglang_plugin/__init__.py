"""altkv as a transfer backend of SGLang: `--disaggregation-transfer-backend altkv`.

Every SGLang process runs `register`, which only adds that choice. The rest is loaded by a process
whose server has made it.
"""

import itertools
import sys
from importlib import metadata

from altkv.errors import AltKVError

BACKEND = "altkv"
SERIES = "1.0"  # of SGLang. Its seams move with every series

_FLAG = "--disaggregation-transfer-backend"


def register() -> None:
    """Add altkv to SGLang's transfer backends.

    Raises:
        SystemExit: If that fails and the command line asks for altkv. SGLang would only log any
            other error, and then reject the flag without saying why.
    """
    try:
        check_version(metadata.version("sglang"))
        from altkv.sglang_plugin.compat.registry import add_backend

        add_backend()
    except Exception as error:
        words = sys.argv
        if (_FLAG, BACKEND) in itertools.pairwise(words) or f"{_FLAG}={BACKEND}" in words:
            raise SystemExit(f"altkv cannot be this SGLang's transfer backend: {error}") from error
        if not isinstance(error, AltKVError):
            raise


def check_version(version: str) -> None:
    """Raise `AltKVError` unless this version of SGLang is of the supported series."""
    if not version.startswith(f"{SERIES}."):
        raise AltKVError(
            f"altkv supports SGLang {SERIES}.x, and this is {version}: install 'sglang=={SERIES}.*'"
        )
