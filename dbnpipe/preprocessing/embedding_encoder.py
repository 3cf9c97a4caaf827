"""The conversion of a table's raw rows to the inputs of an `Embedding` layer.

Each *feature* is a column or a calendar field of a date column, and has one group of inputs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import EmbeddingKind, Float32Array, Float64Array, IndexArray
from dbnpipe.preprocessing.calendar_fields import CALENDAR_SIZES, compute_calendar_field
from dbnpipe.preprocessing.conversion import to_finite_float32
from dbnpipe.preprocessing.scaler import Scaler
from dbnpipe.serialization.registry import serializable
from dbnpipe.utils.blockwise import Rows, subsample_evenly, to_dense

MAX_SAMPLE_CELLS = 4_000_000
MAX_SAMPLE_ROWS = 100_000
MAX_INTERVAL_COUNT = 64
MAX_BREAKPOINT_COUNT = 128
SOFT_CLIP_LIMIT = 3  # in standard deviations; saved models depend on it
TRIMMED_FRACTION = 0.002  # of each tail, for the standard deviation
# A value's position in [0, 1] mixes its rank among the rows, its rank among the distinct values,
# and its magnitude. Dense regions, point masses and gaps then all get some of the knots.
POSITION_WEIGHTS = (0.5, 0.25, 0.25)

RESERVED_CODE_COUNT = 2  # code 0 is a missing category, and code 1 a rare or unseen one

type InputSpec = tuple[EmbeddingKind, int]  # with the number of table rows


@serializable(
    "NumberFeature",
    ["column", "median", "scale", "breakpoints", "positions", "knot_count", "has_indicator"],
)
@dataclass(eq=False)
class NumberFeature:
    """A number, as a linear input, a piecewise-linear input, and a missing-value indicator.

    Attributes
    ----------
    column : int
    median, scale : float
        The linear input is ``(value - median) / scale``, softly clipped. A missing value is
        replaced by `median`. A `scale` of 0 omits this input, for a column with one value.
    breakpoints, positions : ndarray of shape (breakpoint_count,)
        The increasing map from a value to the input of the spline.
    knot_count : int
        Of the spline. 0 if there is none, because the column has at most two values.
    has_indicator : bool
        Whether the training rows had missing values.
    """

    column: int
    median: float
    scale: float
    breakpoints: Float64Array
    positions: Float64Array
    knot_count: int
    has_indicator: bool

    @classmethod
    def fit(cls, column: int, values: Float64Array) -> Self:
        """Fit to a sample of the column, of which at least one value is not NaN."""
        observed = values[~np.isnan(values)]
        distinct, counts = np.unique(observed, return_counts=True)
        median = float(np.median(observed))
        trimmed = observed.clip(*np.quantile(observed, [TRIMMED_FRACTION, 1 - TRIMMED_FRACTION]))
        scale = float((trimmed if np.ptp(trimmed) else observed).std())
        has_indicator = len(observed) < len(values)
        if len(distinct) <= 2:
            scale = scale if len(distinct) == 2 else 0.0
            return cls(column, median, scale, np.empty(0), np.empty(0), 0, has_indicator)

        coordinates = np.vstack(
            [
                counts.cumsum() - counts / 2,
                np.arange(len(distinct)),
                clip_softly((distinct - median) / scale),
            ]
        )
        coordinates -= coordinates[:, :1]
        positions = POSITION_WEIGHTS @ (coordinates / coordinates[:, -1:])
        upper_indices = positions[:-1].searchsorted(np.linspace(0, 1, MAX_BREAKPOINT_COUNT // 2))
        indices = np.union1d(upper_indices, (upper_indices - 1).clip(min=0))
        interval_count = min(2 ** (math.ceil(math.log2(len(distinct))) + 1), MAX_INTERVAL_COUNT)
        return cls(
            column,
            median,
            scale,
            distinct[indices],
            positions[indices],
            interval_count + 1,
            has_indicator,
        )

    def iterate_input_specs(self) -> Iterator[InputSpec]:
        if self.scale:
            yield EmbeddingKind.LINEAR, 1
        if self.knot_count:
            yield EmbeddingKind.SPLINE, self.knot_count
        if self.has_indicator:
            yield EmbeddingKind.LINEAR, 1

    def iterate_inputs(self, _raw: NDArray[Any], limited: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """Yield the columns of `iterate_input_specs`, given the result of `Scaler.limit_values`."""
        is_missing = np.isnan(limited[:, self.column])
        values = np.where(is_missing, self.median, limited[:, self.column])
        if self.scale:
            yield clip_softly((values - self.median) / self.scale)
        if self.knot_count:
            yield np.interp(values, self.breakpoints, self.positions)
        if self.has_indicator:
            yield is_missing


@serializable("CategoryFeature", ["column", "field", "code_count"])
@dataclass(eq=False)
class CategoryFeature:
    """A category or a calendar field, as one lookup input.

    Attributes
    ----------
    column : int
    field : {"category", "hour", "weekday", "month"}
    code_count : int
    """

    column: int
    field: str
    code_count: int

    def iterate_input_specs(self) -> Iterator[InputSpec]:
        yield EmbeddingKind.LOOKUP, self.code_count

    def iterate_inputs(self, raw: NDArray[Any], _limited: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """Yield the codes. A date is not bounded first, as its calendar fields have no trend."""
        values = raw[:, self.column]
        if self.field == "category":
            yield np.nan_to_num(values + RESERVED_CODE_COUNT, nan=0)
        else:
            yield np.where(np.isnan(values), -1, compute_calendar_field(values, self.field))


@serializable("EmbeddingEncoder", ["features"])
@dataclass(eq=False)
class EmbeddingEncoder:
    """Maps raw rows to the inputs of all features. Create it with `fit`."""

    features: list[NumberFeature | CategoryFeature]

    @classmethod
    def fit(cls, scaler: Scaler, X: Rows) -> Self:
        """Fit to the raw training rows `X`. A feature that is constant in them is omitted."""
        sample_size = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS // X.shape[1] + 1)
        raw = to_dense(subsample_evenly(X, sample_size)[:])
        limited = scaler.limit_values(raw).astype(float)
        features: list[NumberFeature | CategoryFeature] = []
        for index in range(X.shape[1]):
            column = scaler.schema.columns[index] if scaler.schema else None
            if column and column.is_categorical:
                code_count = RESERVED_CODE_COUNT + len(column.categories)
                features.append(CategoryFeature(index, "category", code_count))
            elif not np.isnan(limited[:, index]).all():
                features.append(NumberFeature.fit(index, limited[:, index]))
            if column and column.kind == "date":
                features += [CategoryFeature(index, *item) for item in CALENDAR_SIZES.items()]
        return cls(
            [item for item in features if any(map(np.ptp, item.iterate_inputs(raw, limited)))]
        )

    @property
    def width(self) -> int:
        """The number of inputs."""
        return len(self.create_layout_inputs())

    def create_layout_inputs(self) -> IndexArray:
        """Return `EmbeddingLayout.inputs`, with one group per feature."""
        inputs = []
        first_row = 0
        for group, feature in enumerate(self.features):
            for kind, row_count in feature.iterate_input_specs():
                inputs.append((kind, group, first_row, row_count))
                first_row += row_count
        return np.array(inputs, np.intp)

    def transform(self, scaler: Scaler, block: Rows) -> Float32Array:
        """Convert raw rows to inputs, of shape (row_count, width)."""
        raw = np.asfortranarray(to_dense(block))
        limited = scaler.limit_values(raw)
        to_finite_float32(np.where(np.isnan(limited), 0, limited))  # reports an infinite value
        columns = [
            item for feature in self.features for item in feature.iterate_inputs(raw, limited)
        ]
        return np.ascontiguousarray(np.array(columns, np.float32).T)


def clip_softly(values: Float64Array) -> Float64Array:
    """Apply the smooth clipping of Holzmüller, Grinsztajn and Steinwart (2024)."""
    return values / np.sqrt(1 + np.square(values / SOFT_CLIP_LIMIT))
