"""The results of the segmentation recipes."""

import tempfile

import numpy as np
lazy from dbnpipe.tasks import TrainSegmenter

from benchmarks.commands import run_recipe
from benchmarks.results import ResultTable, log_detail
from benchmarks.segmentation.data import locate_dataset

# By recipe: the test set, a format string over the metrics, and a published result
EXPERIMENTS = {
    "unet": (
        "ISBI 2012, slices 25 to 29",
        "mean Jaccard index {test_jaccard:.3f}",
        "the tutorial: 0.749",
    ),
    "fcn": (
        "CVC-ClinicDB at half size, frames 529 to 612, from other videos",
        "polyp Jaccard index {test_jaccard_255:.3f}",
        "the tutorial, on a related set: 0.427 and 0.186",
    ),
    "cnn1d": (
        "LUDB, 41 people",
        "boundary F1 of P, QRS and T: {P_f1:.1%}, {QRS_f1:.1%}, {T_f1:.1%}",
        "Moskalenko and others, 2020: 97.8%, 99.9%, 99.5%",
    ),
}
WAVE_CLASSES = {"P": 1, "QRS": 2, "T": 3}
UNANNOTATED_LABEL = 255
TOLERANCE = 75  # samples, or 150 ms
MIN_WAVE_LENGTH = 10  # samples, or 20 ms


def measure_recipes(recipe_names):
    for recipe in recipe_names:
        test_set, template, reference = EXPERIMENTS[recipe]
        with tempfile.TemporaryDirectory() as directory:
            dataset = str(locate_dataset(recipe, directory))
            store = f"{directory}/store"
            summary, result = run_recipe(recipe, "--dataset", dataset, "--store", store)
            metrics = summary["metrics"]
            if recipe == "cnn1d":
                task = TrainSegmenter(recipe=recipe, dataset=dataset, store=store)
                metrics |= score_waves(task.load_model(), task.data.load_raw_rows("test")[:])
        log_detail(f"{recipe}: {metrics}")
        yield {
            "Recipe": f"`{recipe}`",
            "Test set": test_set,
            "Result": template.format_map(metrics),
            "Time": f"{result.seconds / 60:.0f} min",
            "For comparison": reference,
        }


def score_waves(model, rasters):
    """Return the F1 score of each wave's boundaries, from one lead and from the mean of all."""
    probabilities = np.stack(model.predict_proba(rasters))
    masks = np.stack([rasters.get_mask(index) for index in range(len(rasters))])
    mean_probabilities = np.broadcast_to(probabilities.mean(1, keepdims=True), probabilities.shape)
    scores = {}
    for metric, values in {"single_lead_f1": probabilities, "f1": mean_probabilities}.items():
        predictions = model.classes_[values.argmax(axis=3)]
        lines = list(zip(np.vstack(masks), np.vstack(predictions), strict=True))
        for wave, label in WAVE_CLASSES.items():
            matched, total = np.sum([match_boundaries(*line, label) for line in lines], axis=0)
            scores[f"{wave}_{metric}"] = float((2 * matched / total).min())
    return scores


def match_boundaries(mask, prediction, label):
    """Count for the onsets and for the offsets: the matches, and the true plus the predicted ones.

    A predicted wave counts only if its middle is annotated.
    """
    true_waves = find_runs(mask == label)
    waves = find_runs(prediction == label)
    waves = waves[waves[:, 1] - waves[:, 0] >= MIN_WAVE_LENGTH]
    waves = waves[mask[waves.sum(axis=1) // 2] != UNANNOTATED_LABEL]
    match_counts = [0, 0]
    for side in (0, 1):
        unmatched = waves[:, side].tolist()
        for boundary in true_waves[:, side].tolist():
            candidates = [value for value in unmatched if abs(value - boundary) <= TOLERANCE]
            if candidates:
                unmatched.remove(candidates[0])
                match_counts[side] += 1
    return match_counts, [len(true_waves) + len(waves)] * 2


def find_runs(is_inside):
    """Return the start and the stop of each run of true values, as rows."""
    return np.flatnonzero(np.diff(is_inside, prepend=False, append=False)).reshape(-1, 2)


RESULT_TABLES = [ResultTable("segmentation", EXPERIMENTS, measure_recipes)]
