"""Float64 references for small Boltzmann machines, which sum over every state.

`ExactRBM` covers every pair of unit kinds, and `ExactMachine` every architecture.
"""

import itertools
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax
from scipy.stats import chisquare

from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.objective import LikelihoodObjective
from dbnpipe.boltzmann.units import Bernoulli, Mixed, Pooled, Spin, create_units
from dbnpipe.layers.convolution import Convolution
from dbnpipe.layers.dense import Dense, LateralWeights
from dbnpipe.layers.tiled import TiledWeights
from dbnpipe.settings import DBMSettings, RBMSettings
from tests.support.numpy_reference import compute_finite_differences, convolve, to_float32, to_numpy

CHAIN_COUNT = 40_000
MIN_P_VALUE = 1e-4

# The states of a Gaussian unit are the nodes of a grid, which turns integrals into sums.
GRID_STEP = 0.5
GRID = np.arange(-9, 9.1, GRID_STEP)

# For each kind of test layer: the unit kind and the variable sizes of each segment
SEGMENTS = {
    "bernoulli": {"bernoulli": [1, 1, 1]},
    "spin": {"spin": [1, 1, 1]},
    "categorical": {"categorical": [3, 2]},
    "gaussian": {"gaussian": [1, 1]},
    "mixed": {"bernoulli": [1], "spin": [1], "gaussian": [1], "categorical": [3]},
    "discrete": {"bernoulli": [1], "spin": [1], "categorical": [3]},
}
SCALAR_STATES = {"bernoulli": [[0], [1]], "spin": [[-1], [1]], "gaussian": GRID[:, None]}
PURE_KINDS = ("bernoulli", "spin", "categorical", "gaussian")
ALL_KIND_PAIRS = [
    *itertools.product(PURE_KINDS, PURE_KINDS),
    ("mixed", "bernoulli"),
    ("mixed", "categorical"),
]
SELECTED_KIND_PAIRS = [
    ("bernoulli", "bernoulli"),
    ("mixed", "spin"),
    ("spin", "categorical"),
    ("categorical", "gaussian"),
]

# The layer sizes, and the indices of the layers with lateral weights
ARCHITECTURES = {
    "two-hidden": ([3, 3, 2], ()),
    "three-hidden": ([3, 2, 3, 2], ()),
    "general": ([4, 3], (0, 1)),
    "lateral-spins": ([4, 2], (0,)),
    "lateral-hidden": ([3, 3], (1,)),
    "lateral-deep": ([2, 3, 3], (1, 2)),
    "tiled": ([6, 4, 1], ()),
    "convolution": ([9, 8], ()),
}

for_all_kind_pairs = pytest.mark.parametrize("kinds", ALL_KIND_PAIRS, ids="-".join)
for_selected_kind_pairs = pytest.mark.parametrize("kinds", SELECTED_KIND_PAIRS, ids="-".join)
for_all_architectures = pytest.mark.parametrize("architecture", ARCHITECTURES)


def assert_arrays_close(actual_arrays, expected_arrays, tolerance):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert_allclose(actual, expected, atol=tolerance)


def match_observed(states, row):
    """Return a mask of the `states` that equal `row` wherever it is not NaN."""
    return ((states == row) | np.isnan(row)).all(axis=1)


class StateSpace:
    """Every state of one layer."""

    def __init__(self, layer_kind):
        variables = []
        is_gaussian = []
        for kind, sizes in SEGMENTS[layer_kind].items():
            for size in sizes:
                variables.append(SCALAR_STATES.get(kind, np.eye(size)))
                is_gaussian += [kind == "gaussian"] * size
        self.states = np.array([np.hstack(state) for state in itertools.product(*variables)], float)
        self.is_gaussian = np.array(is_gaussian)
        # The negative potential, plus the log volume of a grid cell
        self.log_measure = (np.log(GRID_STEP) - self.states**2 / 2) @ self.is_gaussian

    def compute_potential(self, states):
        return states**2 @ self.is_gaussian / 2

    def assert_distribution(self, samples, probabilities):
        """Apply a chi-squared test to the discrete units, and check two moments of all units."""
        is_discrete = ~self.is_gaussian
        stacked = np.vstack([self.states, samples])[:, is_discrete]
        _, codes = np.unique(stacked, axis=0, return_inverse=True)
        state_codes, sample_codes = np.split(codes.ravel(), [len(self.states)])
        expected_counts = np.bincount(state_codes, probabilities) * len(samples)
        counts = np.bincount(sample_codes, minlength=len(expected_counts))
        assert len(counts) == len(expected_counts), "a sample is not a valid state"
        if is_discrete.any():
            assert chisquare(counts, expected_counts).pvalue > MIN_P_VALUE
        for exponent in (1, 2):
            powers = samples.astype(float) ** exponent
            tolerance = 4.5 * powers.std(0) / np.sqrt(len(powers)) + 1e-6
            errors = powers.mean(0) - probabilities @ self.states**exponent
            assert (np.abs(errors) < tolerance).all()


class ExactRBM:
    """A random RBM, `machine`, and its exact distributions under a float64 copy of it."""

    def __init__(self, rng, visible_kind, hidden_kind):
        self.visible = StateSpace(visible_kind)
        self.hidden = StateSpace(hidden_kind)
        layers = []
        for layer_kind in (visible_kind, hidden_kind):
            segments = [create_units(kind, sizes) for kind, sizes in SEGMENTS[layer_kind].items()]
            units = Mixed.from_segments(segments)
            units.bias[:] = to_float32(rng, len(units)) / 2
            layers.append(units)
        is_unbounded = self.visible.is_gaussian.any() and self.hidden.is_gaussian.any()
        scale = 0.2 if is_unbounded else 0.5
        weights = to_float32(rng, *map(len, layers)).clip(-1.5, 1.5) * scale
        self.machine = Machine(layers, [Dense.from_array(weights)])
        self.weights = weights.astype(float)
        self.visible_bias = layers[0].bias.astype(float)
        self.hidden_bias = layers[1].bias.astype(float)

    @property
    def parameters(self):
        return [self.weights, self.visible_bias, self.hidden_bias]

    def create_objective(self, negative_phase, centering=None, **settings):
        return LikelihoodObjective(
            self.machine,
            negative_phase,
            CounterRNG(0),
            RBMSettings(**settings),
            centering=centering,
            allow_nan=True,
        )

    def sample_rows(self, rng, row_count):
        """Choose visible states uniformly, leaving out the tails of Gaussian units."""
        is_typical = np.abs(self.visible.states).max(axis=1) <= 2
        return rng.choice(self.visible.states[is_typical], row_count).astype(np.float32)

    def compute_log_joint(self, rows):
        """Compute the unnormalized log p(v, h), of shape (row_count, hidden_state_count)."""
        preactivations = rows @ self.weights + self.hidden_bias
        hidden_terms = preactivations @ self.hidden.states.T + self.hidden.log_measure
        visible_terms = rows @ self.visible_bias - self.visible.compute_potential(rows)
        return hidden_terms + visible_terms[:, None]

    def compute_log_weights(self, rows):
        """Compute the unnormalized log p(v), which is the negative free energy."""
        return logsumexp(self.compute_log_joint(rows), axis=1)

    def compute_log_z(self):
        log_cell_volume = np.log(GRID_STEP) * self.visible.is_gaussian.sum()
        return logsumexp(self.compute_log_weights(self.visible.states)) + log_cell_volume

    def compute_marginal(self):
        """Compute p(v) for every visible state."""
        return softmax(self.compute_log_weights(self.visible.states))

    def compute_posterior(self, rows):
        """Compute p(h | v), of shape (row_count, hidden_state_count)."""
        return softmax(self.compute_log_joint(rows), axis=1)

    def compute_transition_matrix(self):
        """Compute p(v' | v) of one Gibbs sweep, with a row for each v."""
        visible_given_hidden = softmax(self.compute_log_joint(self.visible.states), axis=0).T
        return self.compute_posterior(self.visible.states) @ visible_given_hidden

    def compute_statistics(self, rows, probabilities):
        """Compute the expectations of outer(v, h), v and h, in the order of `parameters`."""
        hidden_means = self.compute_posterior(rows) @ self.hidden.states
        return [
            rows.T * probabilities @ hidden_means,
            probabilities @ rows,
            probabilities @ hidden_means,
        ]

    def compute_gradients(self, rows, probabilities):
        """Subtract the statistics of `rows` from those of a distribution over visible states."""
        positive = self.compute_statistics(rows, np.full(len(rows), 1 / len(rows)))
        negative = self.compute_statistics(self.visible.states, probabilities)
        return [model - data for model, data in zip(negative, positive, strict=True)]


def expand_to_dense(coupling, weights):
    """Return the dense matrix that `coupling` represents when it holds `weights`."""
    identity = np.eye(coupling.shape[0])
    if isinstance(coupling, Convolution):
        geometry = (coupling.image_shape, coupling.filter_size, coupling.pool_size)
        return convolve(identity, weights, *geometry, True)
    if isinstance(coupling, TiledWeights):
        images = identity.reshape(-1, *coupling.image_shape)
        height, width, _ = coupling.filter_shape
        tiles = []
        for half in (images[:, :height], images[:, -height:]):
            tiles += [half[:, :, :width], half[:, :, -width:]]
        return np.hstack([tile.reshape(len(identity), -1) @ weights for tile in tiles])
    if isinstance(coupling, LateralWeights):
        return np.triu(weights + weights.T, 1) / 2  # each pair once
    return weights


def create_random_machine(rng, architecture):
    sizes, lateral_indices = ARCHITECTURES[architecture]
    layers = [Bernoulli(to_float32(rng, size) / 2) for size in sizes]
    couplings = [Dense.create_zeroed(*shape) for shape in pairwise(sizes)]
    if architecture == "lateral-spins":
        layers[0] = Spin(layers[0].bias)
    if architecture == "tiled":
        couplings[0] = TiledWeights.create_zeroed([2, 3, 1], 1, 4)
    if architecture == "convolution":
        couplings[0] = Convolution.create_zeroed([3, 3, 1], 2, 2, 2, unpooled=True)
        layers[1] = Pooled(np.tile(to_float32(rng, 2), 4), pool_size=4, filter_count=2)
    lateral_weights = [
        LateralWeights.create_zeroed(size) if index in lateral_indices else None
        for index, size in enumerate(sizes)
    ]
    machine = Machine(layers, couplings, lateral_weights=lateral_weights)
    for edge in machine.edges:
        weights = edge.coupling.weights
        weights.assign(to_float32(rng, *weights.shape).clip(-1.5, 1.5) * 0.7)
    machine.symmetrize_lateral_weights()
    return machine


class ExactMachine:
    """A random binary machine, `machine`, and every joint state of its layers, side by side."""

    def __init__(self, rng, architecture):
        self.machine = create_random_machine(rng, architecture)
        layers = self.machine.layers
        self.parameters = [to_numpy(parameter) for parameter in self.machine.parameters]
        layer_ends = np.cumsum([len(units) for units in layers])
        self.layer_columns = [slice(*bounds) for bounds in pairwise([0, *layer_ends])]
        unit_values = [units.binary_values for units in layers for _ in range(len(units))]
        self.states = np.array(list(itertools.product(*unit_values)), np.float32)
        if architecture == "convolution":
            active_counts = self.states[:, self.layer_columns[1]].reshape(-1, 4, 2).sum(1)
            self.states = self.states[(active_counts <= 1).all(1)]
        self.visible_states = self.states[:, self.layer_columns[0]]

    @property
    def biases(self):
        return self.parameters[len(self.machine.edges) :]

    def create_objective(self, negative_phase, centering=None):
        return LikelihoodObjective(
            self.machine,
            negative_phase,
            CounterRNG(0),
            DBMSettings(),
            centering=centering,
            mean_field_sweep_count=60,
        )

    def compute_log_weights(self, states=None):
        """Compute -E for `states`, by default for every state."""
        states = self.states if states is None else states
        log_weights = states @ np.hstack(self.biases)
        for edge, weights in zip(self.machine.edges, self.parameters, strict=False):
            lower_states = states[:, self.layer_columns[edge.lower]]
            upper_states = states[:, self.layer_columns[edge.upper]]
            inputs = lower_states @ expand_to_dense(edge.coupling, weights)
            log_weights += (inputs * upper_states).sum(1)
        return log_weights

    def compute_clamped_log_weights(self, row):
        """Compute -E for every state, with -inf where it contradicts the visible `row`."""
        is_consistent = match_observed(self.visible_states, row)
        return np.where(is_consistent, self.compute_log_weights(), -np.inf)

    def compute_log_z(self):
        return logsumexp(self.compute_log_weights())

    def compute_log_likelihood(self, row):
        return logsumexp(self.compute_clamped_log_weights(row)) - self.compute_log_z()

    def differentiate_loss(self, compute_loss):
        """Differentiate by `parameters` numerically, with the package's scaling of shared values.

        A shared weight or bias takes the mean over its positions, and the two symmetric entries of
        a lateral weight count as one parameter.
        """
        gradients = compute_finite_differences(lambda *_: compute_loss(), self.parameters)
        for index, (_, _, coupling) in enumerate(self.machine.edges):
            is_lateral = isinstance(coupling, LateralWeights)
            gradients[index] *= 2 if is_lateral else 1 / coupling.position_count
        if isinstance(self.machine.layers[1], Pooled):
            gradients[-1] = np.tile(gradients[-1].reshape(4, 2).mean(0), 4)
        return gradients

    def assert_gradients_close(self, actual_gradients, expected_gradients, tolerance):
        """Compare gradients, except on the diagonal of lateral weights, which training resets."""
        actual_gradients = list(actual_gradients)
        for index, edge in enumerate(self.machine.edges):
            if edge.lower == edge.upper:
                gradient = actual_gradients[index]
                actual_gradients[index] = gradient * (1 - np.eye(len(gradient)))
        assert_arrays_close(actual_gradients, expected_gradients, tolerance)

    def assert_distribution(self, state):
        """Apply a chi-squared test to the joint samples in `state`."""
        samples = np.hstack([layer.value for layer in state])
        digit_weights = 3.0 ** np.arange(samples.shape[1])[::-1]  # units take -1, 0 or 1
        state_codes = self.states @ digit_weights
        sample_codes = samples @ digit_weights
        assert np.isin(sample_codes, state_codes).all(), "a sample is not a valid state"
        counts = np.bincount(state_codes.searchsorted(sample_codes), minlength=len(state_codes))
        expected_counts = softmax(self.compute_log_weights()) * len(samples)
        labels = np.where(expected_counts < 5, -1, np.arange(len(state_codes)))  # merge rare states
        _, bins = np.unique(labels, return_inverse=True)
        result = chisquare(np.bincount(bins, counts), np.bincount(bins, expected_counts))
        assert result.pvalue > MIN_P_VALUE
