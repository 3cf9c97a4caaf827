"""The training objective of a Boltzmann machine."""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, cast

import numpy as np

from dbnpipe.backend import (
    IDENTITY,
    Conditioning,
    Epilogue,
    Float32Array,
    Gradient,
    GradientFactors,
    Parameter,
)
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.adiabatic import PosteriorChains
from dbnpipe.boltzmann.centering import Centering
from dbnpipe.boltzmann.gibbs import run_gibbs_sweeps
from dbnpipe.boltzmann.learning_rate import compute_auto_learning_rate
from dbnpipe.boltzmann.machine import LayerConditionings, LayerState, Machine, MachineState
from dbnpipe.boltzmann.mean_field import DEEP_SWEEP_COUNT, run_mean_field
from dbnpipe.boltzmann.negative_phase import NegativePhase
from dbnpipe.boltzmann.smoothing import WeightSmoother
from dbnpipe.boltzmann.units import Bernoulli, Gaussian, Spin, Units, get_unit_mask
from dbnpipe.layers.convolution import Convolution
from dbnpipe.layers.dense import Dense
from dbnpipe.settings import BoltzmannSettings, TrainingSettings
from dbnpipe.training.batches import Batch
from dbnpipe.training.objective import Objective
from dbnpipe.training.optimizer import resolve_learning_rate

MIN_IMPUTATION_SWEEPS = 5
# With fewer units per layer and batch row, `Centering.correct_biases` is faster than
# `Centering.correct_bias_gradients`.
MIN_UNITS_PER_BATCH_ROW = 4
MIN_LOG_STD = math.log(0.1)  # relative to the column's own standard deviation
BERNOULLI_NOISE = Epilogue(noise="bernoulli")
SPIN_NOISE = Epilogue(noise="spin")


class LikelihoodObjective(Objective):
    """The negative log-likelihood, whose gradient is the model's statistics minus the data's.

    Parameters
    ----------
    machine : Machine
    negative_phase : NegativePhase
        Estimates the model's statistics.
    rng : CounterRNG
    settings : BoltzmannSettings
    centering : Centering, optional
        Take steps in the centered parameterization. Its offsets are updated.
    allow_nan : bool
        Whether a batch may contain missing values.
    mean_field_sweep_count : int
        For the positive phase of a machine that is not restricted. 0 iterates to convergence.

    Attributes
    ----------
    posterior_chains : PosteriorChains or None
        Replace mean field in the positive phase. A batch's second array has its row indices.
    pseudocount_shift : ndarray of shape (1, visible_count) or None
        What pseudocounts add to the data's visible means.
    smoother : WeightSmoother or None
        Applied to the first weights after each epoch.
    """

    def __init__(
        self,
        machine: Machine,
        negative_phase: NegativePhase,
        rng: CounterRNG,
        settings: BoltzmannSettings,
        *,
        centering: Centering | None = None,
        allow_nan: bool = False,
        mean_field_sweep_count: int = 0,
    ) -> None:
        self.machine = machine
        self.negative_phase = negative_phase
        self.rng = rng
        self.settings = settings
        self.centering = centering
        self.allow_nan = allow_nan
        self.mean_field_sweep_count = mean_field_sweep_count
        self.posterior_chains: PosteriorChains | None = None
        self.smoother: WeightSmoother | None = None
        self.pseudocount_shift: Float32Array | None = None

        self.name = _describe_machine(machine)
        self.backend = machine.backend
        self.parameters = machine.parameters
        self.sweeps_per_step = settings.k + (0 if machine.is_restricted else DEEP_SWEEP_COUNT)
        if centering is not None:
            self._offset_inputs = centering.propagate_offsets(machine)
        self._centers_bias_gradients = (
            (settings.optimizer, settings.weight_decay, settings.l1_decay) == ("sgd", 0, 0)
            and negative_phase.is_recordable  # the gradients of these methods are factored
            and self.backend.is_host
            and all(type(edge.coupling) is Dense for edge in machine.edges)
            and isinstance(settings.batch_size, int)
            and min(map(len, machine.layers)) >= MIN_UNITS_PER_BATCH_ROW * settings.batch_size
        )

        self._get_state_buffers = cache(machine.create_state)  # by batch size
        self._should_binarize = settings.binarize or settings.method == "pseudo"
        self._gaussian_mask = self.backend.to_device(get_unit_mask(machine.layers[0], Gaussian))
        self._positive_phase: MachineState = ()  # of the last batch, for `after_step`

    @property
    def persistent_arrays(self) -> Iterable[Parameter]:  # type: ignore[override]
        yield from self.negative_phase.persistent_arrays
        if self.centering is not None:
            yield from (*self.centering.offsets, *self._offset_inputs)
        if self.posterior_chains is not None:
            yield self.posterior_chains.packed_states

    @property
    def is_recordable(self) -> bool:  # type: ignore[override]
        return self.negative_phase.is_recordable and self.posterior_chains is None

    @property
    def learning_rate_factor(self) -> float:  # type: ignore[override]
        return self.negative_phase.learning_rate_factor

    def get_diagnostics(self) -> dict[str, float]:
        return self.negative_phase.get_diagnostics()

    def get_learning_rate(self, settings: TrainingSettings) -> float:
        sgd_rate = compute_auto_learning_rate(self.machine, settings.schedule)
        adamw_rate = 0.005 if isinstance(self.machine.couplings[0], Convolution) else 0.001
        return resolve_learning_rate(settings, sgd=sgd_rate, adamw=adamw_rate)

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        machine = self.machine
        rng = self.rng
        visible = machine.standardize(batch[0])
        if self._should_binarize:
            visible = binarize_rows(machine.layers[0], visible, rng.next_key())
        dropout_mask = machine.sample_dropout_mask(len(visible), rng)

        if self.posterior_chains is None:
            data = self._run_positive_phase(visible, dropout_mask)
        else:
            has_nan = self.allow_nan and math.isnan(self.backend.compute_value_range(visible)[0])
            data = self.posterior_chains.advance_chains(
                machine, visible, batch[1], rng, has_nan=has_nan
            )
        self._positive_phase = data
        gradients = self.negative_phase.compute_gradients(machine, data, dropout_mask, scale, rng)

        if machine.log_stds is not None:
            gradients.append(self._compute_log_std_gradient(visible, data, scale))
        if self.pseudocount_shift is not None:
            self._add_pseudocounts(gradients, data, self.pseudocount_shift, scale)
        if self.settings.sparsity:
            self._add_sparsity_penalty(gradients, data, self.settings.sparsity, scale)
        if self.centering is not None:
            bias_gradients = gradients[len(machine.edges) :]
            for index, edge in enumerate(machine.edges):
                correction = self.centering.compute_correction(machine, edge, bias_gradients)
                self._add_factors(gradients[index], correction)
            if self._centers_bias_gradients:
                self.centering.correct_bias_gradients(machine, cast(Any, gradients))
        # Passing `strict` would add 3% to a small RBM's step.
        return zip(self.parameters, machine.convert_gradients(gradients))  # noqa: B905

    def after_step(self) -> None:
        machine = self.machine
        if machine.lateral_weights:
            machine.symmetrize_lateral_weights()
        if self.centering is not None:
            self.centering.average_next_offsets(machine, self._positive_phase)
            if not self._centers_bias_gradients:
                self.centering.correct_biases(machine, self._offset_inputs)
            self.centering.advance_offsets()
        if machine.log_stds is not None:
            self.backend.xp.maximum(machine.log_stds, MIN_LOG_STD, out=machine.log_stds)

    def after_epoch(self, schedule_factor: float) -> None:
        if self.smoother is None:
            return
        if self.centering is not None and self._centers_bias_gradients:
            self._offset_inputs = self.centering.propagate_offsets(self.machine)
        weights = self.machine.couplings[0].weights
        weights.assign(self.smoother.smooth_weights(weights.to_numpy(), schedule_factor))
        if self.centering is not None:
            self.centering.correct_biases(self.machine, self._offset_inputs)

    def compute_metrics(self, batch: Batch) -> dict[str, Float32Array]:
        sweep_count = 0 if self.machine.is_restricted else self.mean_field_sweep_count
        errors = compute_reconstruction_errors(self.machine, batch[0], sweep_count)
        return {"reconstruction_error": errors}

    def _run_positive_phase(
        self, visible: Float32Array, dropout_mask: LayerConditionings
    ) -> MachineState:
        """Infer the hidden and the missing states: by sampling in an RBM, else by mean field."""
        machine = self.machine
        has_nan = self.allow_nan
        sweep_count = self.mean_field_sweep_count
        if not self.backend.is_host:  # a GPU's step cannot depend on the batch's values
            sweep_count = sweep_count or DEEP_SWEEP_COUNT
        elif has_nan:
            has_nan = math.isnan(self.backend.compute_value_range(visible)[0])
        if not machine.is_restricted:
            return run_mean_field(machine, visible, has_nan=has_nan, sweep_count=sweep_count)

        buffers = self._get_state_buffers(len(visible))
        hidden = buffers[1]
        hidden_mask = dropout_mask[1] if dropout_mask else None
        state = (LayerState(machine.impute_means(visible) if has_nan else visible), hidden)
        machine.sample_layer(
            1,
            state,
            mean=hidden.mean,
            sample=hidden.value,
            key=self.rng.next_key(),
            conditioning=hidden_mask,
        )
        if not has_nan:
            return state
        sweep_count = max(self.settings.k, MIN_IMPUTATION_SWEEPS)
        conditionings = (Conditioning(clamp=visible), hidden_mask)
        run_gibbs_sweeps(machine, buffers, buffers, self.rng, sweep_count, conditionings)
        return buffers

    def _compute_log_std_gradient(
        self, visible: Float32Array, data: MachineState, scale: float
    ) -> Float32Array:
        """Sum ``1 + v * (z - v)`` over rows. Z does not depend on `log_stds`: no negative phase."""
        hidden_means = LayerState(data[1].mean_or_sample)
        products = self.machine.compute_preactivations(0, [data[0], hidden_means])
        products -= visible
        products *= visible
        if data[0].value is not visible:  # a missing value contributes 1 - 1 = 0
            products[self.backend.xp.isnan(products)] = -1
        return (products.sum(axis=0) + len(visible)) * scale * self._gaussian_mask

    def _add_pseudocounts(
        self, gradients: list[Gradient], data: MachineState, shift: Float32Array, scale: float
    ) -> None:
        """Shift the data's statistics by one factor, which leaves the batch's rows sparse."""
        hidden_means = data[1].mean_or_sample.mean(axis=0, keepdims=True)
        batch_scale = -scale * len(data[0].value)
        self._add_factors(gradients[0], GradientFactors(shift, hidden_means, batch_scale))
        bias_gradient = gradients[len(self.machine.edges)]
        self._add_factors(bias_gradient, GradientFactors(None, shift, batch_scale))

    def _add_sparsity_penalty(
        self, gradients: list[Gradient], data: MachineState, sparsity: float, scale: float
    ) -> None:
        """Add the gradient of the cross-entropy between `sparsity` and the mean activations.

        Its derivative by a pre-activation is the mean minus the target (Hinton, 2010, "A practical
        guide to training restricted Boltzmann machines").
        """
        machine = self.machine
        batch_means = [layer.mean_or_sample.mean(axis=0, keepdims=True) for layer in data]
        penalty_scale = self.settings.sparsity_cost * scale * len(data[0].value)
        for index, units in enumerate(machine.layers[1:], start=1):
            low, high = units.binary_values or (0, 1)
            target = (low + (high - low) * sparsity) * machine.keep_probability
            deltas = units.average_shared_biases(batch_means[index]) - target
            weight_factors = GradientFactors(batch_means[index - 1], deltas, penalty_scale)
            self._add_factors(gradients[index - 1], weight_factors)
            bias_factors = GradientFactors(None, deltas, penalty_scale)
            self._add_factors(gradients[len(machine.edges) + index], bias_factors)

    def _add_factors(self, gradient: Gradient, factors: GradientFactors) -> None:
        if isinstance(gradient, list):
            gradient.append(factors)
        else:
            self.backend.accumulate_gradient(cast(Parameter, gradient), [factors])


def _describe_machine(machine: Machine) -> str:
    """Return a label such as "RBM 784-500"."""
    if any(machine.lateral_weights):
        family = "BM"
    elif machine.is_restricted:
        family = "RBM"
    else:
        family = "DBM"
    layer_sizes = "-".join(str(len(units)) for units in machine.layers)
    return f"{family} {layer_sizes}"


def binarize_rows(
    units: Units, rows: Float32Array, key: int, conditioning: Conditioning | None = None
) -> Float32Array:
    """Return a copy of `rows` in which each binary unit is sampled, with its value as the mean.

    Other units and NaN are unchanged. `conditioning` may provide row seeds.
    """
    rows = units.backend.xp.asarray(rows, copy=True)
    for segment_index, (columns, segment) in enumerate(units.iterate_segments()):
        if isinstance(segment, Bernoulli | Spin):
            values = rows[:, columns]
            is_missing = units.backend.xp.isnan(values)
            units.backend.apply_epilogue(
                values,
                SPIN_NOISE if isinstance(segment, Spin) else BERNOULLI_NOISE,
                sample=values,
                key=key ^ segment_index,
                conditioning=conditioning,
            )
            values[is_missing] = np.nan
    return rows


def compute_reconstruction_errors(
    machine: Machine, rows: Float32Array, sweep_count: int = 0
) -> Float32Array:
    """Compute each row's squared distance from its mean reconstruction, ignoring missing values.

    Parameters
    ----------
    machine : Machine
    rows : ndarray of shape (row_count, visible_count)
        Before `Machine.standardize`.
    sweep_count : int
        As in `run_mean_field`.

    Returns
    -------
    errors : ndarray of shape (row_count,)
    """
    backend = machine.backend
    xp = backend.xp
    has_nan = math.isnan(backend.compute_value_range(rows)[0])
    visible = machine.standardize(rows)
    state = run_mean_field(machine, visible, has_nan=has_nan, sweep_count=sweep_count)
    reconstructions = machine.unstandardize(machine.compute_visible_means(state))
    targets = xp.where(xp.isnan(rows), reconstructions, rows) if has_nan else rows
    errors = xp.empty(len(rows), np.float32)
    backend.compute_reconstruction_loss(
        reconstructions, targets, IDENTITY, squared=True, deltas=reconstructions, losses=errors
    )
    return errors
