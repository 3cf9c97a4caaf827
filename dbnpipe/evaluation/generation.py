"""The evaluation of a run's generative model: its samples, and its gain over independent units."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float64Array
from dbnpipe.errors import InputError
from dbnpipe.evaluation import sample_quality
from dbnpipe.evaluation.columns import get_categorical_mask
from dbnpipe.evaluation.run_result import Evaluation, RunResult
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.protocols import Generator
from dbnpipe.utils.blockwise import Rows, subsample_evenly, to_dense

MIN_ROW_COUNT = 10  # held-out rows
MAX_SAMPLE_COUNT = 3000
MIN_LIMITED_SAMPLE_COUNT = 300
MAX_SAMPLED_VALUES = 1_500_000  # samples times the model's width
MAX_REFERENCE_VALUES = 2**23  # training rows times columns
MAX_REFERENCE_ROWS = 20_000
MIN_DISTANCE_RATIO = 0.8

# A model is an error if it loses to independent units by more than both, beyond sampling error.
# Less is the ordinary overfitting of columns that are in fact independent.
MAX_DEFICIT = 2.0  # nats per row
MAX_DEFICIT_PER_COLUMN = 0.1


class SampleComparison(NamedTuple):
    """Generated rows against held-out rows.

    Attributes
    ----------
    marginal_distances : ndarray of shape (2, column_count)
        From the held-out rows: that of the samples, and that of as many training rows.
    pair_covariances : ndarray of shape (3, pair_count)
        Of the samples, of as many training rows, and of the held-out rows.
    nearest_distances : ndarray of shape (2, row_count)
        To the nearest training row: of the samples, and of the held-out rows.
    """

    marginal_distances: Float64Array
    pair_covariances: Float64Array
    nearest_distances: Float64Array


def select_held_out_rows(run: RunResult, model: Generator) -> NDArray[Any] | None:
    """Return the test or else validation rows to compare with as many samples, if enough."""
    split = next(iter(run.held_out_splits.values()), None)
    if split is None or split.rows.shape[0] < MIN_ROW_COUNT:
        return None
    row_count = np.clip(
        MAX_SAMPLED_VALUES // model.max_width, MIN_LIMITED_SAMPLE_COUNT, MAX_SAMPLE_COUNT
    )
    if model.preprocessor_.image_shape:  # their models are large, and their chains long
        row_count = MIN_LIMITED_SAMPLE_COUNT
    return _sample_real_rows(split.rows, int(row_count), model.preprocessor_)


def _sample_real_rows(rows: Rows, row_count: int, preprocessor: Preprocessor) -> NDArray[Any]:
    """Subsample `rows`. A column of only rare categories becomes missing, as it is in samples."""
    sample = to_dense(subsample_evenly(rows, row_count)[:])
    if not (preprocessor.schema and preprocessor.is_discretized):
        return sample
    is_empty = [item.is_categorical and not item.categories for item in preprocessor.schema.columns]
    return np.where(is_empty, np.nan, sample)


def compare_samples(run: RunResult, real: NDArray[Any], samples: NDArray[Any]) -> SampleComparison:
    """Compare `samples` with the held-out rows `real`, and with the training rows."""
    preprocessor = run.final_model.preprocessor_
    is_categorical = get_categorical_mask(preprocessor)
    train_count = min(MAX_REFERENCE_VALUES // preprocessor.scaled_width + 1, MAX_REFERENCE_ROWS)
    train = _sample_real_rows(run.splits["train"].rows, train_count, preprocessor)
    control = train[np.random.default_rng(0).permutation(len(train))[: len(samples)]]
    is_uniform = preprocessor.has_uniform_scale
    space = sample_quality.FeatureSpace(train, is_categorical, is_uniform)
    features = [space.transform(rows) for rows in (samples, control, real)]
    train_features = space.transform(train)
    return SampleComparison(
        np.array(
            [
                sample_quality.compute_marginal_distances(real, rows, is_categorical)
                for rows in (samples, control)
            ]
        ),
        np.array(
            [
                sample_quality.compute_pair_covariances(rows, space.source_columns)
                for rows in features
            ]
        ),
        np.array(
            [
                sample_quality.compute_nearest_distances(rows, train_features)
                for rows in features[::2]
            ]
        ),
    )


def evaluate_samples(run: RunResult, model: Generator) -> Evaluation:
    """Measure the samples of `model`, and keep them in `run.samples` for the report."""
    real = select_held_out_rows(run, model)
    if real is None:
        return Evaluation({})
    blocks = model.iterate_samples(len(real), random_state=0)
    run.samples = np.vstack([block.rows for block in blocks])
    comparison = compare_samples(run, real, run.samples)
    sample_distance, control_distance = comparison.marginal_distances.mean(axis=1)
    is_categorical = get_categorical_mask(model.preprocessor_)
    auc = sample_quality.compute_detection_auc(real, run.samples, is_categorical)
    metrics = {
        "sample_marginal_distance": sample_distance,
        "training_marginal_distance": control_distance,
        "sample_detection_auc": auc,
    }
    *covariances, real_covariances = comparison.pair_covariances
    for name, values in zip(("sample", "training"), covariances, strict=True):
        if len(values) > 2 and values.std() and real_covariances.std():
            metrics[f"{name}_pair_correlation"] = np.corrcoef(values, real_covariances)[0, 1]
    warnings = []
    nearest_sample, nearest_real = comparison.nearest_distances.mean(axis=1)
    if nearest_real:
        ratio = metrics["sample_distance_ratio"] = nearest_sample / nearest_real
        # The conditional means of grayscale pixels are blurred, and so nearer to every image.
        if ratio < MIN_DISTANCE_RATIO and not model.preprocessor_.image_shape:
            warnings.append(
                f"Samples are {ratio:.0%} as far from the training rows as held-out rows are: the "
                "model may reproduce training rows."
            )
    return Evaluation({name: float(value) for name, value in metrics.items()}, warnings)


def check_likelihood_gain(gains: Float64Array, column_count: int, *, is_fatal: bool) -> list[str]:
    """Return any warning about the held-out rows' log-likelihood `gains` over independent units.

    If `is_fatal`, a large deficit raises `InputError` instead.
    """
    if len(gains) < MIN_ROW_COUNT:
        return []
    deficit = -gains.mean() - 3 * gains.std() / math.sqrt(len(gains))
    if deficit <= 0:
        return []
    description = (
        f"the model's held-out log-likelihood is {-gains.mean():.3g} nats below that of "
        "independent units"
    )
    if is_fatal and deficit > max(MAX_DEFICIT, MAX_DEFICIT_PER_COLUMN * column_count):
        raise InputError(
            f"training failed: {description}; lower learning_rate or n_iter, or raise k or n_chains"
        )
    return [f"The model has learned no dependencies that generalize: {description}."]
