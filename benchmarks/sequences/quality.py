"""The results of the recurrent recipes, and the tutorial's LSTM against the same in PyTorch."""

import copy
import tempfile
from functools import partial
from typing import NamedTuple

import numpy as np
lazy import pandas as pd
lazy import torch

from benchmarks.commands import run_recipe
from benchmarks.datasets import SEEDS
from benchmarks.figures import save_figure
from benchmarks.recipes import load_settings
from benchmarks.results import ResultTable, log_detail
from benchmarks.sequences.data import (
    create_padded_batches,
    fit_vocabulary,
    load_split,
    locate_dataset,
)
lazy import dbnpipe
lazy from benchmarks.sequences.torch_models import Trainer
lazy from dbnpipe.report.sequence_sections import ROLL_FIGURE, draw_piano_roll


class Experiment(NamedTuple):
    """A recipe's run. The two cells of the table are format strings over the mean metrics."""

    dataset: str
    seeds: tuple[int, ...]
    result: str
    reference: str = ""


EXPERIMENTS = {
    "tutorial-rnnslu": Experiment(
        "ATIS", SEEDS, "F1 {test_f1:.3f}", "the tutorial's single run, unconstrained: 0.942"
    ),
    "tagger": Experiment("ATIS", SEEDS, "F1 {test_f1:.3f}"),
    "lstm": Experiment(
        "IMDB", (0,), "{test_error:.2%} error", "NB-SVM on bigrams: {test_bigram_error:.2%}"
    ),
    "tutorial-rnnrbm": Experiment(
        "Nottingham",
        (0,),
        "{log_likelihood:.2f} nats per frame; {reverse_log_likelihood:.2f} by reverse AIS",
        "the tutorial gives no test result",
    ),
    "rnnrbm": Experiment(
        "JSB",
        (0,),
        "{log_likelihood:.2f}; {reverse_log_likelihood:.2f} by reverse AIS",
        "the paper's RNN-RBM: -6.27; independent notes: -11.06",
    ),
}
PARITY_SEEDS = (0, 1)
PARITY_TEST_SPACING = 5
EVALUATION_BATCH_SIZE = 64


def measure_recipes(recipe_names):
    """Yield means over each recipe's seeds. `tutorial-rnnrbm` writes tutorial/rnnrbm.png."""
    for recipe in recipe_names:
        experiment = EXPERIMENTS[recipe]
        metrics_by_seed, durations = [], []
        with tempfile.TemporaryDirectory() as store:
            options = ["--dataset", locate_dataset(experiment.dataset.lower()), "--store", store]
            for seed in experiment.seeds:
                summary, result = run_recipe(recipe, f"--set=seed={seed}", *options)
                log_detail(f"{recipe}, seed {seed}: {summary['metrics']}")
                metrics_by_seed.append(summary["metrics"])
                durations.append(result.seconds)
            if recipe == "tutorial-rnnrbm":
                save_sample_figure(dbnpipe.load(summary["model"]))
        metrics = pd.DataFrame(metrics_by_seed).mean(numeric_only=True)
        yield {
            "Recipe": f"`{recipe}`",
            "Data": experiment.dataset,
            "Test result": experiment.result.format_map(metrics),
            "Seeds": len(experiment.seeds),
            "Time": f"{np.mean(durations) / 60:.0f} min",
            "For comparison": experiment.reference.format_map(metrics),
        }


def save_sample_figure(model):
    [roll] = model.sample(random_state=0)
    save_figure("tutorial/rnnrbm.png", partial(draw_piano_roll, roll), ROLL_FIGURE)


def compare_lstm_errors(libraries):
    """Train `tutorial-lstm` in each of `libraries`, and test it on every fifth test review."""
    settings = load_settings("tutorial-lstm")
    X, y = load_split("classes", "train")
    y = np.int64(y == "pos")
    indices = np.flatnonzero(X.lengths <= settings.max_length)
    is_held_out = np.arange(len(indices)) % 20 == 0
    train, validation = (
        (X[part], y[part]) for part in (indices[~is_held_out], indices[is_held_out])
    )
    X_test, y_test = (part[::PARITY_TEST_SPACING] for part in load_split("classes", "test"))
    test = X_test, np.int64(y_test == "pos")
    for library in libraries:
        compute_error = compute_torch_error if library == "PyTorch" else compute_dbnpipe_error
        errors = [compute_error(settings, train, validation, test, seed) for seed in PARITY_SEEDS]
        yield {"Library": library, "Test error": f"{np.mean(errors):.1%}"}


def compute_dbnpipe_error(settings, train, validation, test, seed):
    model = dbnpipe.SequenceClassifier(**vars(settings) | {"random_state": seed})
    return 1 - model.fit(*train, validation=validation).score(*test)


def compute_torch_error(settings, train, validation, test, seed):
    torch.manual_seed(seed)
    vocabulary = fit_vocabulary(train[0], settings)
    trainer = Trainer("classes", settings, vocabulary.row_count, 2)
    validation_batches, test_batches = (
        create_padded_batches(*part, vocabulary, settings, EVALUATION_BATCH_SIZE)
        for part in (validation, test)
    )
    batches = create_padded_batches(*train, vocabulary, settings, settings.batch_size, seed=seed)

    generator = np.random.default_rng(seed)
    losses = []
    for epoch in range(settings.n_iter):
        trainer.run_epoch(batches[index] for index in generator.permutation(len(batches)))
        losses.append(trainer.compute_mean_loss(validation_batches))
        if np.argmin(losses) == epoch:
            best_state = copy.deepcopy(trainer.model.state_dict())
        if epoch - np.argmin(losses) >= settings.patience:
            break
    trainer.model.load_state_dict(best_state)
    targets = np.concatenate([batch.targets for batch in test_batches])
    return np.mean(np.concatenate(trainer.predict_batches(test_batches)) != targets)


RESULT_TABLES = [
    ResultTable("recipes", EXPERIMENTS, measure_recipes),
    ResultTable("parity", ["dbnpipe", "PyTorch"], compare_lstm_errors),
]
