"""The manual's Python runs, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from manual import pages_in, python_of

ROOT = Path(__file__).parent.parent
PAGES = pages_in(ROOT)


@pytest.mark.parametrize("page", list(filter(python_of, PAGES)), ids=lambda page: page.name)
def test_python(page):
    """They carry their own assertions."""
    exec(compile(python_of(page), page, "exec"), {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "printed"),
    [("two_processes.py", "[20480, 20480] bytes"), ("adopt_tensors.py", "changed the keys by")],
)
def test_examples(script, printed):
    """The others run with the tests of `altkv check`, and of real engines."""
    assert printed in subprocess.check_output(
        [sys.executable, ROOT / "examples" / script], text=True
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text.lower(), re.M)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings
        ]
