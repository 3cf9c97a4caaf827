"""Expectation maximization (EM) for a `Mixture`, and the choice of its component count."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from sklearn.cluster import kmeans_plusplus

from dbnpipe.backend import Float32Array, Float64Array, IndexArray
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.energies.mixture import DiscreteVariable, Mixture

CANDIDATE_COMPONENT_COUNTS = (1, 4, 16, 64)
MAX_AUTO_COVARIANCE_VALUES = 2**21  # in all components; an evaluation is proportional to this
MIN_ROWS_PER_COMPONENT = 10
HELD_OUT_FRACTION = 0.2
MAX_ITERATIONS = 30
TOLERANCE = 0.01  # of the mean log-likelihood, in nats
MIN_RESPONSIBILITY = 1e-3  # rows below it are left out of a component's covariance
# The priors, as numbers of rows that each component receives.
WEIGHT_PRIOR_ROWS = 0.5
STATE_PRIOR_ROWS = 1.0
UNCORRELATED_PRIOR_ROWS = 10.0
POOLED_PRIOR_ROWS = 1.0


@dataclass
class MixtureData:
    """The training rows of a `Mixture`.

    Attributes
    ----------
    rows : ndarray of shape (row_count, column_count)
    weights : ndarray of shape (row_count,)
        Positive, with a mean of about 1.
    states : list of ndarray of shape (state_count, column_count)
        For each discrete variable.
    state_indices : ndarray of shape (row_count, variable_count)
    noise_std : float
        The mixture is fitted to the rows plus Gaussian noise of this standard deviation.
    """

    rows: Float32Array
    weights: Float64Array
    states: list[Float32Array]
    state_indices: IndexArray
    noise_std: float

    @classmethod
    def from_rows(
        cls,
        rows: Float32Array,
        weights: Float64Array,
        variable_slices: Sequence[slice],
        noise_std: float,
    ) -> Self:
        """Find the states of the last columns, which `variable_slices` groups into variables."""
        states = []
        state_indices = np.empty((len(rows), len(variable_slices)), np.intp)
        for index, columns in enumerate(variable_slices):
            # All one-hot codes and the zero vector are states, even if `rows` lacks them.
            width = columns.stop - columns.start
            values = np.vstack([rows[:, columns], np.eye(width + 1, width, dtype=np.float32)])
            distinct_values, indices = np.unique(values, axis=0, return_inverse=True)
            states.append(distinct_values)
            state_indices[:, index] = indices[: len(rows)]
        return cls(rows, weights / weights.mean(), states, state_indices, noise_std)

    @property
    def numbers(self) -> Float32Array:
        """The numeric columns."""
        return self.rows[:, : self.rows.shape[1] - sum(states.shape[1] for states in self.states)]

    def select_rows(self, indices: IndexArray) -> Self:
        """Return the rows at `indices`."""
        return replace(
            self,
            rows=self.rows[indices],
            weights=self.weights[indices],
            state_indices=self.state_indices[indices],
        )

    def sample_noisy_rows(self, rng: CounterRNG) -> Float32Array:
        """Return `rows` plus new noise."""
        return self.rows + rng.sample_normal(self.rows.shape, self.noise_std)

    def compute_mean(self, values: Float32Array) -> float:
        """Return the weighted mean of one value per row."""
        return float(np.average(values, weights=self.weights))


def choose_component_count(data: MixtureData, rng: CounterRNG) -> int:
    """Return the candidate count after which the likelihood of held-out rows stops rising."""
    row_count, numeric_count = data.numbers.shape
    max_count = min(
        row_count // MIN_ROWS_PER_COMPONENT, MAX_AUTO_COVARIANCE_VALUES // (numeric_count**2 or 1)
    )
    candidates = [count for count in CANDIDATE_COMPONENT_COUNTS if count <= max_count]
    if len(candidates) < 2:
        return 1
    order = rng.spawn_generator().permutation(row_count)
    held_out, training = map(
        data.select_rows, np.split(order, [int(HELD_OUT_FRACTION * row_count)])
    )
    noisy_rows = held_out.sample_noisy_rows(rng)
    best_count = 1
    best_loss = math.inf
    for count in candidates:
        loss = held_out.compute_mean(fit_mixture(training, count, rng)(noisy_rows))
        if loss > best_loss - TOLERANCE:
            break
        best_count = count
        best_loss = loss
    return best_count


def fit_mixture(data: MixtureData, component_count: int, rng: CounterRNG) -> Mixture:
    """Run EM from the clusters of k-means++ (Arthur and Vassilvitskii, 2007)."""
    centers, _ = kmeans_plusplus(
        data.rows,
        min(component_count, len(data.rows)),
        sample_weight=data.weights,
        random_state=rng.next_key() % 2**32,
    )
    cluster_indices = (np.square(centers).sum(axis=1) - 2 * data.rows @ centers.T).argmin(axis=1)
    mixture = _maximize_posterior(data, np.eye(len(centers), dtype=np.float32)[cluster_indices])
    return refine_mixture(data, mixture, rng) if component_count > 1 else mixture


def refine_mixture(data: MixtureData, mixture: Mixture, rng: CounterRNG) -> Mixture:
    """Return the result of EM from `mixture`, which is not modified."""
    noisy_rows = data.sample_noisy_rows(rng)
    previous_loss = math.inf
    for _ in range(MAX_ITERATIONS):
        bound_mixture = mixture.bind_input(noisy_rows)
        bound_mixture.forward()
        mixture = _maximize_posterior(data, bound_mixture.responsibilities)
        loss = data.compute_mean(bound_mixture.compute_energies())
        if loss > previous_loss - TOLERANCE:
            break
        previous_loss = loss
    return mixture


def _maximize_posterior(data: MixtureData, responsibilities: Float32Array) -> Mixture:
    """The M step, for `responsibilities` of shape (row_count, component_count)."""
    row_weights = responsibilities * data.weights[:, None].astype(np.float32)
    component_sizes = row_weights.sum(axis=0) + WEIGHT_PRIOR_ROWS
    log_weights = np.log(component_sizes / component_sizes.sum())
    means, covariances = _estimate_gaussians(data.numbers, row_weights)
    covariances += data.noise_std**2 * np.eye(means.shape[1])
    whitenings = np.linalg.inv(np.linalg.cholesky(covariances)).mT.astype(np.float32, order="C")

    variables = []
    for states, indices in zip(data.states, data.state_indices.T, strict=True):
        counts = np.eye(len(states), dtype=np.float32)[indices].T @ row_weights
        marginal_counts = counts.sum(axis=1, keepdims=True) + WEIGHT_PRIOR_ROWS
        counts += STATE_PRIOR_ROWS * marginal_counts / marginal_counts.sum()
        variables.append(DiscreteVariable(states, counts / counts.sum(axis=0)))
    return Mixture(log_weights, means, whitenings, variables, data.noise_std)


def _estimate_gaussians(
    numbers: Float32Array, row_weights: Float32Array
) -> tuple[Float32Array, Float64Array]:
    """Return each component's mean and covariance.

    A component has too few rows for a full covariance. Its correlations are therefore shrunk
    toward zero, and the result toward the pooled covariance of all components.
    """
    sizes = row_weights.sum(axis=0, dtype=float).clip(min=MIN_RESPONSIBILITY)
    means = (row_weights.T @ numbers / sizes[:, None]).astype(np.float32)
    numeric_count = numbers.shape[1]
    scatters = np.empty((len(means), numeric_count, numeric_count))
    for component, weights in enumerate(row_weights.T):
        is_member = weights > MIN_RESPONSIBILITY
        deviations = numbers[is_member].astype(float) - means[component]
        deviations *= np.sqrt(weights[is_member, None])
        scatters[component] = deviations.T @ deviations
    pooled_covariance = scatters.sum(axis=0) / sizes.sum()
    sizes = sizes[:, None, None]
    if len(means) > 1:
        is_diagonal = np.eye(numeric_count, dtype=bool)
        scatters *= np.where(is_diagonal, 1, sizes / (sizes + UNCORRELATED_PRIOR_ROWS))
    return means, (scatters + POOLED_PRIOR_ROWS * pooled_covariance) / (sizes + POOLED_PRIOR_ROWS)
