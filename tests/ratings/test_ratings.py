"""The RBM for ratings, from Python and from the command line."""

import io
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import dbnpipe
from dbnpipe import RBM, RatingsRBM
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.errors import InputError
from dbnpipe.ratings.objective import COUNT_OFFSET, RatingsObjective
from tests.support.cli import enter_working_directory, invoke_cli, run_inference, run_recipe
from tests.support.numpy_reference import to_float32


@pytest.fixture(scope="module")
def triples():
    """12,000 ratings from biases and two factors, in random order."""
    rng = np.random.default_rng(0)
    scores = (
        3 + rng.normal(0, 0.4, (150, 1)) + rng.normal(0, 0.4, (150, 200)) + rng.normal(0, 0.4, 200)
    )
    scores += 0.6 * rng.normal(size=(150, 2)) @ rng.normal(size=(2, 200))
    users, items = np.divmod(rng.permutation(scores.size)[:12_000], 200)
    ratings = scores[users, items].round().clip(1, 5)
    return pd.DataFrame({"userId": users + 100, "movieId": items, "rating": ratings})


@pytest.fixture(scope="module")
def model(triples):
    return RatingsRBM(random_state=0).fit(triples[:10_000])


def test_product_entries_match_numpy(core, rng):
    left, right = to_float32(rng, 5, 19), to_float32(rng, 7, 19)
    rows, columns = rng.integers(5, size=30), rng.integers(7, size=30)
    actual = core.compute_product_entries(left, right, rows, columns)
    assert_allclose(actual, (left @ right.T)[rows, columns], atol=1e-5)
    with pytest.raises(IndexError):
        core.compute_product_entries(left, right, rows + 5, columns)


def test_hidden_means_match_enumeration_and_unknown_entries_get_no_gradient(rng):
    values = np.float32([[1.5, 0, -0.5, 0], [0, 0, 2, 0]])
    rows = scipy.sparse.csr_array(values)
    objective = RatingsObjective(rows, 3, penalty=0, rng=CounterRNG(0))
    objective.weights[:] = to_float32(rng, 4, 3)
    objective.mask_weights[:] = to_float32(rng, 4, 3)
    states = np.array(list(itertools.product([-1, 1], repeat=3)))
    inputs = values @ objective.weights + (values != 0) @ objective.mask_weights
    scales = np.sqrt(1.5 / (np.array([[2], [1]]) + COUNT_OFFSET))
    expected = softmax(scales * inputs @ states.T, axis=1) @ states
    assert_allclose(objective.compute_hidden_means(rows), expected, atol=1e-5)
    for _, gradient in objective.compute_gradients([rows], 1):
        assert_array_equal(gradient.reshape(4, 3).any(axis=1), [True, False, True, False])


def test_predictions_beat_biases(model, triples):
    test = triples[10_000:]
    errors = [predict(test) - test.rating for predict in (model.predict, model.predict_biases)]
    rmse, bias_rmse = np.sqrt(np.square(errors).mean(axis=1))
    assert rmse < bias_rmse - 0.1


def test_sparse_matrix_is_as_accurate_as_triples(model, triples):
    train, test = triples[:10_000], triples[10_000:].to_numpy()
    matrix = scipy.sparse.coo_array((train.rating, (train.userId, train.movieId)))
    sparse_model = RatingsRBM(random_state=0).fit(matrix)
    expected = model.score(test[:, :2].astype(int), test[:, 2])
    assert sparse_model.score(test[:, :2], test[:, 2]) == pytest.approx(expected, abs=0.03)


def test_recommendations_are_best_unrated_items(model, triples, tmp_path):
    model.save(tmp_path)
    items, ratings = dbnpipe.load(tmp_path).recommend([105, 99], n=200)
    rated = triples[:10_000].query("userId == 105").movieId
    count = 200 - len(rated)
    assert set(items[0, :count]) == set(range(200)) - set(rated)
    assert all(item is None for item in items[0, count:])
    assert (np.diff(ratings[0, :count]) <= 0).all()
    assert_allclose(
        model.predict([(105, item) for item in items[0, :count]]), ratings[0, :count], 1e-5
    )
    assert_allclose(ratings[1], np.sort(model.complete([99])[0])[::-1], 1e-5)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.ones((4, 5)), "has 5 columns"),
        ([(1, 2, "good")], "must be numbers"),
        ([(1, 2, np.nan)], "at least one must be known"),
        ([(1, 2, 3), (None, 2, 4)], "without a user or an item: 1"),
    ],
)
def test_invalid_ratings_name_cause(X, message):
    with pytest.raises(InputError, match=message):
        RatingsRBM().fit(X)


@pytest.mark.usefixtures("skip_figures")
def test_recipe_finds_columns_and_commands_agree(triples, tmp_path, monkeypatch, caplog):
    enter_working_directory(tmp_path, monkeypatch)
    triples.assign(note="x")[["note", "movieId", "rating", "userId"]].to_csv("r.csv", index=False)
    run = run_recipe("r.csv", "--label", "rating", recipe="ratings")
    assert run["metrics"]["test_rmse"] < run["metrics"]["test_bias_rmse"] - 0.1
    output = invoke_cli("recommend", run["model"], "--user", "105", "-n", 3).stdout
    Path("top.csv").write_text(output)
    expected = pd.read_csv(io.StringIO(output)).prediction
    assert_allclose(run_inference("predict", run["model"], "top.csv").prediction, expected, 1e-5)
    assert invoke_cli("run", "ratings", "--dataset", "r.csv").exit_code == 1
    assert "with --label" in caplog.text


def test_dense_rbm_is_stable_with_most_values_missing(rng):
    ratings = (3.5 + rng.normal(0, 0.5, (200, 1)) + rng.normal(0, 0.8, (200, 150))).round()
    observed = np.where(rng.random(ratings.shape) < rng.exponential(0.06, 150), ratings, np.nan)
    completed = RBM(10, n_iter=20, random_state=1).fit(observed).complete(observed, n_sweeps=50)
    is_scored = np.isnan(observed) & (np.isfinite(observed).sum(axis=0) >= 5)
    assert np.sqrt(np.square(completed - ratings)[is_scored].mean()) < 1.1 * ratings.std()
