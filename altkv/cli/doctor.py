"""`altkv doctor`: its options and output. The checks are in `altkv.doctor`."""

from typing import Annotated

import typer

from altkv.cli.options import Json
from altkv.cli.output import FAILED, show_json, show_progress, show_rows, stdout

STATUS_WIDTH = 9

Peer = Annotated[
    tuple[str, str] | None,
    typer.Option(
        metavar="PREFILL DECODE",
        help="Check two running engines against each other instead, given their URLs.",
    ),
]


def doctor(as_json: Json = False, peer: Peer = None) -> None:
    """Check this installation, and say how to mend what is wrong.

    Example: altkv doctor --json
    """
    from altkv.doctor.examine import examine
    from altkv.doctor.pair import examine_pair

    with show_progress() as progress:
        diagnosis = examine_pair(*peer, progress) if peer else examine(progress)
    if as_json:
        show_json(diagnosis)
    else:
        rows = {}
        for finding in diagnosis.findings:
            status = finding.status.upper() if finding.status == "problem" else finding.status
            rows[finding.check] = status.ljust(STATUS_WIDTH) + finding.detail
            if finding.remedy:
                rows[finding.check] += "\n" + " " * STATUS_WIDTH + finding.remedy
        show_rows(rows)
        problems = sum(finding.status == "problem" for finding in diagnosis.findings)
        stdout.print(f"\nProblems: {problems or 'none'}.")
    if not diagnosis.ok:
        raise typer.Exit(FAILED)
