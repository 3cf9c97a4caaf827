"""The RNN-RBM, against enumeration of its frames."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

from dbnpipe import RNNRBM
from dbnpipe.backend import CPU
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.errors import InputError
from dbnpipe.recurrent.rnn_rbm import ContrastiveDivergenceObjective
from tests.support.recurrent_reference import compute_outputs, copy_parameters, store_gradients

KEY_COUNT = 4
ALL_FRAMES = np.array(list(product([0, 1], repeat=KEY_COUNT)), float)
PIECES = [ALL_FRAMES[[3, 9, 0, 14, 5]], ALL_FRAMES[:0], ALL_FRAMES[[12, 6]]]
SETTINGS = {"n_components": 3, "dropout": 0, "clip_norm": 0, "random_state": 0}


@pytest.fixture(params=["lstm", "elman"])
def model(request):
    model = RNNRBM((5,), cell=request.param, n_iter=0, k=30, transpose=0, **SETTINGS).fit(PIECES)
    generator = np.random.default_rng(0)
    for parameter in list_parameters(model):
        CPU.assign(parameter, np.float32(generator.normal(0, 0.8, parameter.shape)))
    return model


def list_parameters(model):
    return [*model.model_.network.parameters, model.model_.weights]


def enumerate_log_probabilities(model, values, piece):
    """Return log p(v | the earlier frames), for each frame of `piece` and each of `ALL_FRAMES`."""
    biases = compute_outputs(model.model_.network, values, None, piece)
    preactivations = biases[:, None, KEY_COUNT:] + ALL_FRAMES @ values[id(model.model_.weights)]
    scores = biases[:, :KEY_COUNT] @ ALL_FRAMES.T + np.logaddexp(0, preactivations).sum(axis=2)
    return log_softmax(scores, axis=1)


def to_frame_indices(frames):
    return (frames @ 2 ** np.arange(KEY_COUNT)[::-1]).astype(int)


def compute_exact_log_likelihoods(model, values):
    return np.concatenate(
        [
            enumerate_log_probabilities(model, values, piece)[
                range(len(piece)), to_frame_indices(piece)
            ]
            for piece in PIECES[::2]
        ]
    )


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_log_likelihood_matches_enumeration(model, direction):
    expected = compute_exact_log_likelihoods(model, copy_parameters(list_parameters(model)))
    estimates = model.log_likelihood(PIECES, direction=direction, n_runs=100, n_temperatures=300)
    assert_allclose(estimates, expected, atol=0.06)
    assert model.log_likelihood([[]], direction=direction).shape == (0,)


def test_mean_gradient_matches_finite_differences_of_exact_likelihood(model):
    values = copy_parameters(list_parameters(model))
    objective = ContrastiveDivergenceObjective(model.model_, model.get_settings(), CounterRNG(0))
    data = model.encoder_.encode(model.check_input(PIECES[::2] * 3000))
    gradients = store_gradients(objective.compute_gradients([data], 1 / len(data)))
    assert gradients.keys() == values.keys()
    for key, gradient in gradients.items():
        direction = gradient / np.linalg.norm(gradient)
        higher, lower = (
            compute_exact_log_likelihoods(
                model, values | {key: values[key] + step * direction}
            ).mean()
            for step in (1e-5, -1e-5)
        )
        assert (lower - higher) / 2e-5 == pytest.approx(
            np.linalg.norm(gradient), rel=0.03, abs=0.01
        )


def test_samples_follow_conditional_distribution(model):
    values = copy_parameters(list_parameters(model))
    primers = [PIECES[2], PIECES[1], PIECES[0]]
    rolls = model.sample(start=primers * 3000, n_frames=2, random_state=0)
    for index, primer in enumerate(primers):
        probabilities = np.empty((16, 16))
        for first in range(16):
            piece = np.vstack([primer, ALL_FRAMES[[first, 0]]])
            log_probabilities = enumerate_log_probabilities(model, values, piece)
            probabilities[first] = np.exp(log_probabilities[-2, first] + log_probabilities[-1])
        for time in (0, 1):
            frequencies = np.bincount(to_frame_indices(rolls[index::3, time]), minlength=16) / 3000
            assert_allclose(frequencies, probabilities.sum(axis=1 - time), atol=0.03)


def test_model_learns_and_continues_a_scale():
    scale = np.eye(6)[np.arange(24) % 6]
    model = RNNRBM((16,), n_iter=150, k=2, learning_rate=0.05, **SETTINGS).fit([scale] * 4)
    assert_array_equal(model.sample(n_frames=4, start=[scale[:3]])[0], scale[3:7])
    assert model.score([scale]) > -0.2


def test_transposition_shifts_whole_sequences():
    piece = np.eye(88)[[40, 44, 47]]
    model = RNNRBM((4,), n_iter=0, **SETTINGS).fit([piece])
    assert model.chosen_["transpose"] == 5
    settings = model.set_params(transpose=5).get_settings()
    objective = ContrastiveDivergenceObjective(model.model_, settings, CounterRNG(0))
    objective.compute_gradients([model.encoder_.encode(model.check_input([piece] * 200))], 1)
    shifts = objective.current_pass.features.argmax(axis=1).reshape(200, 3) - [40, 44, 47]
    assert not np.ptp(shifts, axis=1).any()
    assert set(shifts[:, 0]) == set(range(-5, 6))


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([[[0, 64.0]]], "0 and 1, got 64"),
        (["a b"], "got tokens"),
        ([[]], "none of the 1 sequences"),
    ],
)
def test_invalid_pieces_are_rejected(pieces, message):
    with pytest.raises(InputError, match=message):
        RNNRBM().fit(pieces)
