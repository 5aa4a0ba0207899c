"""A benchmark's rows, as a table, as JSON and as a picture."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich import box
from rich.table import Table

from altkv.bench import BENCHMARKS
from altkv.cache.paged import hardware_name
from altkv.core.extras import installed
from altkv.harness.plots import save_figure

# The names of three contenders. Any other that does not start with altkv's is a peer's.
ALTKV = "altkv"
CEILING = "ceiling"
ONE_ENGINE = "one engine"
MICROSECONDS = {"µs": 1, "ms": 1000}
PACKAGES = ("torch", "triton", "jax", "vllm", "nixl")
MARKERS = "sD^vPX"


class Timing(NamedTuple):
    """Microseconds: the median, and the quartiles on either side of it."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        """Summarise one or more samples."""
        if len(samples) == 1:
            return cls(samples[0], samples[0], samples[0])
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return cls(median, low, high)

    def text(self, unit: str) -> str:
        """Write the median in that unit, with half the interquartile range as a percentage."""
        median = self.median / MICROSECONDS[unit]
        spread = (self.high - self.low) / 2 / self.median
        decimals = 2 if median < 100 else 0
        return f"{median:,.{decimals}f}" + (f" ±{spread:.0%}" if spread else "")


@dataclass(frozen=True)
class BenchRow:
    """Every contender's time in one case."""

    case: str
    nbytes: int  # moved by one call
    timings: dict[str, Timing]  # by contender
    facts: dict[str, Any] = field(default_factory=dict)  # further keys for the JSON

    @property
    def best_peer(self) -> str | None:
        """The name of the fastest peer, if any ran."""
        peers = [name for name in self.timings if not name.startswith((ALTKV, CEILING, ONE_ENGINE))]
        return min(peers, key=lambda name: self.timings[name].median, default=None)

    @property
    def speedup(self) -> float | None:
        """How many times as fast as the best peer altkv is."""
        return self._relative_to(self.best_peer)

    @property
    def of_ceiling(self) -> float | None:
        """altkv's speed as a fraction of the ceiling's."""
        return self._relative_to(CEILING)

    def _relative_to(self, name: str | None) -> float | None:
        if name is None or name not in self.timings:
            return None
        return self.timings[name].median / self.timings[ALTKV].median


@dataclass
class BenchReport:
    """The result of one benchmark, which its `measure` fills in."""

    benchmark: str  # a key of `BENCHMARKS`
    device: torch.device
    rows: list[BenchRow] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)  # the peers that did not run, and why
    idle_percent: float | None = None  # of a core, for a sender or receiver with nothing to do
    remarks: list[str] = field(default_factory=list)
    engine: str = "vllm"  # of a benchmark that starts any

    @property
    def hardware(self) -> str:
        """The name of the GPU or processor."""
        return hardware_name(self.device)

    @property
    def contenders(self) -> list[str]:
        """Their names in the order that they first ran, with the ceiling last."""
        names = dict.fromkeys(name for row in self.rows for name in row.timings)
        return sorted(names, key=lambda name: name == CEILING)

    @property
    def mean_speedup(self) -> float | None:
        """The geometric mean over the rows in which a peer ran."""
        speedups = [row.speedup for row in self.rows if row.speedup]
        return statistics.geometric_mean(speedups) if speedups else None

    def as_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        rows = [
            {
                "case": row.case,
                "speedup": row.speedup,
                "best_peer": row.best_peer,
                "of_ceiling": row.of_ceiling,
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
        """Return a Markdown table, with a line for each case and a column for each contender."""
        unit = BENCHMARKS[self.benchmark].unit
        names = self.contenders
        table = Table(box=box.MARKDOWN)
        table.add_column(f"case, in {unit}", no_wrap=True)
        has_ceiling = self.engine == "vllm"
        for heading in (*names, "speed-up", *["of ceiling"] * has_ceiling):
            table.add_column(heading, justify="right", no_wrap=True)
        for row in self.rows:
            table.add_row(
                row.case,
                *(row.timings[name].text(unit) if name in row.timings else "" for name in names),
                f"{row.speedup:.2f}" if row.speedup else "",
                *[f"{row.of_ceiling:.0%}" if row.of_ceiling else ""] * has_ceiling,
            )
        return table

    def narrow_table(self) -> Table:
        """Return the same for a narrow terminal, with a line for each contender."""
        unit = BENCHMARKS[self.benchmark].unit
        table = Table.grid(padding=(0, 2))
        table.add_column(no_wrap=True)
        table.add_column(justify="right", no_wrap=True)
        for row in self.rows:
            speedup = f"speed-up {row.speedup:.2f}" if row.speedup else ""
            table.add_row(row.case, speedup, style="bold")
            for name in self.contenders:
                if name in row.timings:
                    table.add_row(f"  {name}", f"{row.timings[name].text(unit)} {unit}")
        return table

    def notes(self) -> list[str]:
        """Return the lines that go under the table."""
        versions = ", ".join(f"{name} {version}" for name, version in _versions().items())
        notes = [
            f"{self.hardware}; {versions}",
            "the median ± half the interquartile range",
        ]
        if self.engine == "vllm":
            notes.append(f"the ceiling is {BENCHMARKS[self.benchmark].ceiling}")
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

    def save_plot(self, path: Path) -> None:
        """Draw each contender's time as a multiple of altkv's, with its quartiles.

        Raises:
            AltKVError: The file cannot be written.
        """
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 1.6 + 0.22 * len(self.rows)), layout="constrained")
        axes = figure.subplots()
        axes.axvline(1, color="black", linewidth=1, label=ALTKV)
        for number, name in enumerate(name for name in self.contenders if name != ALTKV):
            ratios = {
                line: [time / row.timings[ALTKV].median for time in row.timings[name]]
                for line, row in enumerate(self.rows)
                if name in row.timings
            }
            medians, lows, highs = zip(*ratios.values(), strict=True)
            marker = "*" if name == CEILING else MARKERS[number % len(MARKERS)]
            colour = "dimgray" if name == CEILING else f"C{number}"
            axes.hlines(list(ratios), lows, highs, color=colour)
            axes.plot(medians, list(ratios), marker, markersize=5, color=colour, label=name)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if x >= 1 else f"1/{1 / x:g}")
        axes.set_yticks(range(len(self.rows)), [row.case for row in self.rows], fontsize=8)
        axes.set_ylim(len(self.rows) - 0.5, -0.5)
        axes.set_xlabel("time as a multiple of altkv's: to the right is slower")
        axes.grid(alpha=0.25)
        figure.suptitle(f"altkv bench {self.benchmark} on {self.hardware}")
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        save_figure(figure, path)


def _versions() -> dict[str, str]:
    versions = {name: installed(name) for name in PACKAGES}
    return {name: version for name, version in versions.items() if version}
