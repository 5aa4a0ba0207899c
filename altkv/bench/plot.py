"""A benchmark's rows as a picture."""

from pathlib import Path

from altkv.bench.report import CEILING, OURS, Report
from altkv.harness.plots import save_figure

MARKERS = "sD^vPX"


def save_plot(report: Report, path: Path) -> None:
    """Each contender's time as a multiple of altkv's, with its quartiles."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.6 + 0.22 * len(report.rows)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=1, label=OURS)
    for number, name in enumerate(name for name in report.names if name != OURS):
        places = [n for n, row in enumerate(report.rows) if name in row.timings]
        timings = [(report.rows[n].timings[name], report.rows[n].timings[OURS]) for n in places]
        medians, lows, highs = ([t[n] / ours.median for t, ours in timings] for n in range(3))
        peer = MARKERS[number % len(MARKERS)], f"C{number}"
        marker, colour = ("*", "dimgray") if name == CEILING else peer
        axes.hlines(places, lows, highs, color=colour)
        axes.plot(medians, places, marker, markersize=5, color=colour, label=name)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if x >= 1 else f"1/{1 / x:g}")
    axes.set_yticks(range(len(report.rows)), [row.case for row in report.rows], fontsize=8)
    axes.set_ylim(len(report.rows) - 0.5, -0.5)
    axes.set_xlabel("time as a multiple of altkv's: to the right is slower")
    axes.grid(alpha=0.25)
    figure.suptitle(f"altkv bench {report.benchmark} on {report.hardware}")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    save_figure(figure, path)
