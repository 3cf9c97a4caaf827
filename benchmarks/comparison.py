"""Table rows that compare dbnpipe's time with the fastest baseline's."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.harness import Implementation, measure_implementations
from benchmarks.results import ResultTable, log_detail

TENSOR_LIBRARIES = ("jax", "torch")
LIBRARY_NAMES = {
    "jax": "JAX",
    "torch": "PyTorch",
    "numpy": "NumPy",
    "scipy": "SciPy",
    "sklearn": "scikit-learn",
}
QUALITY_COLUMN = "Quality: dbnpipe, fastest baseline"


class Comparison(NamedTuple):
    """`prepare(library)` returns the `Case` of "dbnpipe" or of one of `baselines`."""

    prepare: Callable
    baselines: tuple[str, ...] = TENSOR_LIBRARIES


def format_duration(seconds):
    if seconds >= 1:
        return f"{seconds:.3g} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"


def format_count(count, noun):
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def find_fastest_baseline(measurements):
    """Return the fastest `Measurement` that is not dbnpipe's."""
    baselines = [value for name, value in measurements.items() if name != "dbnpipe"]
    return min(baselines, key=lambda measurement: measurement.seconds)


def create_comparison_row(workload_name, measurements):
    """Summarize `measurements`, which are keyed by library and include "dbnpipe"."""
    dbnpipe = measurements["dbnpipe"]
    fastest_baseline = find_fastest_baseline(measurements)
    baseline_durations = [
        f"{LIBRARY_NAMES.get(name, name)} {format_duration(measurement.seconds)}"
        for name, measurement in measurements.items()
        if name != "dbnpipe"
    ]
    row = {
        "Workload": workload_name,
        "dbnpipe": format_duration(dbnpipe.seconds),
        "Speedup": fastest_baseline.seconds / dbnpipe.seconds,
        "Baselines": ", ".join(baseline_durations),
    }
    if dbnpipe.quality is not None:
        qualities = f"{dbnpipe.quality:.3g}, {fastest_baseline.quality:.3g}"
        row[QUALITY_COLUMN] = qualities
    return row


def measure_comparisons(comparisons, shows_quality, names):
    """Yield the row of each of `names`. Unless `shows_quality`, any quality is logged instead."""
    for name in names:
        prepare, baselines = comparisons[name]
        implementations = {
            library: Implementation(partial(prepare, library))
            for library in ("dbnpipe", *baselines)
        }
        row = create_comparison_row(name, measure_implementations(implementations))
        if shows_quality:
            row.setdefault(QUALITY_COLUMN, "")
        elif QUALITY_COLUMN in row:
            log_detail(f"{name}. {QUALITY_COLUMN}: {row.pop(QUALITY_COLUMN)}")
        yield row


def create_comparison_table(name, comparisons, shows_quality=False):
    """Create the `ResultTable` of `comparisons`, which maps each row name to a `Comparison`."""
    return ResultTable(name, comparisons, partial(measure_comparisons, comparisons, shows_quality))
