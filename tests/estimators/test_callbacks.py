"""Epoch callbacks, through scikit-learn's protocol and through `EpochCallback`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.callback import FitCallback, ScoringMonitor

from dbnpipe import DBN, RBM, DBNClassifier, DeepAutoencoder, EpochCallback
from tests.support.epoch_models import create_case, for_each_model
from tests.support.estimators import compute_outputs


def record_epochs(model, *arguments):
    epochs = []
    model.set_callbacks(EpochCallback(epochs.append)).fit(*arguments)
    return epochs


@for_each_model
def test_callback_sees_each_epoch_and_changes_no_saved_byte(name, digits, tmp_path):
    model, x, y = create_case(name, digits)
    clone(model).fit(x, y).save(tmp_path / "plain")
    *_, first, last = record_epochs(model, x, y)
    model.save(tmp_path / "observed")
    for path in (tmp_path / "plain").iterdir():
        assert (tmp_path / "observed" / path.name).read_bytes() == path.read_bytes()

    assert (first.number, last.number) == (1, 2)
    assert [first.metrics, last.metrics] == getattr(model, "rbms_", [model])[-1].history_
    assert_array_equal(compute_outputs(last.estimator, x), compute_outputs(model, x))
    assert (compute_outputs(first.estimator, x) != compute_outputs(model, x)).any()


def test_stop_gives_model_of_shorter_fit_even_if_callback_samples(digits):
    x = digits[0][:40]

    def sample_and_stop(epoch):
        epoch.estimator.gibbs(x)
        epoch.estimator.intercept_hidden_ = 100
        return np.equal(epoch.number, 2)

    model = RBM(5, schedule="constant", n_chains=None, n_iter=2, random_state=0)
    stopped = clone(model).set_params(n_iter=9).set_callbacks(EpochCallback(sample_and_stop))
    assert_array_equal(stopped.fit(x).transform(x), model.fit(x).transform(x))


def test_stop_ends_one_stage_and_other_true_values_do_not_stop(digits):
    callback = EpochCallback(lambda epoch: epoch.stage.startswith("layer 1") or 17)
    dbn = DBN((5, 3), n_iter=3).set_callbacks(callback).fit(digits[0][:40])
    assert [len(rbm.history_) for rbm in dbn.rbms_] == [1, 3]


def test_pretraining_is_reported_but_epoch_search_is_not(digits, monkeypatch):
    monkeypatch.setattr("dbnpipe.estimators.auto_defaults.choose_epoch_count", lambda *_: 3)
    x, y = digits[0][:25], digits[1][:25]
    model = DBNClassifier((5, 3), n_iter="auto", pretrain={"n_iter": 1}, random_state=0)
    first, second, *others = record_epochs(model, x, y)
    assert (first.stage, second.stage) == ("layer 1: RBM 64-5", "layer 2: RBM 5-3")
    assert (first.estimator.transform(x).shape, second.estimator.sizes) == ((25, 5), [5, 3])
    assert [epoch[:2] for epoch in others] == [
        ("classifier 64-5-3-8", number + 1) for number in range(model.chosen_["n_iter"])
    ]


def test_ensemble_trials_are_not_reported(digits):
    epochs = record_epochs(*create_case("ensemble", digits))
    assert [(epoch.number, len(epoch.estimator.networks_)) for epoch in epochs] == [(1, 2), (2, 2)]


def test_restart_from_pca_is_a_stage_of_its_own(digits):
    model = DeepAutoencoder((8, 2), n_iter=1, pretrain={"n_iter": 0}, random_state=0)
    stages = [epoch.stage for epoch in record_epochs(model, digits[0][:40])]
    assert stages == ["autoencoder 64-8-2-8-64", "autoencoder 64-8-2-8-64 from PCA"]


def test_scoring_monitor_scores_only_epochs_of_the_classifier(digits):
    model, x, y = create_case("classifier", digits)
    monitor = ScoringMonitor(scoring_train="accuracy")
    model.set_callbacks(monitor).fit(x, y)
    scores = [row["accuracy"] for row in monitor.get_logs().train_scores]
    # The last score is that of the finished fit.
    assert_allclose(scores, [*(1 - epoch["error"] for epoch in model.history_), model.score(x, y)])


def test_failing_callback_is_torn_down_and_leaves_estimator_unfitted(digits):
    calls = []

    class FailingCallback(FitCallback):
        def on_fit_task_end(self, estimator, context):
            raise KeyError(context.task_name)

        def teardown(self, estimator, context):
            calls.append("teardown")

    model = RBM(5).set_callbacks(FailingCallback())
    attribute_names = set(vars(model))
    with pytest.raises(KeyError, match="epoch"):
        model.fit(digits[0][:40])
    assert (calls, set(vars(model))) == (["teardown"], attribute_names)
