"""Training reaches the kernels only through the `Backend` that the model holds."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dbnpipe.backend import CPU
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.layers.network import Layer, Network
from dbnpipe.networks.backpropagation import Backpropagation
from dbnpipe.networks.losses import SoftmaxCrossEntropy
from dbnpipe.settings import TrainingSettings
from dbnpipe.training.checkpoints import CheckpointManager, Interrupted
from dbnpipe.training.loop import fit


class CountingProxy:
    """Forwards method calls to a CPU object, and counts them in its back end."""

    def __init__(self, target, backend):
        self.target = target
        self.backend = backend

    def __getattr__(self, name):
        attribute = getattr(self.target, name)
        if not callable(attribute):
            return attribute

        def forward_call(*arguments, **keywords):
            self.backend.call_counts[name] += 1
            result = attribute(*map(unwrap_proxy, arguments), **keywords)
            if isinstance(result, CPU.matrix_type):
                return CountingMatrix(result, self.backend)
            return CountingProxy(result, self.backend) if name == "plan_convolution" else result

        return forward_call


class CountingMatrix(CountingProxy):
    """The CPU kernels reject this type, so a call that bypasses the back end fails."""


class CountingBackend(CountingProxy):
    matrix_type = CountingMatrix

    def __init__(self):
        super().__init__(CPU, backend=self)
        self.call_counts = Counter()

    def apply_optimizer_steps(self, step, updates):
        self.call_counts["apply_optimizer_steps"] += 1
        for (parameter, gradient), moments in updates:
            self.apply_optimizer_step(step, parameter, gradient, *moments)


def unwrap_proxy(value):
    return value.target if isinstance(value, CountingProxy) else value


def train_classifier(backend, *, filter_count=0, checkpoints=None, **settings):
    """Take 6 steps on 6 x 6 images, and return host copies of the parameters."""
    generator = np.random.default_rng(0)
    data = [generator.random((30, 36), np.float32), generator.integers(3, size=30)]
    rng = CounterRNG(0)
    if filter_count:
        first = Layer.create_convolutional(
            [6, 6, 1], filter_count, 3, 2, "tanh", rng, backend=backend
        )
    else:
        first = Layer.create_random(36, 8, "tanh", rng, backend=backend)
    network = Network([first, Layer.create_zeroed(first.coupling.shape[1], 3, backend=backend)])
    loss = SoftmaxCrossEntropy(backend=backend)
    objective = Backpropagation("classifier", network, loss, [0.1, 0.2], rng, max_norm=1.0)
    settings = TrainingSettings(n_iter=2, batch_size=10, **settings)
    fit(objective, data, data, settings, rng, checkpoints=checkpoints)
    return [backend.copy_to_host(parameter) for parameter in network.parameters]


def assert_parameters_equal(actual, expected):
    for actual_values, expected_values in zip(actual, expected, strict=True):
        assert_array_equal(actual_values, expected_values)


def test_every_kernel_call_of_dense_network_reaches_its_backend():
    backend = CountingBackend()
    train_classifier(backend, optimizer="adamw")
    step_count = 6
    evaluation_count = 4  # training and validation metrics, one batch each, after both epochs
    expected_counts = {
        "apply_epilogue": step_count,  # input dropout
        "matmul": 2 * (step_count + evaluation_count),
        "softmax_cross_entropy": step_count + evaluation_count,
        "matmul_transposed": step_count,
        "apply_optimizer_steps": step_count,
        "clip_column_norms": step_count,
        "zeros_like": 4 * 2,  # two moments per parameter
        "is_finite": 4 * 2,  # each parameter after each epoch
        "set_training_precision": 2 * 2,  # each matrix before and after training
    }
    assert {name: backend.call_counts[name] for name in expected_counts} == expected_counts


@pytest.mark.parametrize(
    "arguments",
    [
        {"optimizer": "momentum", "patience": 1},
        {"optimizer": "cg"},
        {"optimizer": "adamw", "filter_count": 2},
    ],
)
def test_wrapping_backend_matches_cpu_bitwise(arguments):
    actual = train_classifier(CountingBackend(), **arguments)
    assert_parameters_equal(actual, train_classifier(CPU, **arguments))


def test_checkpoint_resumes_on_another_backend(tmp_path):
    def stop_halfway(fraction, status):
        if fraction >= 0.5:
            manager.request_stop()

    manager = CheckpointManager(tmp_path / "checkpoint", 0, stop_halfway)
    with pytest.raises(Interrupted):
        train_classifier(CPU, optimizer="adamw", checkpoints=manager)
    backend = CountingBackend()
    checkpoints = CheckpointManager(manager.path, 0)
    resumed = train_classifier(backend, optimizer="adamw", checkpoints=checkpoints)
    assert backend.call_counts["apply_optimizer_steps"] == 3
    assert_parameters_equal(resumed, train_classifier(CPU, optimizer="adamw"))
