"""SpikingRBM as a classifier and as a feature extractor."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

from dbnpipe import DBNClassifier, SpikingRBM, load
from dbnpipe.errors import InputError


def test_label_neurons_and_firing_rates_classify_digits(digits, tmp_path):
    x_train, y_train, x_test, y_test = digits
    is_unlabeled = np.arange(len(y_train)) % 5 == 0
    labels = np.where(is_unlabeled, None, y_train.astype(str))
    SpikingRBM(n_iter=30, random_state=0).fit(x_train, labels).save(tmp_path)
    model = load(tmp_path)
    assert model.score(x_test, y_test.astype(str)) > 0.85

    firing_rates = model.transform(x_test)
    assert abs(firing_rates.mean() - model.sparsity) < 0.03
    assert_array_equal(model.transform(x_test[7:9]), firing_rates[7:9])

    classifier = DBNClassifier(frozen=True, n_iter=30, random_state=0)
    assert classifier.fit(x_train, y_train, start=model).score(x_test, y_test) > 0.93


def test_max_spikes_scales_with_inference_step_count(rng):
    x = np.float32([[0] * 64, [1] * 64])
    model = SpikingRBM(3, max_spikes=100, n_steps=10, n_read_steps=30, n_iter=0).fit(x, [0, 1])

    spikes = model.neurons_.encode(x[1:], rng.random((1, 64), np.float32))

    assert len(spikes) == 30
    assert 280 < spikes.sum() <= 300


def test_training_is_independent_of_thread_count(digits):
    x_train, y_train, _, _ = digits
    model = SpikingRBM(300, n_iter=1, batch_size=200, random_state=0)
    with threadpool_limits(1):
        expected = model.fit(x_train, y_train).components_
    with threadpool_limits(2):
        assert_array_equal(model.fit(x_train, y_train).components_, expected)


def test_values_outside_unit_range_raise_input_error(digits):
    x_train, y_train, _, _ = digits
    with pytest.raises(InputError, match="firing rates need values in"):
        SpikingRBM(preprocess={"scale": "standard"}).fit(x_train, y_train)


def test_finetuning_raises_input_error(digits):
    x_train, y_train, _, _ = digits
    model = SpikingRBM(labels=False, n_iter=0).fit(x_train)
    with pytest.raises(InputError, match="cannot be fine-tuned; set frozen"):
        DBNClassifier().fit(x_train, y_train, start=model)
