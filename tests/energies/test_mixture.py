"""The mixture that EnergyModel's default energy corrects, against SciPy and known densities."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression

from dbnpipe import EnergyModel, load
from dbnpipe.backend import cpu_loop
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.energies import Neural, check_gradients, sample
from dbnpipe.energies.mixture import DiscreteVariable, Mixture
from dbnpipe.energies.tilted_mixture import TiltedMixture
from dbnpipe.errors import InputError
from dbnpipe.estimators.initialization.energy_init import find_point_masses
from dbnpipe.layers.network import Layer, Network

WEIGHTS = np.array([0.3, 0.7])
MEANS = np.array([[-2, 0], [1, 1]], np.float32)
COVARIANCES = np.array([[[1, 0.6], [0.6, 1]], [[0.5, -0.2], [-0.2, 2]]])
STATES = np.eye(3, dtype=np.float32)
STATE_PROBABILITIES = np.array([[0.8, 0.1], [0.1, 0.3], [0.1, 0.6]], np.float32)
STATE_STD = 0.2


@pytest.fixture
def mixture():
    whitenings = np.linalg.inv(np.linalg.cholesky(COVARIANCES)).mT.astype(np.float32, order="C")
    variable = DiscreteVariable(STATES, STATE_PROBABILITIES)
    return Mixture(np.log(WEIGHTS).astype(np.float32), MEANS, whitenings, [variable], STATE_STD)


def create_table(row_count, rng):
    """Return a table with a dependent category, a point mass and missing values."""
    is_member = rng.random(row_count) < 0.3
    return pd.DataFrame(
        {
            "age": np.where(is_member, 60, 30) + rng.normal(0, 4, row_count),
            "bonus": np.where(rng.random(row_count) < 0.6, 0, rng.uniform(500, 1000, row_count)),
            "score": np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(size=row_count)),
            "plan": np.where(is_member, "member", rng.choice(["basic", "trial"], row_count)),
        }
    ).round(2)


def test_energy_is_negative_log_density(mixture, rng):
    x = rng.normal(0.3, 1, (50, 5))
    state_densities = [
        stats.multivariate_normal(state, STATE_STD**2).pdf(x[:, 2:]) for state in STATES
    ]
    densities = sum(
        WEIGHTS[index]
        * stats.multivariate_normal(MEANS[index], COVARIANCES[index]).pdf(x[:, :2])
        * (STATE_PROBABILITIES[:, index] @ state_densities)
        for index in range(2)
    )
    assert_allclose(mixture(x), -np.log(densities), rtol=1e-4)


def test_gradient_matches_finite_differences(mixture):
    check_gradients(mixture, mixture.sample(20, CounterRNG(0)))


def test_samples_have_moments_of_mixture(mixture):
    rows = mixture.sample(40_000, CounterRNG(0))
    component_means = np.hstack([MEANS, STATE_PROBABILITIES.T])
    assert_allclose(rows.mean(axis=0), WEIGHTS @ component_means, atol=0.03)
    cross_moments = (WEIGHTS * MEANS.T) @ STATE_PROBABILITIES.T
    assert_allclose(rows[:, :2].T @ rows[:, 2:] / len(rows), cross_moments, atol=0.03)
    second_moments = np.tensordot(WEIGHTS, COVARIANCES, 1) + (WEIGHTS * MEANS.T) @ MEANS
    assert_allclose(rows[:, :2].T @ rows[:, :2] / len(rows), second_moments, atol=0.06)


def test_replayed_chains_equal_direct_ones(mixture, monkeypatch):
    start = mixture.sample(8, CounterRNG(0))
    replayed = sample(mixture, start, 50, warmup=50, n_leaps=3).values
    monkeypatch.setattr(cpu_loop, "MIN_RECORDED_ITERATIONS", 10**9)
    assert_array_equal(sample(mixture, start, 50, warmup=50, n_leaps=3).values, replayed)


def test_correction_is_tempered_until_importance_sampling_covers_rows():
    """Untempered, nearly all mass would lie beyond x = 5, where no sample falls."""
    zero = np.zeros((1, 1), np.float32)
    normal = Mixture(zero[0], zero, zero[None] + 1, [], 1.0)
    step = Layer.from_arrays(zero + 4, zero[0] - 20, "tanh")
    correction = Neural(Network([step, Layer.from_arrays(zero - 15, zero[0], "identity")]))

    energy, log_z = TiltedMixture(normal, correction).create_normalized_energy(
        np.full((500, 1), 6), CounterRNG(0)
    )

    grid, spacing = np.linspace(-10, 10, 2001, retstep=True)
    assert log_z == pytest.approx(logsumexp(-energy(grid[:, None]), b=spacing), abs=0.01)
    assert correction([[6]]) == pytest.approx(-15, abs=0.1)


def test_find_point_masses_pads_columns_with_infinity():
    rows = np.column_stack([np.arange(40), np.arange(40) % 2, np.arange(40).clip(max=30)])
    expected = [[np.inf, 0, 30], [np.inf, 1, np.inf]]
    assert_array_equal(find_point_masses(rows.astype(np.float32)), expected)


def test_default_model_of_digits_is_normalized_and_samples_digits(digits):
    x_train, y_train, x_test, _ = digits
    model = EnergyModel(n_iter=3, random_state=0).fit(x_train)
    gaussian = EnergyModel(n_components=1, n_iter=0, random_state=0).fit(x_train)

    assert model.log_partition_ is not None
    assert model.score_samples(x_test).mean() > gaussian.score_samples(x_test).mean() + 15
    classifier = LogisticRegression(max_iter=1000).fit(x_train, y_train)
    confidence, test_confidence = (
        classifier.predict_proba(rows).max(axis=1).mean() for rows in (model.sample(200), x_test)
    )
    assert confidence > test_confidence - 0.05


def test_samples_of_mixed_table_keep_its_structure(rng, tmp_path):
    EnergyModel(n_iter=2, random_state=0).fit(create_table(1000, rng)).save(tmp_path)
    model = load(tmp_path)

    samples = model.sample(1000)

    assert model.log_partition_ is not None
    is_member = samples["plan"] == "member"
    assert is_member.mean() == pytest.approx(0.3, abs=0.05)
    assert ((samples["age"] > 45) == is_member).mean() > 0.97
    assert (samples["bonus"] == 0).mean() == pytest.approx(0.6, abs=0.06)
    assert samples["score"].isna().mean() == pytest.approx(0.2, abs=0.05)


def test_table_without_numbers_has_mixture_of_categories(rng):
    colors = rng.choice(["red", "green", "blue"], 500)
    table = pd.DataFrame({"color": colors, "is_warm": np.where(colors == "red", "hot", "cold")})
    samples = EnergyModel(n_iter=2, random_state=0).fit(table).sample(200)
    assert ((samples["color"] == "red") == (samples["is_warm"] == "hot")).mean() > 0.95


@pytest.mark.parametrize("has_missing_values", [False, True])
def test_samples_of_array_have_exact_zeros(rng, has_missing_values):
    x = np.where(rng.random((500, 3)) < 0.6, 0, rng.uniform(-1, 3, (500, 3)))
    if has_missing_values:
        x[::50, 0] = np.nan
    samples = EnergyModel(n_components=16, n_iter=0, random_state=0).fit(x).sample(500)
    assert_array_equal(samples == 0, np.abs(samples) < 1e-4)
    assert (samples == 0).mean() > 0.3


@pytest.mark.parametrize("column_count", [2, 6])
def test_start_of_another_width_raises_input_error(rng, column_count):
    start = EnergyModel(n_iter=0, random_state=0).fit(rng.normal(size=(30, 3))).energy_
    with pytest.raises(InputError, match=f"start cannot evaluate rows of {column_count} "):
        EnergyModel(n_iter=1).fit(rng.normal(size=(30, column_count)), start=start)


def test_mixture_follows_sample_weights(rng):
    x = rng.normal(np.repeat([-5, 5], 500), 1)[:, None]
    model = EnergyModel(n_iter=0, random_state=0).fit(x, sample_weight=np.repeat([1, 4], 500))
    assert (model.sample(1000) > 0).mean() == pytest.approx(0.8, abs=0.05)


def test_warm_start_moves_mixture_to_new_rows(rng):
    x = rng.normal(rng.choice([-5, 5], (1000, 1)), 0.5)
    model = EnergyModel(n_iter=1, warm_start=True, random_state=0).fit(x)
    first_mixture = model.energy_.factors[0]
    first_means = first_mixture.means.copy()

    model.fit(0.6 * x)

    assert np.abs(model.sample(500)).mean() == pytest.approx(3, abs=0.2)
    assert_array_equal(first_mixture.means, first_means)
