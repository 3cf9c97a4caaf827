"""Unit types that cannot be sampled in the epilogue of a matrix multiplication."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dbnpipe.backend import (
    Backend,
    Conditioning,
    Float32Array,
    Float64Array,
    Gradient,
    GradientFactors,
    IndexArray,
    Matmul,
)
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.units.elementwise import MIN_PROBABILITY, Units
from dbnpipe.layers.base import sum_bias_gradient
from dbnpipe.serialization.registry import serializable


class Composite(Units):
    """Units that need a whole row of pre-activations before any of them can be sampled.

    A subclass overrides `draw` and `log_partition`, and needs no `response`. Both must apply
    their `conditioning`, which `check_unit_contract` verifies.
    """

    def sample_fused(
        self,
        matmul: Matmul,
        x: Float32Array,
        bias: Float32Array,
        mean: Float32Array | None,
        sample: Float32Array | None,
        key: int,
        conditioning: Conditioning | None,
    ) -> None:
        preactivations = sample if mean is None else mean
        assert preactivations is not None
        matmul(x, bias=bias, mean=preactivations)
        self.draw(preactivations, mean, sample, key, conditioning)


@serializable("Categorical", ["bias", "group_ends"])
@dataclass(eq=False)
class Categorical(Composite, kind="categorical"):
    """Softmax (Potts) variables, each of which is a one-hot group of adjacent units.

    Parameters
    ----------
    bias : ndarray of shape (unit_count,)
    group_ends : ndarray of shape (group_count,)
        The exclusive end index of each group.
    """

    group_ends: IndexArray

    activation = "softmax"

    @classmethod
    def create_zeroed(cls, sizes: list[int], backend: Backend) -> Self:
        return cls(backend.xp.zeros(sum(sizes), np.float32), np.cumsum(sizes), backend=backend)

    @property
    def variable_ends(self) -> IndexArray:
        return self.group_ends

    @property
    def group_sizes(self) -> IndexArray:
        return np.diff(self.group_ends, prepend=0)

    @property
    def state_count(self) -> float:
        return math.prod(self.group_sizes.tolist())

    @property
    def activation_derivative(self) -> float:
        return len(self.group_ends) / len(self)

    def draw(
        self,
        preactivations: Float32Array,
        mean: Float32Array | None,
        sample: Float32Array | None = None,
        key: int = 0,
        conditioning: Conditioning | None = None,
    ) -> None:
        self.backend.sample_categorical(
            preactivations,
            self.group_ends,
            mean=mean,
            sample=sample,
            key=key,
            conditioning=conditioning,
        )

    def log_partition(
        self, preactivations: Float32Array, conditioning: Conditioning | None = None
    ) -> Float64Array:
        log_partitions = self.backend.xp.empty(len(preactivations))
        self.backend.sample_categorical(
            preactivations,
            self.group_ends,
            conditioning=conditioning,
            log_partitions=log_partitions,
        )
        return log_partitions

    def invert_activation(self, means: Float32Array) -> Float32Array:
        min_means = MIN_PROBABILITY / np.repeat(self.group_sizes, self.group_sizes)
        xp = self.backend.xp
        return xp.log(
            xp.astype(xp.maximum(means, self.backend.get_constant(min_means)), np.float32)
        )

    def enumerate_states(self, state_indices: IndexArray) -> Float32Array:
        categories = np.column_stack(np.unravel_index(state_indices, self.group_sizes.tolist()))
        group_starts = self.group_ends - self.group_sizes
        states = np.zeros((len(state_indices), len(self)), np.float32)
        np.put_along_axis(states, group_starts + categories, 1, axis=1)
        return states


@serializable("Pooled", ["bias", "pool_size", "filter_count"])
@dataclass(eq=False)
class Pooled(Composite):
    """Binary units with probabilistic max-pooling (Lee et al., 2009).

    A row is flattened from (pool_count, pool_size, filter_count). At most one unit per pool and
    filter is on: ``p(s_i = 1 | z) = exp(z_i) / (1 + sum(exp(z_j)))``, with ``j`` in that pool.

    Parameters
    ----------
    bias : ndarray of shape (unit_count,)
        Equal for all units of a filter.
    pool_size : int
        The number of units in a pool.
    filter_count : int
    """

    pool_size: int
    filter_count: int

    activation = "sigmoid"
    binary_values = (0, 1)
    activation_derivative = 0.25

    @property
    def state_count(self) -> float:
        return (self.pool_size + 1) ** (len(self) // self.pool_size)

    def draw(
        self,
        preactivations: Float32Array,
        mean: Float32Array | None,
        sample: Float32Array | None = None,
        key: int = 0,
        conditioning: Conditioning | None = None,
    ) -> None:
        self.backend.sample_pooled(
            preactivations,
            self.pool_size,
            self.filter_count,
            mean=mean,
            sample=sample,
            key=key,
            conditioning=conditioning,
        )

    def log_partition(
        self, preactivations: Float32Array, conditioning: Conditioning | None = None
    ) -> Float64Array:
        log_partitions = self.backend.xp.empty(len(preactivations))
        self.backend.sample_pooled(
            preactivations,
            self.pool_size,
            self.filter_count,
            conditioning=conditioning,
            log_partitions=log_partitions,
        )
        return log_partitions

    def average_shared_biases(self, values: Float32Array) -> Float32Array:
        by_position = values.reshape(-1, self.filter_count)
        filter_means = by_position.mean(axis=0)
        return self.backend.xp.tile(filter_means, (len(by_position),)).reshape(values.shape)

    def compute_bias_gradient(self, factors: list[GradientFactors]) -> Gradient:
        return self.average_shared_biases(sum_bias_gradient(factors, len(self), self.backend))

    def enumerate_states(self, state_indices: IndexArray) -> Float32Array:
        variable_count = len(self) // self.pool_size
        active_indices = np.unravel_index(state_indices, [self.pool_size + 1] * variable_count)
        return self._encode_one_hot(np.column_stack(active_indices))

    def compute_pool_activations(self, states: Float32Array) -> Float32Array:
        """Sum each pool: whether it is on, for samples, or the probability of that, for means."""
        xp = self.backend.xp
        by_pool = states.reshape(len(states), -1, self.pool_size, self.filter_count)
        sums = xp.einsum("ipuf->ipf", by_pool)
        return xp.minimum(sums, 1, out=sums).reshape(len(states), -1)

    def sample_within_pools(self, pool_states: Float32Array, rng: CounterRNG) -> Float32Array:
        """Turn on one unit, chosen uniformly, in each pool that is on in `pool_states`."""
        uniforms = rng.sample_uniform(pool_states.shape)
        active_indices = (uniforms * self.pool_size).astype(np.intp)
        return self._encode_one_hot(np.where(pool_states > 0, active_indices, self.pool_size))

    def _encode_one_hot(self, active_indices: IndexArray) -> Float32Array:
        """Expand each pool's active index to unit states. The index `pool_size` means all off."""
        row_count = len(active_indices)
        by_pool = active_indices.reshape(row_count, -1, 1, self.filter_count)
        is_active = by_pool == np.arange(self.pool_size)[:, None]
        return is_active.reshape(row_count, -1).astype(np.float32)


@serializable("Mixed", ["bias", "segments"])
@dataclass(eq=False)
class Mixed(Composite):
    """A concatenation of segments of different unit types.

    Parameters
    ----------
    bias : ndarray of shape (unit_count,)
    segments : list of Units
        They provide the types and sizes. Their own biases are ignored.
    """

    segments: list[Units]

    activation = "mixed"

    @classmethod
    def from_segments(cls, segments: Sequence[Units]) -> Units:
        """Concatenate `segments`. A single segment is returned as it is."""
        if len(segments) == 1:
            return segments[0]
        backend = segments[0].backend
        bias = backend.xp.hstack([segment.bias for segment in segments])
        return cls(bias, list(segments), backend=backend)

    def iterate_segments(self) -> Iterator[tuple[slice, Units]]:
        start = 0
        for segment in self.segments:
            stop = start + len(segment.bias)
            yield slice(start, stop), segment
            start = stop

    @property
    def variable_ends(self) -> IndexArray:
        return np.hstack(
            [columns.start + segment.variable_ends for columns, segment in self.iterate_segments()]
        )

    @property
    def state_count(self) -> float:
        counts = [segment.state_count for segment in self.segments]
        # Multiplying a huge int by infinity would raise OverflowError.
        return math.inf if math.inf in counts else math.prod(counts)

    @property
    def activation_derivative(self) -> float:
        total = sum(segment.activation_derivative * len(segment) for segment in self.segments)
        return total / len(self)

    def draw(
        self,
        preactivations: Float32Array,
        mean: Float32Array | None,
        sample: Float32Array | None = None,
        key: int = 0,
        conditioning: Conditioning | None = None,
    ) -> None:
        for segment_index, (columns, segment) in enumerate(self.iterate_segments()):
            segment.draw(
                preactivations[:, columns],
                _slice_columns(mean, columns),
                _slice_columns(sample, columns),
                key ^ segment_index,
                _slice_conditioning(conditioning, columns),
            )

    def log_partition(
        self, preactivations: Float32Array, conditioning: Conditioning | None = None
    ) -> Float64Array:
        by_segment = [
            segment.log_partition(
                preactivations[:, columns], _slice_conditioning(conditioning, columns)
            )
            for columns, segment in self.iterate_segments()
        ]
        return self.backend.xp.stack(by_segment).sum(axis=0)

    def invert_activation(self, means: Float32Array) -> Float32Array:
        by_segment = [
            segment.invert_activation(means[columns])
            for columns, segment in self.iterate_segments()
        ]
        return self.backend.xp.hstack(by_segment)

    def enumerate_states(self, state_indices: IndexArray) -> Float32Array:
        state_counts = [int(segment.state_count) for segment in self.segments]
        segment_indices = np.unravel_index(state_indices, state_counts)
        by_segment = [
            segment.enumerate_states(indices)
            for segment, indices in zip(self.segments, segment_indices, strict=True)
        ]
        return np.hstack(by_segment)


def _slice_columns(values: Float32Array | None, columns: slice) -> Float32Array | None:
    return None if values is None else values[..., columns]


def _slice_conditioning(conditioning: Conditioning | None, columns: slice) -> Conditioning | None:
    if conditioning is None:
        return None
    clamp, betas, base_bias, row_seeds = conditioning
    return Conditioning(
        _slice_columns(clamp, columns), betas, _slice_columns(base_bias, columns), row_seeds
    )
