"""The priors of a Boltzmann machine on one-hot columns: pseudocounts, and smooth weights."""

import numpy as np
lazy from scipy.stats import rankdata

from dbnpipe.backend import Float32Array, Float64Array
from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.smoothing import WeightSmoother
from dbnpipe.preprocessing.bins import Bins
from dbnpipe.preprocessing.preprocessor import PreprocessedData
from dbnpipe.preprocessing.visible_encoder import VisibleEncoder
from dbnpipe.utils.blockwise import subsample_evenly, to_dense

MAX_CORRELATION_ROWS = 2000
MIN_UNEXPLAINED_VARIANCE = 0.05


class ColumnSmoother(WeightSmoother):
    """A prior that is weaker for a column that the others predict, as that needs large weights.

    `unexplained_variances` has one fraction for each of `binned_units`.
    """

    def __init__(
        self,
        binned_units: list[slice],
        unexplained_variances: Float64Array,
        row_count: float,
        strength: float,
    ) -> None:
        super().__init__([], row_count, strength)
        self.column_smoothers = []
        for units, fraction in zip(binned_units, unexplained_variances.tolist(), strict=True):
            bins = slice(0, units.stop - units.start)
            smoother = WeightSmoother([bins], row_count, strength * fraction)
            smoother.decay *= fraction
            self.column_smoothers.append((units, smoother))

    def smooth_weights(self, weights: Float32Array, rate: float) -> Float32Array:
        smoothed = super().smooth_weights(weights, rate)
        for units, smoother in self.column_smoothers:
            smoothed[units] = smoother.smooth_weights(weights[units], rate)
        return smoothed


def compute_pseudocount_shift(
    visible_encoder: VisibleEncoder, machine: Machine, data: PreprocessedData, pseudocount: float
) -> Float32Array | None:
    """Return what `pseudocount` more rows per level add to the visible means, as one row.

    None if the columns are encoded as for a network, without bins or other levels.
    """
    encoder = data.preprocessor.column_encoder
    sources = visible_encoder.source_columns
    if not (encoder and encoder.needs_uniforms and pseudocount) or sources is None:
        return None
    assert machine.visible_means is not None
    row_count = _count_effective_rows(data)
    shift = np.zeros((1, len(machine.layers[0])), np.float32)
    for levels, columns in zip(encoder.levels, encoder.level_slices, strict=True):
        units = np.flatnonzero((columns.start <= sources) & (sources < columns.stop))
        means = machine.visible_means[units]
        added_count = pseudocount * len(levels.frequencies)
        shift[0, units] = (means.mean() - means) * added_count / (row_count + added_count)
    return shift


def create_weight_smoother(
    visible_encoder: VisibleEncoder, data: PreprocessedData, strength: float
) -> WeightSmoother | None:
    """Return the smoother of the first weights, or None if no column is discretized."""
    encoder = data.preprocessor.column_encoder
    sources = visible_encoder.source_columns
    if not (encoder and encoder.is_discretized and strength) or sources is None:
        return None
    binned_units = []
    for levels, columns in zip(encoder.levels, encoder.level_slices, strict=True):
        if isinstance(levels, Bins):
            start = int(np.flatnonzero(sources == columns.start)[0])
            binned_units.append(slice(start, start + len(levels.frequencies)))
    binned_columns = [levels.column for levels in encoder.levels if isinstance(levels, Bins)]
    sample = subsample_evenly(data.without_zero_weights.raw_rows, MAX_CORRELATION_ROWS)
    variances = _estimate_unexplained_variances(to_dense(sample[:])[:, binned_columns])
    return ColumnSmoother(binned_units, variances, _count_effective_rows(data), strength)


def _estimate_unexplained_variances(values: Float64Array) -> Float64Array:
    """Return 1 - adjusted R^2 of the regression of each column's ranks on those of the others."""
    row_count, column_count = values.shape
    if column_count < 2 or row_count < 4 * column_count:
        return np.ones(column_count)
    ranks = rankdata(values, axis=0, nan_policy="omit")
    ranks = np.nan_to_num(ranks - (np.isfinite(ranks).sum(axis=0) + 1) / 2)
    ranks /= np.linalg.norm(ranks, axis=0).clip(min=1e-9)
    precisions = np.diag(np.linalg.inv(ranks.T @ ranks + 1e-6 * np.eye(column_count)))
    variances = (row_count - 1) / (row_count - column_count) / precisions
    return np.where(ranks.any(axis=0), variances.clip(MIN_UNEXPLAINED_VARIANCE, 1), 1)


def _count_effective_rows(data: PreprocessedData) -> float:
    weights = data.sample_weight
    return data.rows.shape[0] if weights is None else weights.sum() / weights.max()
