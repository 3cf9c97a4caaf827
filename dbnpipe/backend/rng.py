"""The counter-based random number generator of training and sampling."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dbnpipe.backend.cpu import CPU, derive_key
from dbnpipe.backend.protocol import Backend
from dbnpipe.backend.types import Epilogue, Float32Array, Float64Array, IndexArray, RowSeeds

STANDARD_NORMAL = Epilogue(noise="gaussian")
UNIFORM = Epilogue(noise="uniform")


@dataclass
class CounterRNG:
    """A random number generator whose entire state is a seed and a counter.

    Every random operation takes one new key, so restoring `counter` restores the stream.
    """

    seed: int
    counter: int = 0

    def __post_init__(self) -> None:
        self.derive_key: Callable[[int, int], int] = derive_key  # a recording replaces it

    def __reduce__(self) -> tuple[type, tuple[int, int]]:
        return CounterRNG, (self.seed, self.counter)

    def next_key(self) -> int:
        """Advance the counter, and return the 64-bit key for one kernel call."""
        self.counter += 1
        return self.derive_key(self.seed, self.counter)

    def spawn_generator(self) -> np.random.Generator:
        """Return a NumPy generator that is seeded with the next key."""
        return np.random.default_rng(self.next_key())

    def sample_indices(
        self, population_size: int, sample_size: int, weights: Float64Array | None = None
    ) -> IndexArray:
        """Draw indices below `population_size`, without the cost of shuffling all of them.

        Without `weights`, draw up to `sample_size` distinct indices. With them, draw exactly
        `sample_size`, with replacement and with probabilities proportional to `weights`.
        """
        generator = self.spawn_generator()
        if weights is None:
            sample_size = min(sample_size, population_size)
            return generator.choice(population_size, sample_size, replace=False)
        return generator.choice(population_size, sample_size, p=weights / weights.sum())

    def sample_uniform(self, shape: tuple[int, ...], backend: Backend = CPU) -> Float32Array:
        """Draw an array of uniform values in [0, 1)."""
        zeros = backend.xp.zeros(shape, np.float32)
        return backend.apply_elementwise(zeros, UNIFORM, self.next_key())

    def sample_normal(
        self, shape: tuple[int, int], std: float, backend: Backend = CPU
    ) -> Float32Array:
        """Draw a matrix of normal values with mean 0 and standard deviation `std`."""
        values: Float32Array = backend.xp.zeros(shape, np.float32)
        backend.apply_epilogue(values, STANDARD_NORMAL, sample=values, key=self.next_key())
        values *= std
        return values


def hash_rows(rows: Float32Array, seed: int, backend: Backend = CPU) -> RowSeeds:
    """Hash the content of each host row, for a `Conditioning.row_seeds` on `backend`.

    With these seeds, the random draws for a row do not depend on the other rows of its batch.
    """
    multipliers = np.random.default_rng(seed).integers(2**64, size=rows.shape[1], dtype=np.uint64)
    bits = (rows + 0).view(np.uint32)  # adding zero turns -0.0 into 0.0
    return backend.to_device(np.einsum("ij,j->i", bits, multipliers))
