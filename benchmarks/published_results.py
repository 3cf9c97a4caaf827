"""The recipes against published results. Each experiment rewrites its row of docs/published.md."""

import json
import re
import tempfile
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.commands import format_overrides, run_command
from benchmarks.datasets import IMAGE_SHAPE, SEEDS, load_images
from benchmarks.figures import DOCS_DIRECTORY, save_figure
lazy from dbnpipe import load
lazy from dbnpipe.report import plots
lazy from dbnpipe.report.plot_utils import draw_image_grid

MAX_SECONDS_FOR_MORE_SEEDS = 300  # if the first seed takes longer, it is the only one of `SEEDS`
# The same network as in the recipe `few-labels`, from random weights.
NO_PRETRAINING = ("classifier.init=random", "classifier.layers=[256, 128]", "pretrain=null")
# The same network as in the recipe `best-classifier`, pretrained as in `few-labels`.
RECTIFIED_PRETRAINING = (
    "classifier.init=stack",
    "pretrain.layers=[768, 384, 192]",
    "pretrain.hidden=rectified",
    "pretrain.batch_size=100",
    "pretrain.optimizer=adamw",
    "pretrain.learning_rate=0.002",
    "pretrain.precision=auto",
)
FIVE_SEEDS = (0, 1, 2, 3, 4)
FILTER_FIGURE_SIZES = {  # in inches
    "tutorial-logreg": (5, 2.2),
    "tutorial-mlp": (4, 4),
    "tutorial-lenet": (4, 3.4),
    "tutorial-da": (4, 4),
    "tutorial-ca": (4, 4),
    "tutorial-sda": (4, 4),
    "tutorial-rbm": (4, 4),
    "tutorial-dbn": (4, 4),
}
# As in the tutorial, chains start at test digits and are drawn at regular intervals.
FIGURE_CHAIN_COUNT = 16
FIGURE_SNAPSHOT_COUNT = 5
SWEEPS_PER_SNAPSHOT = 1000


class Experiment(NamedTuple):
    """A run of a recipe, and the published result as the table shows it."""

    recipe: str
    published_result: str = ""
    overrides: tuple[str, ...] = ()
    dataset: str = "mnist"
    seeds: tuple[int, ...] = SEEDS


class Result(NamedTuple):
    """The metrics of one seed, their format string, and text to append to their mean only."""

    values: tuple[float, ...]
    template: str
    annotation: str = ""


EXPERIMENTS = {
    "tutorial-logreg": Experiment("tutorial-logreg", "7.49%"),
    "tutorial-logreg-cg": Experiment("tutorial-logreg-cg"),
    "tutorial-mlp": Experiment("tutorial-mlp", "1.65%"),
    "tutorial-lenet": Experiment("tutorial-lenet", "0.92%"),
    "tutorial-da": Experiment("tutorial-da", "filters"),
    "tutorial-ca": Experiment("tutorial-ca", "filters"),
    "tutorial-sda": Experiment("tutorial-sda", "1.30%"),
    "tutorial-rbm": Experiment("tutorial-rbm", "-90.7 to -62.8"),
    "tutorial-dbn": Experiment("tutorial-dbn", "1.34%"),
    "hinton-autoencoder": Experiment("hinton-autoencoder", "3.00"),
    "hinton-classifier": Experiment("hinton-classifier", "1.2%"),
    "best-autoencoder": Experiment("best-autoencoder"),
    "best-classifier": Experiment("best-classifier"),
    "best-classifier-pretrained": Experiment("best-classifier", overrides=RECTIFIED_PRETRAINING),
    "dbm-mnist": Experiment("dbm-mnist", "0.95% (bound -84.62)"),
    "cdbn": Experiment("cdbn", "0.82%"),
    "contrastive": Experiment("contrastive"),
    "spiking": Experiment("spiking", "6% (13.3% by label neurons)", ("split.validation=0.5",)),
    "spiking-large": Experiment("spiking-large", "8.1%"),
    "few-labels-1000": Experiment("few-labels", "6.35%"),
    "few-labels-1000-unpretrained": Experiment("few-labels", "11.29%", NO_PRETRAINING),
    "few-labels-100": Experiment(
        "few-labels", "18.3%", ("classifier.n_labels=100",), seeds=FIVE_SEEDS
    ),
    "few-labels-100-unpretrained": Experiment(
        "few-labels", "24.0%", ("classifier.n_labels=100", *NO_PRETRAINING), seeds=FIVE_SEEDS
    ),
    "fashion-mnist": Experiment("default", "11.67%", dataset="fashion-mnist"),
}


def compute_result(name, metrics, model):
    """Select or compute the metric that corresponds to the published one."""
    if name == "dbm-mnist":
        forward_bound = metrics["log_likelihood"]
        reverse_bound = metrics["reverse_log_likelihood"]
        annotation = f" (bound {forward_bound:.2f}; reverse {reverse_bound:.2f})"
        return Result((metrics["test_error"],), "{:.2%}", annotation)
    if "label_neuron_error" in metrics:
        return Result((metrics["test_error"], metrics["label_neuron_error"]), "{:.2%} ({:.2%})")
    if "test_error" in metrics:
        return Result((metrics["test_error"],), "{:.2%}")
    if name == "tutorial-rbm":  # the tutorial's pseudo-likelihood is on rounded training digits
        raw_pixels = (255 * load_images("mnist").rows).round()
        binary_pixels = raw_pixels // 128 * 255
        return Result((model.rbms_[0].score_samples(binary_pixels).mean(),), "{:.1f}")
    pca_error = metrics.get("pca_reconstruction_error")
    annotation = f" (PCA {pca_error:.2f})" if pca_error else ""
    return Result((metrics["reconstruction_error"],), "{:.2f}", annotation)


def save_gibbs_figure(rbm):
    rows = 255 * load_images("mnist", "test").rows[:FIGURE_CHAIN_COUNT]
    snapshots = [rows]
    for _ in range(FIGURE_SNAPSHOT_COUNT):
        for _ in range(SWEEPS_PER_SNAPSHOT):
            rows = rbm.gibbs(rows)
        snapshots.append(rows)
    draw = partial(
        draw_image_grid,
        rows=np.vstack(snapshots),
        image_shape=IMAGE_SHAPE,
        column_count=FIGURE_CHAIN_COUNT,
    )
    save_figure("tutorial/rbm-samples.png", draw, (8, 3.2))


def save_tutorial_figures(name, model):
    shows_pretrained_filters = name in ("tutorial-sda", "tutorial-dbn")
    plotted_model = model.stack_ if shows_pretrained_filters else model
    draw = partial(plots.filters, plotted_model, image=IMAGE_SHAPE)
    save_figure(f"tutorial/{name.removeprefix('tutorial-')}.png", draw, FILTER_FIGURE_SIZES[name])
    if name == "tutorial-rbm":
        save_gibbs_figure(model.rbms_[0])


def run_experiment(name, seed):
    """Run `dbnpipe run` with an empty store, and return the `Result` and the elapsed seconds."""
    experiment = EXPERIMENTS[name]
    with tempfile.TemporaryDirectory() as store:
        options = ["--dataset", experiment.dataset, "--store", store, "--json"]
        options += format_overrides([f"seed={seed}", *experiment.overrides])
        seconds, stdout, _ = run_command("dbnpipe", "run", experiment.recipe, *options)
        summary = json.loads(stdout)
        model = load(summary["model"])
        result = compute_result(name, summary["metrics"], model)
    if seed == SEEDS[0] and name in FILTER_FIGURE_SIZES:
        save_tutorial_figures(name, model)
    return result, seconds


def create_row(name, results_by_seed, durations):
    results = list(results_by_seed.values())
    mean_values = np.mean([result.values for result in results], axis=0)
    seed_cells = [
        f"{seed}: {result.template.format(*result.values)}"
        for seed, result in results_by_seed.items()
    ]
    return {
        "run": f"`{name}`",
        "published": EXPERIMENTS[name].published_result,
        "dbnpipe": results[-1].template.format(*mean_values) + results[-1].annotation,
        "by seed": ", ".join(seed_cells),
        "seconds": ", ".join(f"{seconds:.0f}" for seconds in durations),
    }


def replace_documented_row(name, row):
    page_path = DOCS_DIRECTORY / "published.md"
    line = f"| {' | '.join(row.values())} |"
    page_path.write_text(re.sub(rf"(?m)^\| `{name}` \|.*", line, page_path.read_text(), count=1))


def run_published_suite(names):
    """Run the experiments in `names`, or all of them. Writes docs/published.md and figures."""
    for name in names or EXPERIMENTS:
        results_by_seed = {}
        durations = []
        for seed in EXPERIMENTS[name].seeds:
            results_by_seed[seed], seconds = run_experiment(name, seed)
            durations.append(seconds)
            if durations[0] > MAX_SECONDS_FOR_MORE_SEEDS and EXPERIMENTS[name].seeds == SEEDS:
                break
        row = create_row(name, results_by_seed, durations)
        replace_documented_row(name, row)
        yield row
