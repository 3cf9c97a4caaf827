"""The choice of the columns that are one-hot encoded, and of their levels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float64Array
from dbnpipe.errors import InputError, make_unknown_name_error
from dbnpipe.preprocessing.bins import Bins
from dbnpipe.preprocessing.levels import CategoryLevels, Levels, ValueLevels
from dbnpipe.settings import PreprocessSettings
from dbnpipe.settings.fields import VisibleUnitKinds
from dbnpipe.tables.schema import Schema, normalize_category, normalize_column_name
from dbnpipe.utils.blockwise import Rows, iterate_blocks, subsample_evenly, to_dense

# The most frequent categories become levels; after the first `UNCONDITIONAL_LEVELS`, only those
# with at least `MIN_ROWS_PER_LEVEL` rows. If the first ones cover few rows, the column is like an
# identifier, and none is unconditional.
MAX_LEVELS = 500
UNCONDITIONAL_LEVELS = 30
MIN_ROWS_PER_LEVEL = 10
MIN_UNCONDITIONAL_COVERAGE = 0.25

MIN_BINNING_ROWS = 10_000
MAX_BINNING_CELLS = 2**22


class LevelPlan(NamedTuple):
    """What a Boltzmann machine requires of the columns, beyond the encoding for a network.

    Attributes
    ----------
    kinds : sequence of str or None
        The result of `list_unit_kinds`. Empty means automatic for all columns.
    discretizes : bool
        Whether numeric columns of an automatic kind get bins.
    bin_count : int or None
    alphabet : sequence of str
        The declared states of categorical columns.
    """

    kinds: Sequence[str | None] = ()
    discretizes: bool = False
    bin_count: int | None = None
    alphabet: Sequence[str] = ()

    def get_kind(self, column: int) -> str | None:
        return self.kinds[column] if self.kinds else None

    def has_other_level(self, column: int) -> bool:
        kind = self.get_kind(column)
        return kind == "categorical" or (kind is None and (self.discretizes or bool(self.alphabet)))


def list_unit_kinds(
    visible: VisibleUnitKinds, column_count: int, schema: Schema | None
) -> list[str | None]:
    """Return the unit kind of each raw column, or None where it is automatic."""
    if isinstance(visible, str):
        return [None if visible == "auto" else visible] * column_count
    names = schema.names if schema else list(map(str, range(column_count)))
    column_by_name = {normalize_column_name(name): column for column, name in enumerate(names)}
    kinds: list[str | None] = [None] * column_count
    for name, kind in visible.items():
        column = column_by_name.get(normalize_column_name(str(name)))
        if column is None:
            raise make_unknown_name_error("column of visible", str(name), names)
        kinds[column] = kind
    return kinds


def prune_categories(X: Rows, schema: Schema, max_count: int | None) -> Schema:
    """Return `schema` with only the categories that become levels in the raw training rows `X`.

    A saved model then contains no text that it does not use, such as rare e-mail addresses.
    `max_count` limits the categories of each column; None keeps all that are frequent enough.
    """
    columns = list(schema.columns)
    for index, counts in _count_categories(X, schema).items():
        column = columns[index]
        codes = np.sort(_select_codes(column.categories, counts, max_count))
        columns[index] = replace(column, categories=[column.categories[code] for code in codes])
    label = replace(schema.label, categories=[]) if schema.label else None
    return msgspec.structs.replace(schema, columns=columns, label=label)


def declare_alphabet(schema: Schema, settings: PreprocessSettings) -> Schema:
    """Return `schema` with `settings.alphabet` as the categories of each categorical column."""
    states = settings.alphabet_states
    columns = [
        replace(column, categories=states, literal_tokens=sorted({*column.literal_tokens, *states}))
        if column.is_categorical
        else column
        for column in schema.columns
    ]
    return msgspec.structs.replace(schema, columns=columns)


def fit_levels(X: Rows, schema: Schema | None, plan: LevelPlan) -> list[Levels]:
    """Fit the levels of each one-hot encoded column to the raw training rows `X`."""
    levels: list[Levels] = []
    counts_by_column = _count_categories(X, schema) if schema else {}
    for column, counts in counts_by_column.items():
        assert schema
        codes = np.arange(len(counts) - 1)
        if not plan.alphabet:
            codes = _select_codes(schema.columns[column].categories, counts, MAX_LEVELS)
        frequencies = counts[codes + 1] / max(int(counts.sum()), 1)
        draws_other = False
        if plan.has_other_level(column):
            frequencies = _append_remainder(frequencies)
            draws_other = not plan.alphabet and bool(counts[codes + 1].sum() < counts.sum())
        levels.append(CategoryLevels(column, codes, frequencies, draws_other))

    numeric_columns = [column for column in range(X.shape[1]) if column not in counts_by_column]
    columns = [column for column in numeric_columns if plan.get_kind(column) == "categorical"]
    levels += _fit_value_levels(X, schema, columns, plan.alphabet)
    if plan.discretizes:
        columns = [column for column in numeric_columns if plan.get_kind(column) is None]
        levels += _fit_bins(X, columns, plan.bin_count)
    return sorted(levels, key=lambda item: item.column)


def _append_remainder(frequencies: Float64Array) -> Float64Array:
    return np.append(frequencies, max(1 - frequencies.sum(), 0))


def _count_categories(X: Rows, schema: Schema) -> dict[int, NDArray[np.int_]]:
    """Count the codes of every categorical column in one pass, starting with `UNSEEN_CODE`."""
    counts_by_column = {
        index: np.zeros(1 + len(column.categories), int)
        for index, column in enumerate(schema.columns)
        if column.is_categorical
    }
    for block in iterate_blocks(*X.shape) if counts_by_column else ():
        values = to_dense(X[block])
        for index, counts in counts_by_column.items():
            codes = values[:, index]
            counts += np.bincount(codes[codes == codes].astype(int) + 1, minlength=len(counts))
    return counts_by_column


def _select_codes(
    categories: Sequence[str], all_counts: NDArray[np.int_], max_count: int | None
) -> NDArray[np.intp]:
    """Return the codes that become levels, most frequent first."""
    counts = all_counts[1:]
    # Ties are broken by name, so that the result does not depend on the order of the rows.
    codes_by_name = np.argsort(np.array(list(map(normalize_category, categories)), object))
    codes = codes_by_name[np.argsort(-counts[codes_by_name], kind="stable")][:max_count]
    min_counts = np.full(len(codes), MIN_ROWS_PER_LEVEL)
    if counts[codes[:UNCONDITIONAL_LEVELS]].sum() >= MIN_UNCONDITIONAL_COVERAGE * all_counts.sum():
        min_counts[:UNCONDITIONAL_LEVELS] = 1
    return codes[counts[codes] >= min_counts]


def _fit_value_levels(
    X: Rows, schema: Schema | None, columns: list[int], alphabet: Sequence[str]
) -> list[Levels]:
    if not columns:
        return []
    if alphabet:
        try:
            values_by_column = dict.fromkeys(columns, np.unique(np.array(alphabet, float)))
        except ValueError:
            raise InputError(
                f"preprocess.alphabet must be numbers for a numeric column, got {alphabet}"
            ) from None
    else:
        values_by_column = _find_distinct_values(X, schema, columns)
    levels = [
        ValueLevels(column, values, np.zeros(len(values) + 1))
        for column, values in values_by_column.items()
    ]
    for block in iterate_blocks(*X.shape):
        rows = to_dense(X[block])
        for item in levels:
            indices = item.find_indices(_drop_nan(rows[:, item.column]))
            item.frequencies += np.bincount(indices, minlength=len(item.frequencies))
    for item in levels:
        item.frequencies = _append_remainder(item.frequencies[:-1] / max(item.frequencies.sum(), 1))
    return list(levels)


def _find_distinct_values(
    X: Rows, schema: Schema | None, columns: list[int]
) -> dict[int, Float64Array]:
    values_by_column = dict.fromkeys(columns, np.empty(0))
    for block in iterate_blocks(*X.shape):
        rows = to_dense(X[block])
        for column, values in values_by_column.items():
            values_by_column[column] = np.union1d(values, _drop_nan(rows[:, column]))
            if len(values_by_column[column]) > MAX_LEVELS:
                name = schema.names[column] if schema else column
                raise InputError(
                    f"column {name} has over {MAX_LEVELS} values, too many for categorical units"
                )
    return values_by_column


def _fit_bins(X: Rows, columns: list[int], bin_count: int | None) -> list[Levels]:
    """Discretize those of `columns` that have more than two values. The others are binary."""
    if not columns:
        return []
    sample_size = max(MIN_BINNING_ROWS, MAX_BINNING_CELLS // X.shape[1])
    sample = to_dense(subsample_evenly(X, sample_size)[:])
    levels: list[Levels] = []
    for column in columns:
        values = _drop_nan(sample[:, column])
        if len(np.unique(values)) > 2:
            levels.append(Bins.fit(column, values, bin_count))
    return levels


def _drop_nan(values: NDArray[np.generic]) -> Float64Array:
    numbers = values.astype(float)
    return numbers[~np.isnan(numbers)]
