"""The shared secret, and its rotation.

A side proves itself with one secret and may accept several, so a fleet can change its secret with
no moment at which two engines refuse each other. The wire carries one proof either way.
"""

import logging
import time
from pathlib import Path

from altkv.errors import AltKVError

logger = logging.getLogger(__name__)

MIN_SECRET = 16  # characters: anyone who can reach a sender can try guesses against its proof
MAX_SECRETS = 8  # each costs an HMAC when a proof is wrong
MAX_FILE_CHARACTERS = 1 << 16
REREAD_SECONDS = 1.0


class Secrets:
    """The secrets that a side accepts. It proves itself with the first. Any thread may use it.

    Args:
        source: Text with one secret on each line, the path of a file with such text, or None for
            no secret. A file is read again when it is needed, at most once a second.

    Raises:
        AltKVError: A secret is too short, or the file cannot be read.
    """

    def __init__(self, source: str | Path | None) -> None:
        self._path = source if isinstance(source, Path) else None
        self._read_at = time.monotonic()
        self._complaint = ""
        self._keys: tuple[bytes, ...] = ()
        if source is not None:
            self._keys = _read(source) if isinstance(source, Path) else _parse(source)

    def current(self) -> tuple[bytes, ...]:
        """Return the secrets. If their file has gone bad, those are the last good ones."""
        if self._path and time.monotonic() - self._read_at >= REREAD_SECONDS:
            self._read_at = time.monotonic()
            try:
                self._keys = _read(self._path)
                self._complaint = ""
            except AltKVError as error:
                if str(error) != self._complaint:
                    logger.error("altkv keeps the secrets that it had: %s", str(error))
                self._complaint = str(error)
        return self._keys


def _read(path: Path) -> tuple[bytes, ...]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_CHARACTERS + 1)
        if len(text) > MAX_FILE_CHARACTERS:
            raise AltKVError(f"the limit is {MAX_FILE_CHARACTERS} characters")
        return _parse(text + "\n")
    except UnicodeError:  # whose message would quote the secret
        problem = "it is not UTF-8 text"
    except (OSError, ValueError, AltKVError) as error:
        problem = str(error)
    raise AltKVError(f"cannot use the secret's file {str(path)!r}: {problem}")


def _parse(text: str) -> tuple[bytes, ...]:
    """Text with no line end is one secret, with any spaces around it."""
    lines = [text]
    if isinstance(text, str) and "\n" in text:
        lines = [line.strip() for line in text.split("\n") if line.strip()]
    usable = (isinstance(s, str) and len(s) >= MIN_SECRET and s.isprintable() for s in lines)
    if not (lines and all(usable)):
        raise AltKVError(
            f"secret must be printable text of at least {MIN_SECRET} characters: "
            "make one with `openssl rand -hex 16`"
        )
    if len(lines) > MAX_SECRETS:
        raise AltKVError(f"there are {len(lines)} secrets, and the limit is {MAX_SECRETS}")
    return tuple(line.encode() for line in lines)
