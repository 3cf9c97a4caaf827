"""Sampling from an energy by MCMC, and the effective sample size of the result."""

from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta
from numpy.typing import ArrayLike
from scipy import fft

from dbnpipe.backend import Float32Array, Float64Array, IndexArray
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.energies.base import Energy, copy_rows
from dbnpipe.energies.mcmc import ProposalBuffers, Sampler
from dbnpipe.errors import InputError
from dbnpipe.settings import Count, Seed, validate_value
from dbnpipe.settings.energies import Acceptance, SamplerKind


class Draws(NamedTuple):
    """The result of `sample`.

    Attributes
    ----------
    values : ndarray of shape (draw_count, chain_count, column_count)
    acceptance : float
        The mean acceptance probability after the warm-up.
    step_size : float
        The step size that the warm-up found.
    """

    values: Float32Array
    acceptance: float
    step_size: float

    @property
    def effective_size(self) -> Float64Array:
        """For each column, the number of independent draws that would give as precise a mean."""
        columns = np.moveaxis(self.values, 2, 0)
        return np.array([estimate_effective_size(column) for column in columns])


def sample(
    energy: Energy,
    start: ArrayLike,
    n_draws: int = 1000,
    *,
    sampler: SamplerKind = "hmc",
    warmup: int = 500,
    n_leaps: int = 20,
    acceptance: float | None = None,
    seed: int = 0,
) -> Draws:
    """Draw samples from the density ``exp(-energy(x)) / Z`` by parallel Markov chains.

    Parameters
    ----------
    energy : Energy
    start : array-like of shape (chain_count, column_count)
        The initial position of each chain.
    n_draws : int
        The number of draws per chain, one per transition after the warm-up.
    sampler : {"hmc", "langevin", "metropolis"}
        Hamiltonian Monte Carlo, the Metropolis-adjusted Langevin algorithm, or random-walk
        Metropolis, which needs no gradient.
    warmup : int
        The number of discarded initial transitions. Only these adapt the step size.
    n_leaps : int
        The number of leapfrog steps per transition of "hmc".
    acceptance : float, optional
        The target acceptance probability. The samplers default to 0.9, 0.6 and 0.3 respectively.
    seed : int

    Returns
    -------
    draws : Draws
    """
    xp = energy.backend.xp
    positions = copy_rows(start, energy.backend, "start")
    draw_count = validate_value(n_draws, Count, "n_draws")
    warmup_count = validate_value(warmup, Annotated[int, Meta(ge=0)], "warmup")
    chain_sampler = Sampler.from_kind(
        validate_value(sampler, SamplerKind, "sampler"),
        validate_value(n_leaps, Count, "n_leaps"),
        validate_value(acceptance, Acceptance, "acceptance"),
    )
    rng = CounterRNG(validate_value(seed, Seed, "seed"))
    is_finite = xp.isfinite(energy(positions))
    if not is_finite.all():
        raise InputError(f"the energy of row {is_finite.argmin()} of start is not finite")

    buffers = ProposalBuffers(energy, positions.shape)
    state = buffers.initialize_state(positions, chain_sampler.leapfrog_step_count)
    take_transition = partial(chain_sampler.take_transition, buffers, state, rng)
    values = xp.empty((draw_count, *positions.shape), np.float32)
    acceptance_sum = xp.zeros(1)

    def take_draw(draw_index: IndexArray) -> None:
        take_transition(adapts=False)
        values[draw_index] = positions
        acceptance_sum[...] += chain_sampler.adaptation_state[1]

    with np.errstate(all="ignore"):  # a proposal that overflows is rejected
        energy.backend.create_loop(partial(take_transition, adapts=True), rng)(warmup_count)
        energy.backend.create_loop(take_draw, rng)(draw_count, xp.arange(draw_count))
    return Draws(values, acceptance_sum.item() / draw_count, chain_sampler.step_size)


def estimate_effective_size(draws: Float32Array) -> float:
    """Estimate the effective sample size of `draws`, of shape (draw_count, chain_count).

    This is ``draws.size / tau``, where the autocorrelation time ``tau = 1 + 2 * sum(rho[1:])`` is
    truncated by the initial monotone sequence estimator (Geyer, 1992). The autocorrelations
    ``rho`` include the variance between chains (Gelman et al., 2013), so chains that disagree
    count as correlated.
    """
    draw_count, chain_count = draws.shape
    chain_means = draws.mean(axis=0, dtype=float)
    # Zero-padding to twice the length makes the circular autocovariance a linear one.
    power_spectra = np.abs(fft.rfft(draws - chain_means, 2 * draw_count, axis=0)) ** 2
    autocovariances = fft.irfft(power_spectra.mean(axis=1), 2 * draw_count)[:draw_count]
    autocovariances = autocovariances / draw_count
    between_variance = chain_means.var()
    total_variance = autocovariances[0] + between_variance
    if draw_count < 2 or not total_variance:
        return float(chain_count if between_variance else 1)

    autocorrelations = (autocovariances + between_variance) / total_variance
    pair_sums = autocorrelations[: draw_count // 2 * 2].reshape(-1, 2).sum(axis=1)
    autocorrelation_time = 2 * np.minimum.accumulate(pair_sums).clip(min=0).sum() - 1
    min_time = 1 / np.log10(max(draws.size, 10))  # bounds the gain from anticorrelated draws
    return draws.size / float(np.clip(autocorrelation_time, min_time, draw_count))
