"""The default classifier and regressor for tables: an ensemble of embedding networks."""

import math

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss

import dbnpipe
from dbnpipe import DBNClassifier, DBNRegressor
from dbnpipe.errors import InputError
from dbnpipe.training.checkpoints import CheckpointManager, Interrupted
from dbnpipe.training.context import FitContext
from tests.training.test_checkpoints import create_stopping_manager

SMALL = {"layers": (16,), "ensemble_size": 2, "init": "random", "random_state": 0}


def generate_table(row_count, seed=0):
    """Return a frame, and the probability of the class "yes" for each row."""
    rng = np.random.default_rng(seed)
    amount = rng.normal(size=row_count)
    shop = rng.integers(4, size=row_count)
    frame = pd.DataFrame({"amount": amount, "shop": np.array(["n", "e", "s", "w"])[shop]})
    probabilities = expit(2 * np.sin(3 * amount) + shop - 3)
    return frame, np.where(rng.random(row_count) < probabilities, "yes", "no"), probabilities


@pytest.fixture(scope="module")
def table():
    return generate_table(200)[:2]


def test_default_classifier_approaches_the_true_probabilities():
    X, y, _ = generate_table(3200)
    X_test, y_test, expected = generate_table(4000, seed=1)
    model = DBNClassifier(n_iter=10, random_state=0).fit(X, y)
    assert len(model.networks_) == 5
    assert model.chosen_["pretrained_fraction"] in (0, 0.5, 1)
    probabilities = model.predict_proba(X_test)[:, 1]
    assert log_loss(y_test, probabilities) < log_loss(y_test, expected) + 0.01
    assert np.abs(probabilities - expected).mean() < 0.04


def test_regressor_learns_calendar_fields_beyond_the_training_range():
    times = pd.Series(pd.date_range("2023-01-01", periods=3000, freq="5h"))
    y = 3.0 * (times.dt.hour == 8) + 2.0 * (times.dt.day_of_week == 5)
    model = DBNRegressor(n_iter=10, **SMALL).fit(times[:1000].to_frame("time"), y[:1000])
    assert model.score(times[2000:].to_frame("time"), y[2000:]) > 0.9


def test_more_categories_than_one_hot_columns_are_embedded(rng):
    effects = rng.normal(size=700)
    codes = np.arange(8400) % 700
    X = pd.DataFrame({"product": pd.Categorical([f"item {code}" for code in codes])})
    model = DBNRegressor(n_iter=4, **SMALL).fit(X, effects[codes])
    assert model.score(X[:700], effects) > 0.9


def test_unseen_category_equals_a_missing_one_and_missing_number_the_median(table):
    X, y = table
    model = DBNClassifier(n_iter=3, **SMALL).fit(X, y)
    new = pd.DataFrame({"amount": [np.nan, X.amount.median()], "shop": ["online", None]})
    assert_allclose(*model.predict_proba(new), atol=1e-6)


def test_column_without_information_in_labeled_rows_has_no_effect(table):
    X, y = table
    unlabeled = X.assign(constant=1.0, later=np.arange(200) % 2)
    model = DBNClassifier(n_iter=3, **SMALL)
    model.fit(X.assign(constant=1.0, later=0), y, X_unlabelled=unlabeled)
    expected = model.predict_proba(X.assign(constant=1.0, later=0))
    assert_allclose(model.predict_proba(X.assign(constant=9.0, later=1)), expected, atol=1e-6)


def test_duplicate_rows_do_not_make_random_labels_look_predictable(rng):
    X = pd.DataFrame(rng.normal(size=(100, 6))).add_prefix("x")
    y = rng.integers(2, size=100)
    model = DBNClassifier(n_iter=20, **SMALL).fit(pd.concat([X] * 6), np.tile(y, 6))
    assert min(epoch["validation_loss"] for epoch in model.history_) > 0.6


def test_rows_of_one_group_share_a_fold(rng):
    patients = np.arange(600) % 100
    X = pd.DataFrame(rng.normal(size=(100, 6))[patients] + rng.normal(0, 0.01, (600, 6)))
    X = X.add_prefix("x").assign(patient_id=patients + 1000)
    model = DBNClassifier(n_iter=20, **SMALL).fit(X, rng.integers(2, size=100)[patients])
    assert min(epoch["validation_loss"] for epoch in model.history_) > 0.6


def test_sample_weight_shifts_the_probabilities():
    X = pd.DataFrame({"shop": ["north", "south"] * 200})
    y = np.arange(400) // 2 % 2
    model = DBNClassifier(n_iter=5, **SMALL).fit(X, y, sample_weight=1 + 3 * y)
    assert_allclose(model.predict_proba(X[:2])[:, 1], 0.8, atol=0.04)


def test_validation_argument_is_never_trained_on(table):
    X, _ = table
    models = [
        DBNRegressor(n_iter=1, **SMALL).fit(X, X.amount, validation=(X, sign * X.amount))
        for sign in (1, -1)
    ]
    assert_array_equal(models[0].predict(X), models[1].predict(X))
    assert models[0].history_ != models[1].history_


@pytest.mark.parametrize("step_count", [3, 44])
@pytest.mark.usefixtures("single_step_chunks")
def test_resumed_fit_is_bitwise_identical(table, tmp_path, step_count):
    model = DBNClassifier(n_iter=3, **SMALL | {"init": "stack"}, pretrain={"n_iter": 1})
    expected = model.fit(*table).predict_proba(table[0])
    with pytest.raises(Interrupted):
        model.fit(*table, context=FitContext(create_stopping_manager(tmp_path / "c", step_count)))
    model.fit(*table, context=FitContext(CheckpointManager(tmp_path / "c", math.inf)))
    assert_array_equal(model.predict_proba(table[0]), expected)


def test_warm_start_continues_every_member(table):
    X, _ = table
    start = DBNRegressor(n_iter=5, **SMALL).fit(X, X.amount)
    expected = start.predict(X)
    assert_array_equal(DBNRegressor(n_iter=0).fit(X, X.amount, start=start).predict(X), expected)
    model = DBNRegressor(n_iter=5, random_state=0).fit(X, X.amount, start=start)
    assert model.score(X, X.amount) > start.score(X, X.amount)
    assert_array_equal(start.predict(X), expected)


def test_saved_ensemble_keeps_its_decisions(table, tmp_path):
    model = DBNClassifier(n_iter=2, threshold="f1", **SMALL).fit(*table)
    model.save(tmp_path)
    assert_array_equal(dbnpipe.load(tmp_path).predict(table[0]), model.predict(table[0]))


@pytest.mark.parametrize("row_count", [2, 3, 7])
def test_tiny_table_trains(row_count):
    X = pd.DataFrame({"amount": np.linspace(2.5, 9.5, row_count)})
    model = DBNClassifier(n_iter=2, random_state=0).fit(X, np.arange(row_count) % 2)
    assert np.isfinite(model.predict_proba(X)).all()


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_array_is_embedded_on_request(rng, convert):
    x = rng.normal(size=(300, 2))
    model = DBNRegressor(n_iter=20, embedding=4, n_labels=250, **SMALL).fit(
        convert(x), x[:, 0] ** 2
    )
    assert model.embedding_encoder_
    assert model.score(convert(x), x[:, 0] ** 2) > 0.9


@pytest.mark.parametrize("settings", [{"layers": (4,)}, {"embedding": 0}, {"adversarial": 0.1}])
def test_specified_architecture_is_one_plain_network(table, settings):
    model = DBNClassifier(n_iter=1, init="random", **settings).fit(*table)
    assert model.embedding_encoder_ is None
    assert model.get_validation_model() is model


def test_frame_of_pixels_is_not_embedded():
    X, y = load_digits(return_X_y=True, as_frame=True)
    model = DBNClassifier(n_iter=1, init="random", random_state=0).fit(X, y)
    assert model.embedding_encoder_ is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"embedding": 4, "frozen": True}, "frozen cannot be used with embedding networks"),
        ({"embedding": 0, "ensemble_size": 3}, "need a positive embedding"),
        ({"embedding": 17}, "embedding cannot be 17"),
        ({"threshold": 0.2, "class_weight": "balanced"}, "set only one"),
        ({"class_weight": {"Yes": 2}}, "unknown class in class_weight 'Yes'; did you mean 'yes'"),
        ({"threshold": "f1", "layers": (), "init": "random"}, "needs validation rows"),
    ],
)
def test_conflicting_settings_are_rejected(table, settings, message):
    with pytest.raises(InputError, match=message):
        DBNClassifier(n_iter=1, **settings).fit(*table)


def test_threshold_needs_two_classes(table):
    X, _ = table
    with pytest.raises(InputError, match="threshold needs two classes, but y has 4"):
        DBNClassifier(threshold=0.3).fit(X, X.shop)
    with pytest.raises(InputError, match="threshold needs classes"):
        DBNRegressor(threshold=0.3).fit(X, X.amount)


@pytest.mark.parametrize("embedding", [{"embedding": 0, "ensemble_size": "auto"}, {}])
def test_decision_settings_change_predictions_but_not_probabilities(table, embedding):
    X, y = table
    settings = SMALL | embedding | {"n_iter": 10}
    probabilities = DBNClassifier(**settings).fit(X, y).predict_proba(X)
    thresholds = [
        ({"threshold": 0.2}, 0.2),
        ({"class_weight": {"yes": 3}}, 0.25),
        ({"class_weight": "balanced"}, np.mean(y == "yes")),
    ]
    for decision_settings, threshold in thresholds:
        model = DBNClassifier(**settings, **decision_settings).fit(X, y)
        assert_array_equal(model.predict_proba(X), probabilities)
        assert_array_equal(model.predict(X) == "yes", probabilities[:, 1] > threshold)
        assert len(set(model.predict(X))) == 2


@pytest.mark.parametrize(("column_count", "network_count"), [(63, 10), (64, 1)])
def test_narrow_array_gets_ensemble(column_count, network_count, rng):
    X = rng.normal(size=(60, column_count))
    model = DBNClassifier(n_iter=1, pretrain={"n_iter": 1}).fit(X, X[:, 0] > 0)
    assert len(model.networks_) == network_count
