"""Stability and proportions of the hash-based split."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse

from dbnpipe.datasets.hashes import hash_row_contents, hash_texts
from dbnpipe.datasets.splits import SPLIT_NAMES
from dbnpipe.errors import InputError
from dbnpipe.tables.schema import Column, Schema
from tests.support.sample_arrays import assign_dataset_splits, assign_splits, store_dataset


def compute_split_fractions(splits):
    return [np.mean(splits == name) for name in SPLIT_NAMES]


@given(st.integers(0, 99))
def test_split_is_stable_when_rows_are_shuffled_or_removed(seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(10**6, size=(200, 3))
    order = rng.permutation(200)
    splits = assign_splits(rows)
    assert_array_equal(assign_splits(rows[order]), splits[order])
    assert_array_equal(assign_splits(rows[90:].astype(np.float32)), splits[90:])
    assert (assign_splits(rows, seed=1) != splits).any()


def test_duplicate_rows_are_split_in_configured_fractions():
    splits = assign_splits(np.tile(np.eye(4), (2000, 1)), test=0.25, validation=0.2)
    for pattern_index in range(4):
        fractions = compute_split_fractions(splits[pattern_index::4])
        assert fractions == pytest.approx([0.6, 0.15, 0.25], abs=0.03)


@pytest.mark.parametrize("level_count", [6, 10**6])
@pytest.mark.parametrize("column_count", [8, 100])
@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_copies_of_a_row_share_a_split(rng, level_count, column_count, to_matrix):
    rows = rng.integers(level_count, size=(300, column_count)).astype(float)
    rows[::7, 0] = np.nan
    splits = assign_splits(to_matrix(np.tile(rows, (3, 1)))).reshape(3, 300)
    assert (splits == assign_splits(rows)).all()


def test_rows_that_are_equal_by_chance_are_split_independently(rng):
    rows = rng.integers(20, size=(6000, 2))  # 400 patterns, each far below 1% of the rows
    splits = assign_splits(rows)
    training_patterns = set(map(tuple, rows[splits == "train"]))
    assert np.mean([tuple(row) in training_patterns for row in rows[splits == "test"]]) > 0.98


def test_empty_training_split_is_rejected():
    with pytest.raises(InputError, match="leaves 0 of the 9 rows for training"):
        assign_splits(np.eye(9), test=1 - 1e-9)


@pytest.mark.usefixtures("_use_small_blocks")
@pytest.mark.parametrize("has_identifier", [False, True])
def test_table_split_is_independent_of_labels_and_order(rng, has_identifier):
    columns = {
        "kind": rng.choice(["ant", "bee", "cow", ""], 300),
        "size": rng.random(300),
        "y": rng.integers(2, size=300),
    }
    if has_identifier:
        columns["id"] = np.arange(300) // 2

    def split_table(row_indices, names):
        rows = zip(*(columns[name][row_indices].astype(str) for name in names), strict=True)
        Path("table.csv").write_text("\n".join(map(",".join, [names, *rows])))
        return assign_dataset_splits(store_dataset("table.csv", "y"))

    splits = split_table(np.arange(300), list(columns))
    assert compute_split_fractions(splits) == pytest.approx([0.72, 0.08, 0.2], abs=0.08)

    columns["y"] = 1 - columns["y"]
    if has_identifier:
        assert_array_equal(splits[::2], splits[1::2])
        columns["size"] += 1
    subset = rng.permutation(300)[:200]
    assert_array_equal(split_table(subset, list(columns)[::-1]), splits[subset])


def test_hashes_equal_those_of_existing_stores():
    rows = np.array([[0, 1.5], [1, np.nan]])
    columns = [Column("kind", "category", ["ant", "bee"]), Column("size", "number")]
    schema = Schema(columns, header=["kind", "size"])
    assert hash_row_contents(rows, None).tolist() == [2700176026571437002, 17280654947706487399]
    assert hash_row_contents(rows, schema).tolist() == [6614182277190319057, 15618842707552786502]
    assert hash_texts(pa.array(["C1", None])).tolist() == [5767885081036944291, 0]
