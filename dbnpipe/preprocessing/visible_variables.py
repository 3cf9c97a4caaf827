"""The choice of visible units, and of their scaling, for each column of the data."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from dbnpipe.backend import BoolArray, Float64Array
from dbnpipe.boltzmann.units import UNIT_TYPES
from dbnpipe.errors import InputError
from dbnpipe.preprocessing.column_statistics import ColumnStatistics
from dbnpipe.preprocessing.level_selection import list_unit_kinds
from dbnpipe.preprocessing.preprocessor import PreprocessedData
from dbnpipe.settings.fields import VisibleUnitKinds
from dbnpipe.utils.blockwise import MappedRows, Rows, subsample_evenly

TWO_VALUED_SAMPLE_SIZE = 2000


class VisibleVariable(NamedTuple):
    """The visible units of one raw column. `VisibleEncoder` documents the other fields."""

    kind: str
    source_columns: list[int]
    offset: float = 0
    scale: float = 1
    is_fractional: bool = False


def choose_visible_variables(
    data: PreprocessedData, visible: VisibleUnitKinds, *, has_fixed_variance: bool
) -> list[VisibleVariable]:
    """Return one variable for each raw column that needs any units.

    Parameters
    ----------
    data : PreprocessedData
        Training rows that are not whitened.
    visible : str or dict
        The `visible` setting.
    has_fixed_variance : bool
        If False, the columns of Gaussian units are standardized.
    """
    preprocessor = data.preprocessor
    encoder = preprocessor.column_encoder
    assert encoder  # only a loaded model lacks one
    rows = MappedRows(data.rows, preprocessor.restore_nan, preprocessor.width)
    analysis = _ColumnAnalysis(rows, in_unit_range=preprocessor.in_unit_range)
    requested_kinds = list_unit_kinds(visible, preprocessor.column_count, preprocessor.schema)

    # `column` indexes the raw columns, and `index` the preprocessed ones.
    variables = []
    for index, column in enumerate(encoder.numeric_columns.tolist()):
        kind = requested_kinds[column] or analysis.choose_kind(index)
        if kind == "categorical":
            raise InputError(
                f"column {preprocessor.get_column_name(column)} cannot have categorical units, "
                "because the preprocessing of start treats it as a number"
            )
        variables.append(analysis.create_variable(index, kind, has_fixed_variance))

    for levels, columns in zip(encoder.levels, encoder.level_slices, strict=True):
        kind = requested_kinds[levels.column] or "categorical"
        one_hot_indices = list(range(columns.start, columns.stop))
        if kind == "spin":
            variables.append(VisibleVariable(kind, one_hot_indices, offset=0.5, scale=0.5))
        else:
            variables.append(VisibleVariable(kind, one_hot_indices))
    if encoder.is_discretized:
        indicators = range(encoder.first_indicator, encoder.width)
        variables += [VisibleVariable("bernoulli", [index]) for index in indicators]
    return [variable for variable in variables if variable.source_columns]


class _ColumnAnalysis:
    """The statistics of preprocessed columns that determine the unit of each."""

    def __init__(self, rows: Rows, *, in_unit_range: bool) -> None:
        self.rows = rows
        self.in_unit_range = in_unit_range

    @cached_property
    def statistics(self) -> ColumnStatistics:
        return ColumnStatistics(self.rows)

    @cached_property
    def is_two_valued(self) -> BoolArray:
        sample = subsample_evenly(self.rows, TWO_VALUED_SAMPLE_SIZE)[:]
        is_interior = (self.statistics.minimums < sample) & (sample < self.statistics.maximums)
        return ~is_interior.any(axis=0)

    @cached_property
    def scales(self) -> Float64Array:
        """The standard deviations, with a floor that avoids amplifying nearly constant pixels."""
        stds = self.statistics.stds
        if self.in_unit_range:
            stds = np.maximum(stds, stds.mean())
        return np.where(stds > 0, stds, 1)

    def choose_kind(self, index: int) -> str:
        """Resolve ``visible="auto"`` for a numeric column."""
        return "bernoulli" if self.in_unit_range or self.is_two_valued[index] else "gaussian"

    def create_variable(self, index: int, kind: str, has_fixed_variance: bool) -> VisibleVariable:
        """Map a numeric column to the domain of one unit of `kind`."""
        minimum = self.statistics.minimums[index]
        maximum = self.statistics.maximums[index]
        lower_bound = 0 if self.in_unit_range else minimum
        upper_bound = 1 if self.in_unit_range else maximum
        binary_values = UNIT_TYPES[kind].binary_values
        if binary_values:
            off_state, on_state = binary_values
            scale = (upper_bound - lower_bound or 1) / (on_state - off_state)
            offset = lower_bound - off_state * scale
            is_binary = self.is_two_valued[index] and {minimum, maximum} <= {
                lower_bound,
                upper_bound,
            }
            return VisibleVariable(kind, [index], offset, scale, is_fractional=not is_binary)
        if kind == "rectified":
            return VisibleVariable(kind, [index], min(lower_bound, 0), self.scales[index])
        if has_fixed_variance:
            return VisibleVariable(kind, [index])
        return VisibleVariable(kind, [index], self.statistics.means[index], self.scales[index])
