"""The estimators on data frames with categories, dates and missing values."""

import multiprocessing

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from dbnpipe import DBN, RBM, Autoencoder, DBNClassifier, DeepAutoencoder, Whitener, load
from dbnpipe.errors import InputError
from tests.support.estimators import SMALL_ESTIMATORS, compute_outputs

ROW_COUNT = 300
# A Whitener accepts only complete numeric columns.
MODELS = [model for model in SMALL_ESTIMATORS if not isinstance(model, Whitener)]
TRANSFORMERS = [
    model for model in SMALL_ESTIMATORS if isinstance(model, Whitener | RBM | Autoencoder | DBN)
]


@pytest.fixture
def frame(rng):
    """An identifier, an incomplete number, an incomplete category and a date."""
    order_ids = rng.permutation(ROW_COUNT)
    sizes = np.where(rng.random(ROW_COUNT) < 0.2, np.nan, rng.normal(50, 5, ROW_COUNT))
    colors = rng.choice(np.array(["red", "blue", None]), ROW_COUNT, p=[0.6, 0.3, 0.1])
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(99, size=ROW_COUNT), "D")
    return pd.DataFrame({"order_id": order_ids, "size": sizes, "color": colors, "day": days})


@pytest.fixture
def labels(frame):
    """Labels that depend on a category, and on whether a number is missing."""
    return (frame.color == "blue") ^ frame["size"].isna()


def test_missing_value_becomes_training_mean_with_indicator(frame):
    train = frame[:200]
    test = frame[200:]
    model = DBN((2,), n_iter=0).fit(train)
    standardized = [
        ((test[name] - train[name].mean()) / train[name].std(ddof=0)).fillna(0)
        for name in ("size", "day")
    ]
    one_hot = [
        (test.color == color).astype(float).mask(test.color.isna(), frequency)
        for color, frequency in train.color.value_counts(normalize=True).items()
    ]
    expected = np.column_stack([*standardized, *one_hot, test["size"].isna(), test.color.isna()])
    assert_allclose(model.preprocessor_.scale_rows(model.check_input(test)), expected, atol=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_outputs_are_independent_of_table_format(model, frame, labels, tmp_path):
    clone(model).fit(frame, labels).save(tmp_path)
    polars_model = clone(model).fit(pl.from_pandas(frame), labels.to_numpy())
    expected = compute_outputs(polars_model, frame)
    variants = [
        frame,
        frame.iloc[:, ::-1].rename(columns=str.upper).assign(extra=[[1]] * len(frame)),
        frame.astype({"color": "category", "size": "Float64", "day": str}),
        pl.from_pandas(frame),
        frame.to_dict("records"),
        frame.to_numpy(),
        frame.to_numpy()[:, 1:].tolist(),  # without the identifier
    ]
    for variant in variants:
        assert_array_equal(compute_outputs(load(tmp_path), variant), expected)
    with pytest.raises(InputError, match="lacks the column 'size'"):
        compute_outputs(load(tmp_path), frame.drop(columns="size"))


@pytest.mark.parametrize("transformer", TRANSFORMERS)
def test_transformer_supports_set_output_and_pipeline(transformer, frame, labels):
    if isinstance(transformer, Whitener):
        frame = frame[["size"]].fillna(0)
    outputs = clone(transformer).set_output(transform="pandas").fit(frame).transform(frame[::2])
    assert outputs.columns[0] == f"{type(transformer).__name__.lower()}0"
    assert outputs.index.equals(frame.index[::2])

    pipeline = make_pipeline(clone(transformer), DBNClassifier((8,), n_iter=2, random_state=0))
    grid = {"dbnclassifier__n_iter": [0, 20]}
    search = GridSearchCV(pipeline.set_output(transform="pandas"), grid, n_jobs=2, cv=2)
    assert np.isfinite(search.fit(frame, labels).cv_results_["mean_test_score"]).all()


def test_forked_process_predicts_after_fit(frame, labels):
    model = DBNClassifier((512, 512), n_iter=1, pretrain={"n_iter": 1}).fit(frame, labels)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        predictions = pool.apply_async(model.predict, [frame]).get(timeout=30)
    assert_array_equal(predictions, model.predict(frame))


def test_classifier_uses_categories_and_missing_indicators(frame, labels):
    model = DBNClassifier((32,), random_state=0)
    model.fit(frame[:150], labels[:150], X_unlabelled=frame[150:200])
    assert model.score(frame[200:], labels[200:]) > 0.95
    assert model.feature_names_in_.tolist() == list(frame)


def test_reconstruct_returns_raw_numbers_categories_and_dates(frame):
    frame = frame.dropna()
    model = DeepAutoencoder((32, 3), n_iter=200, random_state=0).fit(frame)
    sizes, colors, days = model.reconstruct(frame).T
    assert np.abs(sizes - frame["size"]).mean() < 1
    assert (colors == frame.color).all()
    assert abs(pd.to_datetime(days) - frame.day).mean() < pd.Timedelta(days=5)
