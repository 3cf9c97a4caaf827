"""The section that compares a generative model's samples with held-out rows."""

from collections.abc import Mapping

import numpy as np

from dbnpipe.evaluation.generation import SampleComparison, compare_samples, select_held_out_rows
from dbnpipe.evaluation.run_result import RunResult
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.report.charts import (
    COLORS,
    REFERENCE_COLOR,
    BarChart,
    Series,
    XYChart,
    create_ranked_chart,
    get_bar_chart_size,
)
from dbnpipe.report.content import SQUARE_FIGURE, Section

MAX_PLOTTED_PAIRS = 1500
QUANTILE_COUNT = 100

# Each row's metric for the samples, and the metric or the constant that real rows would get
METRICS_BY_TITLE = {
    "mean distance between marginals": ("sample_marginal_distance", "training_marginal_distance"),
    "correlation of pair covariances": ("sample_pair_correlation", "training_pair_correlation"),
    "detection AUC of boosted trees": ("sample_detection_auc", 0.5),
    "relative distance to the nearest training row": ("sample_distance_ratio", 1.0),
}


def create_quality_section(run: RunResult, metrics: Mapping[str, float]) -> Section | None:
    """Return the section on `run.samples`, if there are any."""
    if run.samples is None or run.generator is None:
        return None
    real = select_held_out_rows(run, run.generator)
    assert real is not None
    note = (
        f"{len(real):,} samples against as many held-out rows. The distance between marginals is "
        "the Kolmogorov-Smirnov distance, or the total variation for a category."
    )
    section = Section("Sample quality", note, header=["samples", "real rows"])
    for title, (name, reference) in METRICS_BY_TITLE.items():
        expected = metrics.get(reference) if isinstance(reference, str) else reference
        if name in metrics and expected is not None:
            section.table[title] = [f"{metrics[name]:.3f}", f"{expected:.3f}"]

    comparison = compare_samples(run, real, run.samples)
    preprocessor = run.final_model.preprocessor_
    if not preprocessor.image_shape:
        size = get_bar_chart_size(preprocessor)
        section.add_chart(
            lambda: _create_marginals_chart(comparison, preprocessor), size, "Marginals"
        )
    if comparison.pair_covariances.size:
        section.add_chart(
            lambda: _create_covariance_chart(comparison), SQUARE_FIGURE, "Pair covariances"
        )
    section.add_chart(
        lambda: _create_distance_chart(comparison), SQUARE_FIGURE, "Nearest training row"
    )
    return section


def _create_marginals_chart(comparison: SampleComparison, preprocessor: Preprocessor) -> BarChart:
    samples, training = comparison.marginal_distances
    series = {"samples": samples, "training rows": training}
    return create_ranked_chart(series, preprocessor, "distance from held-out rows")


def _create_covariance_chart(comparison: SampleComparison) -> XYChart:
    samples, _, real = comparison.pair_covariances
    # Geometrically spaced ranks show the few strong pairs as well as the many weak ones.
    ranks = np.unique(np.geomspace(1, len(real), MAX_PLOTTED_PAIRS).astype(int)) - 1
    indices = np.argsort(-np.abs(real) - np.abs(samples))[ranks]
    limits = [real.min(), real.max()]
    diagonal = Series(limits, limits, "dashed_line", color=REFERENCE_COLOR)
    points = Series(real[indices], samples[indices], "points")
    return XYChart([diagonal, points], "held-out rows", "samples")


def _create_distance_chart(comparison: SampleComparison) -> XYChart:
    fractions = np.linspace(0, 1, QUANTILE_COUNT)
    series = [
        Series(np.quantile(distances, fractions), fractions, "line", label, color)
        for distances, label, color in zip(
            comparison.nearest_distances, ("samples", "held-out rows"), COLORS, strict=False
        )
    ]
    return XYChart(series, "distance", "rows within it", y_ticks="percent")
