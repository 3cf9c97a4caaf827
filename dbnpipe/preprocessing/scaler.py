"""The conversion between raw rows and scaled rows: the part of `Preprocessor` before whitening."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from dbnpipe.backend import CPU, Float32Array, Float64Array
from dbnpipe.preprocessing.column_encoder import ColumnEncoder
from dbnpipe.preprocessing.column_statistics import ColumnStatistics, scan_min_max_mean
from dbnpipe.preprocessing.conversion import to_finite_float32, to_float32
from dbnpipe.preprocessing.input_bounds import InputBounds
from dbnpipe.preprocessing.level_selection import LevelPlan
from dbnpipe.preprocessing.scaling import (
    choose_scaling,
    compute_offsets_and_divisors,
    fit_tail_compression,
    has_wide_common_scale,
)
from dbnpipe.preprocessing.tails import TailCompression
from dbnpipe.settings import PreprocessSettings
from dbnpipe.tables.schema import CATEGORICAL_KINDS, Schema
from dbnpipe.utils.blockwise import (
    VALUES_PER_BLOCK,
    MappedRows,
    Rows,
    iterate_blocks,
    subsample_evenly,
    to_dense,
)
lazy from dbnpipe.tables.codecs import decode_rows

MAX_BOUNDS_SAMPLE_ROWS = 2000
MAX_CLIPPED_FRACTION = 0.05  # of a column's values, for new training rows


@dataclass(eq=False)
class Scaler:
    """Bounding, tail compression, column encoding, scaling and thresholding, in that order.

    Attributes
    ----------
    column_count : int
        The number of raw columns.
    scaling : {"none", "range", "columns", "standard"}
        The resolved `scale` setting.
    min_value, max_value : float
        The range of the scaled training rows.
    offset, divisor : float or ndarray of shape (scaled_width,)
        Scaling computes ``(expanded - offset) / divisor``.
    column_encoder : ColumnEncoder or None
        None for the keys of ratings, and in a model that was saved in format 1.
    schema : Schema or None
        The names and types of the raw columns, if the data were a table.
    threshold : float or None
        Scaled values above it become 1, and the others 0.
    input_bounds : InputBounds or None
        None for images and for arrays of pixels.
    tails : TailCompression or None
    is_robust : bool
        Whether the setting `outliers` is "auto", which also applies to a regression's targets.
    """

    column_count: int
    scaling: str = "none"
    min_value: float = 0
    max_value: float = 1
    offset: Float64Array | float = 0.0
    divisor: Float64Array | float = 1.0
    column_encoder: ColumnEncoder | None = None
    schema: Schema | None = None
    threshold: float | None = None
    input_bounds: InputBounds | None = None
    tails: TailCompression | None = None
    is_robust: bool = False

    def _fit_scaling(
        self,
        X: Rows,
        settings: PreprocessSettings,
        plan: LevelPlan,
        *,
        is_image: bool,
        keep_unit_range: bool,
    ) -> None:
        self.is_robust = settings.outliers == "auto"
        may_skip = settings.scale == "none" or (keep_unit_range and settings.scale == "auto")
        may_skip &= not (plan.discretizes or "categorical" in plan.kinds)
        if not (may_skip and self._try_fit_unscaled(X, settings)):
            self._fit_to_statistics(X, settings, plan, is_image=is_image)
        elif self.schema and self.is_robust and not is_image:
            self.input_bounds = InputBounds.fit(ColumnStatistics(X), np.arange(self.column_count))
        if settings.threshold is not None:
            self.threshold = settings.threshold
            self.min_value = 0
            self.max_value = 1

    def _try_fit_unscaled(self, X: Rows, settings: PreprocessSettings) -> bool:
        """Fit in one fast pass if `X` needs no encoding or scaling, and return whether it did."""
        summary = None if self._has_column_kind(CATEGORICAL_KINDS) else scan_min_max_mean(X)
        if summary is None:
            return False
        if settings.scale == "auto" and (summary.minimum < 0 or summary.maximum > 1):
            return False
        self.min_value = summary.minimum
        self.max_value = summary.maximum
        self.column_encoder = ColumnEncoder.create_numeric(summary.means)
        return True

    def _fit_to_statistics(
        self, X: Rows, settings: PreprocessSettings, plan: LevelPlan, *, is_image: bool
    ) -> None:
        statistics = ColumnStatistics(X)
        self.column_encoder = ColumnEncoder.fit(X, statistics, self.schema, plan)
        columns = self.column_encoder.numeric_columns
        if self.is_robust and not is_image:
            if self.schema or not has_wide_common_scale(statistics, columns):
                self.input_bounds = InputBounds.fit(statistics, columns)
            if settings.scale == "auto" and settings.threshold is None:
                self.tails = fit_tail_compression(statistics, columns)
        if self.tails:
            statistics = ColumnStatistics(MappedRows(X, self.limit_values, self.column_count))
            self.column_encoder.means = statistics.means
        if settings.scale != "auto":
            self.scaling = settings.scale
        elif settings.threshold is not None:
            self.scaling = "range"
        elif plan.discretizes:  # the remaining numeric columns are mostly two-valued
            self.scaling = "columns"
        else:
            self.scaling = choose_scaling(statistics, columns, is_image=is_image)

        binary_count = self.scaled_width - len(columns)  # one-hots and indicators are not scaled
        extremes = np.vstack([statistics.minimums, statistics.maximums])[:, columns]
        if self.scaling != "none":
            offsets, divisors = compute_offsets_and_divisors(self.scaling, statistics, columns)
            self.offset = np.pad(offsets, (0, binary_count))
            self.divisor = np.pad(divisors, (0, binary_count), constant_values=1)
            extremes = (extremes - offsets) / divisors
        extremes = np.append(extremes, [0, 1] if binary_count else [])
        self.min_value, self.max_value = CPU.compute_value_range(to_float32(extremes[None]))

    def _has_column_kind(self, kinds: tuple[str, ...]) -> bool:
        return self.schema is not None and any(item.kind in kinds for item in self.schema.columns)

    @cached_property
    def without_bounds(self) -> Self:
        """The same transformation for unbounded inputs, as a probability density needs."""
        return replace(self, input_bounds=None)

    @property
    def adds_columns(self) -> bool:
        """Whether scaled rows have one-hot or indicator columns."""
        return self.column_encoder is not None and self.column_encoder.adds_columns

    @property
    def is_discretized(self) -> bool:
        """Whether the setting `bins` applied."""
        return self.column_encoder is not None and self.column_encoder.is_discretized

    @property
    def scaled_width(self) -> int:
        """The column count of scaled rows."""
        return self.column_encoder.width if self.column_encoder else self.column_count

    def scale_rows(self, block: Rows) -> Float32Array:
        """Convert a block of raw rows to scaled rows, imputing missing values."""
        scaled = self._try_scale_without_encoding(block)
        return self._encode_and_scale(self.limit_values(block)) if scaled is None else scaled

    def _try_scale_without_encoding(self, block: Rows) -> Float32Array | None:
        """The fast path. Return None if `block` needs new columns or has non-finite values."""
        if self.adds_columns:
            return None
        if isinstance(block, np.ndarray) or not self._preserves_zeros:
            scaled = to_float32(self._scale_and_threshold(self.limit_values(block)))
        else:
            csr_arrays = (self._scale_stored_values(block), block.indices, block.indptr)
            scaled = scipy.sparse.csr_array(csr_arrays, block.shape).toarray()
        minimum, _ = CPU.compute_value_range(scaled)
        return None if math.isnan(minimum) else scaled

    def _encode_and_scale(self, values: NDArray[Any]) -> Float32Array:
        """Scale the result of `limit_values`."""
        encoder = self.column_encoder
        numbers = encoder.impute_numeric(values) if encoder else values
        numbers = to_finite_float32(self._scale_and_threshold(numbers))
        if not (encoder and encoder.adds_columns):
            return numbers
        scaled = np.zeros((len(values), encoder.width), np.float32)
        scaled[:, : numbers.shape[1]] = numbers
        encoder.write_binary_columns(values, scaled)
        if self.threshold is not None:
            binary_columns = scaled[:, numbers.shape[1] :]
            binary_columns[:] = binary_columns > self.threshold
        return scaled

    def limit_values(self, block: Rows) -> NDArray[Any]:
        """Apply `input_bounds` and `tails` to raw rows."""
        values = to_dense(block)
        if self.input_bounds:
            values = self.input_bounds.clip_rows(values)
        return self.tails.compress_values(values) if self.tails else values

    def _scale_and_threshold(self, values: NDArray[Any]) -> NDArray[Any]:
        """Scale the numeric columns `values`, which are the first ones of expanded rows."""
        if self.scaling != "none":
            column_count = values.shape[1]
            values = np.subtract(values, np.ravel(self.offset)[:column_count], dtype=float)
            values /= np.ravel(self.divisor)[:column_count]
        if self.threshold is not None:
            return np.where(np.isfinite(values), values > self.threshold, values)
        return values

    @property
    def _preserves_zeros(self) -> bool:
        if self.adds_columns or self.tails or np.any(self.offset) or self.threshold is not None:
            return False
        return not self.input_bounds or self.input_bounds.preserves_zeros

    def _scale_stored_values(self, csr_block: Rows) -> Float32Array:
        values = csr_block.data
        if self.input_bounds:
            values = self.input_bounds.clip_stored_values(values, csr_block.indices)
        if self.scaling == "none":
            return to_float32(values)
        divisors = np.broadcast_to(self.divisor, self.column_count)
        return to_float32(values / divisors[csr_block.indices])

    def unscale_rows(self, scaled: Float32Array) -> NDArray[Any]:
        """Convert scaled rows to the original values, with categories by name."""
        return self.decode_rows(self.unscale_to_codes(scaled))

    def unscale_to_codes(
        self, scaled: Float32Array, uniforms: Float32Array | None = None
    ) -> NDArray[Any]:
        """Convert scaled rows to raw rows. See `ColumnEncoder.inverse_transform`."""
        values = scaled if self.scaling == "none" else scaled * self.divisor + self.offset
        if self.column_encoder and self.adds_columns:
            values = self.column_encoder.inverse_transform(values, uniforms)
        return self.tails.expand_values(values) if self.tails else values

    def decode_rows(self, values: NDArray[Any]) -> NDArray[Any]:
        """Replace the category codes in raw rows by their names."""
        return decode_rows(values, self.schema) if self.schema else values

    def compute_squared_excess(self, rows: Rows) -> Float64Array:
        """Return each raw row's squared distance from `input_bounds`, in scaled units."""
        squared_distances = np.zeros(rows.shape[0])
        if not self.input_bounds:
            return squared_distances
        for block in iterate_blocks(rows.shape[0], max(self.column_count, self.scaled_width)):
            values = to_dense(rows[block])
            indices = np.flatnonzero(self.input_bounds.find_exceeded(values).any(axis=1))
            if len(indices):
                unbounded = self.without_bounds.scale_rows(values[indices]).astype(float)
                differences = unbounded - self.scale_rows(values[indices])
                squared_distances[block.start + indices] = np.square(differences).sum(axis=1)
        return squared_distances

    def find_clipped_columns(self, rows: Rows) -> list[str | int]:
        """Return the names of the columns whose variation in raw `rows` the bounds would hide."""
        if not self.input_bounds:
            return []
        sample_size = min(MAX_BOUNDS_SAMPLE_ROWS, VALUES_PER_BLOCK // self.column_count + 1)
        values = to_dense(subsample_evenly(rows, sample_size)[:])
        is_clipped = self.input_bounds.find_exceeded(values).mean(axis=0) > MAX_CLIPPED_FRACTION
        is_clipped &= np.fmin.reduce(values) < np.fmax.reduce(values)
        return list(map(self.get_column_name, np.flatnonzero(is_clipped).tolist()))

    def get_column_name(self, index: int) -> str | int:
        """Return the name of a raw column for a message, or else its index."""
        return self.schema.columns[index].name if self.schema else index

    def compute_squared_errors(
        self, block: Rows, scaled: Float32Array, reconstruction: Float32Array
    ) -> Float32Array:
        """Return ``(reconstruction - scaled) ** 2``, with 0 for imputed values and indicators.

        `block` holds the raw rows of `scaled`, which show the missing values.
        """
        errors = np.square(reconstruction - scaled)
        if self.column_encoder:
            values = to_dense(block)
            if np.isnan(values).any():
                errors[self.column_encoder.get_imputed_mask(values)] = 0
            errors[:, self.column_encoder.first_indicator :] = 0
        return errors
