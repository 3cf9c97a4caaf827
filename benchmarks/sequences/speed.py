"""An epoch and a prediction of each tutorial model, and their growth with the sequence length."""

import tracemalloc
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np

from benchmarks.comparison import Comparison, create_comparison_table
from benchmarks.harness import Case, time_call
from benchmarks.recipes import load_settings
from benchmarks.results import ResultTable
from benchmarks.sequences.data import create_padded_batches, fit_vocabulary, load_split
lazy import dbnpipe

ESTIMATOR_BY_TASK = {"tags": "SequenceTagger", "classes": "SequenceClassifier", "frames": "RNNRBM"}
PREDICTION_BATCH_SIZE = 64
JAX_LENGTH_MULTIPLE = 8  # each padded length is compiled once
FRAME_COUNT = 200
SAMPLING_SWEEP_COUNT = 25
LENGTHS = {f"{length:,}": length for length in (270, 2700)}


class Workload(NamedTuple):
    """A recipe with changed sizes, on the first `sequence_count` training sequences."""

    recipe: str
    task: str
    sequence_count: int
    changes: dict
    piece_count: int = 1  # to sample


MODELS = {
    "slot filling": Workload("tutorial-rnnslu", "tags", 1500, {}),
    "slot filling, large": Workload(
        "tutorial-rnnslu", "tags", 1500, {"layers": (448,), "embedding_size": 96, "batch_size": 12}
    ),
    "LSTM": Workload("tutorial-lstm", "classes", 1600, {}),
    "LSTM, large": Workload(
        "tutorial-lstm",
        "classes",
        240,
        {"layers": (320,), "embedding_size": 200, "batch_size": 40, "max_length": 250},
    ),
    "RNN-RBM": Workload("tutorial-rnnrbm", "frames", 400, {}),
    "RNN-RBM, large": Workload(
        "tutorial-rnnrbm",
        "frames",
        240,
        {"layers": (256,), "n_components": 400, "batch_size": 6},
        12,
    ),
}


def load_workload(workload):
    """Return the settings, the sequences, and their class indices or None."""
    settings = load_settings(workload.recipe, n_iter=1, patience=None, **workload.changes)
    X, y = load_split(workload.task, "train")
    if workload.task == "frames":
        X = X.cut_into_segments(settings.segment_length)
    indices = np.flatnonzero(X.lengths <= (getattr(settings, "max_length", None) or np.inf))
    indices = np.random.default_rng(0).permutation(indices)[: workload.sequence_count]
    return (
        settings,
        X[indices],
        np.int64(y[indices] == "pos") if workload.task == "classes" else None,
    )


def prepare_case(library, workload, is_training):
    """dbnpipe's time is that of `fit` or `predict`. The peers' excludes encoding and padding."""
    settings, X, y = load_workload(workload)
    if library == "dbnpipe":
        model = getattr(dbnpipe, ESTIMATOR_BY_TASK[workload.task])(**vars(settings))
        if is_training:
            return Case(partial(model.fit, X, y))
        model.fit(X, y)
        if workload.task == "frames":
            return Case(partial(model.sample, workload.piece_count, n_frames=FRAME_COUNT))
        return Case(partial(model.predict, X))

    vocabulary = fit_vocabulary(X, settings)
    trainer = import_module(f"benchmarks.sequences.{library}_models").Trainer(
        workload.task,
        settings,
        vocabulary and vocabulary.row_count,
        len(X.tags.names) if X.tags else 2,
    )
    if workload.task == "frames" and not is_training:
        counts = (workload.piece_count, FRAME_COUNT, SAMPLING_SWEEP_COUNT)
        return Case(partial(trainer.sample_pieces, *counts))
    batch_size = settings.batch_size if is_training else PREDICTION_BATCH_SIZE
    length_multiple = JAX_LENGTH_MULTIPLE if library == "jax" else 1
    batches = create_padded_batches(X, y, vocabulary, settings, batch_size, length_multiple)
    return Case(partial(trainer.run_epoch if is_training else trainer.predict_batches, batches))


def measure_lengths(names):
    """Train the default classifier on 128 sequences of random words, at growing lengths."""
    generator = np.random.default_rng(0)
    for name in names:
        X = list(generator.zipf(1.3, (128, LENGTHS[name])) % 30_000)
        model = dbnpipe.SequenceClassifier(n_iter=1, random_state=0)
        tracemalloc.start()
        model.fit(X, np.arange(len(X)) % 2)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield {
            "Length": name,
            "`fit`, s": time_call(model.fit, X, np.arange(len(X)) % 2)[1],
            "`predict`, s": time_call(model.predict, X)[1],
            "Peak of `fit`, MB": round(peak_bytes / 1e6),
        }


COMPARISONS = {
    f"{name}: {phase}": Comparison(
        partial(prepare_case, workload=workload, is_training=phase == "epoch")
    )
    for name, workload in MODELS.items()
    for phase in ("epoch", "prediction")
}
RESULT_TABLES = [
    create_comparison_table("models", COMPARISONS),
    ResultTable("lengths", LENGTHS, measure_lengths),
]
