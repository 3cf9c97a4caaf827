"""Clipping a gradient by its norm over all parameters."""

import math
from typing import Any

import numpy as np

from dbnpipe.backend import CPU, Backend, CsrBatch, Gradient, GradientFactors, Parameter


class GradientClipper:
    """Scales factored gradients down to `max_norm`. Unlike the optimizer, it must store them."""

    def __init__(self, max_norm: float, backend: Backend = CPU) -> None:
        self.max_norm = max_norm
        self.backend = backend
        self._buffers: dict[int, Parameter] = {}

    def clip_gradients(
        self, gradients: list[tuple[Parameter, Gradient]]
    ) -> list[tuple[Parameter, Gradient]]:
        """Return the clipped `gradients`, which are valid until the next call."""
        stored = [self._store_gradient(index, *pair) for index, pair in enumerate(gradients)]
        norm = math.sqrt(sum(map(self._compute_squared_norm, stored)))
        if norm > self.max_norm:
            stored = [self._scale_gradient(item, self.max_norm / norm) for item in stored]
        return [(pair[0], gradient) for pair, gradient in zip(gradients, stored, strict=True)]

    def _store_gradient(self, index: int, parameter: Parameter, gradient: Gradient) -> Gradient:
        assert isinstance(gradient, list)
        if isinstance(gradient[0].inputs, CsrBatch):
            return [self._merge_repeated_rows(*gradient)]
        if index not in self._buffers:
            self._buffers[index] = self.backend.zeros_like(parameter)
        buffer = self._buffers[index]
        self.backend.axpy(-1, buffer, buffer)
        self.backend.accumulate_gradient(buffer, gradient)
        return buffer

    def _merge_repeated_rows(self, factors: GradientFactors) -> GradientFactors:
        """Return equal factors whose `deltas` are the gradient's nonzero rows, before scaling."""
        backend = self.backend
        x, deltas, scale = factors
        assert isinstance(x, CsrBatch)
        columns, indices = np.unique(x.indices, return_inverse=True)
        terms = deltas[backend.to_device(np.arange(len(x)).repeat(np.diff(x.indptr)))]
        terms *= backend.to_device(x.data)[:, None]
        sums = backend.xp.empty((len(columns), deltas.shape[1]), np.float32)
        backend.sum_rows_by_index(terms, indices, sums)
        ones = np.ones(len(columns), np.float32)
        selection = CsrBatch(np.arange(len(columns) + 1), columns, ones, x.update_intervals)
        return GradientFactors(selection, sums, scale)

    def _compute_squared_norm(self, gradient: Any) -> Any:
        """Return a scalar of the back end."""
        if isinstance(gradient, self.backend.matrix_type):
            return gradient.compute_squared_column_norms().sum(dtype=float)
        if not isinstance(gradient, list):
            return (gradient * gradient).sum(dtype=float)
        [(_, rows, scale)] = gradient
        return float(scale) ** 2 * self.backend.xp.einsum("ij,ij->i", rows, rows).sum(dtype=float)

    def _scale_gradient(self, gradient: Any, factor: float) -> Gradient:
        if isinstance(gradient, list):
            return [gradient[0]._replace(scale=gradient[0].scale * factor)]
        if not isinstance(gradient, self.backend.matrix_type):
            return gradient * factor
        factors = self.backend.xp.full(gradient.shape[1], factor, np.float32)
        gradient.scale_columns(factors, gradient)
        return gradient
