"""What a check found."""

import textwrap
from dataclasses import dataclass, field

from altkv.core.validate import counted


@dataclass
class Tally:
    """The cases of one subject or, for a vLLM backend, of one of its layouts."""

    name: str
    passed: int = 0
    failed: int = 0
    not_run: int = 0

    def __str__(self) -> str:
        counts = {"passed": self.passed, "FAILED": self.failed, "not run": self.not_run}
        return ", ".join(f"{n:,} {word}" for word, n in counts.items() if n) or "no cases"


@dataclass
class Failure:
    """The smallest case found among those that failed alike."""

    subject: str
    count: int
    summary: str  # of the case
    detail: str
    cause: str | None
    case: str  # JSON, for `--case`
    replay: str  # a shell command

    def __str__(self) -> str:
        rows = {
            "case": self.summary,
            "found": self.detail,
            "likely": self.cause,
            "replay": self.replay,
        }
        lines = [f"{self.subject} failed {counted(self.count, 'case')}:"]
        for label, text in rows.items():
            if text:
                lines.append(f"  {label:8}{textwrap.indent(text, ' ' * 10).lstrip()}")
        return "\n".join(lines)


@dataclass
class Report:
    """The result of a check. The command prints it as `str` does, or its fields as JSON."""

    seed: int
    hardware: str
    ok: bool = True
    tolerance: int = 0  # the steps by which a converted value might be off
    cases: int = 0  # fewer than were asked for, if the subject kept crashing
    seconds: float = 0.0
    results: list[Tally] = field(default_factory=list)
    lowerings: dict[str, int] = field(default_factory=dict)  # Pallas runs, by how they ran
    not_run: list[str] = field(default_factory=list)  # the reasons
    failures: list[Failure] = field(default_factory=list)

    def __str__(self) -> str:
        width = max(len(tally.name) for tally in self.results) + 2
        cases = counted(self.cases, "case")
        lines = [f"{cases}, seed {self.seed}, {self.hardware}, {self.seconds:.0f} s"]
        if self.tolerance:
            lines[0] += ", with a tolerance of one step"
        lines += [f"{tally.name:{width}}{tally}" for tally in self.results]
        if self.lowerings:
            ran = ", ".join(f"{name} ({count:,})" for name, count in self.lowerings.items())
            lines.append(f"Pallas ran through {ran}")
        lines += [f"Not run: {reason}" for reason in self.not_run]
        return "\n\n".join(["\n".join(lines), *map(str, self.failures)])


class CheckFailed(AssertionError):
    """A kernel gave a wrong result or crashed. `report` has the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
