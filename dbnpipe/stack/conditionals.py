"""The two conditional distributions of an RBM, between encoded rows and hidden states."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_array

from dbnpipe.backend import Float32Array, IndexArray
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.machine import LayerState, Machine, MachineState
from dbnpipe.boltzmann.mean_field import run_mean_field
from dbnpipe.boltzmann.units import Bernoulli
from dbnpipe.errors import InputError
from dbnpipe.stack.machine_stack import MachineStack
from dbnpipe.stack.sampling import decode_samples
from dbnpipe.utils.blockwise import Rows


def encode_complete_visible(
    stack: MachineStack, rows: Rows, class_indices: IndexArray | None = None
) -> Float32Array:
    """Convert encoded rows to visible states, with mean-field estimates for missing ones."""
    level = stack.levels[0]
    visible, has_nan = level.encode_visible(*stack.preprocess_block(rows), class_indices)
    return run_mean_field(level.machine, visible, has_nan=True)[0].value if has_nan else visible


def sample_hidden(machine: Machine, visible: Float32Array, rng: CounterRNG) -> MachineState:
    """Return the `visible` states together with a sample of the hidden layer."""
    hidden = machine.backend.allocate_aligned(len(visible), len(machine.layers[1]))
    state = [LayerState(visible), LayerState(hidden)]
    _, dropout = machine.sample_dropout_mask(len(visible), rng) or (None, None)
    machine.sample_layer(1, state, sample=hidden, key=rng.next_key(), conditioning=dropout)
    return state


def create_hidden_state(machine: Machine, h: ArrayLike, totals: ArrayLike | None) -> MachineState:
    """Validate the arguments of `RBM.sample_visible`, and return them as a state of `machine`."""
    visible_units, hidden_units = machine.layers
    hidden = check_array(h, dtype=np.float32, order="C", input_name="h")
    if hidden.shape[1] != len(hidden_units):
        raise InputError(
            f"h has {hidden.shape[1]} columns, but the RBM has {len(hidden_units)} hidden units"
        )
    visible = np.zeros((len(hidden), len(visible_units)), np.float32)
    if visible_units.keeps_total:
        visible[:, 0] = _check_totals(totals, len(hidden))
    elif totals is not None:
        raise InputError("totals applies only to visible='replicated_softmax'")
    return [LayerState(machine.backend.to_device(values)) for values in (visible, hidden)]


def _check_totals(totals: ArrayLike | None, row_count: int) -> NDArray[Any]:
    if totals is None:
        raise InputError("replicated softmax units require totals, the length of each document")
    values = check_array(np.ravel(totals), ensure_2d=False, dtype=np.float32, input_name="totals")
    if len(values) not in (1, row_count):
        raise InputError(f"h has {row_count} rows, but totals has {len(values)} values")
    if (values < 0).any() or (values % 1).any():
        raise InputError("totals must be nonnegative integers")
    return values


def sample_visible(stack: MachineStack, state: MachineState, rng: CounterRNG) -> NDArray[Any]:
    """Sample raw rows given the hidden layer of `state`."""
    level = stack.levels[0]
    machine = level.machine
    visible = machine.backend.allocate_aligned(*state[0].value.shape)
    machine.sample_layer(0, state, sample=visible, key=rng.next_key())

    preprocessor = stack.preprocessor
    if preprocessor.column_encoder and preprocessor.column_encoder.needs_uniforms:
        return preprocessor.decode_rows(decode_samples(stack, visible, rng))
    raw_rows = preprocessor.inverse_transform(level.decode_visible(visible))
    is_binary = isinstance(machine.layers[0], Bernoulli) and preprocessor.scaling == "none"
    dtype = bool if is_binary and raw_rows.dtype != object else None
    return np.ascontiguousarray(raw_rows, dtype)


def compute_visible_means(
    stack: MachineStack, state: MachineState, *, decode: bool
) -> NDArray[Any]:
    """Compute the visible means given the hidden layer of `state`, as raw rows if `decode`."""
    level = stack.levels[0]
    machine = level.machine
    means = machine.backend.allocate_aligned(*state[0].value.shape)
    machine.sample_layer(0, state, mean=means)
    if decode:
        return np.ascontiguousarray(
            stack.preprocessor.inverse_transform(level.decode_visible(means))
        )
    return np.ascontiguousarray(machine.backend.to_host(machine.unstandardize(means)))
