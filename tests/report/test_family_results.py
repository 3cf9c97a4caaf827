"""The metrics, reports and command outputs of the energy, contrastive and spiking recipes.

The expected values come from the saved weights, by NumPy and scikit-learn.
"""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import expit, log_softmax, logsumexp, softmax
from sklearn.metrics import zero_one_loss
from sklearn.preprocessing import MinMaxScaler, StandardScaler, normalize

import dbnpipe
from dbnpipe.backend.rng import CounterRNG
from tests.support.cli import enter_working_directory, invoke_cli, run_inference, run_recipe
from tests.support.numpy_reference import to_numpy
from tests.support.sample_arrays import assign_dataset_splits, store_dataset
from tests.support.spiking_reference import simulate_lif

TABLE_PATH = "points.csv"
COLUMNS = ["a", "$b"]  # Matplotlib must not parse the "$"
ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": expit,
    "tanh": np.tanh,
}


@pytest.fixture
def table(tmp_path, monkeypatch, rng):
    """The rows in `TABLE_PATH`, with the additional column "split"."""
    enter_working_directory(tmp_path, monkeypatch)
    table = pd.DataFrame(rng.normal(size=(200, 2)), columns=COLUMNS)
    table["side"] = np.where(table.a > 0, "left", "right")
    table.to_csv(TABLE_PATH, index=False)
    return table.assign(split=assign_dataset_splits(store_dataset(TABLE_PATH, "side")))


def run_short_recipe(recipe):
    return run_recipe(TABLE_PATH, "--label", "side", f"--set={recipe}.n_iter=3", recipe=recipe)


def assert_report_shows(run, figure_title, headline):
    page = Path(run["report"]).read_text(encoding="utf-8")
    assert f'alt="{figure_title}"' in page
    assert f"<b>{headline}</b>" in page


def scale_table(table, scaler):
    """Fit a scikit-learn scaler to the training split, and apply it to all rows."""
    return scaler.fit(table.loc[table.split == "train", COLUMNS]).transform(table[COLUMNS])


def run_network(network, x):
    for layer in network.layers:
        x = ACTIVATIONS[layer.activation](x @ to_numpy(layer.coupling) + layer.bias)
    return x


def compute_energies(model, x):
    mixture, neural = model.energy_.factors
    log_densities = [
        stats.multivariate_normal(mean, np.linalg.inv(whitening @ whitening.T)).logpdf(x)
        for mean, whitening in zip(mixture.means, mixture.whitenings.astype(float), strict=True)
    ]
    log_mixture = logsumexp(mixture.log_weights[:, None] + log_densities, axis=0)
    return run_network(neural.network, x)[:, 0] - log_mixture


def compute_score_matching_loss(model, x, step=1e-3):
    """Return the mean of |grad E|**2 / 2 - v' H v, with the metric's random signs v."""

    def compute_energies_at(offset):
        return compute_energies(model, x + step * offset)

    derivatives = [
        (compute_energies_at(axis) - compute_energies_at(-axis)) / (2 * step) for axis in np.eye(2)
    ]
    signs = np.sign(CounterRNG(0).sample_uniform(x.shape) - 0.5).astype(float)
    differences = compute_energies_at(signs) - 2 * compute_energies_at(0)
    curvatures = (differences + compute_energies_at(-signs)) / step**2
    return np.mean(np.square(derivatives).sum(0) / 2 - curvatures)


def compute_info_nce_loss(model, x):
    """Return the loss relative to chance, for the metric's row order and random views."""
    x = x[np.random.default_rng(0).permutation(len(x))].astype(np.float32)
    views = model.create_augmentation()(np.vstack([x, x]), CounterRNG(0))
    embeddings = normalize(run_network(model.head_, run_network(model.encoder_, views)))
    logits = embeddings @ embeddings.T / model.temperature
    np.fill_diagonal(logits, -np.inf)
    view_indices = np.arange(len(views))
    positives = log_softmax(logits, axis=1)[view_indices, np.roll(view_indices, len(x))]
    return -positives.mean() - math.log(len(views) - 1)


def simulate_spiking_rbm(model, x):
    """Return the hidden firing rates and the label neurons' predictions, row by row."""
    network = model.neurons_
    input_synapses, label_synapses = network.synapses
    dynamics = (math.exp(-1 / network.leak), network.threshold, network.refractory)
    golden_ratio_phases = np.arange(x.shape[1]) * (math.sqrt(5) - 1) / 2 % 1
    rates = []
    predictions = []
    for row in x:
        spikes = network.encode(np.float32([row]), np.float32([golden_ratio_phases]))
        hidden = simulate_lif(spikes @ to_numpy(input_synapses.weights) + network.bias, *dynamics)
        rates.append(hidden.sum(0) / math.ceil(network.step_count / (1 + network.refractory)))
        currents = hidden @ to_numpy(label_synapses.weights).T + label_synapses.bias
        spike_counts = simulate_lif(currents, *dynamics).sum(0)
        winner = np.lexsort([currents.sum(0), spike_counts])[-1]  # the currents break ties
        predictions.append(model.classes_[winner])
    return np.array(rates), np.array(predictions)


def test_energy_recipe_matches_numpy(table):
    run = run_short_recipe("energy")
    model = dbnpipe.load(run["model"])
    x = scale_table(table, StandardScaler())

    scores = run_inference("score", run["model"], TABLE_PATH).anomaly_score
    assert_allclose(scores, compute_energies(model, x) + model.log_partition_, atol=1e-4)
    loss = run["metrics"]["score_matching_loss"]
    expected_loss = compute_score_matching_loss(model, x[table.split == "test"])
    assert loss == pytest.approx(expected_loss, abs=1e-3)
    assert_report_shows(run, "Energy", f"{loss:.3g}")
    assert len(invoke_cli("sample", run["model"], "-n", 3).stdout.splitlines()) == 4


def test_contrastive_recipe_matches_numpy(table):
    run = run_short_recipe("contrastive")
    model = dbnpipe.load(run["model"]).frozen_model
    x = scale_table(table, StandardScaler())

    latent_vectors = run_inference("transform", run["model"], TABLE_PATH)
    assert_allclose(latent_vectors, run_network(model.encoder_, x), atol=1e-4)
    loss = run["metrics"]["contrastive_loss"]
    assert loss == pytest.approx(compute_info_nce_loss(model, x[table.split == "test"]), abs=1e-4)
    assert_report_shows(run, "Latent space", f"{loss:.3g}")


def test_spiking_recipe_matches_numpy(table):
    run = run_short_recipe("spiking")
    classifier = dbnpipe.load(run["model"])
    is_test = table.split == "test"
    x_test = scale_table(table, MinMaxScaler())[is_test]
    rates, neuron_predictions = simulate_spiking_rbm(classifier.frozen_model, x_test)
    probabilities = softmax(run_network(classifier.network_, rates), axis=1)
    predictions = classifier.classes_[probabilities.argmax(1)]

    output = run_inference("predict", run["model"], TABLE_PATH)
    assert len(output) == len(table)
    assert_array_equal(output.prediction[is_test], predictions)
    assert_allclose(output.filter(like="probability_")[is_test], probabilities, atol=1e-5)
    y_test = table.side[is_test]
    neuron_error = zero_one_loss(y_test, neuron_predictions)
    assert run["metrics"]["test_error"] == pytest.approx(zero_one_loss(y_test, predictions))
    assert run["metrics"]["label_neuron_error"] == pytest.approx(neuron_error)
    assert_report_shows(run, "Spikes", f"{neuron_error:.2%}")
