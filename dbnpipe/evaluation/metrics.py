"""Metrics of fitted models, computed from encoded rows in the raw data's units."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning

from dbnpipe.backend import Float32Array, Float64Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import EncodedRows
from dbnpipe.errors import InputError
from dbnpipe.evaluation.columns import get_categorical_mask
from dbnpipe.evaluation.generation import check_likelihood_gain
from dbnpipe.evaluation.predictions import Predictions, compute_metrics
from dbnpipe.evaluation.run_result import Evaluation, RunResult, format_metric_name
from dbnpipe.preprocessing.whitener import Whitener
from dbnpipe.protocols import Imputer, LikelihoodModel, Predictor, Reconstructor
from dbnpipe.utils.blockwise import Rows, iterate_blocks

MASKED_FRACTION = 0.2
IMPUTATION_SWEEP_COUNT = 200


def evaluate_predictions(run: RunResult) -> dict[str, float]:
    """Return the final model's prediction metrics, if any, on each labeled held-out split."""
    metrics: dict[str, float] = {}
    for split_name in run.held_out_splits:
        if predictions := run.predict_split(split_name):
            values = compute_metrics(predictions, run.positive_class)
            metrics |= {f"{split_name}_{name}": value for name, value in values.items()}
    return metrics


def describe_label_outliers(run: RunResult) -> list[str]:
    """Return a warning if outliers among the test labels dominate a regressor's RMSE."""
    predictions = run.predict_split("test")
    if not predictions:
        return []
    is_outlier = run.find_label_outliers(predictions.targets)
    if is_outlier.all() or not is_outlier.any():
        return []
    rmse = compute_metrics(predictions.select_rows(~is_outlier))["rmse"]
    example = predictions.targets[is_outlier][0]
    return [
        f"Test labels that are far from all others, such as {example:g}: "
        f"{is_outlier.sum():,}. Without them, the test RMSE is {rmse:.5g}."
    ]


def compute_prediction_metrics(
    model: Predictor, rows: Rows, labels: NDArray[Any]
) -> dict[str, float]:
    """Return the metrics of `model` on encoded `rows`, starting with "error" or "rmse"."""
    return compute_metrics(Predictions.compute(model, rows, labels))


def evaluate_reconstructions(run: RunResult, model: Reconstructor) -> dict[str, float]:
    """Return the squared reconstruction error per held-out row, and that of any PCA baseline."""
    metric_names = {"autoencoder": "reconstruction_error", "PCA": "pca_reconstruction_error"}
    metrics = {}
    for split_name, split in run.held_out_splits.items():
        for method, errors in compute_column_errors(model, run.pca, split.rows).items():
            metrics[format_metric_name(split_name, metric_names[method])] = float(errors.sum())
    return metrics


def compute_reconstructions(
    model: Reconstructor, pca: Whitener | None, block: Rows
) -> dict[str, Float32Array]:
    """Return "original", "autoencoder" and any "PCA" versions of `block`, in scaled units."""
    scaled = model.preprocessor_.scale_rows(block)
    versions = {
        "original": scaled,
        "autoencoder": model.reconstruct_scaled(model.preprocessor_.whiten_rows(scaled)),
    }
    if pca:
        versions["PCA"] = pca.inverse_transform(pca.transform(scaled))
    return versions


def compute_column_errors(
    model: Reconstructor, pca: Whitener | None, rows: Rows
) -> dict[str, Float64Array]:
    """Return each scaled column's mean squared error, for "autoencoder" and any "PCA"."""
    row_count, column_count = rows.shape
    mean_errors: dict[str, Float64Array] = {}
    for block_slice in iterate_blocks(row_count, max(column_count, model.max_width)):
        block = rows[block_slice]
        reconstructions = compute_reconstructions(model, pca, block)
        original = reconstructions.pop("original")
        for method, values in reconstructions.items():
            errors = model.preprocessor_.compute_squared_errors(block, original, values)
            contribution = errors.sum(axis=0, dtype=float) / row_count
            mean_errors[method] = mean_errors.get(method, 0) + contribution
    return mean_errors


def evaluate_likelihood(run: RunResult, model: LikelihoodModel) -> Evaluation:
    """Return the mean log-likelihood of the held-out rows, with the errors of log Z."""
    start_split = run.splits.get("validation") or next(iter(run.splits.values()))
    try:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            log_z = model.log_partition(EncodedRows(start_split.rows))
    except InputError as error:
        return Evaluation({}, [f"No likelihood is reported: {error}."])
    forward_log_z = log_z._replace(reverse=log_z.forward)
    by_split = {
        name: model.log_likelihood(EncodedRows(split.rows), log_z=forward_log_z)
        for name, split in run.held_out_splits.items()
    }
    means = {name: float(values.mean()) for name, values in by_split.items()}

    gap = log_z.reverse - log_z.forward
    metrics = {}
    if "test" in means:
        metrics["log_likelihood"] = means["test"]
    if "test" in means and log_z.forward_error:
        metrics["log_likelihood_error"] = log_z.forward_error
        metrics["reverse_log_likelihood"] = means["test"] - gap
        metrics["reverse_log_likelihood_error"] = log_z.reverse_error
    if "validation" in means:
        # With the optimistic estimate, a sweep would favor the model whose chains mix worst.
        metrics["validation_log_loss"] = max(gap, 0) - means["validation"]
        # That name takes precedence over the log loss of any classifier, which needs another one.
        predictions = run.predict_split("validation")
        if predictions and predictions.probabilities is not None:
            metrics["validation_class_log_loss"] = compute_metrics(predictions)["log_loss"]
    evaluation = Evaluation(metrics, list(filter(None, [log_z.convergence_warning])))
    return evaluation | _compare_with_independent_units(run, model, by_split)


def _compare_with_independent_units(
    run: RunResult, model: LikelihoodModel, log_likelihoods: dict[str, Float64Array]
) -> Evaluation:
    baselines = {
        name: model.compute_independent_log_likelihood(EncodedRows(split.rows))
        for name, split in run.held_out_splits.items()
    }
    if not baselines:
        return Evaluation({})
    gains = np.concatenate([log_likelihoods[name] - baselines[name] for name in baselines])
    # Contrastive divergence is for features, and does not aim at the likelihood.
    is_fatal = model is run.final_model and getattr(model, "method", "") not in ("cd", "pseudo")
    messages = check_likelihood_gain(gains, model.preprocessor_.column_count, is_fatal=is_fatal)
    if "test" not in baselines:
        return Evaluation({}, messages)
    return Evaluation({"independent_log_likelihood": baselines["test"].mean()}, messages)


def compute_imputation_errors(model: Imputer, rows: NDArray[Any]) -> dict[str, Float64Array]:
    """Mask cells at random, impute them, and return each raw column's error.

    That is the error rate for a category, and otherwise the mean squared error divided by the
    variance. The result has one array for the model, and one for the mean or the mode of `rows`.
    """
    is_masked = np.random.default_rng(0).random(rows.shape) < MASKED_FRACTION
    masked_rows = np.where(is_masked, np.nan, rows)
    observed = np.ma.masked_invalid(rows)
    is_categorical = get_categorical_mask(model.preprocessor_)
    constants = observed.mean(axis=0).filled(0)
    for column in np.flatnonzero(is_categorical & observed.count(axis=0).astype(bool)):
        codes, counts = np.unique(observed[:, column].compressed(), return_counts=True)
        constants[column] = codes[counts.argmax()]
    imputations = {
        "model": model.impute_block(masked_rows, CounterRNG(0), sweep_count=IMPUTATION_SWEEP_COUNT),
        "mean or mode": constants,
    }
    variances = observed.var(axis=0).filled(0)
    is_scored = is_masked & ~np.isnan(rows)
    errors = {}
    for method, values in imputations.items():
        squared_errors = np.square(values - rows) / np.where(variances > 0, variances, 1)
        losses = np.where(is_categorical, values != rows, squared_errors)
        errors[method] = losses.sum(axis=0, where=is_scored) / is_scored.sum(axis=0).clip(min=1)
    return errors
