"""Properties of random tables of all types: one matrix in every format, and unchanged cells."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

from dbnpipe import RBM
from dbnpipe.datasets.readers import open_training_source
from dbnpipe.datasets.sources import Source
from dbnpipe.inference.generate import write_completions, write_samples
from dbnpipe.settings import DataSettings
from dbnpipe.tables.dataframes import infer_and_encode_tables
from tests.support.typed_table import (
    INPUT_KINDS,
    OTHER_COLUMNS,
    generate_columns,
    read_table,
    to_number,
    write_table,
)

SEEDS = range(4)
SUFFIXES = [".csv", ".parquet", ".xlsx"]
FRAME_CONVERTERS = {
    "arrow": pa.table,
    "pandas": pd.DataFrame,
    "nullable pandas": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "arrow pandas": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "polars categorical": lambda columns: pl.DataFrame(columns).cast({"allergy": pl.Categorical}),
    "dicts": lambda columns: pa.table(columns).to_pylist(),
}


@pytest.fixture(scope="module")
def model():
    return RBM(8, n_iter=3, random_state=0).fit(pa.table(generate_columns(99)))


@pytest.fixture(scope="module")
def model_directory(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    model.save(directory)
    return directory


def assert_encodes_columns(schema, rows, columns):
    assert {column.name: column.kind for column in schema.columns} == INPUT_KINDS
    assert sorted(schema.dropped_columns) == sorted(OTHER_COLUMNS)
    assert (schema.identifier, schema.group) == ("record_id", "patient_id")
    for column, values in zip(schema.columns, rows.T, strict=True):
        expected = columns[column.name]
        if column.is_categorical:
            names = [None if np.isnan(code) else column.categories[int(code)] for code in values]
            assert names == [name and name.replace("\n", " ") for name in expected]
        else:
            assert_allclose(values, list(map(to_number, expected)), rtol=0, atol=1e-8)


def assert_only_missing_cells_changed(before, after):
    assert list(after) == list(before)
    for name, cells in before.items():
        assert None not in after[name]
        pairs = [pair for pair in zip(cells, after[name], strict=True) if pair[0] is not None]
        assert all(type(old) is type(new) and old == new for old, new in pairs), name


def to_columns(frame):
    if isinstance(frame, list):
        return pa.Table.from_pylist(frame).to_pydict()
    return pa.table(frame).to_pydict()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_file_format_gives_expected_matrix(seed, suffix, tmp_path):
    columns = generate_columns(seed)
    path = write_table(columns, tmp_path / f"table{suffix}")
    with open_training_source(Source.from_location(str(path), ""), DataSettings()) as stream:
        rows = np.vstack([block.rows for block in stream.blocks])
    assert_encodes_columns(stream.schema, rows, columns)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("library", FRAME_CONVERTERS)
def test_every_frame_gives_expected_matrix(seed, library):
    columns = generate_columns(seed)
    overrides = {"types": {"visits": "integer"}}  # pandas turns integers with None into floats
    schema, rows = infer_and_encode_tables([FRAME_CONVERTERS[library](columns)], overrides)
    assert_encodes_columns(schema, rows, columns)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_complete_preserves_known_cells_of_file(model_directory, seed, suffix, tmp_path):
    path = write_table(generate_columns(seed), tmp_path / f"table{suffix}")
    output_path = tmp_path / f"output{suffix}"
    write_completions(model_directory, str(path), output_path, DataSettings(), seed % 2, 3, seed)
    assert_only_missing_cells_changed(read_table(path), read_table(output_path))
    if suffix == ".parquet":
        assert pq.read_schema(output_path) == pq.read_schema(path)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("library", FRAME_CONVERTERS)
def test_complete_preserves_known_cells_of_frame(model, seed, library):
    frame = FRAME_CONVERTERS[library](generate_columns(seed))
    completed = model.complete(frame, n_sweeps=3)
    assert type(completed) is type(frame)
    assert_only_missing_cells_changed(to_columns(frame), to_columns(completed))
    assert list(getattr(completed, "dtypes", ())) == list(getattr(frame, "dtypes", ()))


@pytest.mark.parametrize("source_suffix", SUFFIXES)
@pytest.mark.parametrize("output_suffix", SUFFIXES)
def test_completed_file_encodes_like_source(
    model_directory, source_suffix, output_suffix, tmp_path
):
    path = write_table(generate_columns(0), tmp_path / f"table{source_suffix}")
    output_path = tmp_path / f"output{output_suffix}"
    write_completions(model_directory, str(path), output_path, DataSettings(), False, 3, 0)
    matrices = []
    for location in (path, output_path):
        with open_training_source(
            Source.from_location(str(location), ""), DataSettings()
        ) as stream:
            rows = np.vstack([block.rows for block in stream.blocks])
        matrices.append(rows[:, [not column.is_categorical for column in stream.schema.columns]])
    before, after = matrices
    assert not np.isnan(after).any()
    assert_allclose(np.where(np.isnan(before), np.nan, after), before, rtol=0, atol=1e-8)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_samples_are_read_back_with_training_types(model_directory, suffix, tmp_path):
    path = tmp_path / f"samples{suffix}"
    write_samples(model_directory, 200, path, None, 3, 0)
    with open_training_source(Source.from_location(str(path), ""), DataSettings()) as stream:
        list(stream.blocks)
    assert {column.name: column.kind for column in stream.schema.columns} == INPUT_KINDS
    assert set(read_table(path)["postcode"]) <= {"00501", "02116", "94105", None}


def test_complete_keeps_spelling_of_cells_and_escapes_only_formulas(tmp_path):
    columns = {
        "version": ["1.1", "1.10", "1.2"] * 10,
        "created": ["2024-06-01T01:00:00+09:00", "2024-07-01T23:00:00+09:00", None] * 10,
        "author": ["@name", "+1 (555) 0100", "=SUM(A1)"] * 10,
        "price": ["$1,200.50", "$3.00", None] * 10,
    }
    RBM(4, n_iter=2, random_state=0).fit(pa.table(columns)).save(tmp_path / "model")
    path = write_table(columns, tmp_path / "table.csv")
    output_path = tmp_path / "output.csv"
    write_completions(tmp_path / "model", str(path), output_path, DataSettings(), False, 3, 0)
    expected = columns | {"author": ["@name", "+1 (555) 0100", "'=SUM(A1)"] * 10}
    assert_only_missing_cells_changed(expected, read_table(output_path))


def test_complete_keeps_time_zone_and_large_integers():
    created = pd.Series(pd.date_range("2024-01-01", periods=30, freq="37h", tz="Asia/Tokyo"))
    frame = pd.DataFrame({"serial": 2**60 + np.arange(30) ** 2, "created": created})
    frame["size"] = np.arange(30) % 7 / 2
    incomplete = frame.assign(created=created.mask(created.index == 5))
    completed = RBM(4, n_iter=2, random_state=0).fit(frame).complete(incomplete, n_sweeps=3)
    pd.testing.assert_frame_equal(completed.drop(index=5), frame.drop(index=5))
    assert created.min() <= completed.created[5] <= created.max()
