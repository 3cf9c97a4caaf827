"""The log partition function of a stack's top machine, by annealed importance sampling (AIS)."""

import math
from collections.abc import Sequence

import numpy as np

from dbnpipe.backend import Float32Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.annealing import run_forward_ais, run_reverse_ais
from dbnpipe.boltzmann.imputation import sample_missing
from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.trajectory import TrajectorySampler
from dbnpipe.boltzmann.units import DoubleRelu, Pooled
from dbnpipe.errors import InputError
from dbnpipe.protocols import LogZ
from dbnpipe.stack.log_likelihood import sample_top_visible
from dbnpipe.stack.machine_stack import MachineStack
from dbnpipe.utils.blockwise import Rows

DEFAULT_TEMPERATURE_COUNT = 10_000  # for a sweep cost of up to REFERENCE_SWEEP_COST
MIN_TEMPERATURE_COUNT = 1000
TARGET_STANDARD_ERROR = 0.025
ONE_HOT_TEMPERATURE_COUNT = 1500
ONE_HOT_STANDARD_ERROR = 0.1
MIN_REFINEMENT_FACTOR = 4  # a smaller gain does not justify a second forward run
MAX_REFINEMENT_FACTOR = 30
IMPUTATION_SWEEP_COUNT = 200
TRAJECTORY_SWEEP_COUNT = 200

# Costs, in multiply-adds per chain
REFERENCE_SWEEP_COST = 1_500_000
UNIT_COST = 40
COSTLY_UNIT_COST = 200  # of pooled and dReLU units


def estimate_log_partition(
    stack: MachineStack,
    rows: Rows,
    run_count: int,
    temperature_count: int | None,
    rng: CounterRNG,
) -> LogZ:
    """Estimate log Z by forward and reverse AIS.

    Parameters
    ----------
    stack : MachineStack
    rows : ndarray or sparse matrix of shape (row_count, column_count)
        Encoded rows. The reverse runs start from `run_count` evenly spaced ones.
    run_count : int
        The number of chains in each direction.
    temperature_count : int or None
        None starts with a pilot run in both directions, and uses more temperatures if that is
        imprecise: fewer for a large machine than for a small one.
    rng : CounterRNG
    """
    machine = stack.levels[-1].machine
    initial_states = _create_initial_states(stack, rows, run_count, rng)
    speed_ratio = REFERENCE_SWEEP_COST / _estimate_sweep_cost(machine)
    is_adaptive = temperature_count is None
    encoder = stack.preprocessor.column_encoder
    # A sweep over one-hot columns takes far longer than its multiplications suggest.
    has_one_hot_columns = bool(encoder and encoder.needs_uniforms)
    if has_one_hot_columns:
        speed_ratio = min(speed_ratio, MIN_REFINEMENT_FACTOR)
    target_error = ONE_HOT_STANDARD_ERROR if has_one_hot_columns else TARGET_STANDARD_ERROR
    if temperature_count is None:
        full_count = ONE_HOT_TEMPERATURE_COUNT if has_one_hot_columns else DEFAULT_TEMPERATURE_COUNT
        scaled_count = int(full_count * min(speed_ratio, 1) ** 2)
        temperature_count = max(scaled_count, MIN_TEMPERATURE_COUNT)
    if is_adaptive and temperature_count >= MIN_REFINEMENT_FACTOR * MIN_TEMPERATURE_COUNT:
        pilot = LogZ(
            *run_forward_ais(machine, run_count, MIN_TEMPERATURE_COUNT, rng),
            *run_reverse_ais(machine, initial_states, MIN_TEMPERATURE_COUNT, rng),
        )
        required_factor = _estimate_required_factor(pilot, target_error)
        if required_factor <= 1:
            return pilot
        if (required_count := 2 * required_factor * MIN_TEMPERATURE_COUNT) < temperature_count:
            temperature_count = int(required_count)

    forward = run_forward_ais(machine, run_count, temperature_count, rng)
    if is_adaptive and math.isfinite(forward.error):
        # The standard error falls with the square root of the number of temperatures.
        required_factor = (forward.error / target_error) ** 2
        factor = int(min(required_factor, speed_ratio, MAX_REFINEMENT_FACTOR))
        if factor >= MIN_REFINEMENT_FACTOR:
            temperature_count *= factor
            forward = run_forward_ais(machine, run_count, temperature_count, rng)
    reverse = run_reverse_ais(machine, initial_states, temperature_count, rng)

    log_z = LogZ(*forward, *reverse)
    if not all(map(math.isfinite, log_z)):
        raise InputError("the AIS chains diverged: this model's Z is infinite")
    return log_z


def estimate_by_trajectory(
    trajectory: Sequence[Machine], sweep_count: int | None, rng: CounterRNG
) -> LogZ:
    """Estimate log Z twice, by independent runs of parallel trajectory tempering."""
    first, second = (
        TrajectorySampler(trajectory, rng).estimate_log_z(sweep_count or TRAJECTORY_SWEEP_COUNT)
        for _ in range(2)
    )
    return LogZ(*first, *second)


def _estimate_required_factor(log_z: LogZ, target_error: float) -> float:
    """Return the factor in temperatures that meets `target_error`, or NaN after a divergence.

    The variances, and the gap between the directions, are inversely proportional to that number.
    """
    variances = np.square([log_z.forward_error, log_z.reverse_error])
    gap = abs(log_z.reverse - log_z.forward)
    return float(np.max([*variances / target_error**2, gap / (2 * target_error)]))


def _create_initial_states(
    stack: MachineStack, rows: Rows, run_count: int, rng: CounterRNG
) -> Float32Array:
    """Return complete visible states of the top machine, one for each reverse run."""
    top_level = stack.levels[-1]
    indices = np.arange(run_count) * rows.shape[0] // run_count
    visible, has_nan = sample_top_visible(stack, rows[indices], rng)
    if has_nan:
        return sample_missing(top_level.machine, visible, IMPUTATION_SWEEP_COUNT, rng)[0].value
    return visible


def _estimate_sweep_cost(machine: Machine) -> int:
    """Return the approximate number of multiply-adds in one Gibbs sweep of one chain."""
    cost = 0
    for _, _, coupling in machine.edges:
        cost += math.prod(coupling.weights.shape) * coupling.position_count
    for units in machine.layers:
        cost += len(units) * (
            COSTLY_UNIT_COST if isinstance(units, Pooled | DoubleRelu) else UNIT_COST
        )
    return cost
