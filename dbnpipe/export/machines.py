"""The graphs of Boltzmann machines, including mean-field inference of missing values."""

from collections.abc import Sequence

import numpy as np

from dbnpipe.backend import IndexArray
from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.mean_field import DEEP_SWEEP_COUNT, RESTRICTED_SWEEP_COUNT
from dbnpipe.boltzmann.units import Categorical, Composite, Pooled, Units
from dbnpipe.export.graph import Tensor, concatenate, make_unsupported_error, select_columns
from dbnpipe.export.networks import apply_activation, apply_network, propagate_down, propagate_up
from dbnpipe.stack.levels import Level, MachineLevel, NetworkLevel


def compute_level_outputs(
    rows: Tensor, levels: Sequence[Level], *, may_have_nan: bool
) -> list[Tensor]:
    """Add `compute_outputs` of each of `levels` in turn, starting from preprocessed `rows`."""
    outputs = []
    for level in levels:
        if isinstance(level, NetworkLevel):
            rows = apply_network(rows, level.encoder)
        else:
            top_index = len(level.machine.layers) - 1
            rows = infer_hidden_means(rows, level, [top_index], may_have_nan=may_have_nan)
            units = level.machine.layers[top_index]
            if isinstance(units, Pooled):
                sums = _group_by_pool(rows, units).sum(axis=2)
                rows = sums.apply("Min", 1).reshape_rows(level.output_count)
        outputs.append(rows)
        may_have_nan = False
    return outputs


def infer_hidden_means(
    rows: Tensor, level: MachineLevel, layer_indices: Sequence[int], *, may_have_nan: bool
) -> Tensor:
    """Add `run_mean_field` for preprocessed `rows`, and concatenate the means of some layers.

    Only a batch that contains NaN runs the sweeps that infer visible states.
    """
    machine = level.machine
    if any(machine.lateral_weights):
        raise make_unsupported_error("a Boltzmann machine with lateral connections (links)")
    visible = _encode_visible(rows, level)

    def infer_means(*, has_nan: bool) -> Tensor:
        means = _run_mean_field(visible, machine, has_nan=has_nan)
        return concatenate([means[index] for index in layer_indices])

    if level.visible_encoder.is_identity and not may_have_nan:
        return infer_means(has_nan=False)
    nan_count = visible.is_nan().cast(np.float32).apply("ReduceSum", keepdims=0)
    return rows.graph.add_conditional(
        nan_count > 0, lambda: infer_means(has_nan=True), lambda: infer_means(has_nan=False)
    )


def _encode_visible(rows: Tensor, level: MachineLevel) -> Tensor:
    """Add `MachineLevel.encode_visible`, for unlabeled rows."""
    encoder = level.visible_encoder
    machine = level.machine
    states = rows
    if not encoder.is_identity:
        if encoder.source_columns is not None:
            rows = select_columns(rows, encoder.source_columns, encoder.width)
        states = (rows - encoder.offset) / encoder.scale
        if encoder.category_values is not None:
            one_hot = rows.equals(encoder.category_values).cast(np.float32)
            states = states.replace_where(~np.isnan(encoder.category_values), one_hot)
        if encoder.class_count:
            states = states.pad_end([0, encoder.class_count])
        states = _mark_empty_groups_missing(states, machine.layers[0])
    return states if machine.log_stds is None else states * np.exp(-machine.log_stds)


def _mark_empty_groups_missing(states: Tensor, units: Units) -> Tensor:
    parts = []
    for columns, segment in units.iterate_segments():
        part = select_columns(states, np.arange(len(units))[columns], len(units))
        if isinstance(segment, Categorical):
            sums = part.pad_end([0, 1]).take(_get_padded_groups(segment)).sum(axis=2)
            group_indices = np.arange(len(segment.group_sizes)).repeat(segment.group_sizes)
            part = part.replace_where(sums.equals(0).take(group_indices), np.nan)
        parts.append(part)
    return concatenate(parts)


def _run_mean_field(visible: Tensor, machine: Machine, *, has_nan: bool) -> dict[int, Tensor]:
    """Return the means by layer index. A deep machine always runs all sweeps."""
    means = {0: visible}  # a layer that is absent has the mean 0
    indices = range(len(machine.layers))
    if has_nan:
        initial_means = 0 if machine.visible_means is None else machine.visible_means
        means[0] = visible.replace_where(visible.is_nan(), initial_means)
        sweep_count = RESTRICTED_SWEEP_COUNT if machine.is_restricted else DEEP_SWEEP_COUNT
        schedule = [1, *[*indices[::2], *indices[1::2]] * sweep_count]
    else:
        sweep_count = 1 if machine.is_restricted else DEEP_SWEEP_COUNT
        schedule = [*indices[1::2], *indices[2::2]] * sweep_count
    for index in schedule:
        means[index] = _compute_layer_means(visible, machine, means, index)
        if index == 0:
            means[0] = visible.replace_where(visible.is_nan(), means[0])
    return means


def _compute_layer_means(
    visible: Tensor, machine: Machine, means: dict[int, Tensor], index: int
) -> Tensor:
    units = machine.layers[index]
    inputs = []
    if index - 1 in means:
        inputs.append(propagate_up(means[index - 1], machine.couplings[index - 1]))
    if index + 1 in means:
        inputs.append(propagate_down(means[index + 1], machine.couplings[index]))
    if not inputs:  # broadcasts the bias to all rows
        inputs.append(visible.take([0]).replace_where(True, 0))
    total = sum(inputs[1:], inputs[0])
    if index in machine.doubled_layers:
        return _activate_units((total + units.bias) * 2, units)
    if index == 0 and machine.keep_probability != 1:
        total = total * machine.keep_probability
    return _activate_units(total + units.bias, units)


def _activate_units(preactivations: Tensor, units: Units) -> Tensor:
    parts = []
    for columns, segment in units.iterate_segments():
        values = select_columns(preactivations, np.arange(len(units))[columns], len(units))
        if type(segment) is Categorical:
            groups = _get_padded_groups(segment)
            means = values.pad_end([0, 1], -np.inf).take(groups).apply("Softmax", axis=2)
            means = means.reshape_rows(groups.size).take(np.flatnonzero(groups < len(segment)))
        elif type(segment) is Pooled:  # the padding is the state in which all units are off
            means = _group_by_pool(values, segment).pad_end([0, 0, 1, 0]).apply("Softmax", axis=2)
            means = means.slice(0, segment.pool_size, axis=2).reshape_rows(len(segment))
        elif isinstance(segment, Composite) or type(segment).draw is not Units.draw:
            raise make_unsupported_error(f"the unit type {type(segment).__name__}")
        else:
            means = apply_activation(values, segment.response.activation)
        parts.append(means)
    return concatenate(parts)


def _get_padded_groups(units: Categorical) -> IndexArray:
    """Return each group's unit indices, padded to the largest group with ``len(units)``."""
    sizes = units.group_sizes[:, None]
    offsets = np.arange(sizes.max())
    return np.where(offsets < sizes, units.group_ends[:, None] - sizes + offsets, len(units))


def _group_by_pool(values: Tensor, units: Pooled) -> Tensor:
    pool_count = len(units) // (units.pool_size * units.filter_count)
    return values.reshape_rows(pool_count, units.pool_size, units.filter_count)
