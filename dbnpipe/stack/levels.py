"""The levels of a stack. Each maps the outputs of the level below to its own."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from dbnpipe.backend import CPU, Backend, Float32Array, Float64Array, IndexArray
from dbnpipe.backend.devices import transfer_model
from dbnpipe.boltzmann.machine import LayerState, Machine, MachineState
from dbnpipe.boltzmann.mean_field import compute_free_energy, run_mean_field
from dbnpipe.boltzmann.units import Bernoulli, Pooled, Units, create_units, find_unit_kind
from dbnpipe.layers.network import Network
from dbnpipe.preprocessing.visible_encoder import VisibleEncoder


class StoredChains(NamedTuple):
    """Persistent chains on the host, with the data's visible means for `chain_weights`."""

    state: MachineState
    target_means: Float32Array | None


class MachineLevel(NamedTuple):
    """A trained Boltzmann machine, with the encoder of its visible layer."""

    machine: Machine
    visible_encoder: VisibleEncoder
    supports_nan: bool  # False if it was trained on mean-imputed rows
    seed: int
    # CD with reconstruct="means" matches the data's variance without the Gaussian units' noise.
    omits_gaussian_noise: bool
    chains: StoredChains | None = None  # if there are enough of them to sample from
    trajectory: Sequence[Machine] = ()  # for `TrajectorySampler`, on the host
    samples_modes: bool = False  # as in `DBM.samples_modes_`

    @property
    def backend(self) -> Backend:
        return self.machine.backend

    def transfer_to(self, backend: Backend) -> Self:
        """Return this level on `backend`. Its visible encoder stays on the host."""
        return self._replace(machine=transfer_model(self.machine, self.backend, backend))

    @property
    def output_count(self) -> int:
        top_units = self.machine.layers[-1]
        if isinstance(top_units, Pooled):
            return len(top_units) // top_units.pool_size
        return len(top_units)

    @property
    def output_units(self) -> Units:
        """The units whose means are the outputs. A level above uses them as visible units."""
        top_units = self.machine.layers[-1]
        if isinstance(top_units, Pooled):
            return Bernoulli(np.zeros(self.output_count, np.float32))
        return top_units

    @property
    def max_width(self) -> int:
        return self.machine.max_layer_size

    @property
    def accepts_csr(self) -> bool:
        """Whether `compute_outputs` passes its rows straight to a matrix multiplication."""
        machine = self.machine
        return (
            machine.backend is CPU
            and machine.is_restricted
            and machine.log_stds is None
            and machine.couplings[0].accepts_csr
            and self.visible_encoder.is_identity
        )

    def encode_visible(
        self, rows: Float32Array, has_nan: bool, class_indices: IndexArray | None = None
    ) -> tuple[Float32Array, bool]:
        """Convert preprocessed rows to standardized visible states.

        Parameters
        ----------
        rows : ndarray of shape (row_count, column_count)
            On the host or on the machine's back end.
        has_nan : bool
            Whether `rows` contains NaN.
        class_indices : ndarray of shape (row_count,), optional
            The states of any class units. They are NaN where this is -1 or omitted.

        Returns
        -------
        visible : ndarray of shape (row_count, visible_count)
            On the machine's back end.
        has_nan : bool
            Whether `visible` contains NaN.
        """
        machine = self.machine
        backend = machine.backend
        if self.visible_encoder.is_identity:
            return machine.standardize(backend.to_device(rows)), has_nan
        states = self.visible_encoder.encode(
            machine.layers[0], backend.to_host(rows), class_indices
        )
        visible = machine.standardize(backend.to_device(states))
        minimum, _ = backend.compute_value_range(visible)
        return visible, math.isnan(minimum)

    def decode_visible(self, visible: Float32Array) -> Float32Array:
        """Convert standardized visible states back to preprocessed rows on the host."""
        states = self.backend.to_host(self.machine.unstandardize(visible))
        return self.visible_encoder.decode(states)

    def compute_outputs(self, rows: Float32Array, has_nan: bool, out: Float32Array) -> None:
        """Write the top layer's means into `out`, of shape (row_count, output_count)."""
        machine = self.machine
        visible, has_nan = self.encode_visible(rows, has_nan)
        if not machine.is_restricted:
            out[:] = run_mean_field(machine, visible, has_nan=has_nan)[-1].value
            return
        state = run_mean_field(machine, visible, has_nan=True) if has_nan else [LayerState(visible)]
        hidden_units = machine.layers[1]
        if isinstance(hidden_units, Pooled):
            means = machine.backend.allocate_aligned(len(rows), len(hidden_units))
            machine.sample_layer(1, state, mean=means)
            out[:] = hidden_units.compute_pool_activations(means)
        else:
            machine.sample_layer(1, state, mean=out)

    def compute_class_log_weights(self, rows: Float32Array, has_nan: bool) -> Float64Array:
        """Return the negative free energy of each row, joined with each class in turn.

        The result has shape (row_count, class_count), or one column if there are no class units.
        """
        free_energies = []
        for class_index in range(self.visible_encoder.class_count or 1):
            class_indices = np.full(len(rows), class_index)
            visible, is_incomplete = self.encode_visible(rows, has_nan, class_indices)
            energies = compute_free_energy(self.machine, visible, has_nan=is_incomplete)
            free_energies.append(self.backend.to_host(energies))
        return -np.column_stack(free_energies)


class NetworkLevel(NamedTuple):
    """The encoder of an autoencoder with one hidden layer."""

    encoder: Network

    @property
    def backend(self) -> Backend:
        return self.encoder.backend

    def transfer_to(self, backend: Backend) -> Self:
        """Return this level on `backend`."""
        return self._replace(encoder=transfer_model(self.encoder, self.backend, backend))

    @property
    def supports_nan(self) -> bool:
        return False

    @property
    def output_count(self) -> int:
        return self.encoder.sizes[-1]

    @property
    def output_units(self) -> Units:
        """The units whose mean function is the encoder's activation."""
        kind = find_unit_kind(self.encoder.layers[0].activation)
        assert kind is not None  # every activation of an autoencoder has one
        return create_units(kind, [self.output_count])

    @property
    def max_width(self) -> int:
        return self.output_count

    @property
    def accepts_csr(self) -> bool:
        return self.backend is CPU and self.encoder.layers[0].coupling.accepts_csr

    def compute_outputs(self, rows: Float32Array, has_nan: bool, out: Float32Array) -> None:
        """Write the hidden activations into `out`, of shape (row_count, output_count)."""
        self.encoder.forward(self.backend.to_device(rows), out)


type Level = MachineLevel | NetworkLevel
