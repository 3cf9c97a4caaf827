"""Mean-field inference, and the free energy (Salakhutdinov and Hinton, 2009).

Mean field approximates ``p(h | v)`` by a factorial distribution ``q``. Its update is a Gibbs sweep
with means in place of samples; for Bernoulli units ::

    mu_l = sigmoid(b_l + mu_{l-1} @ W_{l-1} + mu_{l+1} @ W_l.T)

Every ``q`` bounds the free energy: ``F(v) = -log(sum_h exp(-E(v, h))) <= E_q[E(v, h)] - H(q)``.
"""

from dataclasses import replace

from dbnpipe.backend import Conditioning, Float32Array, Float64Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.gibbs import prepare_matmuls, run_gibbs_sweeps
from dbnpipe.boltzmann.machine import LayerState, Machine

RESTRICTED_SWEEP_COUNT = 10
DEEP_SWEEP_COUNT = 30
SWEEPS_PER_CONVERGENCE_CHECK = 5
CONVERGENCE_TOLERANCE = 1e-5  # on the largest change of a mean in one sweep


def run_mean_field(
    machine: Machine, visible: Float32Array, *, has_nan: bool = False, sweep_count: int = 0
) -> list[LayerState]:
    """Infer the means of every layer. For an RBM without missing values they are exact.

    Parameters
    ----------
    machine : Machine
    visible : ndarray of shape (row_count, visible_count)
    has_nan : bool
        Whether `visible` may contain NaN. The missing states are then inferred too.
    sweep_count : int
        0 selects a default, which in a deep machine without NaN stops each row at convergence.

    Returns
    -------
    state : list of LayerState
        One per layer, with ``value is mean``.
    """
    means = [machine.impute_means(visible) if has_nan else visible]
    for units in machine.layers[1:]:
        means.append(machine.backend.allocate_aligned(len(visible), len(units)))
    state = [LayerState(mean, mean) for mean in means]

    if has_nan:
        machine.sample_layer(1, state, mean=means[1])
        if not sweep_count:
            sweep_count = RESTRICTED_SWEEP_COUNT if machine.is_restricted else DEEP_SWEEP_COUNT
        conditionings = machine.clamp_visible(machine.get_dropout_scaling(len(visible), visible))
        run_gibbs_sweeps(machine, state, state, CounterRNG(0), sweep_count, conditionings)
    elif machine.is_restricted:
        machine.sample_layer(1, state, mean=means[1])
    elif sweep_count:
        hidden_machine = condition_on_visible(machine, visible)
        hidden_state = state[1:]
        run_gibbs_sweeps(hidden_machine, hidden_state, hidden_state, CounterRNG(0), sweep_count)
    else:
        _iterate_to_convergence(condition_on_visible(machine, visible), means[1:])
    return state


def condition_on_visible(machine: Machine, visible: Float32Array) -> Machine:
    """Return the machine of the hidden layers, with the visible input as a per-row bias."""
    _, first_hidden, *upper_layers = machine.layers
    row_biases = machine.backend.allocate_aligned(len(visible), len(first_hidden))
    machine.couplings[0].propagate_up(visible, bias=first_hidden.bias, mean=row_biases)
    return Machine(
        [replace(first_hidden, bias=row_biases), *upper_layers],
        machine.couplings[1:],
        lateral_weights=machine.lateral_weights[1:],
    )


def _iterate_to_convergence(hidden_machine: Machine, means: list[Float32Array]) -> None:
    """Update `means` in place. Converged rows leave the batch and the machine's per-row bias."""
    xp = hidden_machine.backend.xp
    first_hidden = hidden_machine.layers[0]
    rng = CounterRNG(0)  # no layer is sampled
    active_rows = xp.arange(len(means[0]))
    active_means = means
    for _ in range(DEEP_SWEEP_COUNT // SWEEPS_PER_CONVERGENCE_CHECK):
        state = [LayerState(mean, mean) for mean in active_means]
        matmuls = prepare_matmuls(hidden_machine, state, DEEP_SWEEP_COUNT)
        run_gibbs_sweeps(
            hidden_machine, state, state, rng, SWEEPS_PER_CONVERGENCE_CHECK - 1, matmuls=matmuls
        )
        checked_means = active_means[::2]  # the other layers are functions of these
        previous_means = [xp.asarray(mean, copy=True) for mean in checked_means]
        run_gibbs_sweeps(hidden_machine, state, state, rng, matmuls=matmuls)
        if active_means is not means:
            for mean, active_mean in zip(means, active_means, strict=True):
                mean[active_rows] = active_mean

        changes = [
            xp.max(xp.abs(current - previous), axis=1)
            for current, previous in zip(checked_means, previous_means, strict=True)
        ]
        is_active = xp.max(xp.stack(changes), axis=0) > CONVERGENCE_TOLERANCE
        if not is_active.any():
            return
        if not is_active.all():
            active_rows = active_rows[is_active]
            active_means = [mean[is_active] for mean in active_means]
            first_hidden.bias = first_hidden.bias[is_active]


def compute_free_energy(
    machine: Machine, visible: Float32Array, *, has_nan: bool = False
) -> Float64Array:
    """Compute ``F(v) = -log(sum_h exp(-E(v, h)))``, so that ``log p(v) = -F(v) - log Z``.

    For an RBM this is ``U(v) - b @ v - A(c + v @ W)``. For a deep machine, or with `has_nan`, the
    result is an upper bound: the odd layers are marginalized exactly, given the mean field of the
    others. With dropout it is the expectation over masks.

    Parameters
    ----------
    machine : Machine
    visible : ndarray of shape (row_count, visible_count)
    has_nan : bool
        Whether `visible` may contain NaN. The missing states are then marginalized too.

    Returns
    -------
    free_energies : float64 ndarray of shape (row_count,)
    """
    xp = machine.backend.xp
    if machine.is_restricted and not has_nan:
        state = [LayerState(visible)]
    else:
        state = run_mean_field(machine, visible, has_nan=has_nan)
    sampled_layers, marginalized_layers = machine.split_marginalized_layers()
    energies = xp.zeros(len(visible))

    for index in sampled_layers:
        units = machine.layers[index]
        conditioning = Conditioning(clamp=visible) if index == 0 else None
        preactivations = xp.broadcast_to(units.bias, (len(visible), len(units)))
        if index > 0 or has_nan:
            # After one more update to z = bias + inputs, the layer's bias term, potential and
            # entropy add up to inputs @ means - A(z).
            inputs = machine.compute_preactivations(index, state) - units.bias
            inputs = machine.keep_probability * inputs
            lateral = machine.get_lateral_weights(index)
            if lateral is not None:
                lateral.propagate_up(state[index].value, bias=inputs, mean=inputs)
            preactivations = preactivations + inputs
            means = xp.empty_like(inputs)
            units.draw(preactivations, means, None, 0, conditioning)
            state[index] = LayerState(means)
            energies += xp.einsum("ij,ij->i", inputs, means, dtype=float)
        energies -= units.log_partition(preactivations, conditioning)

    for index in marginalized_layers:
        preactivations = machine.compute_preactivations(index, state)
        energies -= machine.keep_probability * machine.layers[index].log_partition(preactivations)
    return energies + machine.compute_interaction_energy(state, sampled_layers)
