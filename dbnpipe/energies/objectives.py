"""The objectives that fit an energy.

Each one expresses its parameter gradient as that of a weighted sum of energies,
``sum_i w_i * E(x_i)``. Score matching does so by central differences (Pang et al., 2020), so no
energy needs second derivatives.
"""

import math
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from scipy.special import expit, logsumexp

from dbnpipe.backend import Float32Array, Gradient, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.energies.base import BoundEnergy, Energy
from dbnpipe.energies.mcmc import ProposalBuffers, Sampler
from dbnpipe.energies.noise_distribution import NoiseDistribution
from dbnpipe.energies.tilted_mixture import TiltedMixture
from dbnpipe.settings import EnergySettings, TrainingSettings
from dbnpipe.training.batches import Batch
from dbnpipe.training.objective import Objective
from dbnpipe.training.optimizer import resolve_learning_rate

FINITE_DIFFERENCE_STEP = 0.03  # in standard deviations of the data
INITIAL_LOG_Z_SAMPLE_COUNT = 2000


class EnergyObjective(Objective):
    """The base of the objectives, over batches ``[x]``. By itself, it only computes metrics.

    Parameters
    ----------
    energy : Energy
        Trained in place.
    noise_distribution : NoiseDistribution
    data_std : float
        The data's standard deviation: the unit of `settings.noise` and of finite differences.
    settings : EnergySettings
        With `noise` and `batch_size` resolved to numbers.
    rng : CounterRNG
    """

    def __init__(
        self,
        energy: Energy,
        noise_distribution: NoiseDistribution,
        data_std: float,
        settings: EnergySettings,
        rng: CounterRNG,
    ) -> None:
        self.name = f"energy by {settings.method}"
        self.backend = energy.backend
        self.parameters = list(energy.parameters)
        self.is_recordable = True
        self.energy = energy
        self.noise_distribution = noise_distribution
        self.settings = settings
        self.rng = rng
        self.finite_difference_step = FINITE_DIFFERENCE_STEP * data_std
        self.noise_std = float(settings.noise) * data_std
        # Allocating these buffers costs as much as evaluating the energy, so they are reused.
        self._get_bound_energy = cache(self._create_bound_energy)
        self._initialize_state()

    def _initialize_state(self) -> None:
        """Create any additional state of a subclass."""

    def get_learning_rate(self, settings: TrainingSettings) -> float:
        return resolve_learning_rate(settings, sgd=0.01, adamw=0.003)

    def compute_metrics(self, batch: Batch) -> dict[str, Float32Array]:
        """Estimate the `ScoreMatching` loss, which needs no Z and so evaluates every method."""
        xp = self.backend.xp
        rng = CounterRNG(0)
        x = self.add_noise(batch[0], rng)
        probes, laplacian_factor = self._sample_probes(x, rng)
        differences = self.energy.gradient(x + probes) - self.energy.gradient(x - probes)
        laplacians = xp.einsum("ij,ij->i", probes, differences) * laplacian_factor / 2
        squared_norms = xp.square(self.energy.gradient(x)).sum(axis=1)
        return {"score_matching_loss": squared_norms / 2 - laplacians}

    def _create_bound_energy(
        self, row_count: int, column_count: int
    ) -> tuple[Float32Array, BoundEnergy]:
        rows = self.backend.xp.empty((row_count, column_count), np.float32)
        return rows, self._bind_trained_energy(rows)

    def _bind_trained_energy(self, rows: Float32Array) -> BoundEnergy:
        return self.energy.bind_input(rows)

    def _run_forward(self, *blocks: Float32Array) -> tuple[Float32Array, BoundEnergy]:
        """Concatenate `blocks` of rows in a reused buffer, and return it with the energy there."""
        rows, bound_energy = self._get_bound_energy(sum(map(len, blocks)), blocks[0].shape[1])
        self.backend.xp.concatenate(blocks, out=rows)
        bound_energy.forward()
        return rows, bound_energy

    def _compute_weighted_gradients(
        self, blocks: list[Float32Array], row_weights: list[Float32Array]
    ) -> Iterator[tuple[Parameter, Gradient]]:
        """Return the parameter gradients of ``sum_k sum(row_weights[k] * E(blocks[k]))``."""
        _, bound_energy = self._run_forward(*blocks)
        all_weights = self.backend.xp.concatenate(row_weights)
        return iter(bound_energy.compute_parameter_gradients(all_weights))

    def add_noise(self, x: Float32Array, rng: CounterRNG) -> Float32Array:
        """Return `x` plus the Gaussian noise of `settings.noise`."""
        if not self.noise_std:
            return x
        return x + rng.sample_normal(x.shape, self.noise_std, self.backend)

    def _sample_probes(self, x: Float32Array, rng: CounterRNG) -> tuple[Float32Array, float]:
        """Sample vectors ``v`` of random signs, for Hutchinson's estimate of a Laplacian.

        Returns
        -------
        probes : ndarray of the shape of `x`
            Each row has the L2 norm `finite_difference_step`.
        laplacian_factor : float
            The Laplacian is the expectation of ``laplacian_factor * v @ hessian @ v``.
        """
        magnitude = self.finite_difference_step / math.sqrt(x.shape[1])
        signs = rng.sample_uniform(x.shape, self.backend) - np.float32(0.5)
        return self.backend.xp.copysign(np.float32(magnitude), signs), magnitude**-2


class ContrastiveDivergence(EnergyObjective):
    """CD-k (Hinton, 2002): descend ``mean E(data) - mean E(chains)``.

    The chains start at the data, and take `settings.k` MCMC transitions.
    """

    def _initialize_state(self) -> None:
        settings = self.settings
        self.sampler = Sampler.from_kind(settings.sampler, settings.n_leaps, settings.acceptance)
        self.persistent_arrays = [self.sampler.adaptation_state]
        self._get_proposal_buffers = cache(partial(ProposalBuffers, self.energy))

    def _get_chains(self, x: Float32Array) -> Float32Array:
        """Return the initial positions of the chains, which sampling then overwrites."""
        return x.copy()

    def get_diagnostics(self) -> dict[str, float]:
        return {"step_size": self.sampler.step_size, "acceptance": self.sampler.last_acceptance}

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        xp = self.backend.xp
        x = self.add_noise(batch[0], self.rng)
        chains = self._get_chains(x)
        buffers = self._get_proposal_buffers(chains.shape)
        state = buffers.initialize_state(chains, self.sampler.leapfrog_step_count)
        for _ in range(self.settings.k):
            self.sampler.take_transition(buffers, state, self.rng, adapts=True)
        positive_weights = xp.full(len(x), scale, np.float32)
        negative_weights = xp.full(len(chains), -scale * len(x) / len(chains), np.float32)
        return self._compute_weighted_gradients([x, chains], [positive_weights, negative_weights])


class PersistentContrastiveDivergence(ContrastiveDivergence):
    """PCD (Tieleman, 2008): the chains continue from one step to the next."""

    def _initialize_state(self) -> None:
        super()._initialize_state()
        chain_count = self.settings.n_chains or int(self.settings.batch_size)
        self.chains = self.noise_distribution.sample(chain_count, self.rng)
        self.persistent_arrays = [*self.persistent_arrays, self.chains]

    def _get_chains(self, x: Float32Array) -> Float32Array:
        return self.chains


class NoiseContrastiveEstimation(EnergyObjective):
    """NCE (Gutmann and Hyvärinen, 2010): logistic regression of data against noise.

    With ``settings.n_noise`` rows of the noise density ``q`` per data row, the log odds of data are
    ``-E(x) - log_z - log q(x) - log(n_noise)``.

    Attributes
    ----------
    log_z : ndarray of shape (1,)
        The log partition function, which is learned as one more parameter.
    """

    def _initialize_state(self) -> None:
        self.log_z: Float32Array = self.backend.xp.full(1, self._estimate_log_z(), np.float32)
        self.parameters = [*self.parameters, self.log_z]

    def _estimate_log_z(self) -> float:
        """Estimate the initial log Z by importance sampling from the noise distribution."""
        noise = self.noise_distribution.sample(INITIAL_LOG_Z_SAMPLE_COUNT, self.rng)
        log_weights = -self.energy(noise) - self.noise_distribution.compute_log_densities(noise)
        return float(logsumexp(log_weights, b=1 / len(noise)))

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        x = self.add_noise(batch[0], self.rng)
        bound_energy, log_odds = self._compute_log_odds(x, self.rng)
        # The derivative of the loss with respect to a row's energy is is_data - P(data | row).
        row_weights = -expit(log_odds)
        row_weights[: len(x)] += 1
        row_weights *= scale
        yield from bound_energy.compute_parameter_gradients(row_weights)
        yield self.log_z, row_weights.sum(keepdims=True)

    def compute_metrics(self, batch: Batch) -> dict[str, Float32Array]:
        rng = CounterRNG(0)
        x = self.add_noise(batch[0], rng)
        _, log_odds = self._compute_log_odds(x, rng)
        # The log odds of the wrong class, of shape (1 + n_noise, row_count) with the data first.
        error_log_odds = log_odds.reshape(-1, len(x))
        error_log_odds[0] *= -1
        losses = self.backend.xp.logaddexp(0, error_log_odds).sum(axis=0)
        return {"contrastive_loss": losses} | super().compute_metrics(batch)

    def _compute_log_odds(
        self, x: Float32Array, rng: CounterRNG
    ) -> tuple[BoundEnergy, Float32Array]:
        """Append noise rows to `x`, and return the energy at all rows and their log odds."""
        noise = self.noise_distribution.sample(len(x) * self.settings.n_noise, rng)
        rows, bound_energy = self._run_forward(x, noise)
        noise_log_densities = self.noise_distribution.compute_log_densities(rows)
        offset = self.log_z + math.log(self.settings.n_noise)
        return bound_energy, -bound_energy.compute_energies() - noise_log_densities - offset


class MixtureNoiseContrastiveEstimation(NoiseContrastiveEstimation):
    """NCE of a `TiltedMixture` against its own mixture, which cancels in the log odds.

    Parameters
    ----------
    noise_rows : ndarray of shape (sample_count, column_count)
        Samples of the mixture, from which each step draws its noise.
    energy, noise_distribution, data_std, settings, rng
        As in `EnergyObjective`.
    """

    def __init__(self, noise_rows: Float32Array, energy: Energy, *arguments: Any) -> None:
        factors = TiltedMixture.from_energy(energy)
        assert factors
        self.factors = factors
        self.noise_rows = noise_rows
        super().__init__(energy, *arguments)

    def _estimate_log_z(self) -> float:
        log_weights = -self.factors.correction(self.noise_rows[:INITIAL_LOG_Z_SAMPLE_COUNT])
        return float(logsumexp(log_weights, b=1 / len(log_weights)))

    def _bind_trained_energy(self, rows: Float32Array) -> BoundEnergy:
        return self.factors.correction.bind_input(rows)

    def _compute_log_odds(
        self, x: Float32Array, rng: CounterRNG
    ) -> tuple[BoundEnergy, Float32Array]:
        xp = self.backend.xp
        uniforms = rng.sample_uniform((len(x) * self.settings.n_noise,), self.backend)
        indices = xp.astype(uniforms * len(self.noise_rows), np.intp)
        _, bound_energy = self._run_forward(x, xp.take(self.noise_rows, indices, 0, mode="clip"))
        offset = self.log_z + math.log(self.settings.n_noise)
        return bound_energy, -bound_energy.compute_energies() - offset


class ScoreMatching(EnergyObjective):
    """Score matching (Hyvärinen, 2005): minimize ``|dE/dx|**2 / 2 - laplacian(E)``."""

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        x = self.add_noise(batch[0], self.rng)
        probes, laplacian_factor = self._sample_probes(x, self.rng)
        # With c = laplacian_factor, -laplacian(E) is about c * (2 E(x) - E(x + v) - E(x - v)).
        # Shifting the center by s and both ends by -s adds 4 c * s . dE/dx. For the constant
        # s = dE/dx / (4 c), that term has the same parameter gradient as |dE/dx|**2 / 2.
        _, bound_energy = self._run_forward(x)
        shifts = bound_energy.compute_input_gradient() / (4 * laplacian_factor)
        midpoints = x - shifts
        weights = self.backend.xp.full(len(x), scale * laplacian_factor, np.float32)
        return self._compute_weighted_gradients(
            [midpoints + probes, midpoints - probes, x + shifts], [-weights, -weights, 2 * weights]
        )


class DenoisingScoreMatching(EnergyObjective):
    """Denoising score matching (Vincent, 2011).

    For Gaussian noise ``n``, minimize ``|dE/dx(x + n) - n / noise_std**2|**2 / 2``.
    """

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        xp = self.backend.xp
        x = batch[0]
        noise = self.rng.sample_normal(x.shape, self.noise_std, self.backend)
        noise = xp.vstack([noise, -noise])  # antithetic pairs cancel most of the variance
        noisy_x = xp.vstack([x, x]) + noise
        _, bound_energy = self._run_forward(noisy_x)
        residuals = bound_energy.compute_input_gradient() - noise / self.noise_std**2

        # The parameter gradient is that of residuals . dE/dx for constant residuals: a directional
        # derivative, taken by a central difference.
        step = self.finite_difference_step
        norms = xp.sqrt(xp.einsum("ij,ij->i", residuals, residuals) + np.float32(1e-20))
        offsets = residuals * (step / norms)[:, None]
        weights = norms * (scale / 4 / step)  # 1 / (2 * step), for each half of a pair
        return self._compute_weighted_gradients(
            [noisy_x + offsets, noisy_x - offsets], [weights, -weights]
        )


OBJECTIVES: dict[str, type[EnergyObjective]] = {
    "cd": ContrastiveDivergence,
    "pcd": PersistentContrastiveDivergence,
    "nce": NoiseContrastiveEstimation,
    "score": ScoreMatching,
    "denoising": DenoisingScoreMatching,
}
