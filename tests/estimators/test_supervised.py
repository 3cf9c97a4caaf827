"""DBNClassifier and DBNRegressor: accuracy, pretraining, and the models that `start` accepts."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.datasets import make_friedman1

from dbnpipe import DBM, DBN, RBM, DBNClassifier, DBNRegressor
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import create_constructor
from dbnpipe.errors import InputError
from dbnpipe.estimators.encoder_base import EncoderBase
from dbnpipe.estimators.model import Model
from dbnpipe.layers.network import Network
from dbnpipe.settings import TrainingSettings
from dbnpipe.settings.choices import CLASSIFIER_INITIALIZERS


class RandomEncoder(EncoderBase):
    """An encoder from outside the package."""

    settings_type = TrainingSettings
    __init__ = create_constructor(TrainingSettings)

    def fit(self, X):
        with self._start_fit(X):
            sizes = [self.preprocessor_.width, 12, 6]
            self.encoder_ = Network.create_random(sizes, ["relu", "relu"], CounterRNG(0))
        return self


class SquaredColumns(Model):
    """A feature extractor from outside the package, which has no network."""

    settings_type = TrainingSettings
    __init__ = create_constructor(TrainingSettings)

    def fit(self, X):
        with self._start_fit(X):
            return self

    def compute_features(self, rows):
        return np.square(rows)


@pytest.fixture
def small_digits(digits):
    x, y, _, _ = digits
    return x[:60], y[:60]


@pytest.mark.parametrize("init", ["stack", "autoencoder", "random"])
def test_classifier_is_accurate_with_each_init(digits, init):
    x_train, y_train, x_test, y_test = digits
    class_names = np.array(list("abcdefghij"))
    model = DBNClassifier((100, 50), init=init, dropout=0.1, n_iter=30, random_state=0)
    model.fit(x_train, class_names[y_train])
    assert model.score(x_test, class_names[y_test]) > 0.95
    assert_allclose(model.predict_proba(x_test).sum(axis=1), 1, rtol=1e-5)


def test_bfloat16_training_is_accurate_and_predicts_in_float32(digits):
    x_train, y_train, x_test, y_test = digits
    model = DBNClassifier((200,), init="random", precision="bfloat16", n_iter=20, random_state=0)
    assert model.fit(x_train, y_train).score(x_test, y_test) > 0.96
    hidden, output = model.network_.layers
    activations = np.maximum(x_test / 16 @ hidden.coupling.to_numpy() + hidden.bias, 0)
    expected = softmax(activations @ output.coupling.to_numpy() + output.bias, axis=1)
    assert_allclose(model.predict_proba(x_test), expected, atol=1e-5)


def test_pretraining_uses_unlabeled_rows(digits):
    x, y, x_test, y_test = digits
    model = DBNClassifier((50,), n_iter=0, random_state=0)
    model.fit(x[:50], y[:50], X_unlabelled=x[50:])
    stack = DBN((50,), random_state=0).fit(x)
    assert_array_equal(model.network_.layers[0].bias, stack.rbms_[0].intercept_hidden_)
    model.set_params(n_iter=200).fit(x[:50], y[:50], X_unlabelled=x[50:])
    assert model.score(x_test, y_test) > 0.7


def test_regressor_fits_target_with_large_offset_and_scale():
    x, y = make_friedman1(700, noise=0.5, random_state=0)
    y = 1e9 + 1e3 * y
    model = DBNRegressor((64, 32), random_state=0).fit(x[:500], y[:500])
    assert model.score(x[500:], y[500:]) > 0.9  # a linear model reaches 0.75


def test_validation_skips_rows_of_unknown_class(small_digits):
    x, y = small_digits
    is_known = y < 5
    model = DBNClassifier((8,), init="random", n_iter=1, random_state=0)
    known = (x[is_known], y[is_known])
    expected = model.fit(*known, validation=known).history_
    assert model.fit(*known, validation=(x, y)).history_ == expected
    model.fit(*known, validation=(x[~is_known], y[~is_known]))
    assert "validation_error" not in model.history_[-1]


def test_external_encoder_initializes_hidden_layers(small_digits):
    x, y = small_digits
    encoder = RandomEncoder().fit(x)
    model = DBNClassifier((12,), n_iter=0).fit(x, y, start=encoder)
    assert model.network_.sizes == [64, 12, 10]
    assert model.frozen_model is None
    assert_array_equal(model.get_input_weights().weights, encoder.get_input_weights().weights)


def test_external_extractor_supplies_frozen_features(rng):
    x = rng.normal(size=(300, 2))
    y = np.square(x).sum(axis=1) > 1.4  # linearly separable only in the squares
    extractor = SquaredColumns().fit(x)
    model = DBNClassifier(frozen=True, n_iter=20, learning_rate=0.1, random_state=0)
    assert model.fit(x, y, start=extractor).score(x, y) > 0.9
    assert isinstance(model.frozen_model, SquaredColumns)
    assert model.get_input_weights() is None
    with pytest.raises(InputError, match="SquaredColumns, which cannot be fine-tuned; set frozen"):
        DBNClassifier().fit(x, y, start=extractor)


def test_input_weights_of_finetuned_dbm_exclude_top_down_inputs(small_digits):
    x, y = small_digits
    dbm = DBM((6, 3), n_iter=0, pretrain={"n_iter": 0}).fit(x)
    model = DBNClassifier(n_iter=0).fit(x, y, start=dbm)
    assert model.network_.sizes[0] == 64 + 3
    assert_array_equal(model.get_input_weights().weights, dbm.components_)


def test_unsupported_start_raises(small_digits):
    x, y = small_digits
    with pytest.raises(InputError, match="start must be a DBN, a DBM, an encoder or"):
        DBNClassifier().fit(x, y, start=RBM(3, n_iter=0).fit(x))
    regressor = DBNRegressor((), init="random", n_iter=0).fit(x, y)
    with pytest.raises(InputError, match="a DBNClassifier cannot start from a DBNRegressor"):
        DBNClassifier().fit(x, y, start=regressor)


def test_external_init_requires_start(small_digits, monkeypatch):
    x, y = small_digits
    names = [*CLASSIFIER_INITIALIZERS.names, "random_encoder"]
    monkeypatch.setattr(CLASSIFIER_INITIALIZERS, "names", names)
    model = DBNClassifier(init="random_encoder", n_iter=0)
    with pytest.raises(InputError, match=r"init='random_encoder' .* pass a fitted one as start"):
        model.fit(x, y)
    assert model.fit(x, y, start=RandomEncoder().fit(x)).network_.sizes == [64, 12, 6, 10]


@pytest.mark.parametrize("missing_label", [np.nan, None])
@pytest.mark.parametrize("create_labels", [list, tuple, pd.Series])
def test_missing_string_label_is_rejected(rng, create_labels, missing_label):
    y = create_labels(["cat", "dog", missing_label] * 10)
    with pytest.raises(InputError, match="y contains NaN or None, first at index 2"):
        DBNClassifier((4,), init="random", n_iter=1).fit(rng.random((30, 3)), y)


def test_string_nan_is_a_class(rng):
    model = DBNClassifier((4,), init="random", n_iter=1)
    model.fit(rng.random((30, 3)), ["cat", "nan"] * 15)
    assert model.classes_.tolist() == ["cat", "nan"]
