"""AnomalyDetector: planted anomalies, every kind of column, and reference computations."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import check_estimator

import dbnpipe
from dbnpipe import AnomalyDetector
from dbnpipe.anomalies.dependencies import compute_dependency_surprises, train_machine
from dbnpipe.anomalies.variables import NO_UNIT, RobustScale, extract_feature
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.errors import InputError
from tests.support.cli import snapshot_directory


def generate_orders(row_count, seed):
    """Generate a table in which three numbers and `size` share one factor."""
    rng = np.random.default_rng(seed)
    factor = rng.standard_normal(row_count)
    days = pd.to_datetime(rng.choice(pd.bdate_range("2024-01-01", "2024-12-31"), row_count))
    return pd.DataFrame(
        {
            "weight": 50 + 10 * factor + rng.standard_normal(row_count),
            "volume": factor + 0.1 * rng.standard_normal(row_count),
            "price": 900 - 100 * factor + 10 * rng.standard_normal(row_count),
            "size": np.where(factor > 0, "large", "small"),
            "rating": np.where(rng.random(row_count) < 0.3, np.nan, rng.random(row_count)),
            "ordered": days + pd.to_timedelta(rng.uniform(9, 17, row_count), "h").round("s"),
        }
    )


@pytest.fixture(scope="module")
def detector():
    return AnomalyDetector(random_state=0).fit(generate_orders(1000, seed=0))


@pytest.fixture(scope="module")
def orders():
    return generate_orders(200, seed=1)


def compute_auc(detector, normal_rows, anomalous_rows):
    scores = [detector.compute_anomaly_scores(rows) for rows in (normal_rows, anomalous_rows)]
    return roc_auc_score(np.repeat([0, 1], list(map(len, scores))), np.concatenate(scores))


@pytest.mark.parametrize(
    ("column", "modify"),
    [
        pytest.param("weight", lambda rows: rows.weight + 100, id="extreme"),
        pytest.param("volume", lambda rows: -rows.volume, id="contradicting-number"),
        pytest.param(
            "size",
            lambda rows: rows["size"].map({"large": "small", "small": "large"}),
            id="contradicting-category",
        ),
        pytest.param("size", lambda _: "medium", id="unseen-category"),
        pytest.param("price", lambda _: np.nan, id="unexpectedly-missing"),
        pytest.param("ordered", lambda rows: rows.ordered - pd.Timedelta(hours=9), id="night"),
        pytest.param(
            "ordered",
            lambda rows: rows.ordered + pd.to_timedelta(6 - rows.ordered.dt.day_of_week, "D"),
            id="sunday",
        ),
        pytest.param("ordered", lambda rows: rows.ordered - pd.Timedelta(weeks=520), id="past"),
        pytest.param("ordered", lambda rows: rows.ordered + pd.Timedelta(weeks=5200), id="future"),
    ],
)
def test_planted_anomaly_is_detected_and_attributed(detector, orders, column, modify):
    rows = orders[orders.volume.abs() > 0.5]
    anomalies = rows.assign(**{column: modify})
    assert compute_auc(detector, rows, anomalies) > 0.85
    top_indices = detector.compute_contributions(anomalies).argmax(axis=1)
    assert np.mean(top_indices == detector.column_names_.index(column)) > 0.9


def test_later_dates_and_common_missing_values_are_not_anomalies(detector, orders):
    next_year = orders.assign(ordered=orders.ordered + pd.Timedelta(weeks=52))
    assert compute_auc(detector, orders, next_year) < 0.55
    assert compute_auc(detector, orders, orders.assign(rating=np.nan)) < 0.6


def test_cluster_of_anomalies_in_training_rows_is_detected(rng):
    x = rng.standard_normal((1000, 5))
    x[:90, :2] = rng.normal(6, 0.1, (90, 2))
    x[90, 0] = 1e30  # must not hide the others
    detector = AnomalyDetector(n_steps=300, random_state=0).fit(x)
    assert compute_auc(detector, x[91:], x[:91]) > 0.99


@pytest.mark.parametrize(
    ("centers", "stds", "probabilities", "anomaly_range", "contamination"),
    [
        pytest.param([0, 100], [1, 1], None, (30, 70), 0, id="between"),
        pytest.param([0, 100], [1, 1], None, (30, 70), 0.05, id="contaminated"),
        pytest.param([0, 100], [1, 1], None, (108, 130), 0, id="beyond"),
        pytest.param([0, 12], [1, 1], None, (5, 7), 0, id="close"),
        pytest.param([0, 100], [1, 1], [0.3, 0.7], (30, 70), 0, id="unequal"),
        pytest.param([0, 100], [0, 5], None, (30, 70), 0, id="zero-inflated"),
        pytest.param([0, 50, 100], [0.1, 4, 1], None, (10, 30), 0, id="wide-and-narrow"),
        pytest.param(range(0, 800, 100), [1] * 8, None, (330, 370), 0, id="many"),
        pytest.param([0, 100, 200], [0, 0, 0], None, (40, 60), 0, id="points"),
    ],
)
def test_value_outside_every_mode_is_detected(
    centers, stds, probabilities, anomaly_range, contamination
):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1200, 4))
    modes = rng.choice(len(centers), len(x), p=probabilities)
    x[:, 0] = np.take(centers, modes) + np.take(stds, modes) * x[:, 0]
    anomaly_count = 100 + round(1000 * contamination)
    x[:anomaly_count, 0] = rng.uniform(*anomaly_range, anomaly_count)
    detector = AnomalyDetector(n_steps=100, random_state=0).fit(x[100:-100])
    assert compute_auc(detector, x[-100:], x[:100]) > 0.97
    assert np.mean(detector.compute_contributions(x[:100]).argmax(axis=1) == 0) > 0.9


@pytest.mark.parametrize("row_count", [50, 300, 5000])
def test_unimodal_and_rounded_columns_have_no_modes(row_count):
    rng = np.random.default_rng(0)
    columns = [
        rng.standard_normal(row_count).round(1),
        rng.random(row_count),
        rng.standard_cauchy(row_count),
        rng.lognormal(0, 2, row_count),
        rng.poisson(20, row_count),
    ]
    detector = AnomalyDetector(n_steps=1, random_state=0).fit(np.column_stack(columns))
    assert not any(variable.modes for variable in detector.variables_)


def test_modes_are_saved(rng, tmp_path):
    x = rng.standard_normal((200, 1)) + np.tile([[0], [100]], (100, 1))
    detector = AnomalyDetector(n_steps=1, random_state=0).fit(x)
    detector.save(tmp_path)
    scores = dbnpipe.load(tmp_path).compute_anomaly_scores([[50], [np.nan]])
    assert_array_equal(scores, detector.compute_anomaly_scores([[50], [np.nan]]))
    assert scores[0] > 50


def test_score_increases_with_distance(detector, orders):
    rows = orders.iloc[[0] * 5].assign(weight=[100, 1e3, 1e6, 1e12, 1e30])
    assert (np.diff(detector.compute_anomaly_scores(rows)) > 0).all()


def test_constant_and_empty_columns_contribute_only_after_a_change(rng):
    x = np.column_stack([np.full(100, 0.1), np.full(100, np.nan), rng.random(100)])
    detector = AnomalyDetector(n_steps=10, random_state=0).fit(x)
    assert_allclose(detector.compute_contributions(x.astype(np.float32))[:, :2], 0, atol=1e-6)
    assert_allclose(detector.compute_contributions([[0.2, 1, 0.5]])[0, :2], np.log(2 * 100))


def test_rounding_errors_are_not_anomalies(rng):
    x = np.column_stack([np.ones(200), rng.random(200)])
    x[:4, 0] += np.finfo(float).eps * np.array([1, 1, 2, -1])
    contributions = AnomalyDetector(random_state=0).fit(x).compute_contributions(x)
    assert contributions[:4, 0].max() < 1


def test_sample_weights_set_frequencies_and_zero_weights_have_no_effect():
    frame = pd.DataFrame({"color": ["red", "blue", "green"] * 300})
    weights = np.tile([9, 1, 0], 300)
    detector = AnomalyDetector(random_state=0).fit(frame, sample_weight=weights)
    scores = detector.compute_anomaly_scores(pd.DataFrame({"color": [*frame.color[:3], "pink"]}))
    assert_allclose(scores[:2], [0, np.log(9)], atol=0.3)
    assert scores[2] == scores[3] > 5


def test_subsample_covers_sorted_rows():
    x = np.repeat([0.0, 1.0], [9000, 1000])[:, None]
    detector = AnomalyDetector(max_samples=500, random_state=0).fit(x)
    assert_allclose(detector.compute_anomaly_scores([[0], [1]]), [0, np.log(9)], atol=0.3)


def test_saved_model_is_small_reproducible_and_omits_rare_text(rng, tmp_path):
    names = np.char.add("category ", np.arange(500).astype(str))
    frame = pd.DataFrame({f"c{index}": rng.permutation(names.repeat(11)) for index in range(10)})
    frame.loc[0, "c0"] = "private"
    snapshots = []
    for _ in range(2):
        detector = AnomalyDetector(n_steps=1, max_samples=1000, random_state=0).fit(frame)
        detector.save(tmp_path)
        snapshots.append(snapshot_directory(tmp_path))
    assert snapshots[0] == snapshots[1]
    assert sum(map(len, snapshots[0].values())) < 10**6
    assert "private" not in (tmp_path / "model.json").read_text()
    expected = detector.compute_contributions(frame[:20])
    assert_array_equal(dbnpipe.load(tmp_path).compute_contributions(frame[:20]), expected)


@settings(max_examples=12)
@given(
    arrays(
        float,
        array_shapes(min_dims=2, max_dims=2, max_side=7),
        elements=st.floats(-1e30, 1e30) | st.just(np.nan),
    )
)
def test_contributions_are_finite_additive_and_independent_of_other_rows(x):
    detector = AnomalyDetector(3, n_steps=2, random_state=0).fit(x[: len(x) // 2 + 1])
    contributions = detector.compute_contributions(x)
    assert contributions.shape == x.shape
    assert np.isfinite(contributions).all()
    assert contributions.min() >= 0
    assert_array_equal(contributions.sum(axis=1), -detector.score_samples(x))
    assert_array_equal(detector.compute_contributions(x[-1:]), contributions[-1:])


def test_infinite_value_is_rejected():
    with pytest.raises(InputError, match="column 1 of the input contains inf"):
        AnomalyDetector().fit([[1, np.inf], [2, 3]])


def test_sklearn_estimator_checks():
    expected_failures = {
        f"check_sample_weight_equivalence_on_{kind}_data": "weighted rows are drawn at random"
        for kind in ("dense", "sparse")
    }
    check_estimator(
        AnomalyDetector(2, n_steps=1), expected_failed_checks=expected_failures, on_skip=None
    )


def test_dependency_surprises_match_enumeration(rng):
    sizes = [2, 4, 3]
    first = rng.integers(4, size=200)
    rows = np.column_stack([first // 2, first, rng.integers(3, size=200)])
    machine = train_machine(rows, sizes, 5, 40, CounterRNG(0))

    states = np.array(list(np.ndindex(*sizes)))
    one_hot = np.hstack([np.eye(size)[states[:, axis]] for axis, size in enumerate(sizes)])
    visible, hidden = machine.layers
    preactivations = one_hot @ machine.couplings[0].to_numpy() + hidden.bias
    joint = (np.exp(one_hot @ visible.bias) * (1 + np.exp(preactivations)).prod(1)).reshape(sizes)
    log_ratios = [
        np.log(np.bincount(rows[:, axis])[states[:, axis]] / len(rows))
        - np.log(joint / joint.sum(axis, keepdims=True)).ravel()
        for axis in range(3)
    ]
    expected = np.maximum(np.column_stack(log_ratios), 0)
    assert expected.max() > 1
    assert_allclose(compute_dependency_surprises(machine, states), expected, atol=1e-4)
    assert compute_dependency_surprises(machine, np.array([[0, NO_UNIT, 0]]))[0, 1] == 0


def test_marginal_surprise_matches_scipy():
    values = np.array([-40.0, 1, 3, 4, 500])
    distances = (values - 3) / np.where(values < 3, 2, 5)
    expected = stats.t.logpdf(0, 30) - stats.t.logpdf(distances, 30)
    assert_allclose(RobustScale(3, 2, 5).compute_surprises(values), expected)


def test_calendar_features_match_pandas():
    timestamps = pd.date_range("1965-01-01", "2030-01-01", freq="1001h")
    days = ((timestamps - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()
    assert_array_equal(extract_feature(days, "hour"), timestamps.hour)
    assert_array_equal(extract_feature(days, "month"), timestamps.month - 1)
    assert_array_equal(extract_feature(days, "weekday"), timestamps.day_of_week)
