"""The mapping between preprocessed rows and the states of a Boltzmann machine's visible layer."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dbnpipe.backend import BoolArray, Float32Array, IndexArray
from dbnpipe.boltzmann.units import UNIT_TYPES, Categorical, Mixed, Units, create_units
from dbnpipe.boltzmann.units.replicated_softmax import check_counts
from dbnpipe.errors import InputError
from dbnpipe.preprocessing.constraints import Constraint
from dbnpipe.preprocessing.labels import NO_CLASS
from dbnpipe.preprocessing.preprocessor import PreprocessedData, Preprocessor
from dbnpipe.preprocessing.visible_variables import VisibleVariable, choose_visible_variables
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import BoltzmannSettings
from dbnpipe.utils.blockwise import (
    MappedRows,
    Rows,
    iterate_blocks,
    materialize_rows,
    subsample_evenly,
)

FRACTIONAL_SAMPLE_SIZE = 100


@serializable(
    "VisibleEncoder",
    [
        "width",
        "source_columns",
        "offset",
        "scale",
        "category_values",
        "is_fractional",
        "class_count",
        "constraints",
    ],
)
@dataclass(eq=False)
class VisibleEncoder:
    """Maps preprocessed rows to visible states: feature units grouped by kind, then class units.

    Attributes
    ----------
    width : int
        The column count of preprocessed rows.
    source_columns : ndarray of shape (unit_count,) or None
        The column that each feature unit reads. None means one unit per column, in order.
    offset, scale : float or ndarray of shape (unit_count,)
        A unit's state is ``(value - offset) / scale``.
    category_values : ndarray of shape (unit_count,) or None
        Where this is not NaN, the state is ``value == category_value`` instead. Only a model
        that was saved in format 7 or earlier has it.
    is_fractional : bool or ndarray of shape (unit_count,)
        Whether a binary unit has training values between its two states.
    class_count : int
        The number of one-hot class units.
    constraints : list of Constraint
        What the raw rows of the latest fit satisfy, and decoded samples therefore must.
    """

    width: int
    source_columns: IndexArray | None = None
    offset: Float32Array | float = 0
    scale: Float32Array | float = 1
    category_values: Float32Array | None = None
    is_fractional: BoolArray | bool = False
    class_count: int = 0
    constraints: list[Constraint] = field(default_factory=list)

    @property
    def unit_count(self) -> int:
        """The number of feature units, which excludes the class units."""
        return self.width if self.source_columns is None else len(self.source_columns)

    @property
    def is_identity(self) -> bool:
        """Whether preprocessed rows are visible states already."""
        return self.source_columns is None and not self.class_count

    def encode(
        self, units: Units, rows: Float32Array, class_indices: IndexArray | None = None
    ) -> Float32Array:
        """Convert preprocessed rows to states of the visible layer `units`.

        Parameters
        ----------
        units : Units
        rows : ndarray of shape (row_count, width)
        class_indices : ndarray of shape (row_count,), optional
            -1 marks an unlabeled row. By default, all rows are unlabeled.

        Returns
        -------
        states : ndarray of shape (row_count, len(units))
            NaN for a missing value, a category that has no unit, and an unknown class.
        """
        if self.is_identity:
            return rows
        values = rows
        columns = self.source_columns
        if columns is not None and not np.array_equal(columns, np.arange(self.width)):
            values = rows.take(columns, axis=1)

        states = np.empty((len(rows), len(units)), np.float32)
        features = states[:, : self.unit_count]
        np.subtract(values, self.offset, out=features)
        features /= self.scale
        if self.category_values is not None:
            one_hot = values == self.category_values
            features[:] = np.where(np.isnan(self.category_values), features, one_hot)
        if class_indices is None:
            class_indices = np.full(len(rows), NO_CLASS)
        states[:, self.unit_count :] = class_indices[:, None] == np.arange(self.class_count)

        for unit_slice, segment in units.iterate_segments():
            if isinstance(segment, Categorical):
                _mark_empty_groups_missing(segment, states[:, unit_slice])
        return states

    def encode_all(
        self,
        units: Units,
        data: PreprocessedData,
        class_indices: IndexArray | None = None,
        *,
        scratch_directory: Path | None = None,
    ) -> Rows:
        """Apply `encode` to all of `data` for training, with NaN in place of imputed values.

        A result that is too large for memory is stored in `scratch_directory`.
        """
        if self.is_identity:
            return data.rows

        def encode_block(index_column: IndexArray) -> Float32Array:
            indices = index_column[:, 0]
            rows = data.preprocessor.restore_nan(data.rows[indices])
            block_classes = None if class_indices is None else class_indices[indices]
            return self.encode(units, rows, block_classes)

        # Mapping over indices keeps each block of rows aligned with its class indices.
        index_column = np.arange(data.rows.shape[0])[:, None]
        if isinstance(data.rows, MappedRows):  # sparse data are never densified as a whole
            return MappedRows(index_column, encode_block, len(units))
        return materialize_rows(
            index_column,
            len(units),
            encode_block,
            max_width=self.width,
            scratch_directory=scratch_directory,
        )

    def decode(self, states: Float32Array) -> Float32Array:
        """Convert visible states to preprocessed rows. A one-hot group is decoded by its argmax."""
        features = states[:, : self.unit_count]
        if self.source_columns is None:
            return features
        rows = np.zeros((len(features), self.width), np.float32)
        rows[:, self.source_columns] = features * self.scale + self.offset
        if self.category_values is not None:
            for column in np.unique(self.source_columns[~np.isnan(self.category_values)]):
                in_group = self.source_columns == column
                best_indices = features[:, in_group].argmax(axis=1)
                rows[:, column] = self.category_values[in_group][best_indices]
        return rows

    def add_class_units(self, units: Units, class_count: int) -> Units:
        """Set `self.class_count`, and return `units` followed by a one-hot group of classes."""
        self.class_count = class_count
        segments = [segment for _, segment in units.iterate_segments()]
        if class_count:
            segments.append(create_units("categorical", [class_count]))
        return Mixed.from_segments(segments)


def _mark_empty_groups_missing(units: Categorical, states: Float32Array) -> None:
    """Overwrite each all-zero one-hot group of `states` with NaN."""
    if states.sum(dtype=float) == len(states) * len(units.variable_ends):
        return
    group_starts = units.variable_ends - units.group_sizes
    is_empty = np.add.reduceat(states, group_starts, axis=1) == 0
    states[is_empty.repeat(units.group_sizes, axis=1)] = np.nan


def fit_visible_encoder(
    data: PreprocessedData, settings: BoltzmannSettings, *, as_images: bool
) -> tuple[VisibleEncoder, Units]:
    """Choose the visible layer for `data`, and return its encoder and its zero-bias units.

    Parameters
    ----------
    data : PreprocessedData
        The training rows. If they have `source_units`, the layer is a copy of those, bias included.
    settings : BoltzmannSettings
        Only `visible` and `variance` are read.
    as_images : bool
        If True, all units have one kind, so that grouping by kind cannot reorder the pixels.
    """
    preprocessor = data.preprocessor
    width = preprocessor.width
    visible = settings.visible
    if as_images and visible == "auto":
        visible = "bernoulli" if preprocessor.in_unit_range else "gaussian"
    if as_images and (
        isinstance(visible, dict) or visible in ("categorical", "replicated_softmax")
    ):
        raise InputError(
            f"visible={visible!r} cannot be used with tiles or filters, which require one unit "
            "per pixel, all of one kind"
        )
    if data.source_units is not None:
        return VisibleEncoder(width), deepcopy(data.source_units)

    if preprocessor.whitener:
        if visible not in ("auto", "gaussian"):
            raise InputError(
                f"visible is {visible!r}, but principal components need Gaussian visible units; "
                "set preprocess.whiten=none and leave preprocess.n_components unset"
            )
        return VisibleEncoder(width), create_units("gaussian", [width])
    if visible == "replicated_softmax":
        _check_counts(data)
        return VisibleEncoder(width), create_units(visible, [width])
    if visible == "bernoulli":
        check_probabilities(preprocessor.min_value, preprocessor.max_value)

    has_fixed_variance = settings.variance == "fixed"
    if not preprocessor.adds_columns:  # these common cases need no pass over the data
        if visible == "gaussian" and has_fixed_variance:
            return VisibleEncoder(width), create_units("gaussian", [width])
        if visible in ("auto", "bernoulli") and preprocessor.in_unit_range:
            sample = subsample_evenly(data.rows, FRACTIONAL_SAMPLE_SIZE)[:]
            encoder = VisibleEncoder(width, is_fractional=bool((sample * (1 - sample)).any()))
            return encoder, create_units("bernoulli", [width])

    variables = choose_visible_variables(data, visible, has_fixed_variance=has_fixed_variance)
    if not variables:
        raise InputError("no column has values to learn from")
    kinds = list(UNIT_TYPES)
    variables.sort(key=lambda variable: kinds.index(variable.kind))
    return _create_encoder(variables, preprocessor), _create_visible_units(variables)


def _create_encoder(
    variables: Sequence[VisibleVariable], preprocessor: Preprocessor
) -> VisibleEncoder:
    """Concatenate the per-variable parameters into per-unit arrays."""
    width = preprocessor.width
    sizes = [len(variable.source_columns) for variable in variables]
    columns = np.array([column for variable in variables for column in variable.source_columns])
    offsets = np.repeat([variable.offset for variable in variables], sizes)
    scales = np.repeat([variable.scale for variable in variables], sizes)
    is_fractional = np.repeat([variable.is_fractional for variable in variables], sizes)

    is_identity = (
        not preprocessor.adds_columns
        and len({variable.kind for variable in variables}) == 1
        and np.array_equal(columns, np.arange(width))
        and not offsets.any()
        and (scales == 1).all()
    )
    if is_identity:
        return VisibleEncoder(width, is_fractional=is_fractional)
    return VisibleEncoder(
        width,
        source_columns=columns,
        offset=offsets.astype(np.float32),
        scale=scales.astype(np.float32),
        is_fractional=is_fractional,
    )


def _create_visible_units(variables: Sequence[VisibleVariable]) -> Units:
    """Create one segment for each kind, from `variables` that are sorted by kind."""
    sizes_by_kind: dict[str, list[int]] = {}
    for variable in variables:
        sizes_by_kind.setdefault(variable.kind, []).append(len(variable.source_columns))
    return Mixed.from_segments([create_units(kind, sizes) for kind, sizes in sizes_by_kind.items()])


def _check_counts(data: PreprocessedData) -> None:
    if data.preprocessor.adds_columns:
        raise InputError(
            "replicated softmax units require counts, not categories or missing values"
        )
    for block in iterate_blocks(*data.rows.shape):
        check_counts(data.rows[block])


def check_probabilities(minimum: float, maximum: float) -> None:
    """Raise `InputError` unless data in [minimum, maximum] suit Bernoulli visible units."""
    if minimum < 0 or maximum > 1:
        raise InputError(
            "Bernoulli visible units require values in [0, 1], but the data span "
            f"[{minimum:g}, {maximum:g}]"
        )
