"""Behavior that all estimators share: scikit-learn's API, input formats and determinism."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_limits

from dbnpipe import DBM, DBN, RBM, Autoencoder, DBNClassifier, DBNRegressor, DeepAutoencoder
from dbnpipe.errors import InputError
from tests.support.estimators import SMALL_ESTIMATORS, compute_outputs

EXPECTED_FAILED_CHECKS = {
    f"check_sample_weight_equivalence_on_{kind}_data": "weighted rows are drawn at random"
    for kind in ("dense", "sparse")
}


@parametrize_with_checks(SMALL_ESTIMATORS, expected_failed_checks=lambda _: EXPECTED_FAILED_CHECKS)
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("model", SMALL_ESTIMATORS)
def test_fit_is_independent_of_array_dtype_and_layout(model, digits):
    x = (digits[0][:90] > 7).astype(np.float32)
    y = digits[1][:90]
    read_only = x.copy()
    read_only.flags.writeable = False
    strided = np.repeat(x, 2, axis=1)[:, ::2]
    variants = [
        x.astype(np.int8),
        x.astype(bool),
        x.astype(float),
        np.asfortranarray(x),
        strided,
        read_only,
        x.tolist(),
        scipy.sparse.csr_array(x),
        scipy.sparse.csc_matrix(x),
    ]
    expected = compute_outputs(clone(model).fit(x, y), x)
    for variant in variants:
        assert_allclose(compute_outputs(clone(model).fit(variant, y), variant), expected, atol=1e-6)


@pytest.mark.parametrize("model", SMALL_ESTIMATORS)
def test_outputs_are_independent_of_batch_and_pickling(model, digits):
    x, y, _, _ = digits
    model = clone(model).fit(x, y)
    expected = compute_outputs(model, x)[:3]
    assert_array_equal(np.vstack([compute_outputs(model, row[None]) for row in x[:3]]), expected)
    assert_array_equal(compute_outputs(pickle.loads(pickle.dumps(model)), x[:3]), expected)


@pytest.mark.parametrize(
    "model",
    [
        RBM(20),
        RBM(20, visible="gaussian"),
        RBM(20, hidden="categorical", dropout=0.2),
        DBN((20, 5)),
        DBM((20, 5)),
        Autoencoder(20),
        DeepAutoencoder((20, 5)),
        DBNRegressor((20,)),
        DBNRegressor((), init="random"),
        DBNClassifier((20,), init="random", preprocess={"scale": "standard"}),
    ],
    ids=repr,
)
@pytest.mark.parametrize("max_value", [1, 9])
def test_csr_inference_equals_dense_inference(model, max_value, rng):
    x = scipy.sparse.random_array((60, 300), density=0.02, format="csr", rng=rng) * max_value
    model = clone(model).set_params(n_iter=1, random_state=0).fit(x, np.arange(60) % 3)
    infer = getattr(model, "predict", None) or model.transform
    assert_array_equal(infer(x), infer(x.toarray()))
    assert_array_equal(infer(x > 0.5), infer(x.toarray() > 0.5))
    assert_array_equal(infer(scipy.sparse.csr_array((2, 300))), infer(np.zeros((2, 300))))

    # Its column indices are unsorted, and one is duplicated.
    noncanonical = scipy.sparse.csr_array(([0.5, 1, 0.25], [200, 3, 200], [0, 3]), (1, 300))
    assert_array_equal(infer(noncanonical), infer(noncanonical.toarray()))
    assert noncanonical.nnz == 3

    x.data[0] = np.nan
    assert_array_equal(infer(x), infer(x.toarray()))
    x.data[0] = 1e300
    with pytest.raises(ValueError, match="too large"):
        infer(x)


def test_fit_depends_on_seed_but_not_on_thread_count(digits):
    x, y, _, _ = digits
    one_epoch = {"n_iter": 1, "batch_size": 50}
    model = DBNClassifier(
        (400, 300, 20),
        init="autoencoder",
        preprocess={"whiten": "zca"},
        pretrain=one_epoch,
        autoencoder=one_epoch,
        dropout=0.2,
        n_iter=1,
        random_state=0,
    )
    results = []
    for thread_count in (1, 2, 3):
        with threadpool_limits(thread_count):
            results.append(model.fit(x, y).predict_proba(x).tobytes())
    assert len(set(results)) == 1
    assert model.set_params(random_state=1).fit(x, y).predict_proba(x).tobytes() != results[0]


def test_memory_mapped_rows_give_identical_model(digits, monkeypatch):
    x_train, y_train, x_test, _ = digits
    model = DBNClassifier((20, 9), preprocess={"whiten": "pca"}, n_iter=1, random_state=0)
    expected = clone(model).fit(x_train, y_train).predict_proba(x_test)
    monkeypatch.setattr("dbnpipe.utils.blockwise.MAX_IN_MEMORY_BYTES", 0)
    assert_array_equal(model.fit(x_train, y_train).predict_proba(x_test), expected)


def test_parallel_grid_search_works_after_fit(digits):
    x, y, _, _ = digits
    model = DBNClassifier((300,), n_iter=3, pretrain={"n_iter": 1}, random_state=0).fit(x, y)
    grid = {"learning_rate": np.array([1e-7, 1e-2]), "batch_size": np.array([32])}
    search = GridSearchCV(model, grid, n_jobs=2, cv=2, error_score="raise").fit(x, y)
    assert search.best_params_["learning_rate"] == 1e-2


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (RBM(0), "n_components cannot be 0"),
        (RBM(method="pdc"), "did you mean 'pcd'"),
        (RBM(learning_rate=float("nan")), "learning_rate"),
        (RBM(preprocess={"witen": "pca"}), "did you mean 'preprocess.whiten'"),
        (RBM(visible="gaussian", learning_rate=100), "diverged"),
        (DBN((3,), layer={2: {}}), "layer.2 is set"),
        (DeepAutoencoder((3,), loss="cross_entropy", preprocess={"whiten": "pca"}), "Bernoulli"),
        (DBNClassifier((3,), pretrain={"layers": [4, 3]}), "must be the first"),
    ],
)
def test_invalid_setting_raises_and_leaves_estimator_unfitted(model, message, digits):
    x, y, _, _ = digits
    with pytest.raises(InputError, match=message):
        model.fit(x[:100], y[:100])
    assert not [name for name in vars(model) if name.endswith("_")]
