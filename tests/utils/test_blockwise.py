"""Blockwise processing of rows."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from dbnpipe.utils import blockwise


@pytest.fixture
def rows(monkeypatch):
    """Return rows that span several blocks."""
    monkeypatch.setattr(blockwise, "VALUES_PER_BLOCK", 1)
    return np.arange(120, dtype=np.float32).reshape(40, 3)


def test_materialize_rows_converts_in_blocks(rows):
    block_sizes = []

    def convert_block(block):
        block_sizes.append(block.shape[0])
        return blockwise.to_dense(block)[:, :2]

    result = blockwise.materialize_rows(scipy.sparse.csr_array(rows), 2, convert_block)
    assert_array_equal(result, rows[:, :2])
    assert block_sizes == [16, 16, 8]


def test_large_result_is_mapped_from_scratch_directory(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(blockwise, "MAX_IN_MEMORY_BYTES", rows.nbytes - 1)
    result = blockwise.materialize_rows(rows, 3, np.negative, scratch_directory=tmp_path)
    assert_array_equal(result, -rows)
    assert isinstance(result.base, np.memmap)
    assert not list(tmp_path.iterdir())
    with pytest.raises(FileNotFoundError):
        blockwise.materialize_rows(rows, 3, np.negative, scratch_directory=tmp_path / "missing")


@pytest.mark.parametrize("row_count", [0, 40])
def test_write_npy_round_trip(rows, tmp_path, row_count):
    path = tmp_path / "rows.npy"
    with path.open("wb") as file:
        blockwise.write_npy(file, rows[:row_count], 3, np.negative)
    assert_array_equal(np.load(path), -rows[:row_count], strict=True)


def test_subsample_evenly_spans_all_rows(rows):
    assert_array_equal(blockwise.subsample_evenly(rows, 4)[:], rows[::10])
    assert_array_equal(blockwise.subsample_evenly(rows, 99)[:], rows)
