"""A benchmark's rows, as a table and as JSON."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from rich import box
from rich.table import Table

from altkv.cache.paged import hardware_name
from altkv.core.extras import installed

OURS, CEILING = "altkv", "ceiling"
UNITS = {"µs": 1, "ms": 1000}
CEILINGS = {
    "write": "a plain copy of as many bytes",
    "reshard": "a plain copy of as many bytes",
    "transfer": "one NIXL WRITE of as many bytes",
    "handover": "the same request, with the cache on decode already",
}
PACKAGES = ("torch", "triton", "jax", "vllm", "nixl")


class Timing(NamedTuple):
    """Microseconds: the median, and the quartiles on either side of it."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        if len(samples) == 1:
            return cls(*[samples[0]] * 3)
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return cls(median, low, high)

    def text(self, unit: str) -> str:
        median = self.median / UNITS[unit]
        spread = (self.high - self.low) / 2 / self.median
        return f"{median:,.{2 if median < 100 else 0}f}" + (f" ±{spread:.0%}" if spread else "")


@dataclass(frozen=True)
class Row:
    case: str
    nbytes: int  # moved by one call
    timings: dict[str, Timing]  # a name that is neither altkv's nor the ceiling is a peer's
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.timings if name != CEILING and not name.startswith(OURS)]
        return min(peers, key=lambda name: self.timings[name].median, default=None)

    def relative_to(self, name: str | None) -> float | None:
        """How many times as fast as that altkv is."""
        if name is None or name not in self.timings:
            return None
        return self.timings[name].median / self.timings[OURS].median


@dataclass(frozen=True)
class Report:
    benchmark: str
    device: torch.device
    rows: list[Row]
    missing: dict[str, str]  # the peers that did not run, and why
    idle_percent: float | None = None  # of a core, for a sender or receiver with nothing to do
    remarks: list[str] = field(default_factory=list)

    @property
    def hardware(self) -> str:
        return hardware_name(self.device)

    @property
    def unit(self) -> str:
        return "ms" if self.benchmark in ("transfer", "handover") else "µs"

    @property
    def names(self) -> list[str]:
        found = dict.fromkeys(name for row in self.rows for name in row.timings)
        return sorted(found, key=CEILING.__eq__)

    @property
    def mean_speedup(self) -> float | None:
        speedups = [ratio for row in self.rows if (ratio := row.relative_to(row.best_peer))]
        return statistics.geometric_mean(speedups) if speedups else None

    def as_json(self) -> dict[str, Any]:
        rows = [
            {
                "case": row.case,
                "speedup": row.relative_to(row.best_peer),
                "best_peer": row.best_peer,
                "of_ceiling": row.relative_to(CEILING),
                "bytes": row.nbytes,
                "microseconds": {name: timing._asdict() for name, timing in row.timings.items()},
                **row.facts,
            }
            for row in self.rows
        ]
        return {
            "benchmark": self.benchmark,
            "hardware": self.hardware,
            "versions": _versions(),
            "rows": rows,
            "mean_speedup": self.mean_speedup,
            "missing": self.missing,
            "remarks": self.remarks,
            "idle_percent": self.idle_percent,
        }

    def table(self) -> Table:
        table = Table(box=box.MARKDOWN)
        table.add_column(f"case, in {self.unit}", no_wrap=True)
        for heading in (*self.names, "speed-up", "of ceiling"):
            table.add_column(heading, justify="right", no_wrap=True)
        for row in self.rows:
            speedup, share = row.relative_to(row.best_peer), row.relative_to(CEILING)
            table.add_row(
                row.case,
                *(row.timings[n].text(self.unit) if n in row.timings else "" for n in self.names),
                f"{speedup:.2f}" if speedup else "",
                f"{share:.0%}" if share else "",
            )
        return table

    def by_case(self) -> Table:
        """The same for a narrow terminal, with a line for each contender."""
        table = Table.grid(padding=(0, 2))
        table.add_column(no_wrap=True)
        table.add_column(justify="right", no_wrap=True)
        for row in self.rows:
            speedup = row.relative_to(row.best_peer)
            table.add_row(row.case, f"speed-up {speedup:.2f}" if speedup else "", style="bold")
            for name in filter(row.timings.__contains__, self.names):
                table.add_row(f"  {name}", f"{row.timings[name].text(self.unit)} {self.unit}")
        return table

    def notes(self) -> list[str]:
        versions = ", ".join(f"{name} {version}" for name, version in _versions().items())
        notes = [f"{self.hardware}; {versions}", "the median ± half the interquartile range"]
        notes.append(f"the ceiling is {CEILINGS[self.benchmark]}")
        if self.device.type == "cpu":
            notes.append("no GPU: this times the torch backend, not the Triton kernels")
        if self.mean_speedup:
            notes.append(
                f"geometric mean of the speed-ups over the best peer: {self.mean_speedup:.2f}"
            )
        if self.idle_percent is not None:
            notes.append(f"an idle sender or receiver takes {self.idle_percent:.2f}% of a core")
        notes += self.remarks
        return notes + [f"missing: {name}: {reason}" for name, reason in self.missing.items()]


def _versions() -> dict[str, str]:
    return {name: version for name in PACKAGES if (version := installed(name))}
