"""The default SGD learning rate of a Boltzmann machine."""

import math

from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.units import Rectified, Spin, count_unbounded_units, get_unit_mask

BOUNDED_LEARNING_RATE = 0.1
MAX_UNBOUNDED_LEARNING_RATE = 0.01


def compute_auto_learning_rate(machine: Machine, schedule: str) -> float:
    """Return the SGD learning rate for ``learning_rate="auto"``, from the first two layers."""
    visible, hidden = machine.layers[:2]
    is_visible_unbounded = count_unbounded_units(visible) > 0
    is_hidden_unbounded = count_unbounded_units(hidden) > 0

    # An unbounded unit sums over the whole other layer, whose size therefore limits the rate.
    fan_in = 0
    if is_visible_unbounded:
        fan_in += len(hidden) // machine.couplings[0].position_count
    if is_hidden_unbounded:
        fan_in += len(visible)
    if fan_in:
        peak_to_mean_ratio = 1 if schedule == "constant" else 2
        rate = min(MAX_UNBOUNDED_LEARNING_RATE, peak_to_mean_ratio / fan_in)
    else:
        rate = BOUNDED_LEARNING_RATE
    if visible.keeps_total and machine.visible_means is not None:
        mean_document_length = float(machine.visible_means.sum())
        rate /= math.sqrt(max(mean_document_length, 1))

    # A spin has twice the range of a Bernoulli unit, which quadruples the curvature.
    spin_layer_count = sum(bool(get_unit_mask(units, Spin).any()) for units in (visible, hidden))
    rate /= 4**spin_layer_count

    if is_hidden_unbounded and get_unit_mask(visible, Rectified).any():
        rate /= 3  # the mean of rectified units is far from zero
    if is_hidden_unbounded and machine.log_stds is not None:
        rate /= 30  # visible states grow as their standard deviations shrink, and nothing saturates
    return rate
