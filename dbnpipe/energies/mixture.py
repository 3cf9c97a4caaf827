"""A mixture density for rows of numbers and of encoded categories, as a fixed energy."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, starmap

import numpy as np
from scipy.special import softmax

from dbnpipe.backend import CPU, Float32Array, PackedMatrix, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.energies.base import Energy, GradientCalls, ParameterGradients
from dbnpipe.serialization.registry import serializable
from dbnpipe.utils.thread_limits import limit_blas_threads

LOG_SQRT_2_PI = math.log(2 * math.pi) / 2
MIN_LOG_RATIO = -40  # smaller values would lead to subnormal numbers, which are slow


@serializable("DiscreteVariable", ["states", "probabilities"])
@dataclass(eq=False)
class DiscreteVariable:
    """Adjacent columns that hold one of a few vectors, such as the one-hot code of a category.

    Attributes
    ----------
    states : ndarray of shape (state_count, column_count)
    probabilities : ndarray of shape (state_count, component_count)
        Each column sums to 1.
    """

    states: Float32Array
    probabilities: Float32Array


@serializable("MixtureEnergy", ["log_weights", "means", "whitenings", "variables", "state_std"])
@dataclass(eq=False)
class Mixture(Energy):
    """The negative log of a normalized mixture density. It has no trainable parameters.

    The numeric columns come first, and are Gaussian in each component. The discrete variables
    follow, and are independent in each component. Gaussian noise around their states makes the
    density smooth.

    Attributes
    ----------
    log_weights : ndarray of shape (component_count,)
    means : ndarray of shape (component_count, numeric_count)
    whitenings : ndarray of shape (component_count, numeric_count, numeric_count)
        Triangular matrices ``W``, for which ``W @ W.T`` is a component's precision matrix.
    variables : list of DiscreteVariable
    state_std : float
        The standard deviation of the noise around a state.
    """

    log_weights: Float32Array
    means: Float32Array
    whitenings: Float32Array
    variables: list[DiscreteVariable]
    state_std: float

    @property
    def parameters(self) -> list[Parameter]:
        return []

    def bind_input(self, x: Float32Array) -> BoundMixture:
        return BoundMixture(self, x)

    @cached_property
    def variable_slices(self) -> list[slice]:
        """The columns of each of `variables`."""
        widths = [variable.states.shape[1] for variable in self.variables]
        return list(starmap(slice, pairwise(accumulate(widths, initial=self.means.shape[1]))))

    @cached_property
    def projection(self) -> tuple[PackedMatrix, Float32Array]:
        """The weights and the bias that whiten the numeric columns for all components at once."""
        bias = -np.einsum("ki,kij->kj", self.means, self.whitenings).ravel()
        return CPU.pack_matrix(np.hstack(list(self.whitenings))), bias

    @cached_property
    def log_offsets(self) -> Float32Array:
        """Each component's log weight minus its log normalizer, of shape (component_count,)."""
        log_determinants = np.log(self.whitenings.diagonal(axis1=1, axis2=2)).sum(axis=1)
        discrete_count = sum(variable.states.shape[1] for variable in self.variables)
        constant = (self.means.shape[1] + discrete_count) * LOG_SQRT_2_PI
        constant += discrete_count * math.log(self.state_std)
        return self.log_weights + log_determinants - constant

    @cached_property
    def _unwhitenings(self) -> Float32Array:
        return np.linalg.inv(self.whitenings)

    def sample(self, row_count: int, rng: CounterRNG) -> Float32Array:
        """Return independent samples, of shape (row_count, column_count)."""
        generator = rng.spawn_generator()
        numeric_count = self.means.shape[1]
        column_count = self.variable_slices[-1].stop if self.variables else numeric_count
        rows = rng.sample_normal((row_count, column_count), 1)
        rows[:, numeric_count:] *= self.state_std
        weights = softmax(self.log_weights.astype(float))
        components = generator.choice(len(weights), row_count, p=weights)
        with limit_blas_threads():
            for component, unwhitening in enumerate(self._unwhitenings):
                members = np.flatnonzero(components == component)
                numbers = rows[members, :numeric_count] @ unwhitening
                rows[members, :numeric_count] = numbers + self.means[component]
        for variable, columns in zip(self.variables, self.variable_slices, strict=True):
            thresholds = variable.probabilities[:-1].cumsum(axis=0)[:, components]
            state_indices = (thresholds < generator.random(row_count, np.float32)).sum(axis=0)
            rows[:, columns] += variable.states[state_indices]
        return rows


class BoundMixture:
    """The `BoundEnergy` of `Mixture`.

    Attributes
    ----------
    responsibilities : ndarray of shape (row_count, component_count)
        The posterior probabilities of the components, after `forward`.
    """

    responsibilities: Float32Array

    def __init__(self, mixture: Mixture, x: Float32Array) -> None:
        self.mixture = mixture
        self.x = x
        self.whitened: Float32Array = CPU.xp.empty((len(x), *mixture.means.shape), np.float32)
        self.state_likelihoods: list[Float32Array] = []

    def forward(self) -> None:
        xp = CPU.xp
        mixture = self.mixture
        if numeric_count := mixture.means.shape[1]:
            weights, bias = mixture.projection
            out = self.whitened.reshape(len(self.x), -1)
            weights.matmul(self.x[:, :numeric_count], bias=bias, mean=out)
        squared_norms = xp.einsum("nki,nki->nk", self.whitened, self.whitened)
        log_joints = mixture.log_offsets - squared_norms / 2

        self.state_likelihoods.clear()
        common_logs = xp.zeros(len(self.x), np.float32)  # terms that all components share
        for variable, columns in zip(mixture.variables, mixture.variable_slices, strict=True):
            values = self.x[:, columns]
            # The squared distance from each state, less the squared norm of the row.
            distances = -2 * variable.states @ values.T
            distances += xp.einsum("si,si->s", variable.states, variable.states)[:, None]
            factor = -0.5 / mixture.state_std**2
            likelihoods, maximums = _compute_shifted_exponentials(factor * distances, axis=0)
            common_logs += maximums[0] + factor * xp.einsum("ni,ni->n", values, values)
            log_joints += xp.log(likelihoods.T @ variable.probabilities)
            self.state_likelihoods.append(likelihoods.T)
        joints, maximums = _compute_shifted_exponentials(log_joints, axis=1)
        totals = xp.sum(joints, axis=1, keepdims=True)
        self.energies: Float32Array = -(xp.log(totals) + maximums)[:, 0] - common_logs
        self.responsibilities = joints / totals

    def compute_energies(self) -> Float32Array:
        return self.energies

    def compute_input_gradient(self) -> Float32Array:
        mixture = self.mixture
        gradient = CPU.xp.empty_like(self.x)
        if numeric_count := mixture.means.shape[1]:
            deltas = (self.whitened * self.responsibilities[:, :, None]).reshape(len(self.x), -1)
            mixture.projection[0].get_transposed().matmul(deltas, mean=gradient[:, :numeric_count])
        for variable, columns, likelihoods in zip(
            mixture.variables, mixture.variable_slices, self.state_likelihoods, strict=True
        ):
            ratios = self.responsibilities / (likelihoods @ variable.probabilities)
            state_posteriors = likelihoods * (ratios @ variable.probabilities.T)
            residuals = self.x[:, columns] - state_posteriors @ variable.states
            gradient[:, columns] = residuals / mixture.state_std**2
        return gradient

    def compute_parameter_gradients(self, row_weights: Float32Array) -> ParameterGradients:
        return ()

    def list_gradient_calls(self, out: Float32Array, *, accumulate: bool) -> GradientCalls | None:
        return None


def _compute_shifted_exponentials(
    logs: Float32Array, axis: int
) -> tuple[Float32Array, Float32Array]:
    """Return ``exp(logs - maximums)`` and the maximums along `axis`, so that no sum underflows."""
    xp = CPU.xp
    maximums = xp.max(logs, axis=axis, keepdims=True)
    return xp.exp(xp.maximum(logs - maximums, MIN_LOG_RATIO)), maximums
