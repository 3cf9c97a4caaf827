"""The metrics of a tagger and of an RNN-RBM."""

import numpy as np

from dbnpipe.boltzmann.units import MIN_PROBABILITY
from dbnpipe.estimators import RNNRBM, SequenceTagger
from dbnpipe.evaluation.run_result import Evaluation, RunResult

MAX_VALIDATION_FRAMES = 10_000
VALIDATION_TEMPERATURE_COUNT = 300
MAX_FRAME_AIS_GAP = 0.5


def evaluate_tags(run: RunResult, model: SequenceTagger) -> Evaluation:
    """Return the chunk F1 score, precision and recall of each held-out split."""
    metrics: dict[str, float] = {}
    for name, split in run.held_out_splits.items():
        counts, _ = model.compare_chunks(split.rows[:])
        metrics |= {f"{name}_{key}": value for key, value in counts.compute_scores().items()}
    if "validation_f1" in metrics:
        metrics["validation_f1_error"] = 1 - metrics["validation_f1"]
    return Evaluation(metrics)


def evaluate_frames(run: RunResult, model: RNNRBM) -> Evaluation:
    """Return the mean log-likelihood per test frame, and the pessimistic validation loss."""
    metrics: dict[str, float] = {}
    warnings = []
    pieces_by_split = {name: split.rows[:] for name, split in run.held_out_splits.items()}
    if (test := pieces_by_split.get("test")) and test.lengths.any():
        forward = model.log_likelihood(test).mean()
        reverse = model.log_likelihood(test, direction="reverse").mean()
        means = model.model_.visible_means.clip(MIN_PROBABILITY / 100, 1 - MIN_PROBABILITY / 100)
        rates = test.features[test.list_steps()].mean(axis=0)
        independent = rates @ np.log(means) + (1 - rates) @ np.log1p(-means)
        metrics["log_likelihood"] = forward
        metrics["reverse_log_likelihood"] = reverse
        metrics["independent_log_likelihood"] = independent
        if forward - reverse > MAX_FRAME_AIS_GAP:
            warnings.append(
                f"The two estimates of the log-likelihood differ by {forward - reverse:.2f} nats "
                "per frame. RNNRBM.log_likelihood with more n_temperatures narrows the gap."
            )
    if (validation := pieces_by_split.get("validation")) and validation.lengths.any():
        spacing = 1 + int(validation.lengths.sum()) // MAX_VALIDATION_FRAMES
        metrics["validation_frame_log_loss"] = -model.log_likelihood(
            validation[::spacing], direction="reverse", n_temperatures=VALIDATION_TEMPERATURE_COUNT
        ).mean()
    return Evaluation(metrics, warnings)
