"""`altkv doctor`: its options and output. The checks are in `altkv.doctor`."""

import typer

from altkv.cli.options import Json
from altkv.cli.output import FAILED, show_json, show_progress, show_rows, stdout

STATUS_WIDTH = 9


def doctor(as_json: Json = False) -> None:
    """Check this installation, and say how to mend what is wrong.

    Example: altkv doctor --json
    """
    from altkv.doctor.examine import examine

    with show_progress() as progress:
        diagnosis = examine(progress)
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
