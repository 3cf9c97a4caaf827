"""Block Gibbs sampling: a sweep samples the even layers given the odd ones, then the reverse."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.machine import LayerConditionings, LayerState, Machine, MachineState
from dbnpipe.boltzmann.units import Units
from dbnpipe.layers.base import PreparedMatmuls
from dbnpipe.layers.dense import Dense

MIN_SWEEPS_FOR_INCREMENTAL = 3
MIN_CHAINS_FOR_ROW_PARALLELISM = 32  # with fewer chains, threads partition the weights instead
MIN_SWEEPS_FOR_LOOP = 3


def run_gibbs_sweeps(
    machine: Machine,
    start: MachineState,
    state: MachineState,
    rng: CounterRNG,
    sweep_count: int = 1,
    conditionings: LayerConditionings = (),
    matmuls: Sequence[PreparedMatmuls] = (),
) -> None:
    """Advance a batch of Gibbs chains.

    Parameters
    ----------
    machine : Machine
    start : sequence of LayerState
        The initial state. It may be `state` itself, and is otherwise only read.
    state : sequence of LayerState
        Output. A layer whose `mean` is its `value` receives mean-field updates instead of samples.
    rng : CounterRNG
        Provides one key per layer and sweep.
    sweep_count : int
    conditionings : sequence of Conditioning or None, optional
        One per layer.
    matmuls : sequence of PreparedMatmuls, optional
        From `prepare_matmuls`, for a caller that runs more sweeps before the weights change.
    """
    if sweep_count > 1 and not matmuls:
        matmuls = prepare_matmuls(machine, state, sweep_count, conditionings)
    if machine.lateral_weights and start is not state:
        # The sequential update of an odd layer reads that layer's previous values from `state`.
        for index in range(1, len(state), 2):
            if machine.lateral_weights[index] is not None:
                state[index].value[:] = start[index].value

    run_sweep = partial(_run_sweep, machine, rng, conditionings, matmuls)
    if sweep_count < MIN_SWEEPS_FOR_LOOP:
        for _ in range(sweep_count):
            run_sweep(start, state)
            start = state
        return
    intermediate = _create_intermediate_state(machine, state, sweep_count, conditionings)
    run_sweep(start, intermediate)
    loop = machine.backend.create_loop(partial(run_sweep, intermediate, intermediate), rng)
    loop(sweep_count - 2)
    run_sweep(intermediate, state)


def prepare_matmuls(
    machine: Machine, state: MachineState, sweep_count: int, conditionings: LayerConditionings = ()
) -> list[PreparedMatmuls]:
    """Choose each coupling's fastest multiplications for `sweep_count` sweeps of `state`.

    The result is valid until the weights change.
    """
    chain_count = len(state[0].value)
    is_incremental = _find_incremental_layers(machine, state, sweep_count, conditionings)
    return [
        coupling.prepare_matmuls(chain_count, sweep_count, flags)
        for coupling, flags in zip(machine.couplings, pairwise(is_incremental), strict=True)
    ]


def has_fused_sweep(machine: Machine) -> bool:
    """Return whether a sweep consists of dense multiplications only, each with its epilogue."""
    return (
        all(isinstance(coupling, Dense) for coupling in machine.couplings)
        and all(type(units).sample_fused is Units.sample_fused for units in machine.layers)
        and not any(machine.lateral_weights)
    )


def _find_incremental_layers(
    machine: Machine, state: MachineState, sweep_count: int, conditionings: LayerConditionings
) -> list[bool]:
    """Return for each layer whether an `IncrementalMatmul` should multiply its values."""
    # Incremental multiplication rounds differently. Chains with row seeds must not depend on the
    # batch size, so for them the choice ignores the chain count.
    has_row_seeds = any(
        conditioning is not None and conditioning.row_seeds is not None
        for conditioning in conditionings
    )
    allows_incremental = sweep_count >= MIN_SWEEPS_FOR_INCREMENTAL and (
        has_row_seeds
        or len(state[0].value) >= MIN_CHAINS_FOR_ROW_PARALLELISM
        or not machine.backend.is_host
    )
    # Only discrete samples keep most of their values from one sweep to the next.
    return [
        allows_incremental and value is not mean and units.state_count < math.inf
        for units, (value, mean) in zip(machine.layers, state, strict=True)
    ]


def _create_intermediate_state(
    machine: Machine, state: MachineState, sweep_count: int, conditionings: LayerConditionings
) -> MachineState:
    """Return the state for all sweeps but the last: without unused means, and on a GPU narrow."""
    if len(state) > 2 or not has_fused_sweep(machine):
        return state
    backend = machine.backend
    flags = _find_incremental_layers(machine, state, sweep_count, conditionings)
    intermediate = []
    for layer, is_incremental in zip(state, flags, strict=True):
        if is_incremental and not backend.is_host:
            layer = LayerState(backend.allocate_discrete_states(*layer.value.shape))
        intermediate.append(layer if layer.value is layer.mean else LayerState(layer.value))
    return intermediate


def _run_sweep(
    machine: Machine,
    rng: CounterRNG,
    conditionings: LayerConditionings,
    matmuls: Sequence[PreparedMatmuls],
    start: MachineState,
    state: MachineState,
) -> None:
    for parity in (0, 1):
        for index in range(parity, len(state), 2):
            value, mean = state[index]
            machine.sample_layer(
                index,
                start,
                mean=mean,
                sample=None if value is mean else value,
                key=rng.next_key(),
                conditioning=conditionings[index] if conditionings else None,
                matmuls=matmuls,
            )
        start = state
