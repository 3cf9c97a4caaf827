"""The Boltzmann machine: its parameters, its energy and the conditional distribution of a layer.

For layer states ``x_0`` (visible) to ``x_n``, ``p(x) = exp(-E(x)) / Z`` with ::

    E(x) = sum_l [U_l(x_l) - b_l @ x_l - x_l @ L_l @ x_l / 2] - sum_l x_l @ W_l @ x_{l+1}

``U_l`` is the potential of the unit type (see `units.elementwise`), ``b_l`` the bias, ``W_l`` a
coupling and ``L_l`` optional lateral weights. Without ``L_l``, the variables of layer ``l`` are
independent given the adjacent layers, with pre-activations ::

    z_l = b_l + x_{l-1} @ W_{l-1} + x_{l+1} @ W_l.T
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from dbnpipe.backend import (
    Backend,
    Conditioning,
    Epilogue,
    Float32Array,
    Float64Array,
    Gradient,
    GradientFactors,
    Parameter,
    RowSeeds,
)
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.units import (
    DoubleRelu,
    Rectified,
    ReplicatedSoftmax,
    Units,
    count_unbounded_units,
    get_unit_mask,
)
from dbnpipe.layers.base import Coupling, PreparedMatmuls
from dbnpipe.layers.dense import LateralWeights
from dbnpipe.serialization.registry import serializable

# At gain 1 and above, Gibbs chains between two unbounded layers would diverge.
MAX_UNBOUNDED_GAIN = 0.5


@serializable("LayerState", ["value", "mean"])
class LayerState(NamedTuple):
    """The state of one layer in a batch of chains.

    Attributes
    ----------
    value : ndarray of shape (chain_count, unit_count)
        The input to adjacent layers: normally a sample.
    mean : ndarray of shape (chain_count, unit_count) or None
        The conditional means, if kept. If ``mean is value``, the layer is not sampled.
    """

    value: Float32Array
    mean: Float32Array | None = None

    @property
    def mean_or_sample(self) -> Float32Array:
        """The means if they are kept, since they give statistics of lower variance."""
        return self.value if self.mean is None else self.mean


type MachineState = Sequence[LayerState]
type LayerConditionings = Sequence[Conditioning | None]  # one per layer, or empty
type GradientConverter = Callable[[list[GradientFactors]], Gradient]


class Edge(NamedTuple):
    """A coupling with the indices of its two layers, which are equal for lateral weights."""

    lower: int
    upper: int
    coupling: Coupling


class LayerSplit(NamedTuple):
    """Layer indices. Given the `sampled` layers, the others can be summed out in closed form."""

    sampled: list[int]
    marginalized: list[int]


@serializable(
    "Machine",
    [
        "layers",
        "couplings",
        "visible_means",
        "log_stds",
        "keep_probability",
        "lateral_weights",
        "doubled_layers",
    ],
)
@dataclass(eq=False)
class Machine:
    """An RBM, a DBM or a general Boltzmann machine. Its structure is fixed after construction.

    Parameters
    ----------
    layers : list of Units
        Layer 0 is visible.
    couplings : list of Coupling
        Coupling ``l`` joins layers ``l`` and ``l + 1``.
    visible_means : ndarray of shape (visible_count,), optional
        The means of the visible states over the training data.
    log_stds : ndarray of shape (visible_count,), optional
        Learned log standard deviations. Visible states are the data divided by their exponentials.
    keep_probability : float
        The probability that dropout keeps a hidden variable.
    lateral_weights : list of LateralWeights or None
        One entry per layer, or empty.
    doubled_layers : list of int
        The layers of an RBM whose pre-activations are doubled, to pretrain a DBM.
    """

    layers: list[Units]
    couplings: list[Coupling]
    visible_means: Float32Array | None = None
    log_stds: Float32Array | None = None
    keep_probability: float = 1
    lateral_weights: list[LateralWeights | None] = field(default_factory=list)
    doubled_layers: list[int] = field(default_factory=list)

    # Structure

    @cached_property
    def backend(self) -> Backend:
        return self.layers[0].backend

    @cached_property
    def edges(self) -> list[Edge]:
        """The couplings, followed by the lateral weights."""
        edges = [Edge(index, index + 1, coupling) for index, coupling in enumerate(self.couplings)]
        for index, lateral in enumerate(self.lateral_weights):
            if lateral is not None:
                edges.append(Edge(index, index, lateral))
        return edges

    @property
    def max_layer_size(self) -> int:
        return max(map(len, self.layers))

    @cached_property
    def is_restricted(self) -> bool:
        """Whether the hidden variables are independent given the visible layer."""
        return len(self.layers) == 2 and not any(self.lateral_weights[1:])

    @property
    def has_rectified_units(self) -> bool:
        return any(get_unit_mask(units, Rectified).any() for units in self.layers)

    def get_lateral_weights(self, index: int) -> LateralWeights | None:
        return self.lateral_weights[index] if self.lateral_weights else None

    def split_marginalized_layers(self, parity: int = 1) -> LayerSplit:
        """Marginalize the odd layers (even, if `parity` is 0) that have no lateral weights."""
        indices = range(len(self.layers))
        marginalized = [
            index for index in indices[parity::2] if self.get_lateral_weights(index) is None
        ]
        return LayerSplit([index for index in indices if index not in marginalized], marginalized)

    # Parameters

    @property
    def parameters(self) -> list[Parameter]:
        """The weights of `edges`, the biases, any dReLU potential, and any learned `log_stds`."""
        parameters: list[Parameter] = [edge.coupling.weights for edge in self.edges]
        parameters += [units.bias for units in self.layers]
        if isinstance(top_units := self.layers[-1], DoubleRelu):
            parameters.append(top_units.potential)
        if self.log_stds is not None:
            parameters.append(self.log_stds)
        return parameters

    def initialize_weights(self, gain: float, rng: CounterRNG) -> None:
        """Draw random couplings, and shift the biases so that each layer keeps its mean.

        At `gain` 1, a Gibbs sweep neither amplifies nor damps the most persistent perturbation.
        """
        mean_state = []
        for units in self.layers:
            means = self.backend.allocate_aligned(1, len(units))
            units.draw(units.bias[None], means)
            mean_state.append(LayerState(means))
        if self.visible_means is not None:
            mean_state[0] = LayerState(self.visible_means[None])

        for (lower, upper), coupling in zip(pairwise(self.layers), self.couplings, strict=True):
            is_unbounded = count_unbounded_units(lower) and count_unbounded_units(upper)
            coupling_gain = min(gain, MAX_UNBOUNDED_GAIN) if is_unbounded else gain
            shape = coupling.weights.shape
            derivative = lower.activation_derivative * upper.activation_derivative
            std = coupling_gain / math.sqrt(derivative) / sum(map(math.sqrt, shape))
            coupling.weights.assign(rng.sample_normal(shape, std, self.backend))

        for index, units in enumerate(self.layers):
            target = units.bias / (2 if index in self.doubled_layers else 1)
            units.bias[:] = 0
            inputs = self.compute_preactivations(index, mean_state)[0]
            units.bias[:] = units.average_shared_biases(target - inputs)

    def convert_gradients(self, gradients: list[Gradient]) -> list[Gradient]:
        """Apply weight and bias sharing to factored `gradients`, in the order of `parameters`."""
        converted = gradients.copy()
        for index, convert in self._gradient_converters:
            gradient = gradients[index]
            if isinstance(gradient, list):
                converted[index] = convert(gradient)
        return converted

    @cached_property
    def _gradient_converters(self) -> list[tuple[int, GradientConverter]]:
        """Pairs of a parameter index and its converter, omitting the units' default identity."""
        converters: list[tuple[int, GradientConverter]] = [
            (index, edge.coupling.compute_weight_gradient) for index, edge in enumerate(self.edges)
        ]
        for index, units in enumerate(self.layers, start=len(self.edges)):
            if type(units).compute_bias_gradient is not Units.compute_bias_gradient:
                converters.append((index, units.compute_bias_gradient))
        return converters

    def symmetrize_lateral_weights(self) -> None:
        """Restore symmetry and the zero diagonal after an optimizer step."""
        for lateral in self.lateral_weights:
            if lateral is not None:
                lateral.symmetrize()

    # Energy

    def get_energy_blocker(self) -> str:
        """Return the reason why this machine has no single energy function, or "" if it has one."""
        if self.has_rectified_units:
            return "rectified units have no energy function"
        if self.layers[0].keeps_total:
            return "replicated softmax units have one partition function for each total count"
        if self.doubled_layers:
            return "an RBM with doubled inputs is only a pretraining stage of a DBM"
        if self.keep_probability < 1:
            return "with dropout, each mask defines a machine with its own partition function"
        return ""

    def compute_interaction_energy(
        self, state: MachineState, layer_indices: Sequence[int]
    ) -> Float64Array:
        """Compute each chain's sum of ``-x @ W @ y`` over the edges within `layer_indices`."""
        xp = self.backend.xp
        energy = xp.zeros(len(state[0].value))
        for lower, upper, coupling in self.edges:
            if lower in layer_indices and upper in layer_indices:
                upper_values = state[upper].value
                inputs = self.backend.allocate_aligned(*upper_values.shape)
                coupling.propagate_up(state[lower].value, mean=inputs)
                scale = 0.5 if lower == upper else 1.0  # lateral weights count each pair twice
                energy -= scale * xp.einsum("ij,ij->i", inputs, upper_values, dtype=float)
        return energy

    # Conditional distributions

    def create_state(self, chain_count: int) -> list[LayerState]:
        """Create chains at zero. Marginalized layers also keep their means."""
        allocate = self.backend.allocate_aligned
        marginalized = self.split_marginalized_layers().marginalized
        state = []
        for index, units in enumerate(self.layers):
            value = allocate(chain_count, len(units))
            mean = allocate(chain_count, len(units)) if index in marginalized else None
            state.append(LayerState(value, mean))
        return state

    def compute_preactivations(
        self,
        index: int,
        state: MachineState,
        *,
        out: Float32Array | None = None,
        matmuls: Sequence[PreparedMatmuls] = (),
    ) -> Float32Array:
        """Compute ``z`` of layer `index` without lateral input, with arguments as `sample_layer`.

        The result has the shape (chain_count, unit_count), and is `out` if that is given. A
        machine without couplings returns the bias itself.
        """
        bias = self.layers[index].bias
        if not self.couplings:
            return bias
        if out is None:
            neighbor = state[abs(index - 1)]
            out = self.backend.allocate_aligned(len(neighbor.value), bias.shape[-1])
        couplings = matmuls or self.couplings
        if index < len(couplings):
            couplings[index].propagate_down(state[index + 1].value, bias=bias, mean=out)
            bias = out
        if index > 0:
            couplings[index - 1].propagate_up(state[index - 1].value, bias=bias, mean=out)
        return out

    def sample_layer(
        self,
        index: int,
        state: MachineState,
        *,
        mean: Float32Array | None = None,
        sample: Float32Array | None = None,
        key: int = 0,
        conditioning: Conditioning | None = None,
        matmuls: Sequence[PreparedMatmuls] = (),
    ) -> None:
        """Compute the conditional means and a sample of layer `index`, given the other layers.

        A layer with lateral weights is updated one unit at a time, starting from ``state[index]``.

        Parameters
        ----------
        index : int
        state : sequence of LayerState
        mean, sample : ndarray of shape (chain_count, unit_count), optional
            Outputs; at least one is required. They may belong to ``state[index]``.
        key : int
            The key of the random draws.
        conditioning : Conditioning, optional
        matmuls : sequence of PreparedMatmuls, optional
            From `gibbs.prepare_matmuls`, to be used in place of the couplings.
        """
        units = self.layers[index]
        if index in self.doubled_layers:
            betas = self.backend.xp.full(len(state[1 - index].value), 2, np.float32)
            conditioning = (conditioning or Conditioning())._replace(betas=betas, base_bias=None)

        if units.keeps_total:
            preactivations = self.compute_preactivations(index, state, matmuls=matmuls)
            totals = state[index].value.sum(axis=1)
            counts = cast(ReplicatedSoftmax, units)
            counts.draw_counts(preactivations, totals, mean, sample, key, conditioning)
            return

        lateral = self.lateral_weights[index] if self.lateral_weights else None
        if lateral is not None:
            lateral.weights.sample_sequentially(
                self.compute_preactivations(index, state, matmuls=matmuls),
                state[index].value,
                units.response,
                mean=mean,
                sample=sample,
                key=key,
                conditioning=conditioning,
            )
            return

        couplings = matmuls or self.couplings
        bias = units.bias
        if index == 0:
            matmul = couplings[0].propagate_down
            x = state[1].value
        else:
            matmul = couplings[index - 1].propagate_up
            x = state[index - 1].value
            if index < len(couplings):  # the top-down input becomes a per-row bias
                buffer = sample if mean is None else mean
                assert buffer is not None
                upper_values = state[index + 1].value
                couplings[index].propagate_down(upper_values, bias=bias, mean=buffer)
                bias = buffer
        units.sample_fused(matmul, x, bias, mean, sample, key, conditioning)

    def compute_visible_means(self, state: MachineState) -> Float32Array:
        """Compute the visible means given the hidden layers, scaled for dropout."""
        means = self.backend.allocate_aligned(len(state[1].value), len(self.layers[0]))
        self.sample_layer(0, state, mean=means, conditioning=self.get_dropout_scaling(len(means)))
        return means

    # Conditionings

    def sample_dropout_mask(
        self, row_count: int, rng: CounterRNG, row_seeds: RowSeeds | None = None
    ) -> LayerConditionings:
        """Return conditionings that clamp each row's dropped hidden variables to zero, or ()."""
        if self.keep_probability == 1:
            return ()
        variable_sizes = np.diff(self.layers[1].variable_ends, prepend=0)
        # Dropout turns NaN (free) into 0 (clamped), and leaves the kept entries NaN.
        clamp = self.backend.xp.full((row_count, len(variable_sizes)), np.nan, np.float32)
        self.backend.apply_epilogue(
            clamp,
            Epilogue("identity", "dropout", self.keep_probability),
            sample=clamp,
            key=rng.next_key(),
            conditioning=Conditioning(row_seeds=row_seeds),
        )
        if variable_sizes.max() > 1:
            unit_variables = np.arange(len(variable_sizes)).repeat(variable_sizes)
            clamp = self.backend.xp.take(clamp, self.backend.get_constant(unit_variables), axis=1)
        return None, Conditioning(clamp, row_seeds=row_seeds)

    def get_dropout_scaling(
        self, row_count: int, clamp: Float32Array | None = None
    ) -> Conditioning:
        """Return a visible conditioning that scales the hidden input by `keep_probability`."""
        betas = None
        if self.keep_probability != 1:
            betas = self.backend.xp.full(row_count, self.keep_probability, np.float32)
        return Conditioning(clamp, betas, self.layers[0].bias)

    def clamp_visible(self, conditioning: Conditioning) -> LayerConditionings:
        """Return `conditioning` for the visible layer, and None for each hidden layer."""
        return [conditioning] + [None] * len(self.couplings)

    # Visible states

    def standardize(self, rows: Float32Array) -> Float32Array:
        """Convert data to visible states: divide by the learned standard deviations, if any."""
        return rows if self.log_stds is None else rows * self.backend.xp.exp(-self.log_stds)

    def unstandardize(self, states: Float32Array) -> Float32Array:
        """Invert `standardize`."""
        return states if self.log_stds is None else states * self.backend.xp.exp(self.log_stds)

    def impute_means(self, visible: Float32Array) -> Float32Array:
        """Return a copy of `visible` with NaN replaced by `visible_means`, or else by 0."""
        xp = self.backend.xp
        means = 0.0 if self.visible_means is None else self.visible_means
        return xp.where(xp.isnan(visible), means, visible)
