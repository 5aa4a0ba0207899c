"""Saving a picture with matplotlib, which is an extra."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from altkv.errors import AltKVError, check_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Call this before the work, so that none is lost."""
    check_extra("plots", "matplotlib", "--plot needs matplotlib")
    if path.suffix.lower() not in FORMATS or not os.path.isdir(path.parent) or os.path.isdir(path):
        raise AltKVError(
            f"--plot needs a {', '.join(FORMATS)} file in a folder that exists, not {str(path)!r}"
        )


def save_figure(figure: "Figure", path: Path) -> None:
    try:
        figure.savefig(path)
    except OSError as error:
        raise AltKVError(f"cannot write {str(path)!r}: {error.strerror}") from None
