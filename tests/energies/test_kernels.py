"""The leapfrog and Metropolis kernels, on each instruction set."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dbnpipe.backend import MarkovState


@given(chain_count=st.integers(1, 40), column_count=st.integers(1, 40))
def test_run_leapfrog_updates_momenta_positions_and_kinetic_energy(core, chain_count, column_count):
    rng = np.random.default_rng(0)
    positions, momenta, gradients = rng.standard_normal((3, chain_count, column_count), np.float32)
    expected_momenta = momenta - 0.3 * gradients
    expected_positions = positions + 0.7 * expected_momenta
    kinetic_energies = np.ones(chain_count, np.float32)

    core.run_leapfrog(
        positions,
        momenta,
        gradients,
        np.float32([0.1]),
        momentum_factor=3,
        position_factor=7,
        kinetic_energies=kinetic_energies,
    )

    assert_allclose(momenta, expected_momenta, atol=1e-5)
    assert_allclose(positions, expected_positions, atol=1e-5)
    expected_energies = np.square(momenta).sum(axis=1) / 2
    assert_allclose(kinetic_energies + 1, expected_energies, atol=1e-4)
    assert_allclose(core.compute_half_squared_norms(momenta), expected_energies, atol=1e-4)


@given(chain_count=st.integers(1, 40), column_count=st.integers(1, 40))
def test_accept_proposals_rejects_high_and_nan_energies(core, chain_count, column_count):
    rng = np.random.default_rng(0)
    positions, gradients = rng.standard_normal((2, 2, chain_count, column_count), np.float32)
    current = MarkovState(positions[0], np.zeros(chain_count, np.float32), gradients[0])
    proposed_energies = np.resize(np.float32([-1, np.nan, 500]), chain_count)
    proposed = MarkovState(positions[1], proposed_energies, gradients[1])
    is_accepted = proposed_energies[:, None] < 0
    expected_positions = np.where(is_accepted, proposed.positions, current.positions)
    expected_gradients = np.where(is_accepted, proposed.gradients, current.gradients)

    adaptation_state = np.float32([0.1, 1, 0])

    core.accept_proposals(current, proposed, np.zeros(chain_count, np.float32), 5, adaptation_state)

    assert adaptation_state == pytest.approx([0.1, is_accepted.mean(), 0])
    assert_array_equal(current.positions, expected_positions)
    assert_array_equal(current.gradients, expected_gradients)
