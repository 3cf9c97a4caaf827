"""Warnings about training problems that any model can have."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from dbnpipe.evaluation.baselines import Baselines
from dbnpipe.evaluation.predictions import Predictions, compute_metrics, compute_ranking_scores
from dbnpipe.evaluation.run_result import RunResult
from dbnpipe.report.summary_tables import list_trained_models
from dbnpipe.training.state import History
from dbnpipe.utils.blockwise import VALUES_PER_BLOCK, subsample_evenly

MAX_LISTED_CLASSES = 30
MIN_SWAP_RATE = 0.05
ERROR_RATE_NOISE = 0.03  # a smaller difference in error rate may be sampling noise
BASELINE_TOLERANCE = 1.05
SIGNIFICANCE_LEVEL = 0.05  # of the test that some class is ranked better than by chance

MIN_PROBE_ROW_COUNT = 50
MAX_PROBE_ROW_COUNT = 500
MIN_ACTIVATION_RANGE = 0.05  # a unit whose mean varies less over the probe rows is dead
MAX_DEAD_FRACTION = 0.25  # of a layer


def diagnose_run(
    run: RunResult, metrics: Mapping[str, float], baselines: Baselines | None = None
) -> Iterator[str]:
    """Yield one message for each problem that is found."""
    yield from _check_predictions(run, metrics)
    is_ensemble = getattr(run.final_model, "embedding_encoder_", None) is not None
    for name, model in list_trained_models(run).items():
        if is_ensemble and model is not run.final_model:
            continue  # it is trained briefly, and does not affect the predictions
        # A model may fit its training rows closely and still be the best that is available.
        allows_gap = model is run.final_model and _matches_baselines(baselines)
        stops_early = bool(model.chosen_.get("patience", getattr(model, "patience", 0)))
        if warning := detect_overfitting(
            name, model.history_, stops_early=stops_early, allows_gap=allows_gap
        ):
            yield warning
        if min(getattr(model, "swap_rates_", [1])) < MIN_SWAP_RATE:
            yield f"The chains of {name} rarely swap, and do not mix. Increase n_temperatures."
    if not run.has_structured_rows:
        yield from _find_dead_units(run)


def _check_predictions(run: RunResult, metrics: Mapping[str, float]) -> Iterator[str]:
    if metrics.get("test_r2", 1) <= 0:
        yield "The predictions are no more accurate than the label's mean."
    if "test_error" not in metrics:
        return
    classes, counts = np.unique(run.splits["train"].labels, return_counts=True)
    held_out_classes = set()
    for split in run.held_out_splits.values():
        held_out_classes.update(split.labels.tolist())
    names = list(map(str, sorted(held_out_classes - set(classes.tolist()))))
    if len(names) > MAX_LISTED_CLASSES:
        names[MAX_LISTED_CLASSES:] = ["..."]
    if names:
        yield f"No training row has these classes, so they are never predicted: {', '.join(names)}."
    predictions = run.predict_split("test")
    assert predictions and predictions.classes is not None
    if np.ptp(predictions.targets) == 0:
        name = predictions.classes[predictions.targets[0]]
        yield f"All test rows have the class {name}, so the test metrics are not informative."
        return
    majority_error = np.mean(run.splits["test"].labels != classes[counts.argmax()])
    if metrics["test_error"] >= majority_error and not _beats_chance(
        predictions, run.positive_class
    ):
        yield (
            "The test rows do not show that the classifier is better than predicting the majority "
            "class: its error rate is no lower, and it identifies no class significantly better "
            "than chance."
        )


def _beats_chance(predictions: Predictions, positive_class: int) -> bool:
    """Return whether any class's ROC AUC is significantly above 1/2, by a Mann-Whitney test.

    The error rate cannot show this: a useful model may never predict a rare class.
    """
    if predictions.probabilities is None:
        class_count = len(predictions.classes) if predictions.classes is not None else 0
        predictions = replace(
            predictions, probabilities=predictions.predicted[:, None] == np.arange(class_count)
        )
    scores = compute_ranking_scores(predictions, positive_class).values()
    row_count = len(predictions.targets)
    for roc_auc, _, positive_count in scores:
        variance = (row_count + 1) / (12 * positive_count * (row_count - positive_count))
        if roc_auc - 0.5 > np.sqrt(variance) * ndtri(1 - SIGNIFICANCE_LEVEL / len(scores)):
            return True
    return False


def _matches_baselines(baselines: Baselines | None) -> bool:
    """Return whether the final model's loss is at most `BASELINE_TOLERANCE` times the best one."""
    if baselines is None:
        return False
    metrics = compute_metrics(baselines.model_predictions)
    name = next(name for name in ("rmse", "log_loss", "error") if name in metrics)
    best_loss = min(compute_metrics(item)[name] for item in baselines.predictions.values())
    return metrics[name] <= BASELINE_TOLERANCE * best_loss


def detect_overfitting(
    model_name: str, history: History, *, stops_early: bool = False, allows_gap: bool = False
) -> str:
    """Return a warning if the validation metric rose, or far exceeds the training one, else "".

    With `stops_early`, the model is that of the best epoch. `allows_gap` skips the second check.
    """
    if not history:
        return ""
    metric = get_primary_metric(history)
    if f"validation_{metric}" not in history[0]:
        return ""
    curve = np.array([epoch[f"validation_{metric}"] for epoch in history])
    final_index = int(curve.argmin()) if stops_early else -1
    training = history[final_index][metric]
    validation = curve[final_index]
    noise = ERROR_RATE_NOISE if metric == "error" else 0
    has_risen = validation > curve.min() + 0.2 * abs(curve.min()) + noise
    has_large_gap = not allows_gap and validation > training + abs(training) + 2 * noise
    if validation <= training or not (has_risen or has_large_gap):
        return ""
    advice = "More rows, fewer units or some weight_decay may help."
    if has_risen:
        advice = f"The minimum was at epoch {curve.argmin() + 1}; try a lower n_iter."
    return (
        f"The {model_name} overfits: its {metric.replace('_', ' ')} is {training:.3g} on training "
        f"rows, but {validation:.3g} on validation rows. {advice}"
    )


def get_primary_metric(history: History) -> str:
    """Return the name of the objective's first metric, which follows "epoch" in each record."""
    return list(history[0])[1]


def _find_dead_units(run: RunResult) -> Iterator[str]:
    is_finetuned = not getattr(run.final_model, "frozen", False)
    for section, model in run.models.items():
        if model.is_for_pretraining and model is not run.final_model and is_finetuned:
            continue  # fine-tuning changes these units, so only its result is checked
        width = max(model.max_width, model.preprocessor_.width)
        row_count = np.clip(8 * VALUES_PER_BLOCK // width, MIN_PROBE_ROW_COUNT, MAX_PROBE_ROW_COUNT)
        probe_rows = subsample_evenly(run.splits["train"].rows, int(row_count))[:]
        activations = model.compute_hidden_activations(model.preprocessor_.transform(probe_rows))
        for layer_number, means in enumerate(activations, 1):
            is_dead = np.ptp(means, axis=0) < MIN_ACTIVATION_RANGE
            if is_dead.mean() > MAX_DEAD_FRACTION:
                yield (
                    f"{is_dead.sum():,} of the {len(is_dead):,} units in layer {layer_number} of "
                    f"the {section} model are dead: their activations are almost constant. Try a "
                    "lower learning_rate, or a smaller layer."
                )
