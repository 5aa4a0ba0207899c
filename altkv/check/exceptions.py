"""A subject's exception: where its author should look, and whether it shows a fault at all."""

import re
import sys
import traceback
from pathlib import Path

import torch

from altkv.check.judge import Verdict

# The symptoms of a kernel that may only be refusing a case.
REFUSALS = {
    f"raised {error.__name__}"
    for error in (AssertionError, NotImplementedError, RuntimeError, ValueError)
}
SHOWN_FRAMES = 3
# What a kernel is written in and called by. A line of these is never the one to mend.
LIBRARIES = {"altkv", "jax", "jaxlib", "ml_dtypes", "numpy", "torch", "triton"}

# What an error, or the line that raised it, says if the machine lacks something; and the remedy.
NEEDS_ANOTHER_CHIP = (
    r"on this device|in this architecture|no kernel image",
    "use a GPU that it supports, or leave those cases out, as with --dtype bf16",
)
NEEDS_A_GPU = "it needs a GPU, so run it on one with --device cuda"
OBSTACLES = {
    "cuda": [NEEDS_ANOTHER_CHIP],
    "cpu": [
        (r"0 active drivers", "give the kernel as 'module:function', so that it is interpreted"),
        (r"Only interpret mode", "pass interpret=True to pallas_call, or use --device cuda"),
        (
            r"(?i)(\b|_)(cuda|nvidia|gpus?)\b|'CPU' backend|'_OpNamespace'|"
            + NEEDS_ANOTHER_CHIP[0],
            NEEDS_A_GPU,
        ),
    ],
}


class WrongResult(Exception):
    """A kernel returned something other than its signature says. The message says what."""


def raised(error: BaseException) -> Verdict:
    """Return the verdict on a subject that raised."""
    if isinstance(error, WrongResult):
        return Verdict(
            "result", str(error), "it must return the new caches, like those it is given"
        )
    last = traceback.extract_tb(error.__traceback__)[-1]
    where = where_raised(error) or [f"raised at {last.filename}, line {last.lineno}"]
    return Verdict(f"raised {type(error).__name__}", "\n".join([_summary(error), *where]))


def why_it_cannot_run(error: BaseException, device: torch.device) -> str | None:
    """Return the reason and the remedy, if an error shows only that this machine will not do."""
    frames = _authors_frames(error)
    # A bare `assert key.is_cuda` has no message.
    text = str(error) or (frames[-1].line if frames else None) or ""
    remedies = [remedy for pattern, remedy in OBSTACLES[device.type] if re.search(pattern, text)]
    if isinstance(error, ModuleNotFoundError):
        remedies.append("install what it imports")
    if _lacks_triton(error):
        remedies.append(NEEDS_A_GPU)
    if not remedies:
        return None
    return "\n".join([remedies[0], _summary(error), *where_raised(error)])


def where_raised(error: BaseException) -> list[str]:
    """Return the last lines of a traceback that has only the author's own frames."""
    return [
        f"{frame.filename}, line {frame.lineno}: {frame.line}"
        for frame in _authors_frames(error)[-SHOWN_FRAMES:]
    ]


def _lacks_triton(error: BaseException) -> bool:
    """Where there is no GPU, vLLM gives its kernels a stand-in for Triton that cannot launch."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return type(frame.f_globals.get("triton")).__name__ == "TritonPlaceholder"


def _summary(error: BaseException) -> str:
    message = "\n".join(str(error).strip().splitlines()[:6])[:600]
    return f"{type(error).__name__}: {message}".removesuffix(": ")


def _authors_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The frames of the package that was called, and of files that were not installed.

    Triton's interpreter wraps an error, so the kernel's own line is in the error's cause.
    """
    frames: list[traceback.FrameSummary] = []
    called = None
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        seen.append(link)
        for frame, line in traceback.walk_tb(link.__traceback__):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            file = frame.f_code.co_filename
            if package in LIBRARIES or package in sys.stdlib_module_names:
                continue
            called = called or package
            installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
            summary = traceback.FrameSummary(file, line, frame.f_code.co_name)
            if (package == called or not installed) and summary not in frames:
                frames.append(summary)
        link = link.__cause__
    return frames
