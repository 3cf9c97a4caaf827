"""Products of experts: energies ``E(x) = sum_j f_j(y_j)`` of the projections ``y = x @ W + b``."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from dbnpipe.backend import (
    CPU,
    Backend,
    Epilogue,
    Float32Array,
    Float64Array,
    GradientFactors,
    PackedMatrix,
    Parameter,
)
from dbnpipe.energies.base import BoundEnergy, Energy, GradientCalls, ParameterGradients
from dbnpipe.errors import InputError
from dbnpipe.layers.network import Layer
from dbnpipe.serialization.registry import serializable

SIGMOID = Epilogue("sigmoid")


@dataclass(eq=False)
class Experts(Energy):
    """The base of these energies. A subclass defines ``f`` and its derivative.

    Attributes
    ----------
    weights : PackedMatrix of shape (column_count, expert_count)
    bias : ndarray of shape (expert_count,)
    """

    weights: PackedMatrix
    bias: Float32Array

    @property
    def backend(self) -> Backend:
        return self.weights.backend

    @property
    def parameters(self) -> list[Parameter]:
        return [self.weights, self.bias]

    def bind_input(self, x: Float32Array) -> BoundEnergy:
        return BoundExperts(self, x)

    @abstractmethod
    def compute_energies(self, y: Float32Array) -> Float32Array:
        """Return ``sum_j f_j(y_j)`` for each row of the projections `y`."""

    @abstractmethod
    def compute_deltas(self, y: Float32Array) -> Float32Array:
        """Return ``dE/dy``, of the shape of `y`."""

    def compute_shape_gradients(
        self, y: Float32Array, row_weights: Float32Array
    ) -> ParameterGradients:
        """Return the gradients of any parameters of ``f`` itself."""
        return ()

    def list_gradient_calls(
        self, x: Float32Array, out: Float32Array, *, accumulate: bool
    ) -> GradientCalls | None:
        """See `BoundEnergy.list_gradient_calls`. Only a quadratic ``f`` has any."""
        return None


class BoundExperts:
    """The `BoundEnergy` of `Experts`."""

    def __init__(self, experts: Experts, x: Float32Array) -> None:
        xp = experts.backend.xp
        self.experts = experts
        self.x = x
        self.y: Float32Array = xp.empty((len(x), len(experts.bias)), np.float32)
        self.input_gradient: Float32Array = xp.empty(x.shape, np.float32)

    def forward(self) -> None:
        self.experts.weights.matmul(self.x, bias=self.experts.bias, mean=self.y)

    def compute_energies(self) -> Float32Array:
        return self.experts.compute_energies(self.y)

    def compute_input_gradient(self) -> Float32Array:
        deltas = self.experts.compute_deltas(self.y)
        self.experts.weights.get_transposed().matmul(deltas, mean=self.input_gradient)
        return self.input_gradient

    def compute_parameter_gradients(self, row_weights: Float32Array) -> ParameterGradients:
        experts = self.experts
        factors = GradientFactors(self.x, experts.compute_deltas(self.y), row_weights)
        yield experts.weights, [factors]
        yield experts.bias, [factors]
        yield from experts.compute_shape_gradients(self.y, row_weights)

    def list_gradient_calls(self, out: Float32Array, *, accumulate: bool) -> GradientCalls | None:
        return self.experts.list_gradient_calls(self.x, out, accumulate=accumulate)


@serializable("GaussianEnergy", ["weights", "bias"])
class Gaussian(Experts):
    """``E(x) = |x @ W + b|**2 / 2``, a Gaussian with the precision matrix ``W @ W.T``."""

    @classmethod
    def of(cls, mean: ArrayLike, covariance: ArrayLike, *, backend: Backend = CPU) -> Self:
        """Create the energy of a multivariate normal distribution.

        Parameters
        ----------
        mean : array-like of shape (column_count,)
        covariance : array-like of shape (column_count, column_count)
            Symmetric and positive definite.
        backend : Backend
        """
        mean = np.atleast_1d(mean)
        covariance = np.atleast_2d(covariance)
        expected_shape = (mean.size, mean.size)
        if covariance.shape != expected_shape:
            raise InputError(
                f"covariance must have shape {expected_shape} to match mean, got {covariance.shape}"
            )
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        if not np.allclose(covariance, covariance.T):
            raise InputError(
                "covariance must be symmetric and positive definite, but is asymmetric"
            )
        if not eigenvalues.min() > 0:
            raise InputError(
                "covariance must be symmetric and positive definite, but has the eigenvalue "
                f"{eigenvalues.min():.3g}"
            )
        whitening = eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T
        bias = backend.xp.asarray(-mean @ whitening, np.float32)
        return cls(backend.pack_matrix(whitening), bias)

    def create_unwhitening_layer(self) -> Layer:
        """Return the inverse of ``x @ W + b``, which maps standard normal rows to samples."""
        inverse = np.linalg.inv(self.weights.to_numpy().astype(float))
        mean = -self.backend.copy_to_host(self.bias) @ inverse
        return Layer.from_arrays(inverse, mean, "identity", backend=self.backend)

    @property
    def mean(self) -> Float32Array:
        """The mean, of shape (column_count,)."""
        return self.create_unwhitening_layer().bias

    @property
    def covariance(self) -> Float64Array:
        """The covariance matrix, of shape (column_count, column_count)."""
        weights = self.weights.to_numpy().astype(float)
        return np.linalg.inv(weights @ weights.T)

    @property
    def log_partition(self) -> float:
        """``log Z = column_count * log(2 pi) / 2 - log |det W|``"""
        log_determinant = np.linalg.slogdet(self.weights.to_numpy().astype(float)).logabsdet
        return len(self.bias) * math.log(2 * math.pi) / 2 - float(log_determinant)

    def compute_energies(self, y: Float32Array) -> Float32Array:
        return self.weights.backend.compute_half_squared_norms(y)

    def compute_deltas(self, y: Float32Array) -> Float32Array:
        return y

    def list_gradient_calls(
        self, x: Float32Array, out: Float32Array, *, accumulate: bool
    ) -> GradientCalls | None:
        backend = self.weights.backend
        transposed_weights = self.weights.get_transposed()
        column_count = len(self.bias)
        if not accumulate and len(x) >= column_count // 4:
            # There are enough rows to amortize computing the precision matrix, which saves one
            # multiplication per run: dE/dx = x @ (W @ W.T) + b @ W.T.
            weights_and_bias = backend.xp.vstack([self.weights.to_numpy(), self.bias])
            precision_and_bias = backend.allocate_aligned(column_count + 1, column_count)
            transposed_weights.matmul(weights_and_bias, mean=precision_and_bias)
            precision = backend.pack_matrix(precision_and_bias[:-1])
            return [partial(precision.matmul, x, bias=precision_and_bias[-1], mean=out)]
        y = backend.allocate_aligned(*x.shape)
        return [
            partial(self.weights.matmul, x, bias=self.bias, mean=y),
            partial(transposed_weights.matmul, y, bias=out if accumulate else None, mean=out),
        ]


@serializable("StudentTEnergy", ["weights", "bias", "log_excesses"])
@dataclass(eq=False)
class StudentT(Experts):
    """``E(x) = sum_j a_j * log(1 + y_j**2 / 2)`` (Welling, Hinton and Osindero, 2002).

    Attributes
    ----------
    weights : PackedMatrix of shape (column_count, expert_count)
    bias : ndarray of shape (expert_count,)
    log_excesses : ndarray of shape (expert_count,)
        ``log(a - 1/2)``. This keeps each power ``a`` above 1/2, where its expert is normalizable.
    """

    log_excesses: Float32Array

    @classmethod
    def of(
        cls,
        weights: ArrayLike,
        bias: ArrayLike = 0,
        powers: ArrayLike = 1.5,
        *,
        backend: Backend = CPU,
    ) -> Self:
        """Create a product of Student-t experts.

        Parameters
        ----------
        weights : array-like of shape (column_count, expert_count)
        bias : float or array-like of shape (expert_count,)
        powers : float or array-like of shape (expert_count,)
            The exponents ``a``, above 0.5. An expert has ``2 * a - 1`` degrees of freedom.
        backend : Backend
        """
        xp = backend.xp
        packed_weights = backend.pack_matrix(weights)
        expert_count = packed_weights.shape[1]
        expert_powers = xp.full(expert_count, powers, np.float32)
        if not expert_powers.min() > 0.5:
            raise InputError(f"powers must be above 0.5, got {expert_powers.min():g}")
        log_excesses = xp.log(expert_powers - np.float32(0.5))
        return cls(packed_weights, xp.full(expert_count, bias, np.float32), log_excesses)

    @property
    def parameters(self) -> list[Parameter]:
        return [*super().parameters, self.log_excesses]

    @property
    def powers(self) -> Float32Array:
        """The exponents ``a``, of shape (expert_count,)."""
        return self.weights.backend.xp.exp(self.log_excesses) + np.float32(0.5)

    def compute_energies(self, y: Float32Array) -> Float32Array:
        xp = self.weights.backend.xp
        return xp.einsum("ij,j->i", xp.log1p(y * y / 2), self.powers)

    def compute_deltas(self, y: Float32Array) -> Float32Array:
        return y / (y * y + np.float32(2)) * (2 * self.powers)

    def compute_shape_gradients(
        self, y: Float32Array, row_weights: Float32Array
    ) -> ParameterGradients:
        xp = self.weights.backend.xp
        deltas = xp.log1p(y * y / 2) * xp.exp(self.log_excesses)
        return [(self.log_excesses, [GradientFactors(None, deltas, row_weights)])]


@serializable("SoftplusEnergy", ["weights", "bias"])
class Softplus(Experts):
    """``E(x) = -sum_j log(1 + exp(y_j))``: the hidden units' term in an RBM's free energy."""

    def compute_energies(self, y: Float32Array) -> Float32Array:
        return -self.weights.backend.compute_log_partition(y, SIGMOID).astype(np.float32)

    def compute_deltas(self, y: Float32Array) -> Float32Array:
        return -self.weights.backend.apply_elementwise(y, SIGMOID)
