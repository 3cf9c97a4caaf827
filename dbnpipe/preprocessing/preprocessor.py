"""The fitted transformation from raw rows to the input of a model's first layer.

Rows take these forms, in order:

- raw: numbers, with categories as integer codes and missing values as NaN;
- scaled: transformed by the `Scaler`, which also expands categories to one-hot columns;
- preprocessed: also whitened, if there is a `Whitener`.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import CsrBatch, Float32Array, Float64Array, IndexArray
from dbnpipe.boltzmann.units import Units
from dbnpipe.errors import InputError, logger
from dbnpipe.preprocessing.conversion import is_kernel_compatible
from dbnpipe.preprocessing.image_whitener import ImageWhitener, are_photographs
from dbnpipe.preprocessing.level_selection import (
    MAX_LEVELS,
    LevelPlan,
    declare_alphabet,
    list_unit_kinds,
    prune_categories,
)
from dbnpipe.preprocessing.scaler import Scaler
from dbnpipe.preprocessing.scaling import MIN_WIDE_COLUMN_COUNT, SCALING_DESCRIPTIONS
from dbnpipe.preprocessing.whitener import Whitener, count_signal_components
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import PreprocessSettings
from dbnpipe.settings.fields import VisibleUnitKinds
from dbnpipe.tables.schema import TEMPORAL_KINDS, Schema
from dbnpipe.utils.blockwise import MappedRows, Rows, RowSubset, materialize_rows, subsample_evenly
lazy from dbnpipe.tables.conversion import convert_to_schema

MAX_CSR_DENSITY = 0.05  # above this fraction of stored values, the dense kernels are as fast
MAX_SCALED_RANGE = 1e38  # just below the largest float32
MAX_LISTED_COLUMNS = 20
MAX_STORED_EXPANSION = 4  # scaled columns per raw column; beyond it, only the codes are stored
MAX_EXPANDED_BYTES = 2**26
MAX_TABLE_COLUMNS = 1000
MAX_IMAGE_SAMPLE_VALUES = 2**21


@serializable(
    "Preprocessor",
    [
        "column_count",
        "scaling",
        "min_value",
        "max_value",
        "offset",
        "divisor",
        "whitener",
        "column_encoder",
        "schema",
        "image_shape",
        "threshold",
        "input_bounds",
        "tails",
        "is_robust",
    ],
)
@dataclass(eq=False)
class Preprocessor(Scaler):
    """A `Scaler` followed by optional whitening. Create it with `fit`.

    Attributes
    ----------
    whitener : Whitener, ImageWhitener or None
    image_shape : list of int or None
        The height, width and optional channel count, if the rows are known to be images.
    """

    whitener: Whitener | ImageWhitener | None = None
    image_shape: list[int] | None = None

    @classmethod
    def fit(
        cls,
        X: Rows,
        settings: PreprocessSettings,
        schema: Schema | None = None,
        image_shape: list[int] | None = None,
        *,
        keep_unit_range: bool = False,
        embeds_categories: bool = False,
        visible: VisibleUnitKinds = "auto",
    ) -> Self:
        """Fit to raw training rows.

        Parameters
        ----------
        X : Rows of shape (row_count, column_count)
        settings : PreprocessSettings
        schema : Schema, optional
            Without it, all columns are numeric. The result's `schema` lacks the categories that
            the model does not use, so later rows need `convert_to_schema`.
        image_shape : list of int, optional
            The shape that the data source reports. `settings.image` overrides it.
        keep_unit_range : bool
            If True, the "auto" settings leave complete data in [0, 1] unscaled, and whiten only
            if `settings.n_components` is set.
        embeds_categories : bool
            If True, `schema` also keeps the frequent categories that get no one-hot column.
        visible : str or dict
            That setting of the Boltzmann machine that reads the rows, if there is one.
        """
        column_count = X.shape[1]
        image_shape = list(settings.image) if settings.image else image_shape
        if image_shape and math.prod(image_shape) != column_count:
            raise InputError(
                f"preprocess.image is {image_shape}, but a row has {column_count} values"
            )
        if image_shape and image_shape[2:] == [1]:
            image_shape = image_shape[:2]
        if schema:
            source_schema = schema
            schema = prune_categories(X, source_schema, None if embeds_categories else MAX_LEVELS)
            if settings.alphabet:
                schema = declare_alphabet(schema, settings)
            X = convert_to_schema(X, source_schema, schema)
        if visible == "replicated_softmax":  # the counts must stay as they are
            settings = replace(settings, scale="none", outliers="keep", bins=None)
        unfitted = cls(column_count, schema=schema, image_shape=image_shape)
        options = {"is_image": bool(image_shape), "keep_unit_range": keep_unit_range}
        plan = _plan_levels(settings, visible, column_count, schema)
        preprocessor = replace(unfitted)
        preprocessor._fit_scaling(X, settings, plan, **options)
        has_automatic_kinds = isinstance(visible, dict) or visible == "auto"
        if settings.bins == "auto" and has_automatic_kinds and preprocessor._suits_bins(settings):
            preprocessor = unfitted
            preprocessor._fit_scaling(X, settings, plan._replace(discretizes=True), **options)
        preprocessor._fit_whitener(X, settings, allow_auto=not keep_unit_range)
        if preprocessor.tails:
            logger.warning(
                "Compressed the extreme values of %s.", preprocessor._list_tail_columns()
            )
        return preprocessor

    def _suits_bins(self, settings: PreprocessSettings) -> bool:
        """Resolve ``bins="auto"``. A requested scaling or rotation needs numeric columns."""
        return self.is_tabular and settings.scale == "auto" and not settings.rotates

    def _list_tail_columns(self) -> str:
        assert self.tails
        indices = self.tails.columns.tolist()
        names = [repr(self.get_column_name(index)) for index in indices[:MAX_LISTED_COLUMNS]]
        suffix = f" and {len(indices) - len(names):,} more" if len(indices) > len(names) else ""
        return f"the column{'s' if len(indices) > 1 else ''} {', '.join(names)}{suffix}"

    def _fit_whitener(self, X: Rows, settings: PreprocessSettings, *, allow_auto: bool) -> None:
        scaled = MappedRows(X, self.scale_rows, self.scaled_width)
        n_components = settings.n_components
        if settings.whiten == "photographs" and n_components is None:
            if settings.scale == "auto" and self.threshold is None and not self.adds_columns:
                self._fit_image_whitener(scaled)
            return
        if not settings.rotates:
            is_auto = allow_auto and settings.whiten == settings.scale == "auto"
            is_continuous = not (self.adds_columns or self._has_column_kind(TEMPORAL_KINDS))
            if not (is_auto and is_continuous and self.scaling == "standard"):
                return
            n_components = count_signal_components(scaled)
            if not n_components:
                return
        whiten = "pca" if settings.whiten in ("auto", "photographs") else settings.whiten
        self.whitener = Whitener(n_components, whiten=whiten, epsilon=settings.epsilon).fit(scaled)

    def _fit_image_whitener(self, scaled: Rows) -> None:
        shape = self._get_image_shape()
        if math.prod(shape) != self.column_count:
            return
        sample = subsample_evenly(scaled, MAX_IMAGE_SAMPLE_VALUES // self.column_count + 1)
        images = sample[:].reshape(-1, *shape)
        if are_photographs(images):
            self.whitener = ImageWhitener.fit(images)

    def _get_image_shape(self) -> list[int]:
        side = math.isqrt(self.column_count)
        return [*(self.image_shape or [side, side]), 1][:3]

    @property
    def width(self) -> int:
        """The column count of preprocessed rows."""
        return self.pca._n_features_out if self.pca else self.scaled_width

    @property
    def pca(self) -> Whitener | None:
        """`whitener`, if it consists of principal components."""
        return self.whitener if isinstance(self.whitener, Whitener) else None

    @property
    def in_unit_range(self) -> bool:
        """Whether the preprocessed training rows lie in [0, 1], as probabilities do."""
        return self.whitener is None and self.min_value >= 0 and self.max_value <= 1

    @property
    def has_uniform_scale(self) -> bool:
        """Whether one and the same map takes each raw column to its preprocessed column."""
        has_column_maps = self.whitener or self.adds_columns or self.tails
        return not has_column_maps and self.scaling in ("none", "range")

    @property
    def is_tabular(self) -> bool:
        """Whether the columns are separate variables, and not pixels, counts or a spectrum."""
        if not (self.schema and self.column_encoder) or self.column_count > MAX_TABLE_COLUMNS:
            return False
        if self.image_shape or self.whitener or self.threshold is not None:
            return False
        is_wide = len(self.column_encoder.numeric_columns) >= MIN_WIDE_COLUMN_COUNT
        return not is_wide or self.scaling == "standard"

    @property
    def suits_embeddings(self) -> bool:
        """Whether the rows are a table, or an array with too few columns to hold images."""
        if self.schema:
            return self.is_tabular
        is_transformed = self.whitener or self.threshold is not None
        return self.column_count < MIN_WIDE_COLUMN_COUNT and not (
            self.image_shape or is_transformed
        )

    @property
    def expands_widely(self) -> bool:
        """Whether one-hot columns make scaled rows much larger than raw ones."""
        return self.scaled_width > MAX_STORED_EXPANSION * self.column_count

    def require_image_shape(self, purpose: str) -> list[int]:
        """Return the [height, width, channel_count] of preprocessed rows.

        Without an `image_shape`, images are assumed to be square with one channel. If the rows
        cannot be images, raise an `InputError` whose subject is `purpose`.
        """
        shape = self._get_image_shape()
        if math.prod(shape) != self.column_count:
            raise InputError(
                f"{purpose} requires images, but {self.column_count} values do not form a square "
                "image; set preprocess.image to [height, width] or [height, width, channels]"
            )
        if self.adds_columns or (self.pca and self.pca.whiten != "zca"):
            cause = "categories or missing values" if self.adds_columns else "a PCA rotation"
            raise InputError(f"{purpose} requires rows of pixels, without {cause}")
        return shape

    def require_uniform_pixels(self, purpose: str) -> list[int]:
        """Call `require_image_shape` for an operation that moves values between pixels."""
        shape = self.require_image_shape(purpose)
        if not self.has_uniform_scale:
            raise InputError(f"{purpose} requires pixels on one scale; set preprocess.scale=range")
        return shape

    def describe_choices(self) -> dict[str, str]:
        """Describe the resolved `scale` and `whiten` settings, for a report."""
        whitening = "by spatial frequency and color" if self.whitener else "none"
        if self.pca:
            ratios = self.pca.explained_variance_ratio_
            whitening = (
                f"{len(ratios)} principal components, with {ratios.sum():.1%} of the variance"
            )
        scaling = f"numeric columns were {SCALING_DESCRIPTIONS[self.scaling]}"
        if self.is_discretized:
            scaling = "numeric columns were discretized into bins"
        elif self.tails:
            scaling += f", after compressing the extreme values of {self._list_tail_columns()}"
        return {"scale": scaling, "whiten": whitening}

    def transform(self, block: Rows) -> Float32Array:
        """Preprocess a block of raw rows, imputing missing values."""
        return self.whiten_rows(self.scale_rows(block))

    def transform_keeping_nan(self, block: Rows) -> tuple[Float32Array, bool]:
        """Preprocess a block of raw rows, and return ``(rows, has_nan)``.

        Missing values stay NaN, unless whitening, which mixes columns, forces their imputation.
        """
        if self.whitener:
            return self.transform(block), False
        scaled = self._try_scale_without_encoding(block)
        if scaled is not None:
            return scaled, False
        values = self.limit_values(block)
        scaled = self._encode_and_scale(values)
        assert self.column_encoder  # without one, NaN has raised an error
        is_imputed = self.column_encoder.get_imputed_mask(values)
        scaled[is_imputed] = np.nan
        return scaled, bool(is_imputed.any())

    def transform_all(
        self, X: Rows, *, is_training_data: bool = False, scratch_directory: Path | None = None
    ) -> PreprocessedData:
        """Preprocess all of `X` for repeated reading.

        Sparse rows, and many rows with many categories, are scaled as they are read.

        Parameters
        ----------
        X : Rows of shape (row_count, column_count)
        is_training_data : bool
            Whether `fit` has checked all of `X`, which may then be used without a copy.
        scratch_directory : Path, optional
            Where results that are too large for memory are stored.
        """
        source = X.source if isinstance(X, RowSubset) else X
        is_unscaled = self.scaling == "none" and self.threshold is None
        is_unscaled &= not (self.adds_columns or self.tails)
        scaled: Rows
        if not isinstance(source, np.ndarray):
            scaled = self.scale_sparse_rows(X)
        elif is_training_data and is_unscaled and is_kernel_compatible(X):
            scaled = X
        else:
            scaled = self.scale_dense_rows(X, scratch_directory)
        rows = scaled
        if self.whitener:
            rows = materialize_rows(
                scaled, self.width, self.whiten_rows, scratch_directory=scratch_directory
            )
        return PreprocessedData(self, rows, scaled, raw_rows=X)

    def scale_dense_rows(self, X: Rows, scratch_directory: Path | None = None) -> Rows:
        """Scale all of `X`, or return a lazy view if one-hot columns would need much memory."""
        width = self.scaled_width
        byte_count = X.shape[0] * width * np.dtype(np.float32).itemsize
        if self.expands_widely and byte_count > MAX_EXPANDED_BYTES:
            return MappedRows(X, self.scale_rows, width)
        return materialize_rows(X, width, self.scale_rows, scratch_directory=scratch_directory)

    def scale_sparse_rows(self, X: Rows) -> MappedRows:
        """Return a view that scales the rows of `X` as they are read."""
        source = X.source if isinstance(X, RowSubset) else X
        csr_rows: Rows = self.make_csr_view(source)
        if csr_rows and isinstance(X, RowSubset):
            csr_rows = RowSubset(csr_rows, X.indices)
        return MappedRows(X, self.scale_rows, self.scaled_width, csr_rows)

    def make_csr_view(self, X: Rows) -> MappedRows | None:
        """Return a view that yields preprocessed `CsrBatch` blocks, or None if unsuitable."""
        if not hasattr(X, "nnz") or X.nnz > MAX_CSR_DENSITY * math.prod(X.shape):
            return None
        value_range = float(X.data.max(initial=0)) - float(X.data.min(initial=0))
        stays_finite = value_range < MAX_SCALED_RANGE * np.min(self.divisor)
        if self.whitener or not self._preserves_zeros or not stays_finite:
            return None  # only the dense path imputes NaN and reports infinity

        def convert_block(block: Rows) -> Float32Array:
            block.sum_duplicates()  # X is unchanged, since a SciPy slice is a copy
            data = self._scale_stored_values(block)
            batch = CsrBatch(block.indptr.astype(np.intp), block.indices.astype(np.intp), data)
            return cast(Float32Array, batch)  # `matmul` accepts either

        # The width only determines the block size, so it counts stored values.
        return MappedRows(X, convert_block, width=X.nnz // X.shape[0] + 1)

    def whiten_rows(self, scaled: Float32Array) -> Float32Array:
        """Convert scaled rows to preprocessed rows."""
        return self.whitener.project_block(scaled) if self.whitener else scaled

    def restore_nan(self, rows: Float32Array) -> Float32Array:
        """Undo the imputation in preprocessed training rows, unless they are whitened."""
        if self.column_encoder and not self.whitener:
            return self.column_encoder.restore_nan(rows)
        return rows

    def inverse_transform(self, rows: Float32Array) -> NDArray[Any]:
        """Convert preprocessed rows to the original values, with categories by name."""
        return self.unscale_rows(self._unwhiten_rows(rows))

    def postprocess_samples(
        self, rows: Float32Array, uniforms: Float32Array | None = None
    ) -> NDArray[Any]:
        """Convert generated rows to raw rows, with the training data's range and precision.

        See `ColumnEncoder.inverse_transform` for `uniforms`.
        """
        scaled = self._unwhiten_rows(rows)
        if self.image_shape:
            scaled = scaled.clip(self.min_value, self.max_value)
        values = self.unscale_to_codes(scaled, uniforms)
        return self.column_encoder.clip_and_round(values) if self.column_encoder else values

    def _unwhiten_rows(self, rows: Float32Array) -> Float32Array:
        return self.whitener.restore_block(rows) if self.whitener else rows


def _plan_levels(
    settings: PreprocessSettings,
    visible: VisibleUnitKinds,
    column_count: int,
    schema: Schema | None,
) -> LevelPlan:
    """Return the plan in which ``bins="auto"`` does not discretize yet."""
    bin_count = settings.bins if isinstance(settings.bins, int) else None
    kinds = [] if visible == "auto" else list_unit_kinds(visible, column_count, schema)
    return LevelPlan(kinds, bin_count is not None, bin_count, settings.alphabet_states)


@dataclass
class PreprocessedData:
    """Preprocessed rows. `fit` accepts them as `X`, so that several models can share them.

    Attributes
    ----------
    preprocessor : Preprocessor
    rows : Rows of shape (row_count, preprocessor.width)
    scaled_rows : Rows of shape (row_count, preprocessor.scaled_width)
        The rows before whitening, which an autoencoder reconstructs.
    sample_weight : ndarray of shape (row_count,) or None
    source_units : Units or None
        In a stack, the hidden units of the machine below, whose means the rows are.
    raw_rows : Rows of shape (row_count, preprocessor.column_count), or None
    split_keys : ndarray of shape (row_count,), or None
        Hashes that are equal for rows that must share a fold. None derives them from `raw_rows`.
    is_trainable : bool
        For validation rows: whether an ensemble may train all members but the first on them.
    """

    preprocessor: Preprocessor
    rows: Rows
    scaled_rows: Rows
    sample_weight: Float64Array | None = None
    source_units: Units | None = None
    raw_rows: Rows = None
    split_keys: NDArray[np.uint64] | None = None
    is_trainable: bool = False

    @property
    def effective_row_count(self) -> int:
        """The number of rows of nonzero weight."""
        if self.sample_weight is None:
            return self.rows.shape[0]
        return int(np.count_nonzero(self.sample_weight))

    @property
    def without_zero_weights(self) -> PreprocessedData:
        """A view of the rows of nonzero weight."""
        if self.sample_weight is None:
            return self
        return self.select_rows(np.flatnonzero(self.sample_weight))

    def select_rows(self, indices: IndexArray) -> PreprocessedData:
        """Return a view of the rows at `indices`, which must be strictly increasing."""
        if len(indices) == self.rows.shape[0]:
            return self
        rows = RowSubset(self.rows, indices)
        scaled = rows if self.scaled_rows is self.rows else RowSubset(self.scaled_rows, indices)
        weights = None if self.sample_weight is None else self.sample_weight[indices]
        return replace(
            self,
            rows=rows,
            scaled_rows=scaled,
            sample_weight=weights,
            raw_rows=None if self.raw_rows is None else RowSubset(self.raw_rows, indices),
            split_keys=None if self.split_keys is None else self.split_keys[indices],
        )
