"""Denoising, contractive and sparse autoencoders, alone and as layers of a stack."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, rel_entr

from dbnpipe import DBN, Autoencoder, DBNClassifier, DeepAutoencoder
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.errors import InputError
from dbnpipe.layers.dense import Dense
from dbnpipe.layers.network import Layer, Network
from dbnpipe.networks.losses import ReconstructionLoss
from dbnpipe.networks.regularized_autoencoder import RegularizedAutoencoderObjective
from dbnpipe.settings import AutoencoderSettings
from tests.support.numpy_reference import (
    ACTIVATIONS,
    SLOPES,
    collect_gradients,
    compute_finite_differences,
    to_float32,
    to_numpy,
)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("squared", [True, False])
@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu"])
@pytest.mark.parametrize("corruption", ["masking", "salt_and_pepper", "gaussian"])
def test_gradients_match_finite_differences(rng, tied, squared, activation, corruption):
    x = rng.random((6, 5), np.float32)
    encoder = Layer.create_random(5, 4, activation, CounterRNG(0))
    encoder.bias[:] = to_float32(rng, 4)
    decoder = Layer.create_random(4, 5, "sigmoid", CounterRNG(1))
    if tied:
        decoder.coupling = Dense(encoder.coupling.weights, transposed=True)
    sparsity = None if activation == "relu" else 0.2
    settings = AutoencoderSettings(
        corruption=corruption, noise=0.3, contraction=0.4, sparsity=sparsity, sparsity_cost=0.7
    )
    objective = RegularizedAutoencoderObjective(
        Network([encoder, decoder]), ReconstructionLoss("sigmoid", squared), settings, CounterRNG(2)
    )
    corrupted_x = objective.corrupt_inputs(x)
    objective.rng = CounterRNG(2)  # so that the training step draws the same noise

    def compute_mean_loss(weights, bias, *decoder_parameters):
        hidden = ACTIVATIONS[activation](corrupted_x @ weights + bias)
        decoder_weights = weights.T if tied else decoder_parameters[0]
        logits = hidden @ decoder_weights + decoder_parameters[-1]
        losses = (expit(logits) - x) ** 2 if squared else np.logaddexp(0, logits) - logits * x
        jacobians = SLOPES[activation](hidden)[:, None] * weights
        mean_loss = (losses.sum() + settings.contraction * (jacobians**2).sum()) / len(x)
        if sparsity:
            means = hidden.mean(axis=0)
            if activation == "tanh":
                means = (means + 1) / 2
            divergences = rel_entr(sparsity, means) + rel_entr(1 - sparsity, 1 - means)
            mean_loss += settings.sparsity_cost * divergences.sum()
        return mean_loss

    parameters = [to_numpy(parameter) for parameter in objective.parameters]
    expected_gradients = compute_finite_differences(compute_mean_loss, parameters)
    gradients = collect_gradients(objective, [x])
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert_allclose(gradient, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("corruption", "expected_mean", "expected_variance"),
    [("masking", 0.175, 0.013125), ("salt_and_pepper", 0.325, 0.088125), ("gaussian", 0.25, 0.09)],
)
def test_corruption_has_expected_moments(corruption, expected_mean, expected_variance):
    network = Network.create_random([300, 2, 300], ["sigmoid"] * 2, CounterRNG(0))
    loss = ReconstructionLoss("sigmoid", squared=False)
    settings = AutoencoderSettings(corruption=corruption, noise=0.3)
    objective = RegularizedAutoencoderObjective(network, loss, settings, CounterRNG(0))

    corrupted = objective.corrupt_inputs(np.full((300, 300), 0.25, np.float32))

    assert_allclose(corrupted.mean(), expected_mean, rtol=0.02)
    assert_allclose(corrupted.var(), expected_variance, rtol=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {"noise": 0.2},
        {"tied": False, "loss": "squared"},
        {"contraction": 0.1},
        {
            "preprocess": {"whiten": "zca", "epsilon": 0.1},
            "activation": "tanh",
            "optimizer": "adamw",
        },
    ],
    ids=["denoising", "untied", "contractive", "whitened"],
)
def test_autoencoder_reconstructs_better_than_mean_image(digits, settings):
    x_train, _, x_test, _ = digits
    model = Autoencoder(40, n_iter=15, random_state=0, **settings).fit(x_train)

    squared_error = np.square(model.reconstruct(x_test) - x_test).sum()
    assert squared_error < 0.3 * np.square(x_train.mean(axis=0) - x_test).sum()


def test_stack_of_autoencoders_and_rbms_encodes_but_cannot_sample(digits):
    x_train, _, x_test, _ = digits
    layer_settings = {"model": "autoencoder", "noise": 0.1, "layer": {2: {"model": "rbm"}}}
    stack = DBN((40, 30, 8), top="gaussian", n_iter=3, random_state=0, **layer_settings)
    stack.fit(x_train)

    expected = x_test
    for layer in stack.rbms_:
        expected = layer.transform(expected)
    assert_allclose(stack.transform(x_test), expected, atol=1e-5)
    unrolled = DeepAutoencoder(n_iter=0).fit(x_train, start=stack)
    assert_allclose(unrolled.transform(x_test), expected, atol=1e-5)
    with pytest.raises(InputError, match="it needs RBMs"):
        stack.sample(1)


def test_denoising_autoencoders_pretrain_classifier(digits):
    x_train, y_train, x_test, y_test = digits
    model = DBNClassifier(
        (50, 30), pretrain={"model": "autoencoder", "noise": 0.2}, n_iter=15, random_state=0
    )
    assert model.fit(x_train, y_train).score(x_test, y_test) > 0.94
