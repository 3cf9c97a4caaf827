"""Vectorized 64-bit hashes of rows and strings.

They determine the train/validation/test split, so their values must never change.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa

from dbnpipe.datasets.rasters import Rasters
from dbnpipe.datasets.sequences import Sequences, expand_ranges
from dbnpipe.tables.schema import Schema, normalize_category, normalize_column_name
from dbnpipe.utils.blockwise import Rows, is_sparse, iterate_blocks

type Hashes = NDArray[np.uint64]

_POLYNOMIAL_BASE = 0x9E3779B97F4A7C15
_NAN_SUBSTITUTE = -1.234567e300  # NaN has many bit patterns


def splitmix64(values: Hashes) -> Hashes:
    """Apply the finalizer of Sebastiano Vigna's SplitMix64. It maps 0 to 0."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def hash_texts(text: pa.StringArray) -> Hashes:
    """Return a polynomial hash of the bytes of each string. Null and "" hash to 0."""
    text = text.fill_null("")
    _, offset_buffer, data_buffer = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32)[text.offset :][: len(text) + 1]
    all_bytes = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    offsets = offsets - offsets[0]
    lengths = np.diff(offsets)
    index_in_string = np.arange(len(all_bytes)) - offsets[:-1].repeat(lengths)
    powers = np.full(lengths.max(initial=0), _POLYNOMIAL_BASE, np.uint64).cumprod()
    return splitmix64(_sum_segments(powers[index_in_string] * all_bytes, offsets))


def hash_row_contents(rows: Rows, schema: Schema | None) -> Hashes:
    """Hash each row as a sum of one term per value, in which zeros contribute nothing.

    The result is the same for dense and CSR storage and for every dtype. With a `schema`, it is
    also independent of the order of the columns and of the categories.
    """
    if isinstance(rows, Sequences):
        return _hash_sequences(rows)
    if isinstance(rows, Rasters):
        return _hash_rasters(rows)
    row_count, column_count = rows.shape
    if schema:
        column_salts = _hash_names(map(normalize_column_name, schema.names)) | 1
        category_values = _hash_categories(schema)
    else:
        column_salts = splitmix64(np.arange(1, column_count + 1, dtype=np.uint64)) | 1
        category_values = {}

    is_dense = not is_sparse(rows)
    # Overstating the dense width gives small blocks, whose temporaries stay in the CPU cache.
    values_per_row = 16 * column_count if is_dense else 1 + rows.nnz // row_count
    hashes = np.empty(row_count, np.uint64)
    for row_slice in iterate_blocks(row_count, values_per_row):
        block = rows[row_slice]
        values = np.add(block if is_dense else block.data, 0.0, dtype=float)  # -0.0 becomes 0.0
        for column_index, value_by_code in category_values.items():
            codes = np.nan_to_num(values[:, column_index], nan=-1).astype(int)
            values[:, column_index] = value_by_code[codes]
        if block.dtype.kind == "f":
            values[np.isnan(values)] = _NAN_SUBSTITUTE
        terms = values.view(np.uint64)
        terms ^= terms >> 32
        terms *= column_salts if is_dense else column_salts[block.indices]
        terms ^= terms >> 32
        hashes[row_slice] = terms.sum(axis=1) if is_dense else _sum_segments(terms, block.indptr)
    return hashes


def _hash_sequences(sequences: Sequences) -> Hashes:
    """Hash the tokens and the features of each sequence, in their order, but not the tags."""
    token_hashes = np.zeros(0, np.uint64)
    if sequences.tokens:
        token_hashes = hash_texts(pa.array(sequences.tokens.names, pa.string()))
    hashes = []
    for block in sequences.iterate_blocks():
        steps = block.list_steps()
        times = expand_ranges(np.ones_like(block.lengths), block.lengths)
        terms = splitmix64(times.astype(np.uint64))
        if block.tokens:
            terms += token_hashes[block.tokens.codes[steps]]
        if block.features is not None and len(steps):
            terms += hash_row_contents(block.features[steps], block.format.schema)
        hashes.append(_sum_segments(splitmix64(terms), np.append(0, block.lengths.cumsum())))
    return np.concatenate(hashes)


def _hash_rasters(rasters: Rasters) -> Hashes:
    """Hash the pixels as float32, so that the dtype of the other rasters has no effect."""
    images = (rasters.get_image(index).astype("<f4") for index in range(len(rasters)))
    return np.frombuffer(b"".join(hashlib.sha256(image).digest()[:8] for image in images), "<u8")


def _hash_names(names: Iterable[str]) -> Hashes:
    digests = b"".join(hashlib.sha256(name.encode()).digest()[:8] for name in names)
    return np.frombuffer(digests, "<u8")


def _hash_categories(schema: Schema) -> dict[int, NDArray[np.float64]]:
    """Map each categorical column's codes, which depend on row order, to hashes of their names.

    The last entry of each lookup table, for the code -1, is 0.
    """
    lookup_tables = {}
    for column_index, column in enumerate(schema.columns):
        if column.is_categorical:
            hashes = _hash_names(map(normalize_category, column.categories))
            exact_floats = (hashes >> 12).astype(float)  # 52 bits fit in a float64
            lookup_tables[column_index] = np.append(exact_floats, 0)
    return lookup_tables


def _sum_segments(terms: Hashes, offsets: NDArray[np.integer]) -> Hashes:
    """Return the sum of each ``terms[offsets[i]:offsets[i + 1]]``, modulo 2**64."""
    prefix_sums = np.append(np.uint64(0), terms.cumsum())
    return np.diff(prefix_sums[offsets])
