"""The graph of a `Preprocessor`. Values stay float64 until they are scaled, as they do there."""

import numpy as np
from scipy import fft

from dbnpipe.export.graph import (
    Tensor,
    concatenate,
    make_unsupported_error,
    merge_columns,
    select_columns,
)
from dbnpipe.export.networks import apply_network
from dbnpipe.preprocessing.column_encoder import ColumnEncoder
from dbnpipe.preprocessing.image_whitener import ImageWhitener
from dbnpipe.preprocessing.levels import CategoryLevels
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.preprocessing.scaler import Scaler
from dbnpipe.preprocessing.tails import TailCompression
from dbnpipe.preprocessing.whitener import Whitener


def preprocess_rows(raw: Tensor, preprocessor: Preprocessor) -> Tensor:
    """Add `Preprocessor.transform`."""
    scaled = scale_rows(raw, preprocessor)
    if isinstance(preprocessor.whitener, ImageWhitener):
        return _whiten_images(scaled, preprocessor.whitener)
    return whiten_rows(scaled, preprocessor.whitener) if preprocessor.whitener else scaled


def preprocess_keeping_nan(raw: Tensor, preprocessor: Preprocessor) -> Tensor:
    """Add `Preprocessor.transform_keeping_nan`."""
    rows = preprocess_rows(raw, preprocessor)
    encoder = preprocessor.column_encoder
    if preprocessor.whitener or not encoder:
        return rows
    return rows.replace_where(
        compute_imputed_mask(limit_values(raw, preprocessor), encoder), np.nan
    )


def restore_nan(rows: Tensor, preprocessor: Preprocessor) -> Tensor:
    """Add `Preprocessor.restore_nan`."""
    encoder = preprocessor.column_encoder
    if preprocessor.whitener or not encoder or not len(encoder.incomplete_columns):
        return rows
    first_indicator = encoder.first_indicator
    indicator_by_column = np.full(preprocessor.column_count, encoder.width)  # the padding
    indicator_by_column[encoder.incomplete_columns] = np.arange(first_indicator, encoder.width)
    indicators = indicator_by_column[encoder.source_columns]
    indicators[first_indicator:] = encoder.width
    return rows.replace_where(rows.pad_end([0, 1]).take(indicators) > 0, np.nan)


def compute_imputed_mask(values: Tensor, encoder: ColumnEncoder) -> Tensor:
    """Add `ColumnEncoder.get_imputed_mask`."""
    is_missing = select_columns(values.is_nan(), encoder.source_columns, len(encoder.means))
    if not len(encoder.incomplete_columns):
        return is_missing
    return is_missing.apply("And", np.arange(encoder.width) < encoder.first_indicator)


def whiten_rows(rows: Tensor, whitener: Whitener) -> Tensor:
    """Add `Whitener.project_block`."""
    if whitener.shift_.any():
        rows = rows.cast(np.float64) - whitener.shift_
    return apply_network(rows.cast(np.float32), whitener.forward_network_)


def _whiten_images(rows: Tensor, whitener: ImageWhitener) -> Tensor:
    """Add `ImageWhitener.project_block`, with one matrix product per axis."""
    height, width, _ = shape = whitener.gains.shape
    vertical, horizontal = (fft.dct(np.eye(size), axis=0, norm="ortho") for size in (height, width))
    colors = (rows.reshape_rows(*shape) - whitener.means) @ whitener.color_axes
    columns = colors.transpose(0, 3, 2, 1) @ vertical.T
    spectra = columns.transpose(0, 1, 3, 2) @ horizontal.T * whitener.gains.transpose(2, 0, 1)
    columns = (spectra @ horizontal).transpose(0, 1, 3, 2) @ vertical
    images = columns.transpose(0, 3, 2, 1) @ whitener.color_axes.T
    return images.reshape_rows(whitener.gains.size)


def limit_values(raw: Tensor, scaler: Scaler) -> Tensor:
    """Add `Scaler.limit_values`."""
    values = raw
    if bounds := scaler.input_bounds:
        values = values.clip(bounds.lower, bounds.upper)
        if len(bounds.fixed_columns):
            is_fixed = np.isin(np.arange(scaler.column_count), bounds.fixed_columns)
            values = values.replace_where(is_fixed, bounds.lower)
    if tails := scaler.tails:
        inner, excess = _split_at_fences(values, tails)
        distances = (excess.apply("Abs") / tails.scales + 1).apply("Log") * tails.scales
        compressed = inner + distances * excess.apply("Sign")
        values = merge_columns([(range(scaler.column_count), values), (tails.columns, compressed)])
    return values


def expand_tails(values: Tensor, tails: TailCompression, column_count: int) -> Tensor:
    """Add `TailCompression.expand_values`."""
    inner, excess = _split_at_fences(values, tails)
    exponents = (excess.apply("Abs") / tails.scales).clip(0, np.log1p(tails.limits / tails.scales))
    expanded = inner + (exponents.apply("Exp") - 1) * tails.scales * excess.apply("Sign")
    return merge_columns([(range(column_count), values), (tails.columns, expanded)])


def _split_at_fences(values: Tensor, tails: TailCompression) -> tuple[Tensor, Tensor]:
    selected = values.take(tails.columns)
    inner = selected.clip(*tails.fences)
    return inner, selected - inner


def scale_rows(raw: Tensor, scaler: Scaler) -> Tensor:
    """Add `Scaler.scale_rows`."""
    values = limit_values(raw, scaler)
    encoder = scaler.column_encoder
    if not encoder:
        return _scale_numbers(values, scaler, scaler.column_count)
    parts = []
    if len(columns := encoder.numeric_columns):
        numbers = select_columns(values, columns, scaler.column_count)
        numbers = numbers.replace_where(numbers.is_nan(), encoder.means[columns])
        parts.append(_scale_numbers(numbers, scaler, len(columns)))
    if len(columns := encoder.source_columns[len(columns) : encoder.first_indicator]):
        parts.append(_apply_threshold(_encode_levels(values.take(columns), encoder), scaler))
    if len(columns := encoder.incomplete_columns):
        parts.append(_apply_threshold(values.is_nan().take(columns).cast(np.float32), scaler))
    return concatenate(parts)


def _encode_levels(values: Tensor, encoder: ColumnEncoder) -> Tensor:
    """Add the one-hot columns, given the raw value behind each of them."""
    # An other level gets an empty interval, and then the remainder of its group.
    intervals = [np.pad(item.intervals, [(0, 0), (0, item.has_other)]) for item in encoder.levels]
    lower_bounds, upper_bounds = np.hstack(intervals)
    is_inside = (values > lower_bounds).apply("And", (values > upper_bounds).apply("Not"))
    one_hot = is_inside.cast(np.float32)
    if any(item.has_other for item in encoder.levels):
        sizes = [len(item.frequencies) for item in encoder.levels]
        group_indices = np.arange(len(sizes)).repeat(sizes)
        group_sums = one_hot @ np.eye(len(sizes))[group_indices]
        is_unmatched = group_sums.equals(0).cast(np.float32).take(group_indices)
        one_hot = one_hot.replace_where(lower_bounds == upper_bounds, is_unmatched)
    frequencies = np.concatenate([item.frequencies for item in encoder.levels])
    return one_hot.replace_where(values.is_nan(), frequencies)


def _scale_numbers(numbers: Tensor, scaler: Scaler, column_count: int) -> Tensor:
    if scaler.scaling != "none":
        numbers = numbers - np.ravel(scaler.offset)[:column_count]
        numbers = numbers / np.ravel(scaler.divisor)[:column_count]
    return _apply_threshold(numbers, scaler)


def _apply_threshold(values: Tensor, scaler: Scaler) -> Tensor:
    return (values if scaler.threshold is None else values > scaler.threshold).cast(np.float32)


def unscale_rows(scaled: Tensor, scaler: Scaler) -> Tensor:
    """Add `Scaler.unscale_to_codes`."""
    values = scaled.cast(np.float64)
    if scaler.scaling != "none":
        values = values * scaler.divisor + scaler.offset
    encoder = scaler.column_encoder
    if encoder and encoder.adds_columns:
        start = len(encoder.numeric_columns)
        parts = [(encoder.numeric_columns, values.take(np.arange(start)))] if start else []
        for levels in encoder.levels:
            if not isinstance(levels, CategoryLevels):
                raise make_unsupported_error("the reconstruction of discretized columns")
            stop = start + len(levels.codes)
            if stop > start:
                codes = values.graph.to_tensor(levels.codes[:, None], np.float64)
                column = codes.take(scaled.take(np.arange(start, stop)).argmax(), axis=0)
            else:
                column = values.take([0]).replace_where(True, -1)
            parts.append((np.array([levels.column]), column))
            start += len(levels.frequencies)
        values = merge_columns(parts)
    return expand_tails(values, scaler.tails, scaler.column_count) if scaler.tails else values


def compute_reconstruction_errors(raw: Tensor, reconstruction: Tensor, scaler: Scaler) -> Tensor:
    """Add the row sums of `Scaler.compute_squared_errors`, plus `compute_squared_excess`."""
    scaled = scale_rows(raw, scaler)
    errors = (reconstruction - scaled).cast(np.float64)
    if encoder := scaler.column_encoder:
        is_indicator = np.arange(encoder.width) >= encoder.first_indicator
        errors = errors.replace_where(
            compute_imputed_mask(raw, encoder).apply("Or", is_indicator), 0
        )
    sums = (errors * errors).sum(axis=1)
    if bounds := scaler.input_bounds:
        excess = scale_rows(raw, scaler.without_bounds).cast(np.float64) - scaled.cast(np.float64)
        is_changed = raw.clip(bounds.lower, bounds.upper).equals(raw).apply("Not")
        is_exceeded = is_changed.apply("Or", np.isnan(bounds.lower))
        is_exceeded = is_exceeded.apply("And", raw.is_nan().apply("Not"))
        is_inside = is_exceeded.cast(np.float32).sum(axis=1).equals(0)
        sums = sums + (excess * excess).sum(axis=1).replace_where(is_inside, 0)
    return sums
