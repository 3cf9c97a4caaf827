"""Sampling from stored chains and given rows, with conditions and a temperature."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dbnpipe
from dbnpipe import DBN, RBM
from dbnpipe.errors import InputError
from tests.support.generative_examples import sample_clusters


@pytest.fixture(scope="module")
def clusters():
    rows, centers = sample_clusters(np.random.default_rng(0), 800)
    return RBM(32, n_iter=10, random_state=0).fit(rows), rows, centers


def find_clusters(rows, centers):
    return ((2 * rows - 1) @ centers.T).argmax(axis=1)


def compute_fractions(rows, centers):
    return np.bincount(find_clusters(rows, centers), minlength=3) / len(rows)


def test_default_samples_keep_cluster_proportions(clusters):
    model, rows, centers = clusters
    expected = compute_fractions(rows, centers)
    assert_allclose(compute_fractions(model.sample(2000), centers), expected, atol=0.04)


def test_stored_chains_are_not_training_rows(rng):
    rows = (rng.random((200, 60)) < 0.5).astype(np.float32)
    chains = RBM(16, n_iter=10, random_state=0).fit(rows).chains_.state[0].value
    assert np.abs(chains[:, None] - rows).sum(axis=2).min() > 5


def test_conditions_weight_clusters_by_bayes_rule(clusters):
    model, rows, centers = clusters
    column = int(np.flatnonzero((centers[0] == centers[1]) & (centers[1] != centers[2]))[0])
    value = centers[0, column] > 0
    samples = model.sample(2000, conditions={column: value})
    assert (samples[:, column] == value).all()
    expected = compute_fractions(rows[rows[:, column] == value], centers)
    assert_allclose(compute_fractions(samples, centers), expected, atol=0.07)


def test_chains_start_from_given_rows(clusters):
    model, rows, centers = clusters
    samples = model.sample(start=rows[:100], n_sweeps=3)
    assert (find_clusters(samples, centers) == find_clusters(rows[:100], centers)).mean() > 0.95
    assert (samples != rows[:100]).any()
    assert model.sample(7, start=rows[:1]).shape == (7, 40)


def test_low_temperature_lowers_free_energy(clusters):
    model, _, _ = clusters
    cold, normal, hot = (
        model.free_energy(model.sample(200, temperature=value)).mean() for value in (0.7, 1, 1.3)
    )
    assert cold + 1 < normal < hot - 1


def test_saved_model_gives_same_samples(clusters, tmp_path):
    model, _, _ = clusters
    model.save(tmp_path)
    assert_array_equal(dbnpipe.load(tmp_path).sample(50), model.sample(50))


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    size = rng.integers(1, 50, 500)
    return pd.DataFrame(
        {
            "size": size.astype("int16"),
            "kind": pd.Categorical(np.where(size > 25, "large", "small")),
            "price": np.where(rng.random(500) < 0.3, np.nan, size * 2.5),
            "paid": size % 2 == 0,
            "day": pd.Timestamp("2026-01-01") + pd.to_timedelta(size, "D"),
        }
    )


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_samples_have_type_and_column_types_of_training_frame(frame, convert, tmp_path):
    source = convert(frame)
    RBM(8, n_iter=1, random_state=0).fit(source).save(tmp_path)
    samples = dbnpipe.load(tmp_path).sample(50, n_sweeps=2)
    assert type(samples) is type(source)
    actual, expected = (pa.table(table).to_pandas().dtypes for table in (samples, source))
    assert actual.astype(str).to_dict() == expected.astype(str).to_dict()


def test_conditions_on_table_are_exact_and_inform_other_columns(frame):
    model = RBM(16, n_iter=10, random_state=0).fit(frame)
    samples = model.sample(conditions={"Size": [3, 47] * 100, "paid": True})
    assert samples["size"].tolist() == [3, 47] * 100
    assert samples.paid.all()
    assert (samples.kind == ["small", "large"] * 100).mean() > 0.85
    assert 0.15 < samples.price.isna().mean() < 0.45


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"conditions": {"sise": 1}}, "size"),
        ({"conditions": {"kind": "huge"}}, "'kind' is a category that is rare or unseen"),
        ({"conditions": {"size": [1, 2]}, "n_samples": 3}, "has 2 rows, but n_samples is 3"),
        ({"temperature": 0}, "temperature"),
        ({"start": "frsh"}, "fresh"),
    ],
)
def test_invalid_arguments_are_named(frame, arguments, message):
    with pytest.raises(InputError, match=message):
        RBM(2, n_iter=0).fit(frame).sample(**arguments)


def test_deep_stack_starts_from_rows_but_rejects_conditions(rng):
    rows = rng.random((20, 6)) < 0.5
    model = DBN((4, 3), n_iter=1).fit(rows)
    assert model.sample(start=rows, n_sweeps=1).shape == (20, 6)
    with pytest.raises(InputError, match="several layers"):
        model.sample(conditions={0: 1})
