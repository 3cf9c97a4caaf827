"""Annealing, and annealed importance sampling (AIS) of log Z.

The distributions ``p_beta(x) ~ exp(-(1 - beta) * E_0(x) - beta * E(x))`` interpolate between
independent units, whose energy ``E_0`` has only biases, and the machine at inverse temperature 1.
AIS (Neal, 2001; Salakhutdinov and Murray, 2008) moves chains along them. With ``p*`` for an
unnormalized probability, each chain's importance weight ::

    w = prod_k p*_{beta_k}(x_{k-1}) / p*_{beta_{k-1}}(x_{k-1})

is an unbiased estimate of ``Z / Z_0``. Parallel tempering uses the same distributions.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import logsumexp, softmax

from dbnpipe.backend import Backend, Conditioning, Float32Array, Float64Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.backend.types import WeightingConditioning
from dbnpipe.boltzmann.gibbs import has_fused_sweep, prepare_matmuls, run_gibbs_sweeps
from dbnpipe.boltzmann.machine import LayerConditionings, LayerState, Machine
from dbnpipe.boltzmann.units import create_units
from dbnpipe.layers.dense import Dense

POSTERIOR_SWEEP_COUNT = 200  # to sample the hidden layers at the start of reverse AIS


class LogZEstimate(NamedTuple):
    """An estimate of log Z and its standard error."""

    value: float
    error: float


def make_beta_schedule(step_count: int) -> Float64Array:
    """Return `step_count` + 1 betas from 0 to 1, densest near 1, where ``p_beta`` changes most."""
    return 1 - np.linspace(1, 0, step_count + 1) ** 2


def compute_base_biases(machine: Machine) -> list[Float32Array]:
    """Return the biases of ``E_0``: visible units match the data's means; hidden biases are 0."""
    visible, *hidden_layers = machine.layers
    visible_bias = visible.bias
    if machine.visible_means is not None:
        visible_bias = visible.invert_activation(machine.visible_means)
    xp = machine.backend.xp
    hidden_biases = [xp.zeros(len(units), np.float32) for units in hidden_layers]
    return [xp.astype(visible_bias, np.float32), *hidden_biases]


def create_independent_machine(machine: Machine) -> Machine:
    """Return an RBM with the visible distribution of ``E_0``, and one unconnected hidden unit."""
    visible = replace(machine.layers[0], bias=compute_base_biases(machine)[0])
    layers = [visible, create_units("bernoulli", [1])]
    return Machine(layers, [Dense.create_zeroed(len(visible), 1)], machine.visible_means)


def make_tempered_conditionings(
    machine: Machine, betas: Float32Array, conditionings: LayerConditionings = ()
) -> list[Conditioning]:
    """Add per-chain `betas` to `conditionings`, by reference, so that in-place changes apply."""
    conditionings = conditionings or [None] * len(machine.layers)
    return [
        (conditioning or Conditioning())._replace(betas=betas, base_bias=base_bias)
        for conditioning, base_bias in zip(conditionings, compute_base_biases(machine), strict=True)
    ]


class TemperedSweep:
    """A Gibbs sweep of ``p_beta`` in two halves, between which the chains may change their betas.

    Call `update_sampled_layers`, `cache_energy_terms`, `compute_log_ratios` as often as needed, and
    then `update_marginalized_layers`.

    Parameters
    ----------
    machine : Machine
    state : list of LayerState
        Updated in place.
    betas : ndarray of shape (chain_count,)
        Read by reference at each update.
    sweep_count : int
        The expected number of sweeps, for `prepare_matmuls`.
    """

    def __init__(
        self, machine: Machine, state: list[LayerState], betas: Float32Array, sweep_count: int
    ) -> None:
        self.machine = machine
        self.state = state
        self.conditionings = make_tempered_conditionings(machine, betas)
        self.matmuls = prepare_matmuls(machine, state, sweep_count) if sweep_count > 1 else []
        self.sampled_layers, marginalized_layers = machine.split_marginalized_layers()
        self.preactivations = {
            index: machine.backend.allocate_aligned(*state[index].value.shape)
            for index in marginalized_layers
        }
        base_biases = compute_base_biases(machine)
        self.bias_differences = {
            index: machine.layers[index].bias - base_biases[index] for index in self.sampled_layers
        }

    def update_sampled_layers(self, rng: CounterRNG) -> None:
        """Sample the layers that cannot be marginalized."""
        for index in self.sampled_layers:
            self.machine.sample_layer(
                index,
                self.state,
                sample=self.state[index].value,
                key=rng.next_key(),
                conditioning=self.conditionings[index],
                matmuls=self.matmuls,
            )

    def cache_energy_terms(self) -> None:
        """Compute what depends on the sampled layers but not on beta."""
        machine = self.machine
        for index, preactivations in self.preactivations.items():
            machine.compute_preactivations(
                index, self.state, out=preactivations, matmuls=self.matmuls
            )
        bias_terms = sum(
            machine.backend.xp.einsum(
                "ij,j->i" if difference.ndim == 1 else "ij,ij->i",  # an RNN-RBM's vary by chain
                self.state[index].value,
                difference,
            )
            for index, difference in self.bias_differences.items()
        )
        interaction_energy = machine.compute_interaction_energy(self.state, self.sampled_layers)
        # E_0 - E, over the terms that involve only sampled layers
        self.energy_differences = bias_terms - interaction_energy

    def compute_log_ratios(self, betas: Float32Array, new_betas: Float32Array) -> Float64Array:
        """Compute each chain's ``log(p*_new_beta(x) / p*_beta(x))`` for its sampled layers."""
        beta_changes = self.machine.backend.xp.astype(new_betas, float) - betas
        log_ratios = beta_changes * self.energy_differences
        for index, preactivations in self.preactivations.items():
            units = self.machine.layers[index]
            log_ratios += units.log_partition(preactivations, Conditioning(betas=new_betas))
            log_ratios -= units.log_partition(preactivations, Conditioning(betas=betas))
        return log_ratios

    def update_marginalized_layers(self, rng: CounterRNG) -> None:
        """Sample the marginalized layers from their cached pre-activations."""
        for index, preactivations in self.preactivations.items():
            value, mean = self.state[index]
            self.machine.layers[index].draw(
                preactivations, mean, value, rng.next_key(), self.conditionings[index]
            )


def run_forward_ais(
    machine: Machine, run_count: int, temperature_count: int, rng: CounterRNG
) -> LogZEstimate:
    """Estimate log Z by AIS with `run_count` chains.

    The estimate is biased low, which overestimates the likelihood.
    """
    estimates = anneal_forward(machine, run_count, temperature_count, rng)
    error = np.std(run_count * softmax(estimates), ddof=1) / math.sqrt(run_count)
    return LogZEstimate(float(logsumexp(estimates, b=1 / run_count)), float(error))


def anneal_forward(
    machine: Machine, run_count: int, temperature_count: int, rng: CounterRNG
) -> Float64Array:
    """Return each chain's estimate of log Z, whose exponential is unbiased."""
    state = _create_sample_state(machine, run_count)
    betas = machine.backend.xp.zeros(run_count, np.float32)
    run_gibbs_sweeps(machine, state, state, rng, 1, make_tempered_conditionings(machine, betas))
    log_weights = _compute_log_weights(machine, state, make_beta_schedule(temperature_count), rng)
    return _compute_base_log_z(machine) + log_weights


def run_reverse_ais(
    machine: Machine, visible: Float32Array, temperature_count: int, rng: CounterRNG
) -> LogZEstimate:
    """Estimate log Z by annealing from each row of `visible` back to beta 0.

    The estimate tends to be high, which underestimates the likelihood (Burda, Grosse and
    Salakhutdinov, 2015).
    """
    estimates = anneal_in_reverse(machine, visible, temperature_count, rng)
    error = estimates.std(ddof=1) / math.sqrt(len(visible))
    return LogZEstimate(float(estimates.mean()), float(error))


def anneal_in_reverse(
    machine: Machine, visible: Float32Array, temperature_count: int, rng: CounterRNG
) -> Float64Array:
    """Return the estimate of log Z of the chain that starts at each row of `visible`."""
    run_count = len(visible)
    if machine.is_restricted:
        state = _create_sample_state(machine, run_count)
        state[0].value[:] = visible
    else:
        conditionings = machine.clamp_visible(Conditioning(clamp=visible))
        state = sample_by_annealing(machine, run_count, POSTERIOR_SWEEP_COUNT, rng, conditionings)
    schedule = make_beta_schedule(temperature_count)[::-1]
    return _compute_base_log_z(machine) - _compute_log_weights(machine, state, schedule, rng)


def sample_by_annealing(
    machine: Machine,
    chain_count: int,
    sweep_count: int,
    rng: CounterRNG,
    conditionings: LayerConditionings = (),
) -> list[LayerState]:
    """Draw `chain_count` independent samples, optionally under per-layer `conditionings`.

    The first three quarters of the sweeps raise beta from 0 to 1. That spreads the chains over
    modes between which a Gibbs chain at beta 1 would not mix.
    """
    state = _create_sample_state(machine, chain_count, is_clamped=any(conditionings))
    betas = machine.backend.xp.zeros(chain_count, np.float32)
    tempered_conditionings = make_tempered_conditionings(machine, betas, conditionings)
    matmuls = prepare_matmuls(machine, state, sweep_count, conditionings)
    annealing_count = sweep_count * 3 // 4

    def run_sweep(beta: Float32Array) -> None:
        betas[:] = beta
        run_gibbs_sweeps(machine, state, state, rng, 1, tempered_conditionings, matmuls)

    _run_schedule(run_sweep, make_beta_schedule(annealing_count)[:-1], rng, machine.backend)
    remaining_count = sweep_count - annealing_count
    run_gibbs_sweeps(machine, state, state, rng, remaining_count, conditionings, matmuls)
    return [
        LayerState(machine.backend.xp.asarray(layer.value, dtype=np.float32)) for layer in state
    ]


def _compute_log_weights(
    machine: Machine, state: list[LayerState], schedule: Float64Array, rng: CounterRNG
) -> Float64Array:
    """Anneal `state`, a sample at ``schedule[0]``, and return each ``log(w)`` on the host."""
    if (
        machine.backend.fuses_importance_weights
        and machine.is_restricted
        and has_fused_sweep(machine)
    ):
        return _compute_fused_log_weights(machine, state, schedule, rng)
    xp = machine.backend.xp
    chain_count = len(state[0].value)
    betas, next_betas = xp.full((2, chain_count), schedule[0], np.float32)
    sweep = TemperedSweep(machine, state, betas, len(schedule))
    log_weights = xp.zeros(chain_count)

    def move_chains(beta: Float32Array) -> None:
        nonlocal log_weights
        sweep.cache_energy_terms()
        next_betas[:] = beta
        log_weights += sweep.compute_log_ratios(betas, next_betas)
        betas[:] = beta
        sweep.update_marginalized_layers(rng)
        sweep.update_sampled_layers(rng)

    _run_schedule(move_chains, schedule[1:], rng, machine.backend)
    return machine.backend.to_host(log_weights)


def _compute_fused_log_weights(
    machine: Machine, state: list[LayerState], schedule: Float64Array, rng: CounterRNG
) -> Float64Array:
    """`_compute_log_weights` for an RBM, in one kernel per layer and temperature."""
    xp = machine.backend.xp
    chain_count = len(state[0].value)
    matmuls = prepare_matmuls(machine, state, len(schedule))
    visible_base, hidden_base = compute_base_biases(machine)
    # A visible sample is weighted as it is drawn, so the initial one is weighted here.
    bias_difference = machine.layers[0].bias - visible_base
    log_weights = (xp.astype(state[0].value, float) * bias_difference).sum(axis=1)
    log_weights *= float(schedule[1] - schedule[0])

    def move_chains(beta_triple: Float32Array) -> None:
        previous_betas, betas, next_betas = xp.broadcast_to(beta_triple[:, :1], (3, chain_count))
        for index, conditioning in (
            (1, WeightingConditioning(betas, hidden_base, log_weights, previous_betas)),
            (0, WeightingConditioning(betas, visible_base, log_weights, next_betas=next_betas)),
        ):
            machine.sample_layer(
                index,
                state,
                sample=state[index].value,
                key=rng.next_key(),
                conditioning=cast(Conditioning, conditioning),
                matmuls=matmuls,
            )

    beta_triples = sliding_window_view(np.append(schedule, schedule[-1]), 3)
    # Padding each beta to 16 bytes aligns them all, so that one compiled kernel serves.
    _run_schedule(move_chains, beta_triples[..., None].repeat(4, axis=2), rng, machine.backend)
    return machine.backend.to_host(log_weights)


def _run_schedule(
    take_step: Callable[[Float32Array], None],
    schedule: Float64Array,
    rng: CounterRNG,
    backend: Backend,
) -> None:
    """Call `take_step` with each item of `schedule`, as a float32 array of `backend`."""
    items = backend.to_device(schedule.astype(np.float32, order="C"))
    backend.create_loop(take_step, rng)(len(items), items)


def _compute_base_log_z(machine: Machine) -> float:
    return sum(
        units.log_partition(base_bias[None]).item()
        for units, base_bias in zip(machine.layers, compute_base_biases(machine), strict=True)
    )


def _create_sample_state(
    machine: Machine, chain_count: int, is_clamped: bool = False
) -> list[LayerState]:
    """Create chains at zero that keep no means."""
    backend = machine.backend
    # Only plain multiplications never store pre-activations or means in a state.
    is_narrow = has_fused_sweep(machine) and len(machine.layers) == 2 and not is_clamped
    state = []
    for units in machine.layers:
        is_discrete = is_narrow and units.state_count < math.inf
        allocate = backend.allocate_discrete_states if is_discrete else backend.allocate_aligned
        state.append(LayerState(allocate(chain_count, len(units))))
    return state
