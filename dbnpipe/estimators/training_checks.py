"""Checks of a Boltzmann machine's training rows, and that training did not diverge."""

import numpy as np

from dbnpipe.backend import CPU, Float32Array
from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.objective import compute_reconstruction_errors
from dbnpipe.boltzmann.units import Bernoulli, Units
from dbnpipe.boltzmann.units.replicated_softmax import check_counts
from dbnpipe.errors import InputError
from dbnpipe.preprocessing.visible_encoder import VisibleEncoder, check_probabilities

MAX_ERROR_RATIO = 20


def check_visible_states(units: Units, encoder: VisibleEncoder, states: Float32Array) -> None:
    """Raise `InputError` if `states` are invalid for `units` that were chosen for other rows."""
    if isinstance(units, Bernoulli) and encoder.is_identity:
        check_probabilities(*CPU.compute_value_range(np.nan_to_num(states)))
    if units.keeps_total:
        check_counts(states)


def check_reconstruction(machine: Machine, states: Float32Array, name: str) -> None:
    """Raise `InputError` if the error on the visible `states` is far above that of their means."""
    assert machine.visible_means is not None
    deviations = np.nan_to_num(states - machine.visible_means)
    # The noise of the units is a floor, for data that hardly vary.
    baseline = float(np.square(deviations, dtype=float).sum(axis=1).mean()) + states.shape[1] / 20
    error = float(compute_reconstruction_errors(machine, states).mean(dtype=float))
    if not error <= MAX_ERROR_RATIO * baseline:
        raise InputError(
            f"{name} diverged: its reconstruction error is {error:.3g}, where predicting the mean "
            f"gives about {baseline:.3g}; lower its learning_rate"
        )
