"""The machine whose distribution is that of another one at a temperature."""

import math
from copy import deepcopy

import numpy as np

from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.units import DoubleRelu, Gaussian, get_unit_mask
from dbnpipe.errors import InputError


def apply_temperature(machine: Machine, temperature: float) -> Machine:
    """Return a host machine with the energy ``E / temperature``.

    Real-valued units have a fixed quadratic potential, so their states are rescaled instead. For
    the visible layer, `Machine.log_stds` undoes that.
    """
    if temperature == 1:
        return machine
    if machine.has_rectified_units:
        raise InputError("temperature must be 1, because rectified units have no energy function")
    tempered = deepcopy(machine)
    scales = [
        np.where(get_unit_mask(units, Gaussian, DoubleRelu), math.sqrt(temperature), 1)
        for units in machine.layers
    ]
    for units, scale in zip(tempered.layers, scales, strict=True):
        units.bias *= scale / temperature
        if isinstance(units, DoubleRelu):
            units.potential[: len(units)] *= scale / temperature
    for lower, upper, coupling in tempered.edges:
        # Only a dense coupling can have visible units of several types.
        lower_scale = scales[lower][:, None] if np.ptp(scales[lower]) else scales[lower][0]
        factors = lower_scale * scales[upper][0] / temperature
        coupling.weights.assign((coupling.weights.to_numpy() * factors).astype(np.float32))
    if (scales[0] != 1).any():
        log_stds = 0 if machine.log_stds is None else machine.log_stds
        tempered.log_stds = (log_stds + np.log(scales[0])).astype(np.float32)
    return tempered
