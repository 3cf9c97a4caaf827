"""`EnergyModel` by training method on a spiral, and with and without its mixture on tables."""

from functools import partial

import numpy as np
from scipy.special import logsumexp

from benchmarks.figures import save_figure
from benchmarks.generative.synthesis import measure_samples
from benchmarks.harness import time_call
from benchmarks.results import ResultTable
from benchmarks.tables.catalog import load_table
lazy from dbnpipe import EnergyModel
lazy from dbnpipe.report import plots

SPIRAL_POINT_COUNT = 4000
SPIRAL_MODELS = {
    "Gaussian": {"kind": "gaussian"},
    **{f"`{method}`": {"method": method} for method in ("cd", "pcd", "score", "denoising", "nce")},
    "`nce`, no mixture": {"n_components": None},
}
TABLE_NAMES = ("credit_data", "mlc_churn")
TRAINING_ROW_COUNT = 3000


def generate_spiral(point_count, seed):
    """Generate noisy 2-D points on an Archimedean spiral, whose radius equals the angle."""
    rng = np.random.default_rng(seed)
    angles = np.sqrt(rng.random(point_count)) * 3 * np.pi + 1.5
    points = np.column_stack([angles * np.cos(angles), angles * np.sin(angles)])
    return points + rng.normal(0, 0.45, points.shape)


def integrate_log_partition(model):
    """Compute log Z of a 2-D `EnergyModel` by summing over a grid that covers the spiral."""
    coordinates = np.linspace(-25, 25, 500)
    grid_points = np.stack(np.meshgrid(coordinates, coordinates), axis=-1).reshape(-1, 2)
    cell_area = (coordinates[1] - coordinates[0]) ** 2
    return logsumexp(-model.energy(grid_points), b=cell_area)


def compare_on_spiral(model_names):
    """Compare test log densities. The row of `nce` writes energy.png."""
    training_points = generate_spiral(SPIRAL_POINT_COUNT, seed=1)
    test_points = generate_spiral(SPIRAL_POINT_COUNT, seed=2)
    for name in model_names:
        model = EnergyModel(**SPIRAL_MODELS[name], random_state=0)
        _, seconds = time_call(model.fit, training_points)
        log_z = integrate_log_partition(model)
        model_log_z = model.log_partition_
        if name == "`nce`":
            draw = partial(plots.landscape, model, X=training_points)
            save_figure("energy.png", draw, (5.6, 4.4))
        yield {
            "Model": name,
            "Log density": -float(model.energy(test_points).mean() + log_z),
            "Error of log Z": "" if model_log_z is None else float(model_log_z - log_z),
            "Seconds": round(seconds),
        }


def compare_on_tables(table_names):
    """Compare samples with the rows that training omits."""
    for name in table_names:
        frame = load_table(name).sample(frac=1, random_state=0)
        training_rows, held_out = frame[:TRAINING_ROW_COUNT], frame[TRAINING_ROW_COUNT:]
        for label, n_components in ("default", "auto"), ("no mixture", None):
            model = EnergyModel(n_components=n_components, random_state=0).fit(training_rows)
            auc, distance, _ = measure_samples(model.sample(len(held_out)), held_out, training_rows)
            yield {
                "Table": name,
                "Model": label,
                "Detection AUC": f"{auc:.2f}",
                "Mean KS": f"{distance:.3f}",
                "log Z is available": "no" if model.log_partition_ is None else "yes",
            }


RESULT_TABLES = [
    ResultTable("spiral", SPIRAL_MODELS, compare_on_spiral),
    ResultTable("tables", TABLE_NAMES, compare_on_tables),
]
