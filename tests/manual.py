"""Reading the manual, of today's code or of a release."""

import re


def pages_in(root):
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def python_of(page):
    """A page's Python blocks, as one program."""
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
