"""A fixed Gaussian that can be sampled exactly, and whose density is normalized."""

from dbnpipe.backend import Float32Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.energies.experts import Gaussian
from dbnpipe.layers.network import Network
from dbnpipe.utils.thread_limits import limit_blas_threads


class NoiseDistribution:
    """A Gaussian that covers the data: NCE's noise, and the initial distribution of chains."""

    def __init__(self, gaussian: Gaussian) -> None:
        self.gaussian = gaussian
        self.backend = gaussian.backend
        with limit_blas_threads():
            self.log_z = gaussian.log_partition
            self.unwhitening = Network([gaussian.create_unwhitening_layer()])

    def sample(self, row_count: int, rng: CounterRNG) -> Float32Array:
        """Return independent samples, of shape (row_count, column_count)."""
        normals = rng.sample_normal((row_count, len(self.gaussian.bias)), 1, self.backend)
        return self.unwhitening.forward(normals)

    def compute_log_densities(self, x: Float32Array) -> Float32Array:
        """Return the normalized log density of each row of `x`."""
        return -self.gaussian.forward(x).compute_energies() - self.log_z
