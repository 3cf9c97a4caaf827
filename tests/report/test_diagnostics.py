"""The warnings at the top of the report."""

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression

from dbnpipe import DBNClassifier, DeepAutoencoder, EnergyModel
from dbnpipe.energies import Draws
from dbnpipe.evaluation.baselines import Baselines
from dbnpipe.evaluation.metrics import evaluate_predictions
from dbnpipe.evaluation.predictions import Predictions
from dbnpipe.evaluation.run_result import RunResult, Split
from dbnpipe.families.dispatch import collect_report_content
from dbnpipe.report.diagnostics import detect_overfitting, diagnose_run
from tests.support.prediction_runs import create_run, sample_rare_class


def collect_warnings(section, model, x, y=None, **metrics):
    """Return all warnings as one text, for a run of one model. With `y`, `x` is also tested."""
    splits = {"train": Split(x)}
    if y is not None:
        splits = dict.fromkeys(("train", "test"), Split(x, np.arange(len(x)), y))
    run = RunResult({section: model}, splits)
    warnings = list(diagnose_run(run, metrics))
    for content in collect_report_content(run, metrics):
        warnings += content.warnings
    return " ".join(warnings)


@pytest.fixture
def classifier(digits):
    x_train, y_train, x_test, y_test = digits
    model = DBNClassifier((64,), init="random", n_iter=10, random_state=0)
    return model.fit(x_train, y_train, validation=(x_test, y_test))


def diagnose_predictions(run, history=(), baselines=None):
    vars(run.final_model).update(
        history_=history,
        chosen_={},
        is_for_pretraining=False,
        max_width=1,
        get_submodels=dict,
        compute_hidden_activations=lambda rows: [],
    )
    return " ".join(diagnose_run(run, evaluate_predictions(run), baselines))


def test_accurate_classifier_has_no_warnings(classifier, digits):
    assert collect_warnings("classifier", classifier, *digits[:2], test_error=0.03) == ""


def test_useful_model_of_rare_class_has_no_warning_although_it_never_predicts_it(rng):
    x, y = sample_rare_class(rng, 1000)
    run = create_run(LogisticRegression(), sample_rare_class(rng, 1000), test=(x, y))
    assert set(run.final_model.estimator.predict(x)) == {"normal"}
    assert diagnose_predictions(run) == ""


@pytest.mark.parametrize("estimator", [DummyClassifier(), LogisticRegression()])
def test_warns_if_classifier_is_at_chance_level(rng, estimator):
    x, y = sample_rare_class(rng, 2000)
    run = create_run(estimator, (x[:1000, 1:], y[:1000]), test=(x[1000:, 1:], y[1000:]))
    assert "majority class" in diagnose_predictions(run)


def test_warns_if_test_rows_have_one_class(rng):
    x, y = sample_rare_class(rng, 200)
    run = create_run(LogisticRegression(), (x, y), test=(x[y == "normal"], y[y == "normal"]))
    assert diagnose_predictions(run).startswith("All test rows have the class normal")


def test_gap_to_training_loss_is_no_overfitting_if_model_matches_baselines(rng):
    data = sample_rare_class(rng, 200)
    run = create_run(LogisticRegression(), data, test=data)
    history = [{"epoch": 1, "loss": 0.1, "validation_loss": 0.3}]
    own = run.predict_split("test")
    perfect = Predictions(own.targets, own.targets, own.classes, np.eye(2)[own.targets])
    assert diagnose_predictions(run, history, Baselines(own, {"": own}, 200, 200)) == ""
    assert "overfits" in diagnose_predictions(run, history, Baselines(own, {"": perfect}, 200, 200))


def test_epochs_that_early_stopping_discards_are_no_overfitting():
    history = [
        {"epoch": 1, "loss": 1.0, "validation_loss": 1.0},
        {"epoch": 2, "loss": 0.5, "validation_loss": 1.5},
    ]
    assert "minimum was at epoch 1" in detect_overfitting("model", history)
    assert detect_overfitting("model", history, stops_early=True) == ""


def test_warns_of_dead_units(classifier, digits):
    classifier.network_.layers[0].bias[:] = -100
    assert "64 of the 64 units in layer 1" in collect_warnings(
        "classifier", classifier, *digits[:2]
    )


def test_warns_of_overfitting(digits, rng):
    x_train, y_train, x_test, y_test = digits
    model = DBNClassifier((64,), init="random", n_iter=150, random_state=0)
    model.fit(x_train[:100], rng.permutation(y_train[:100]), validation=(x_test, y_test))
    assert "The classifier overfits" in collect_warnings("classifier", model, x_train, y_train)


@pytest.mark.parametrize(("chain_spacing", "expects_warning"), [(0, False), (50, True)])
def test_warns_if_energy_chains_do_not_mix(rng, monkeypatch, chain_spacing, expects_warning):
    x = rng.normal(size=(50, 1))
    model = EnergyModel(layers=(4,), n_components=None, n_iter=0, random_state=0).fit(x)

    def run_chains(chain_count, draw_count):
        centers = chain_spacing * np.arange(chain_count)[:, None]
        values = centers + rng.normal(size=(draw_count, chain_count, 1))
        return Draws(values, acceptance=0.9, step_size=0.1)

    monkeypatch.setattr(model, "run_chains", run_chains)
    assert ("do not mix" in collect_warnings("energy", model, x)) == expects_warning


@pytest.mark.parametrize(("init", "expects_warning"), [("auto", True), ("stack", False)])
def test_warns_if_autoencoder_restarted_from_pca(rng, init, expects_warning):
    x = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 30))
    warnings = collect_warnings("autoencoder", DeepAutoencoder((16, 3), init=init).fit(x), x)
    assert ("the latent vectors are PCA's" in warnings) == expects_warning
