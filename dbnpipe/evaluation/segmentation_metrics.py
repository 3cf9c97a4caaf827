"""The metrics of a segmenter."""

import math

from dbnpipe.datasets.rasters import format_label
from dbnpipe.estimators import Segmenter
from dbnpipe.evaluation.run_result import Evaluation, RunResult
from dbnpipe.segmentation.metrics import PixelScores


def evaluate_masks(run: RunResult, model: Segmenter) -> Evaluation:
    """Return the mean scores of each held-out split, and the Jaccard index of each class."""
    metrics: dict[str, float] = {}
    warnings = []
    labels = list(map(format_label, model.classes_.tolist()))
    for name, split in run.held_out_splits.items():
        counts = model.count_confusions(split.rows)
        scores = PixelScores.from_confusions(counts)
        metrics |= {f"{name}_{key}": value for key, value in scores.compute_means().items()}
        for label, jaccard in zip(labels, scores.jaccard.tolist(), strict=True):
            if not math.isnan(jaccard):
                metrics[f"{name}_jaccard_{label}"] = jaccard
            if name == "test" and jaccard == 0:
                warnings.append(f"No test pixel is correctly predicted as the class {label}.")
    if "validation_jaccard" in metrics:
        metrics["validation_jaccard_error"] = 1 - metrics["validation_jaccard"]
    return Evaluation(metrics, warnings)
