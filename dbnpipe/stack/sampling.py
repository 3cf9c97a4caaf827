"""Ancestral sampling: Gibbs chains in the top machine, then one pass down through the others."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Backend, Conditioning, Float32Array, IndexArray
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.annealing import sample_by_annealing
from dbnpipe.boltzmann.gibbs import run_gibbs_sweeps
from dbnpipe.boltzmann.machine import LayerState, Machine, MachineState
from dbnpipe.boltzmann.temperature import apply_temperature
from dbnpipe.boltzmann.trajectory import TrajectorySampler
from dbnpipe.boltzmann.units import Gaussian, Pooled, get_unit_mask
from dbnpipe.errors import InputError
from dbnpipe.preprocessing.constraints import enforce_constraints
from dbnpipe.protocols import SampleBlock
from dbnpipe.stack.chain_starts import ChainSelector, run_calibrated_sweeps, start_from_visible
from dbnpipe.stack.conditions import check_conditions, encode_clamp
from dbnpipe.stack.levels import MachineLevel, StoredChains
from dbnpipe.stack.log_likelihood import sample_top_visible
from dbnpipe.stack.machine_stack import MachineStack

DEFAULT_SWEEP_COUNT = 1000
CONTINUATION_SWEEP_COUNT = 100  # of chains that need no burn-in
CONDITIONAL_SWEEP_COUNT = 30  # fewer, as nothing corrects their drift between modes
MIN_CALIBRATED_CHAINS = 128


class SamplingOptions(NamedTuple):
    """How to draw samples. `StackEstimator.sample` describes the fields.

    `start` and `conditions` are encoded rows: either one, or one per sample.
    """

    sweep_count: int | None = None
    start: NDArray[Any] | None = None
    is_fresh: bool = False
    temperature: float = 1
    conditions: NDArray[Any] | None = None
    class_indices: IndexArray | None = None


def iterate_samples(
    stack: MachineStack,
    sample_count: int,
    options: SamplingOptions,
    rng: CounterRNG,
    backend: Backend,
) -> Iterator[SampleBlock]:
    """Yield blocks of samples of the host `stack`, each from a chain of its own on `backend`."""
    if options.conditions is not None:
        check_conditions(stack, options.conditions)
    sampler = _TopSampler(stack, sample_count, options, rng, backend)
    stack = sampler.stack
    for block in stack.iterate_chain_blocks(sample_count):
        indices = np.arange(block.start, block.stop)
        state = sampler.sample_chains(indices)
        class_states = state[0].value[:, stack.levels[-1].visible_encoder.unit_count :]
        class_states = backend.to_host(class_states)
        for upper, lower in pairwise(reversed(stack.levels)):
            state = _sample_down(lower.machine, upper.decode_visible(state[0].value), rng)
        given = None
        if options.conditions is not None:
            given = options.conditions.take(indices, axis=0, mode="wrap")
        rows = decode_samples(stack, select_visible_output(stack.levels[0], state), rng, given)
        yield SampleBlock(rows, class_states.argmax(axis=1) if class_states.size else None)


class _TopSampler:
    """Starts and runs the chains of the top machine."""

    def __init__(
        self,
        stack: MachineStack,
        sample_count: int,
        options: SamplingOptions,
        rng: CounterRNG,
        backend: Backend,
    ) -> None:
        *lower_levels, level = stack.levels
        self.options = options
        self.rng = rng
        chains = level.chains if options.start is None else None
        self.sweep_count = options.sweep_count
        is_conditional = options.conditions is not None or options.class_indices is not None
        self.is_plain = options.temperature == 1 and not is_conditional
        if options.is_fresh and level.trajectory:
            sampler = TrajectorySampler(level.trajectory, rng)
            visible = sampler.draw_visible(sample_count, self.sweep_count or DEFAULT_SWEEP_COUNT)
            chains = StoredChains(start_from_visible(level.machine, visible, rng), None)
            self.sweep_count = 1 if self.is_plain else None
        elif options.is_fresh:
            if level.machine.layers[0].keeps_total:
                raise InputError("replicated softmax units need a start that has document lengths")
            chains = None
        self.selector = ChainSelector(chains) if chains else None
        tempered = level._replace(machine=apply_temperature(level.machine, options.temperature))
        self.stack = stack._replace(levels=[*lower_levels, tempered]).transfer_to(backend)

    def sample_chains(self, indices: IndexArray) -> MachineState:
        """Return the final states of the chains of the samples `indices`."""
        machine = self.stack.levels[-1].machine
        rng = self.rng
        sample_count = len(indices)
        calibrator = self.selector.calibrator if self.selector and self.is_plain else None
        if calibrator:
            indices = indices[0] + np.arange(max(sample_count, MIN_CALIBRATED_CHAINS))
        dropout_mask = machine.sample_dropout_mask(len(indices), rng)
        conditionings = list(dropout_mask or [None] * len(machine.layers))
        clamp = self._create_clamp(indices)
        if clamp is not None:
            conditionings[0] = Conditioning(clamp)

        state: MachineState
        if self.options.start is not None:
            rows = self.options.start.take(indices, axis=0, mode="wrap")
            state = start_from_visible(machine, sample_top_visible(self.stack, rows, rng)[0], rng)
        elif self.selector:
            state = self.selector.select_chains(machine, indices, clamp, rng)
        else:
            sweep_count = self.sweep_count or DEFAULT_SWEEP_COUNT
            return sample_by_annealing(machine, len(indices), sweep_count, rng, conditionings)
        sweep_count = self.sweep_count or CONTINUATION_SWEEP_COUNT
        if calibrator:
            state = run_calibrated_sweeps(
                machine, state, sweep_count, calibrator, rng, conditionings
            )
            return [LayerState(layer.value[:sample_count]) for layer in state]
        if clamp is not None and self.selector and not self.sweep_count:
            sweep_count = CONDITIONAL_SWEEP_COUNT
        run_gibbs_sweeps(machine, state, state, rng, sweep_count, conditionings)
        return state

    def _create_clamp(self, indices: IndexArray) -> Float32Array | None:
        class_indices = self.options.class_indices
        if class_indices is not None:
            class_indices = class_indices[indices]
        if self.options.conditions is not None:
            rows = self.options.conditions.take(indices, axis=0, mode="wrap")
            return encode_clamp(self.stack, rows, class_indices)
        if class_indices is None:
            return None
        level = self.stack.levels[-1]
        free_rows = np.full((len(indices), level.visible_encoder.width), np.nan, np.float32)
        return level.encode_visible(free_rows, has_nan=True, class_indices=class_indices)[0]


def _sample_down(machine: Machine, hidden: Float32Array, rng: CounterRNG) -> MachineState:
    """Sample an RBM's visible layer, given a sample of its outputs on the host."""
    visible_units, hidden_units = machine.layers
    if isinstance(hidden_units, Pooled):
        hidden = hidden_units.sample_within_pools(hidden, rng)
    hidden = machine.backend.to_device(hidden)
    _, dropout = machine.sample_dropout_mask(len(hidden), rng) or (None, None)
    if dropout and dropout.clamp is not None:
        hidden = hidden * machine.backend.xp.isnan(dropout.clamp)  # NaN marks a kept unit
    visible = machine.backend.allocate_aligned(len(hidden), len(visible_units))
    state = [LayerState(visible), LayerState(hidden)]
    machine.sample_layer(0, state, sample=visible, key=rng.next_key())
    return state


def select_visible_output(level: MachineLevel, state: MachineState) -> Float32Array:
    """Return the visible samples of `state`, overwritten by means where those match the data.

    That is the case for binary units that were trained on fractions, such as grayscale pixels.
    With `level.samples_modes`, the other binary units get their most probable states.
    """
    machine = level.machine
    unit_count = level.visible_encoder.unit_count  # excludes any class units
    samples = state[0].value
    uses_mean = level.visible_encoder.is_fractional
    if level.omits_gaussian_noise:
        uses_mean = uses_mean | get_unit_mask(machine.layers[0], Gaussian)[:unit_count]
    uses_mode = level.samples_modes and not np.any(uses_mean)
    if uses_mode or np.any(uses_mean):
        means = machine.backend.allocate_aligned(*samples.shape)
        machine.sample_layer(0, state, mean=means)
        if uses_mode:
            return machine.backend.xp.astype(means > 0.5, np.float32)
        mask = machine.backend.to_device(np.full(unit_count, uses_mean))
        features = samples[:, :unit_count]
        features[:] = machine.backend.xp.where(mask, means[:, :unit_count], features)
    return samples


def decode_samples(
    stack: MachineStack, visible: Float32Array, rng: CounterRNG, given: NDArray[Any] | None = None
) -> NDArray[Any]:
    """Convert samples of the first machine to encoded rows, with the missing values they have.

    The values of the encoded rows `given` that are not NaN replace those of the samples.
    """
    preprocessor = stack.preprocessor
    encoder = preprocessor.column_encoder
    inputs = decode_visible(stack, visible)
    if encoder and encoder.needs_uniforms:
        uniforms = rng.sample_uniform((len(inputs), preprocessor.column_count))
        rows = preprocessor.postprocess_samples(inputs, uniforms)
        encoder.mark_missing_values(rows, inputs)
    else:
        rows = preprocessor.postprocess_samples(inputs)
    return constrain_rows(stack, rows, given, lambda count: rng.sample_uniform((len(rows), count)))


def constrain_rows(
    stack: MachineStack,
    rows: NDArray[Any],
    given: NDArray[Any] | None,
    draw_uniforms: Callable[[int], NDArray[Any]],
) -> NDArray[Any]:
    """Merge the values of `given` into generated `rows`, and fit the others to the constraints.

    `draw_uniforms` returns that many numbers in [0, 1) for each row.
    """
    if given is not None:
        rows = np.where(np.isnan(given), rows, given)
    encoder = stack.preprocessor.column_encoder
    constraints = stack.levels[0].visible_encoder.constraints
    if encoder and constraints:
        is_free = np.ones(rows.shape, bool) if given is None else np.isnan(given)
        enforce_constraints(constraints, encoder, rows, is_free, draw_uniforms(len(constraints)))
    return rows


def decode_visible(stack: MachineStack, visible: Float32Array) -> Float32Array:
    """Convert visible states of the first machine to preprocessed rows."""
    if not stack.backend.xp.isfinite(visible).all():
        raise InputError("the Gibbs chains diverged; train the model with a lower learning_rate")
    return stack.levels[0].decode_visible(visible)
