"""The training methods of RBMs on digits and on haplotypes, and the data phases of a DBM."""

import copy
import math
import warnings
from functools import partial

import numpy as np

from benchmarks.datasets import SEEDS, load_binarized_mnist
from benchmarks.figures import save_figure
from benchmarks.generative.genomes import cluster_haplotypes, format_measures, measure_samples
from benchmarks.harness import time_call
from benchmarks.results import ResultTable, log_detail
lazy from dbnpipe import DBM, RBM

TRAINING_ROW_COUNT = 50_000  # the other 10,000 rows are for validation
BATCH_SIZE = 100
ENUMERABLE_HIDDEN_SIZE = 12  # small enough for the exact gradient
BUDGET_SECONDS = (0.25, 1, 4)
MAX_TUNING_BUDGET_SECONDS = 1  # a longer budget reuses the previous learning rate
BUDGET_TOLERANCE = 0.25  # a cell shows a time whose relative deviation is larger
LEARNING_RATES = (0.1, 0.3, 1)
TUNING_SEED = 9
METHODS: dict[str, dict] = {
    "CD-1": {"method": "cd"},
    "CD-10": {"method": "cd", "k": 10},
    "PCD": {},
    "PCD, 100 chains": {"n_chains": 100},
    "fast PCD": {"method": "fpcd"},
    "tempering": {"method": "tempering", "n_chains": 20},
    "particle filter": {"method": "particle"},
    "trajectory tempering": {"method": "trajectory"},
    "pseudo-likelihood": {"method": "pseudo"},
    "exact gradient": {"method": "exact"},
    "PCD, not centered": {"centering": False},
    "PCD, constant rate": {"schedule": "constant"},
}

HAPLOTYPE_SETTINGS = {"n_components": 64, "batch_size": 100, "n_iter": 100, "learning_rate": 0.05}
HAPLOTYPE_METHODS = {
    name: METHODS[name]
    for name in (
        "CD-1",
        "PCD, 100 chains",
        "PCD",
        "fast PCD",
        "tempering",
        "particle filter",
        "trajectory tempering",
    )
} | {"tempering": {"method": "tempering"}}  # with the default number of chains

DBM_LAYER_SIZES = (100, 50)
MIN_ACTIVE_STD = 0.05  # of a unit's mean over the rows
DATA_PHASES = {
    f"{init}, {data_phase.replace('_', ' ')}": {"init": init, "data_phase": data_phase}
    for init in ("stack", "random")
    for data_phase in ("mean_field", "adiabatic")
}


def train_small_rbm(method_settings, step_count, learning_rate, seed=0):
    """Train for about `step_count` steps, and return the model and the elapsed seconds."""
    epoch_count = math.ceil(step_count * BATCH_SIZE / TRAINING_ROW_COUNT)
    rows = load_binarized_mnist()[: step_count // epoch_count * BATCH_SIZE]
    settings = {"batch_size": BATCH_SIZE, "centering": True, "learning_rate": learning_rate}
    settings |= method_settings
    model = RBM(ENUMERABLE_HIDDEN_SIZE, n_iter=epoch_count, random_state=seed, **settings)
    return time_call(model.fit, rows)


def compute_validation_log_likelihood(model):
    return model.log_likelihood(load_binarized_mnist()[TRAINING_ROW_COUNT:]).mean()


def select_learning_rate(method_settings, step_count):
    def evaluate_learning_rate(learning_rate):
        model, _ = train_small_rbm(method_settings, step_count, learning_rate, TUNING_SEED)
        return compute_validation_log_likelihood(model)

    return max(LEARNING_RATES, key=evaluate_learning_rate)


def measure_learning_curve(method_settings):
    """Train for each of `BUDGET_SECONDS`.

    Returns
    -------
    curve : list of (seconds, log_likelihood)
        For each budget, the means over `SEEDS`.
    learning_rate : float
        The one used for the last budget.
    """
    calibration_step_count = 200
    step_seconds = math.inf
    for _ in range(2):
        _, seconds = train_small_rbm(method_settings, calibration_step_count, learning_rate=0.1)
        step_seconds = min(step_seconds, seconds / calibration_step_count)

    curve = []
    for budget_seconds in BUDGET_SECONDS:
        step_count = round(budget_seconds / step_seconds)
        if budget_seconds <= MAX_TUNING_BUDGET_SECONDS:
            learning_rate = select_learning_rate(method_settings, step_count)
        runs = [train_small_rbm(method_settings, step_count, learning_rate, seed) for seed in SEEDS]
        points = [(seconds, compute_validation_log_likelihood(model)) for model, seconds in runs]
        mean_seconds, mean_log_likelihood = np.mean(points, axis=0)
        step_seconds = mean_seconds / step_count
        curve.append((mean_seconds, mean_log_likelihood))
    return curve, learning_rate


def compute_full_batch_update(model, method_settings):
    """Return the change in a copy's weights from one full-batch step at learning rate 1."""
    updated_model = copy.deepcopy(model)
    updated_model.set_params(learning_rate=1, centering=False, **method_settings)
    updated_model.partial_fit(load_binarized_mnist()[:TRAINING_ROW_COUNT])
    return updated_model.components_ - model.components_


def draw_learning_curves(curves, axis):
    for name, curve in curves.items():
        is_ablation = name.startswith("PCD,")
        axis.semilogx(*np.transpose(curve), "o--" if is_ablation else "o-", label=name)
    axis.set(xlabel="seconds", ylabel="exact validation log-likelihood", ylim=(-180, None))
    axis.set_xticks(BUDGET_SECONDS, map(str, BUDGET_SECONDS))
    axis.minorticks_off()
    axis.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    axis.spines[["top", "right"]].set_visible(False)


def compare_on_digits(method_names):
    """Compare exact log-likelihoods at equal time. With all `METHODS`, write methods.png."""
    curves = {}
    for name in method_names:
        curves[name], learning_rate = measure_learning_curve(METHODS[name])
        log_detail(f"{name}: learning rate {learning_rate}")
        row = {"Method": name}
        for budget, (seconds, log_likelihood) in zip(BUDGET_SECONDS, curves[name], strict=True):
            suffix = f" ({seconds:.2g} s)" if abs(seconds / budget - 1) > BUDGET_TOLERANCE else ""
            row[f"{budget} s"] = f"{log_likelihood:.1f}{suffix}"
        yield row
    if curves.keys() == METHODS.keys():
        save_figure("methods.png", partial(draw_learning_curves, curves), (7.5, 3.8))


def measure_gradient_bias(method_names):
    """Compare mean updates with the exact gradient, at a model that was trained with the latter."""
    exact_settings = METHODS["exact gradient"]
    model, _ = train_small_rbm(exact_settings, step_count=3000, learning_rate=0.3)
    exact_gradient = compute_full_batch_update(model, exact_settings)
    yield {"Vector": "exact gradient", "L2 norm": f"{np.linalg.norm(exact_gradient):.2f}"}
    for name in method_names:
        bias = compute_full_batch_update(model, METHODS[name]) - exact_gradient
        yield {"Vector": f"bias of {name}", "L2 norm": f"{np.linalg.norm(bias):.2f}"}


def compare_on_haplotypes(method_names):
    """Compare the negative phases on clustered rows, for an equal number of steps."""
    rows, _ = cluster_haplotypes()
    is_held_out = np.arange(len(rows)) % 5 == 0
    held_out = rows[is_held_out]
    for name in method_names:
        model = RBM(**HAPLOTYPE_SETTINGS, **HAPLOTYPE_METHODS[name], random_state=SEEDS[0])
        _, seconds = time_call(model.fit, rows[~is_held_out])
        temperature_count = None if model.method == "trajectory" else 3000
        with warnings.catch_warnings(action="ignore"):
            log_z = model.log_partition(held_out, n_temperatures=temperature_count)
        yield {
            "Method": name,
            "Seconds": round(seconds),
            "Default samples": format_measures([measure_samples(model.sample(2000))]),
            "Fresh samples": format_measures([measure_samples(model.sample(2000, start="fresh"))]),
            "Held-out log-likelihood": f"{model.log_likelihood(held_out, log_z=log_z).mean():.1f}",
            "Gap": f"{abs(log_z.forward - log_z.reverse):.1f}",
        }


def compare_data_phases(names):
    """Train DBMs on 10,000 binarized digits, and evaluate on 1,000 validation digits."""
    rows = load_binarized_mnist()
    train, validation = rows[:10_000], rows[-1000:]
    for name in names:
        model = DBM(DBM_LAYER_SIZES, **DATA_PHASES[name], random_state=SEEDS[0])
        model.set_params(n_iter=20, pretrain={"n_iter": 10}, learning_rate=0.003)
        _, seconds = time_call(model.fit, train)
        log_z = model.log_partition(validation, n_temperatures=3000)
        active_fraction = (model.transform(validation).std(axis=0) > MIN_ACTIVE_STD).mean()
        bound = model.log_likelihood(validation, log_z=log_z).mean()
        yield {
            "Initialization, data phase": name,
            "Seconds": round(seconds),
            "Bound on the log-likelihood": f"{bound:.1f}",
            "Active top units": f"{active_fraction:.0%}",
        }


RESULT_TABLES = [
    ResultTable("digits", METHODS, compare_on_digits),
    ResultTable("gradient-bias", ["CD-1", "CD-10"], measure_gradient_bias),
    ResultTable("haplotypes", HAPLOTYPE_METHODS, compare_on_haplotypes),
    ResultTable("data-phases", DATA_PHASES, compare_data_phases),
]
