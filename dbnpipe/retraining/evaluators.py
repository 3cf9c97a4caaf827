"""Computing the losses of saved models on the rows of one dataset."""

import math
import warnings
from abc import ABC, abstractmethod
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning

from dbnpipe.backend import BoolArray, Float64Array, IndexArray
from dbnpipe.base import EncodedRows
from dbnpipe.datasets.memmap_dataset import MemmapDataset
from dbnpipe.errors import InputError
from dbnpipe.evaluation.run_result import RunResult, Split
from dbnpipe.families import FAMILIES, find_selection_metric
from dbnpipe.preprocessing.labels import encode_labels
from dbnpipe.preprocessing.targets import find_outliers, find_sentinels
from dbnpipe.protocols import (
    FittedModel,
    LikelihoodModel,
    LogZ,
    Reconstructor,
    is_predictor,
    is_reconstructor,
)
from dbnpipe.retraining.candidate import Candidate
from dbnpipe.retraining.compatibility import select_model_rows
from dbnpipe.retraining.options import CLASSIFICATION_METRICS, REGRESSION_METRICS
from dbnpipe.retraining.prediction_losses import LOSS_FUNCTIONS
from dbnpipe.store.model_registry import Score
from dbnpipe.tables.conversion import convert_to_schema
from dbnpipe.utils.blockwise import iterate_blocks

MAX_CHUNKED_ROWS = 1500
SCALE_IN_STDS = 2


class Evaluator(ABC):
    """One metric on one dataset. Lower is better.

    Attributes
    ----------
    dataset : MemmapDataset
    metric : str
    usable_indices : ndarray
        The rows that have a loss.
    """

    is_relative_to_baseline = False  # whether a `Score` is a fraction of a constant model's loss
    rows_per_loss = 1
    min_row_count = 25  # for a comparison

    def __init__(self, dataset: MemmapDataset, metric: str) -> None:
        self.dataset = dataset
        self.metric = metric
        self.usable_indices = np.arange(dataset.metadata.row_count)

    @abstractmethod
    def compute_losses(self, model: FittedModel, indices: IndexArray) -> Float64Array:
        """Return independent losses of the usable rows `indices`, whose mean is the metric."""

    def compute_score(self, model: FittedModel, indices: IndexArray) -> Score:
        """Return a loss that is comparable between datasets."""
        losses = self.compute_losses(model, indices)
        scale = SCALE_IN_STDS * float(losses.std()) * math.sqrt(self.rows_per_loss)
        return Score(float(losses.mean()), compute_standard_error(losses), scale)


class PredictionEvaluator(Evaluator):
    """A metric of `LOSS_FUNCTIONS` on the labeled rows."""

    is_relative_to_baseline = True

    def __init__(
        self,
        dataset: MemmapDataset,
        metric: str,
        model: FittedModel,
        published_model: FittedModel | None,
    ) -> None:
        has_classes = dataset.metadata.has_classes
        choices = CLASSIFICATION_METRICS if has_classes else REGRESSION_METRICS
        has_probabilities = hasattr(model, "predict_proba")
        if has_classes and not has_probabilities:
            choices = ("error", "balanced_error")
        if metric and metric not in choices:
            raise InputError(
                f"metric must be one of {', '.join(choices)} for this model, got {metric!r}"
            )
        super().__init__(dataset, metric or choices[0])
        self._score_metric = choices[0] if has_classes else "mse"
        self.usable_indices, labels = dataset.get_labels(self.usable_indices)
        self._targets: NDArray[Any]
        self._constant: Float64Array
        if has_classes:
            self._classes, self._targets, counts = np.unique(
                labels, return_inverse=True, return_counts=True
            )
            self._constant = counts / len(labels)
        else:  # an outlier would hide any difference between two models
            is_inlier = ~_find_label_outliers(labels, model, published_model)
            self.usable_indices = self.usable_indices[is_inlier]
            self._targets = labels[is_inlier]
            self._constant = np.array(self._targets.mean())

    def compute_losses(
        self, model: FittedModel | None, indices: IndexArray, metric: str = ""
    ) -> Float64Array:
        """Return the losses of `model`, or of the best constant prediction for None."""
        targets = self._targets[self.usable_indices.searchsorted(indices)]
        if model is None:
            predictions = np.broadcast_to(self._constant, (len(indices), *self._constant.shape))
        else:
            predictions = self._predict_rows(model, indices)
        return LOSS_FUNCTIONS[metric or self.metric](targets, predictions)

    def compute_score(self, model: FittedModel, indices: IndexArray) -> Score:
        losses = self.compute_losses(model, indices, self._score_metric)
        baseline_losses = self.compute_losses(None, indices, self._score_metric)
        baseline = float(baseline_losses.mean()) or 1.0
        ratio = float(losses.mean()) / baseline
        standard_error = compute_standard_error(losses - ratio * baseline_losses) / baseline
        return Score(ratio, standard_error, scale=max(1 - ratio, 0))

    def _predict_rows(self, model: Any, indices: IndexArray) -> Float64Array:
        """Return numbers, or one probability for each class of the dataset."""
        rows = EncodedRows(select_model_rows(model, self.dataset, indices))
        if not self.dataset.metadata.has_classes:
            return model.predict(rows)
        if hasattr(model, "predict_proba"):
            probabilities = model.predict_proba(rows)
        else:
            probabilities = model.predict(rows)[:, None] == model.classes_
        columns = encode_labels(
            self._classes, model.classes_, len(self._classes), ignore_unknown=True
        )
        return np.where(columns >= 0, probabilities[:, columns], 0).astype(float)


class ReconstructionEvaluator(Evaluator):
    """The squared reconstruction error, in the scaled units of `unit_model`."""

    def __init__(self, dataset: MemmapDataset, unit_model: Reconstructor) -> None:
        super().__init__(dataset, "reconstruction_error")
        self._unit_model = unit_model

    def compute_losses(self, model: FittedModel, indices: IndexArray) -> Float64Array:
        units = self._unit_model.preprocessor_
        preprocessor = model.preprocessor_
        target_rows = select_model_rows(self._unit_model, self.dataset, indices)
        input_rows = select_model_rows(model, self.dataset, indices)
        losses = np.empty(len(indices))
        for block in iterate_blocks(len(indices), max(model.max_width, self._unit_model.max_width)):
            scaled = cast(Reconstructor, model).reconstruct_scaled(
                preprocessor.transform(input_rows[block])
            )
            outputs = preprocessor.unscale_to_codes(scaled)
            outputs = convert_to_schema(outputs, preprocessor.schema, units.schema)[:]
            targets = target_rows[block]
            errors = units.compute_squared_errors(
                targets, units.scale_rows(targets), units.scale_rows(outputs)
            )
            losses[block] = errors.sum(axis=1)
        return losses

    def compute_score(self, model: FittedModel, indices: IndexArray) -> Score:
        evaluator = ReconstructionEvaluator(self.dataset, cast(Reconstructor, model))
        return Evaluator.compute_score(evaluator, model, indices)


class LikelihoodEvaluator(Evaluator):
    """The negative log-likelihood, with the more pessimistic estimate of log Z."""

    def __init__(self, dataset: MemmapDataset) -> None:
        super().__init__(dataset, "log_loss")
        self._log_z_by_model: dict[FittedModel, LogZ] = {}

    def compute_losses(self, model: FittedModel, indices: IndexArray) -> Float64Array:
        rows = EncodedRows(select_model_rows(model, self.dataset, indices))
        generator = cast(LikelihoodModel, model)
        if model not in self._log_z_by_model:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                self._log_z_by_model[model] = generator.log_partition(rows)
        return -generator.log_likelihood(rows, log_z=self._log_z_by_model[model])


class MachineReconstructionEvaluator(Evaluator):
    """The reconstruction error of a Boltzmann machine that has no likelihood."""

    def compute_losses(self, model: FittedModel, indices: IndexArray) -> Float64Array:
        rows = EncodedRows(select_model_rows(model, self.dataset, indices))
        return _get_first_layer(model).reconstruction_error(rows)


class FamilyEvaluator(Evaluator):
    """The validation metric of any model family. Chunks of rows give its sampling error."""

    def __init__(self, dataset: MemmapDataset, metric_name: str, section: str) -> None:
        super().__init__(dataset, metric_name.removeprefix("validation_"))
        self._metric_name = metric_name
        self._section = section
        self.rows_per_loss = FAMILIES[section].rows_per_chunk
        self.min_row_count = 2 * self.rows_per_loss + 1

    def compute_losses(self, model: FittedModel, indices: IndexArray) -> Float64Array:
        shuffled = np.random.default_rng(0).permutation(indices)[:MAX_CHUNKED_ROWS]
        chunk_count = max(1, len(shuffled) // self.rows_per_loss)
        losses = []
        for chunk in np.split(shuffled[: chunk_count * self.rows_per_loss], chunk_count):
            labels = self.dataset.get_labels(chunk) if self.dataset.metadata.label else ()
            split = Split(select_model_rows(model, self.dataset, chunk)[:], *labels)
            run = RunResult({self._section: model}, {"validation": split, "train": split})
            metrics = FAMILIES[self._section].evaluate_model(run, model).metrics
            losses.append(metrics.get(self._metric_name))
        # A chunk without labels has no metric. It keeps its index, for paired differences.
        observed = [loss for loss in losses if loss is not None]
        mean_loss = np.mean(observed) if observed else np.nan
        return np.array([mean_loss if loss is None else loss for loss in losses])


def create_evaluator(
    candidate: Candidate, dataset: MemmapDataset, metric: str, published_model: FittedModel | None
) -> Evaluator | None:
    """Return the evaluator of models like `candidate`, or None if they have no metric."""
    model = candidate.model
    if is_predictor(model) and dataset.metadata.label:
        return PredictionEvaluator(dataset, metric, model, published_model)
    if metric:
        raise InputError(f"metric={metric!r} needs a model that predicts a label")
    if is_reconstructor(model):
        return ReconstructionEvaluator(dataset, model)
    family = FAMILIES[candidate.section]
    family_metrics = {
        name: candidate.metrics[name]
        for name in family.selection_metrics
        if name in candidate.metrics
    }
    metric_name = find_selection_metric(family_metrics or candidate.metrics)
    if metric_name == "validation_log_loss":
        return LikelihoodEvaluator(dataset)
    if metric_name:
        return FamilyEvaluator(dataset, metric_name, candidate.section)
    if hasattr(_get_first_layer(model), "reconstruction_error"):
        return MachineReconstructionEvaluator(dataset, "reconstruction_error")
    return None


def compute_standard_error(losses: Float64Array) -> float:
    """Return the standard error of the mean of `losses`."""
    return float(losses.std() / math.sqrt(max(len(losses) - 1, 1)))


def _find_label_outliers(
    labels: Float64Array, model: FittedModel, published_model: FittedModel | None
) -> BoolArray:
    """Return a mask of the sentinels, and of the `labels` that both models treat as missing.

    A candidate therefore cannot pass by discarding labels that the published model predicts.
    """
    limits = getattr(model, "target_limits_", None)
    if limits is None:
        return np.zeros(len(labels), bool)
    is_outlier = find_outliers(labels, limits)
    if (published_limits := getattr(published_model, "target_limits_", None)) is not None:
        is_outlier &= find_outliers(labels, published_limits)
    is_outlier |= find_sentinels(labels)
    return is_outlier & ~is_outlier.all()  # a reference set may be in other units


def _get_first_layer(model: FittedModel) -> Any:
    return next(iter(model.get_submodels().values()), model)
