"""Saving a picture with matplotlib, which is an extra."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from altkv.core.extras import check_extra
from altkv.errors import AltKVError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")


def plot_path(text: str) -> Path:
    """Return the path that `--plot` names. Call this before the work, so that none is lost.

    Raises:
        AltKVError: matplotlib is missing, or no picture can be saved there.
    """
    path = Path(os.path.expanduser(text))
    check_extra("plots", "matplotlib", "--plot needs matplotlib")
    if path.suffix.lower() not in FORMATS or not os.path.isdir(path.parent) or os.path.isdir(path):
        raise AltKVError(
            f"--plot needs a {', '.join(FORMATS)} file in a folder that exists, not {text!r}"
        )
    return path


def save_figure(figure: "Figure", path: Path) -> None:
    """Save in the format of the path's suffix, or raise `AltKVError`."""
    try:
        figure.savefig(path)
    except OSError as error:
        raise AltKVError(f"cannot write {str(path)!r}: {error.strerror}") from None
