"""The spike encoding and neuron kernels, on each instruction set."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.support.spiking_reference import simulate_lif


@given(
    row_count=st.integers(1, 3),
    neuron_count=st.integers(1, 40),
    step_count=st.integers(1, 12),
    refractory_steps=st.integers(0, 3),
)
def test_simulate_lif_matches_reference(
    core, row_count, neuron_count, step_count, refractory_steps
):
    shape = (row_count, step_count, neuron_count)
    currents = np.random.default_rng(0).normal(0.2, 0.4, shape).astype(np.float32)
    dynamics = {"decay": 0.9, "threshold": 0.5, "refractory_steps": refractory_steps}
    expected_spikes = [simulate_lif(row_currents, **dynamics) for row_currents in currents]

    core.simulate_lif(currents.reshape(-1, neuron_count), step_count=step_count, **dynamics)

    assert_array_equal(currents, expected_spikes)


@given(
    neuron_count=st.integers(1, 70), step_count=st.integers(1, 30), max_spikes=st.integers(0, 400)
)
def test_encode_spikes_follows_rates_up_to_max_spikes(core, neuron_count, step_count, max_spikes):
    values, phases = np.random.default_rng(0).random((2, 4, neuron_count), np.float32)
    values[0] = 3 * values[0] - 1  # partly outside [0, 1]
    spikes = np.empty((4, step_count, neuron_count), np.float32)

    core.encode_spikes(
        values,
        phases,
        step_count=step_count,
        rate=0.5,
        max_spikes=max_spikes,
        out=spikes.reshape(-1, neuron_count),
    )

    rates = values.clip(0, 1)
    rates *= np.minimum(0.5, max_spikes / (step_count * rates.sum(axis=1, keepdims=True) + 1e-9))
    # A neuron fires whenever its phase passes an integer.
    phase_history = phases[:, None] + np.arange(step_count + 1)[:, None] * rates[:, None]
    untruncated = np.diff(phase_history // 1, axis=1).reshape(4, -1)
    expected = untruncated * (untruncated.cumsum(axis=1) <= max_spikes)
    assert np.abs(spikes.reshape(4, -1) - expected).sum() <= 2  # rounding may move one spike
    assert spikes.sum(axis=(1, 2)).max() <= max_spikes
