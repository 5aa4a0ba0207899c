"""A subject's exception: where its author should look, and whether it shows a fault at all."""

import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from altkv.check.judge import Verdict

# The symptoms of a kernel that may only be refusing a case.
REFUSALS = {
    f"raised {error.__name__}"
    for error in (AssertionError, NotImplementedError, RuntimeError, ValueError)
}
MISALIGNED = "misaligned address"  # as CUDA says it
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
        (
            r"0 active drivers",
            "Triton needs a GPU to autotune, and for a kernel not given as 'module:function'",
        ),
        (r"not supported in interpreter mode", NEEDS_A_GPU),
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
    lines = [_summary(error), *where_raised(error)]
    if MISALIGNED in str(error):
        cause = "a vector load or store is misaligned: a head need not start at a 16-byte boundary"
        return Verdict(MISALIGNED, "\n".join(lines), cause)
    if len(lines) == 1 and not _is_from_the_gpu(error):
        last = traceback.extract_tb(error.__traceback__)[-1]
        lines.append(f"raised at {last.filename}, line {last.lineno}")
    return Verdict(f"raised {type(error).__name__}", "\n".join(lines))


def why_it_cannot_run(error: BaseException, device: torch.device) -> str | None:
    """Return the reason and the remedy, if an error shows only that this machine will not do."""
    frames = _authors_frames(error)
    text = str(error)
    if isinstance(error, AssertionError) and frames:  # as in `assert key.is_cuda`
        text += f"\n{frames[-1].line}"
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
    lines = [f"{at.filename}, line {at.lineno}: {at.line}" for at in _authors_frames(error)]
    return [*lines, *_lines_being_compiled(error)][-SHOWN_FRAMES:]


def _lacks_triton(error: BaseException) -> bool:
    """Where there is no GPU, vLLM gives its kernels a stand-in for Triton that cannot launch."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return type(frame.f_globals.get("triton")).__name__ == "TritonPlaceholder"


def _is_from_the_gpu(error: BaseException) -> bool:
    """Such an error is raised by whichever call next waits for the GPU."""
    return str(error).startswith("CUDA error")


def _summary(error: BaseException) -> str:
    # Triton's compiler puts its reason last, after a dozen lines of source.
    reasons = [getattr(link, "error_message", None) for link in _chain(error)]
    text = next((reason for reason in reversed(reasons) if isinstance(reason, str)), str(error))
    lines = text.strip().splitlines()[: 1 if _is_from_the_gpu(error) else 6]
    message = "\n".join(lines)[:600]
    return f"{type(error).__name__}: {message}".removesuffix(": ")


def _chain(error: BaseException) -> list[BaseException]:
    """An error and its causes. Triton wraps an error, so a kernel's own line is in a cause."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    return chain


def _authors_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The frames of the package that was called, and of files that were not installed."""
    frames: list[traceback.FrameSummary] = []
    called = None
    for link in _chain(error):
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
    return frames


def _lines_being_compiled(error: BaseException) -> Iterator[str]:
    """Where Triton's compiler was, in a kernel and in each helper. Its errors name no file."""
    for link in _chain(error):
        source = getattr(link, "src", None)
        line = getattr(getattr(link, "node", None), "lineno", None)
        if not (isinstance(source, str) and line):
            continue
        name = source.removeprefix("def ").partition("(")[0]
        in_triton = getattr(sys.modules.get("triton.language.standard"), name, None)  # like tl.sum
        if getattr(in_triton, "src", None) != source:
            yield f"in {name}: {source.splitlines()[line - 1].strip()}"
