"""The parts of `Backend` that single model families use, with the conventions of `protocol`."""

from collections.abc import Sequence
from typing import Protocol

from .types import Conditioning, Float32Array, Float64Array, IndexArray, MarkovState


class ImageKernels(Protocol):
    """Operations on images, other than convolution."""

    def warp_images(
        self,
        images: Float32Array,
        image_shape: Sequence[int],
        y_coordinates: Float32Array,
        x_coordinates: Float32Array,
        out: Float32Array,
    ) -> None:
        """Resample images by bicubic interpolation, clipped to the four nearest pixels' range.

        Parameters
        ----------
        images : ndarray of shape (row_count, height * width * channel_count)
        image_shape : (height, width, channel_count)
        y_coordinates, x_coordinates : ndarray of shape (row_count, pixel_count)
            The source position of each output pixel. Positions outside are clipped to the edge.
        out : ndarray of shape (row_count, pixel_count * channel_count)
            Output.
        """

    def combine_channels(
        self,
        x: Float32Array,
        coefficients: Float32Array,
        *,
        y: Float32Array | None = None,
        activation: str = "identity",
        out: Float32Array,
    ) -> None:
        """Compute ``out = activation(a * x + b + c * y)``, for ``a, b, c = coefficients``.

        The matrices have one column per channel. `activation` is "identity", "relu" or "elu".
        """

    def sum_channel_moments(
        self,
        x: Float32Array,
        coefficients: Float32Array,
        *,
        deltas: Float32Array | None = None,
        activation: str = "identity",
    ) -> Float64Array:
        """Return the column sums of ``t`` and of ``t * (x - coefficients[2])``, as two rows.

        ``t`` is ``x - coefficients[2]`` or, if given, `deltas`. These are first multiplied in place
        by the derivative of `activation` at ``x * coefficients[0] + coefficients[1]``.
        """

    def pool_images(
        self,
        images: Float32Array,
        image_shape: Sequence[int],
        pool_shape: Sequence[int],
        *,
        pooled: Float32Array,
        argmax_indices: Float32Array | None = None,
    ) -> None:
        """Write the maximum of each pool of (height, width) pixels, and its index in the pool."""

    def unpool_images(
        self,
        pooled: Float32Array,
        image_shape: Sequence[int],
        pool_shape: Sequence[int],
        argmax_indices: Float32Array,
        *,
        images: Float32Array,
    ) -> None:
        """The backward pass of `pool_images`."""


class SequenceKernels[Matrix](Protocol):
    """Operations on sequences without padding. Arrays of indices are on the host."""

    def recurrence_forward(
        self,
        weights: Matrix,
        cell: str,
        starts: IndexArray,
        lengths: IndexArray,
        is_reversed: bool,
        projections: Float32Array,
        projection_indices: IndexArray | None,
        *,
        states: Float32Array,
        outputs: Float32Array,
        previous_outputs: Float32Array | None = None,
        factors: Float32Array | None = None,
    ) -> None:
        """Run all steps. `cell` is "lstm" or an activation. `RecurrenceJob` gives the shapes."""

    def recurrence_backward(
        self,
        weights: Matrix,
        cell: str,
        starts: IndexArray,
        lengths: IndexArray,
        is_reversed: bool,
        output_deltas: Float32Array,
        *,
        state_deltas: Float32Array,
        factors: Float32Array,
    ) -> None:
        """Turn the first columns of `factors` into the deltas of the gates' pre-activations."""

    def pool_sequences(
        self,
        steps: Float32Array,
        starts: IndexArray,
        lengths: IndexArray,
        *,
        pooled: Float32Array,
        argmax_times: Float32Array | None = None,
    ) -> None:
        """Write each sequence's mean or, with `argmax_times`, its maximum. An empty one gives 0."""

    def unpool_sequences(
        self,
        pooled: Float32Array,
        starts: IndexArray,
        lengths: IndexArray,
        *,
        steps: Float32Array,
        argmax_times: Float32Array | None = None,
    ) -> None:
        """The backward pass of `pool_sequences`."""

    def sum_rows_by_index(
        self, rows: Float32Array, indices: IndexArray, sums: Float32Array
    ) -> None:
        """Set ``sums[i] = rows[indices == i].sum(axis=0)``."""

    def normalize_rows(self, weights: Matrix, indices: IndexArray) -> None:
        """Scale the rows `indices` to an L2 norm of 1."""


class SamplerKernels(Protocol):
    """Hamiltonian Monte Carlo, spiking neurons and rare unit types, which only the CPU has."""

    def run_leapfrog(
        self,
        positions: Float32Array,
        momenta: Float32Array,
        gradients: Float32Array | None,
        step_size: Float32Array,
        *,
        momentum_factor: float,
        position_factor: float,
        kinetic_energies: Float32Array | None = None,
    ) -> None:
        """Update `momenta` by the gradients, and then `positions` by the momenta.

        Parameters
        ----------
        positions, momenta : ndarray of shape (chain_count, dimension_count)
            Updated.
        gradients : ndarray of shape (chain_count, dimension_count) or None
            The energy's gradient. None leaves `momenta` unchanged.
        step_size : ndarray of shape (1,)
        momentum_factor, position_factor : float
            The fractions of `step_size` by which each is advanced.
        kinetic_energies : ndarray of shape (chain_count,), optional
            Updated to the kinetic energy minus the previous content.
        """

    def accept_proposals(
        self,
        current: MarkovState,
        proposed: MarkovState,
        kinetic_changes: Float32Array,
        key: int,
        adaptation_state: Float32Array,
        target_acceptance: float | None = None,
    ) -> None:
        """Apply the Metropolis test to each chain.

        Parameters
        ----------
        current : MarkovState
            Updated: accepted chains take their rows of `proposed`.
        proposed : MarkovState
            A NaN energy is always rejected.
        kinetic_changes : ndarray of shape (chain_count,)
            Added to the change in energy.
        key : int
        adaptation_state : ndarray of shape (3,)
            Updated: the step size, the mean acceptance probability, and the number of times that
            this has crossed its target.
        target_acceptance : float, optional
            Adapt the step size toward this mean acceptance probability.
        """

    def compute_half_squared_norms(self, rows: Float32Array) -> Float32Array:
        """Return half of each row's squared L2 norm, of shape (row_count,)."""

    def sample_double_relu(
        self,
        preactivations: Float32Array,
        potential: Float32Array,
        *,
        mean: Float32Array | None = None,
        sample: Float32Array | None = None,
        key: int = 0,
        conditioning: Conditioning | None = None,
        log_partitions: Float64Array | None = None,
        derivatives: Float32Array | None = None,
    ) -> None:
        """Sample dReLU units, as `dbnpipe.boltzmann.units.DoubleRelu` defines them.

        Parameters
        ----------
        preactivations : ndarray of shape (row_count, unit_count)
        potential : ndarray of shape (2 * unit_count,)
            The thresholds, followed by the asymmetries.
        mean, sample, key, conditioning, log_partitions
            As in `sample_categorical`, except that `log_partitions` ignores a clamp.
        derivatives : ndarray of shape (row_count, 2 * unit_count), optional
            Output: the derivatives of each row's log partition function by `potential`.
        """

    def sample_multinomial(
        self, probabilities: Float32Array, draw_counts: IndexArray, counts: Float32Array, key: int
    ) -> None:
        """Write the counts of ``draw_counts[i]`` draws from ``probabilities[i]`` to ``counts[i]``.

        Both matrices have the shape (row_count, unit_count), and may be the same array.
        """

    def compute_product_entries(
        self,
        left: Float32Array,
        right: Float32Array,
        row_indices: IndexArray,
        column_indices: IndexArray,
    ) -> Float32Array:
        """Return ``(left @ right.T)[row_indices, column_indices]``, without the other entries."""

    def encode_spikes(
        self,
        values: Float32Array,
        phases: Float32Array,
        *,
        step_count: int,
        rate: float,
        max_spikes: int,
        out: Float32Array,
    ) -> None:
        """Encode values as regular spike trains.

        Parameters
        ----------
        values : ndarray of shape (row_count, unit_count)
            Clipped to [0, 1].
        phases : ndarray of shape (row_count, unit_count)
            The initial phases, in [0, 1).
        step_count : int
        rate : float
            Spikes per step for the value 1.
        max_spikes : int
            A row that would exceed this total has its rate reduced, and is then truncated.
        out : ndarray of shape (row_count * step_count, unit_count)
            Output: 1 for a spike and otherwise 0, in `step_count` adjacent rows per input row.
        """

    def simulate_lif(
        self,
        currents: Float32Array,
        *,
        step_count: int,
        decay: float,
        threshold: float,
        refractory_steps: int,
    ) -> None:
        """Simulate leaky integrate-and-fire neurons, which start at rest every `step_count` rows.

        Parameters
        ----------
        currents : ndarray of shape (train_count * step_count, unit_count)
            Updated: the input currents are replaced by the spikes.
        step_count : int
        decay : float
            The factor by which the membrane potential is multiplied at each step.
        threshold : float
            A higher potential fires and resets to zero.
        refractory_steps : int
            The number of steps after a spike during which input is ignored.
        """
