"""The recurrent network and its kernels, against NumPy and finite differences."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

from dbnpipe.backend import CPU, OptimizerStep, cpu
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.datasets.sequences import Sequences, Symbols
from dbnpipe.layers.recurrent import Workspace
from dbnpipe.preprocessing.step_encoder import StepEncoder
from dbnpipe.preprocessing.vocabulary import Vocabulary
from dbnpipe.recurrent.initialization import create_network, draw_default_weights
from dbnpipe.recurrent.network import NetworkPass, Regularization
from dbnpipe.recurrent.objectives import ClassificationObjective, TaggingObjective
from dbnpipe.settings import TaggerSettings
from dbnpipe.training.batches import group_by_length
from dbnpipe.utils.thread_limits import limit_kernel_threads
from tests.support.recurrent_reference import (
    assert_gradients_match,
    compute_outputs,
    copy_parameters,
    store_gradients,
)

CLASS_COUNT = 3
WORDS = ["to", "Boston", "boston", "Austin", "11", "rare"]
NO_DROPOUT = {"dropout": 0, "input_dropout": 0, "word_dropout": 0, "clip_norm": 0}
CASES = {
    "lstm": ("current", 0, {"layers": (19,), "learn_initial_state": True}),
    "stacked lstm": ("max", 0, {"layers": (5, 17), "subwords": False}),
    "window": ("current", 0, {"cell": "elman", "activation": "sigmoid", "window": 5}),
    "tokens and features": ("mean", 2, {"cell": "elman", "window": 3, "learn_initial_state": True}),
    "relu": ("max", 2, {"cell": "elman", "activation": "relu", "bidirectional": False}),
    "previous": ("previous", 0, {"bidirectional": False}),
}


def create_case(name, lengths=(4, 1, 7, 4, 2), **changes):
    readout, feature_count, values = CASES[name]
    settings = TaggerSettings(
        **{"layers": (9,), "embedding_size": 6} | NO_DROPOUT | values | changes
    )
    generator = np.random.default_rng(0)
    step_count = sum(lengths)
    sequences = Sequences.from_lengths(
        lengths,
        tokens=Symbols(generator.integers(len(WORDS), size=step_count), WORDS),
        tags=Symbols(generator.integers(-1, CLASS_COUNT, step_count), ["0", "1", "2"]),
        features=generator.normal(size=(step_count, feature_count)) if feature_count else None,
    )
    encoder = StepEncoder(sequences.format, feature_count, Vocabulary.fit(sequences, settings))
    network = create_network(
        settings, encoder, readout, CLASS_COUNT, draw_default_weights, generator
    )
    for parameter in network.parameters:
        CPU.assign(parameter, np.float32(generator.normal(0, 0.3, parameter.shape)))
    return settings, network, encoder.encode(sequences).attach_classes({})


def compute_reference(network, values, data):
    outputs = []
    for index in range(len(data)):
        steps = data[[index]].sequences.list_steps()
        features = data.convert_features(steps) if data.convert_features else None
        codes = data.type_codes[data.read_types(steps)]
        outputs.append(compute_outputs(network, values, codes, features))
    return np.vstack(outputs)


def compute_gradients(settings, network, data, labels):
    is_pooled = network.readout in ("mean", "max")
    objective_type = ClassificationObjective if is_pooled else TaggingObjective
    objective = objective_type("test", network, settings, CounterRNG(0))
    return store_gradients(objective.compute_gradients([data, labels], 1 / len(data)))


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_match_reference(name):
    settings, network, data = create_case(name)
    values = copy_parameters(network.parameters)
    outputs = NetworkPass(network, data, Workspace()).forward()
    assert_allclose(outputs, compute_reference(network, values, data), atol=1e-5)

    labels = np.arange(len(data)) % CLASS_COUNT
    if len(outputs) > len(data):
        labels = data.read_classes(data.sequences.list_steps())

    def compute_loss(values):
        log_probabilities = log_softmax(compute_reference(network, values, data), axis=1)
        return -np.mean(log_probabilities[np.arange(len(labels)), labels] * (labels >= 0))

    gradients = compute_gradients(settings, network, data, labels)
    assert_gradients_match(compute_loss, values, gradients, np.random.default_rng(1))


@pytest.mark.parametrize("name", ["stacked lstm", "window"])
def test_backward_pass_uses_dropout_masks_of_forward_pass(name):
    _, network, data = create_case(name)
    generator = np.random.default_rng(0)

    def create_pass():
        return NetworkPass(network, data, Workspace(), Regularization(CounterRNG(1), 0.3, 0.3, 0.3))

    training_pass = create_pass()
    deltas = np.float32(generator.normal(size=training_pass.forward().shape))
    gradient = store_gradients(training_pass.backward(deltas, 1.0))[id(network.embeddings)]
    direction = gradient / np.linalg.norm(gradient)
    table = network.embeddings.to_numpy()
    losses = []
    for step in (0.003, -0.003):
        network.embeddings.assign(table + step * direction)
        losses.append((create_pass().forward() * deltas).sum(dtype=float))
    assert (losses[0] - losses[1]) / 0.006 == pytest.approx(np.linalg.norm(gradient), rel=0.02)


@pytest.mark.parametrize("name", ["lstm", "stacked lstm", "window"])
def test_result_is_independent_of_batch_and_thread_count(name):
    lengths = np.random.default_rng(0).integers(0, 40, 120)
    settings, network, data = create_case(name, lengths, layers=(40,))
    labels = np.arange(len(data)) % CLASS_COUNT
    results = []
    for thread_count in (1, 2):
        with limit_kernel_threads(1):
            cpu.set_thread_count(thread_count)
            results.append(compute_gradients(settings, network, data, labels))
    for key, gradient in results[0].items():
        assert_array_equal(results[1][key], gradient)

    together = NetworkPass(network, data, Workspace()).forward()
    alone = [NetworkPass(network, data[[index]], Workspace()).forward() for index in range(120)]
    assert_array_equal(together, np.vstack(alone))


def test_clipping_scales_whole_gradient():
    settings, network, data = create_case("lstm")
    unclipped = compute_gradients(settings, network, data, None)
    norm = np.sqrt(sum(np.square(gradient).sum() for gradient in unclipped.values()))
    for factor in (0.25, 2):
        clipped = compute_gradients(replace(settings, clip_norm=factor * norm), network, data, None)
        for key, gradient in unclipped.items():
            assert_allclose(clipped[key], min(factor, 1) * gradient, atol=1e-6)


@pytest.mark.parametrize("moment_count", [1, 2], ids=["rmsprop", "adadelta"])
def test_rms_rules_match_their_equations(moment_count):
    generator = np.random.default_rng(0)
    expected = generator.normal(size=(5, 21))
    parameter = CPU.pack_matrix(expected)
    moments = [CPU.zeros_like(parameter) for _ in range(moment_count)]
    squares, steps = np.zeros((2, *expected.shape))
    for gradient in generator.normal(size=(6, *expected.shape)):
        step = OptimizerStep(0.5, beta2=0.9, is_rms_rule=True)
        CPU.apply_optimizer_step(step, parameter, np.float32(gradient), *moments)
        squares = 0.9 * squares + 0.1 * gradient**2
        direction = gradient / np.sqrt(squares)
        if moment_count == 2:
            direction = gradient * np.sqrt((steps + 1e-6) / (squares + 1e-6))
            steps = 0.9 * steps + 0.1 * direction**2
        expected -= 0.5 * direction
    assert_allclose(parameter.to_numpy(), expected, atol=1e-5 if moment_count == 2 else 1e-3)


@pytest.mark.parametrize(
    ("starts", "lengths", "message"),
    [([0, 2], [2, 3], "descending"), ([3, 0], [3, 1], "exceeds"), ([0], [2, 1], "shape")],
)
def test_kernel_rejects_invalid_layout(starts, lengths, message):
    rows = CPU.allocate_aligned(5, 4)
    arguments = (CPU.create_matrix(4, 4), "tanh", np.array(starts), np.array(lengths), False)
    with pytest.raises((ValueError, IndexError), match=message):
        cpu.core.recurrence_forward(
            *arguments, rows, None, states=rows[:2].copy(), outputs=rows.copy()
        )


@pytest.mark.parametrize("cell", ["lstm", "tanh"])
def test_each_build_matches_selected_one(core, cell):
    gate_count, state_count, factor_count = (4, 2, 6) if cell == "lstm" else (1, 1, 1)
    layout = np.array([3, 0, 8]), np.array([5, 3, 2])

    def run_kernels(build):
        generator = np.random.default_rng(0)
        weights = build.pack_matrix(generator.normal(0, 0.3, (21, 21 * gate_count)))
        projections = generator.standard_normal((10, 21 * gate_count), np.float32)
        outputs, deltas, pooled, times = (build.allocate_aligned(n, 21) for n in (10, 10, 3, 3))
        states = build.allocate_aligned(3, 21 * state_count)
        factors = build.allocate_aligned(10, 21 * factor_count)
        arguments = (weights, cell, *layout, True)
        build.recurrence_forward(
            *arguments, projections, None, states=states, outputs=outputs, factors=factors
        )
        build.pool_sequences(outputs, *layout, pooled=pooled, argmax_times=times)
        build.unpool_sequences(pooled, *layout, steps=deltas, argmax_times=times)
        build.recurrence_backward(*arguments, deltas, state_deltas=states, factors=factors)
        build.sum_rows_by_index(deltas, np.arange(10) % 3, pooled)
        return np.concatenate([factors, states, pooled], axis=None)

    assert_allclose(run_kernels(core), run_kernels(cpu.core), atol=1e-5)


def test_batches_have_similar_lengths():
    generator = np.random.default_rng(0)
    lengths = generator.integers(1, 1000, 1003)
    order = group_by_length(generator.permutation(1003), lengths, 10, generator)
    assert sorted(order) == list(range(1003))
    batches = lengths[order[:1000]].reshape(-1, 10)
    assert batches.max(axis=1).mean() < 1.06 * batches.mean()
