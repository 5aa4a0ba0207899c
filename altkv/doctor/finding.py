"""What a check found."""

from dataclasses import dataclass
from typing import Literal

from altkv.errors import AltKVError


@dataclass(frozen=True)
class Finding:
    """With a `warning` altkv works, but slowly or untested. `absent` is for what is optional."""

    check: str
    status: Literal["ok", "absent", "warning", "problem"]
    detail: str
    remedy: str | None = None  # for every status but ok


def described(error: BaseException) -> str:
    """On one line."""
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, AltKVError) else f"{type(error).__name__}: {text}"
