"""`altkv bench`: altkv, its peers and a measured ceiling, timed in one run.

To add a benchmark, add a row to `BENCHMARKS` and a module of that name here. The module has
`cases(device, quick)`, whose items print as their names, and `measure(report, cases, progress)`,
which adds rows to the report. One that can time SGLang has `sglang_cases` too. This file
imports nothing slow, as the command line reads it.
"""

from typing import NamedTuple


class Benchmark(NamedTuple):
    """How a benchmark's report reads."""

    unit: str  # of its table: "µs" or "ms"
    ceiling: str  # what the ceiling is


BENCHMARKS = {
    "write": Benchmark("µs", "a plain copy of as many bytes"),
    "reshard": Benchmark("µs", "a plain copy of as many bytes"),
    "transfer": Benchmark("ms", "one NIXL WRITE of as many bytes"),
    "handover": Benchmark("ms", "the same request, with the cache on decode already"),
    "first-token": Benchmark("ms", "a pair of engines whose connector moves nothing"),
}
