"""The data phase of adiabatic PCD (Jang, Choi, Yi and Shin, 2016).

Mean field fits one mode of a deep machine's posterior. Here each training row instead keeps a
Gibbs chain over the hidden layers, which every visit of that row advances.
"""

import numpy as np

from dbnpipe.backend import Conditioning, Float32Array, IndexArray
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.gibbs import run_gibbs_sweeps
from dbnpipe.boltzmann.machine import Machine, MachineState
from dbnpipe.boltzmann.mean_field import condition_on_visible, run_mean_field

MIN_SWEEP_COUNT = 2


class PosteriorChains:
    """One chain for each of `row_count` training rows of a deep `machine`.

    Attributes
    ----------
    packed_states : ndarray of shape (row_count * word_count,)
        The binary hidden states, 16 to a float32, which is the type that checkpoints hold. NaN
        until the row's first visit.
    """

    def __init__(self, machine: Machine, row_count: int, sweep_count: int) -> None:
        self.sweep_count = max(sweep_count, MIN_SWEEP_COUNT)
        self.layer_ends = np.cumsum([len(units) for units in machine.layers[1:]])
        word_count = -(-self.layer_ends[-1] // 16)
        self.packed_states = np.full(row_count * word_count, np.nan, np.float32)
        self._words = self.packed_states.reshape(row_count, word_count)

    def advance_chains(
        self,
        machine: Machine,
        visible: Float32Array,
        row_indices: IndexArray,
        rng: CounterRNG,
        *,
        has_nan: bool,
    ) -> MachineState:
        """Return each layer's state for the rows `visible`, whose indices are `row_indices`."""
        state = machine.create_state(len(visible))
        words = self._words[row_indices]
        is_new = np.isnan(words[:, 0])
        bits = np.unpackbits(np.nan_to_num(words).astype(np.uint16).view(np.uint8), axis=1)
        for layer, values in zip(state[1:], np.hsplit(bits, self.layer_ends), strict=False):
            layer.value[:] = values
        if is_new.any():
            initial_state = run_mean_field(machine, visible[is_new], has_nan=has_nan)
            for layer, initial_layer in zip(state, initial_state, strict=True):
                layer.value[is_new] = initial_layer.value

        if has_nan:
            conditionings = machine.clamp_visible(Conditioning(clamp=visible))
            run_gibbs_sweeps(machine, state, state, rng, self.sweep_count, conditionings)
        else:
            state[0].value[:] = visible
            # The hidden machine updates its even layers first, which are the odd ones here. Their
            # means must be conditioned on the final states of the others.
            hidden_machine = condition_on_visible(machine, visible)
            run_gibbs_sweeps(hidden_machine, state[1:], state[1:], rng, self.sweep_count)
            for index in range(0, len(state) - 1, 2):
                value, mean = state[index + 1]
                key = rng.next_key()
                hidden_machine.sample_layer(index, state[1:], mean=mean, sample=value, key=key)

        bits[:, : self.layer_ends[-1]] = np.hstack([layer.value for layer in state[1:]])
        self._words[row_indices] = np.packbits(bits, axis=1).view(np.uint16)
        return state
