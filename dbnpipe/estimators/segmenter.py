"""The estimator that predicts a class for each pixel of an image or sample of a signal."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dbnpipe.backend import CPU, Float32Array, IndexArray
from dbnpipe.base import LabelsLike, MatrixLike, create_constructor
from dbnpipe.datasets.rasters import Rasters
from dbnpipe.errors import InputError
from dbnpipe.estimators.model import OPTIONAL_MODEL_FIELDS
from dbnpipe.estimators.structured_base import (
    STRUCTURED_MODEL_FIELDS,
    StructuredModel,
    unpack_validation,
)
from dbnpipe.preprocessing.raster_encoder import RasterEncoder
from dbnpipe.raster_readers.objects import convert_rasters
from dbnpipe.segmentation.architectures import SegmentationNetwork, create_network
from dbnpipe.segmentation.crops import CropSampler
from dbnpipe.segmentation.metrics import PixelScores
from dbnpipe.segmentation.objective import SegmentationObjective
from dbnpipe.segmentation.tiling import count_confusions, iterate_logits
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings.segmentation import SegmenterSettings
from dbnpipe.training.context import FitContext
from dbnpipe.training.plan import MONITOR_ROW_DIVISOR


@serializable("Segmenter", [*STRUCTURED_MODEL_FIELDS, "network_"], OPTIONAL_MODEL_FIELDS)
class Segmenter(StructuredModel[SegmenterSettings]):
    """A fully convolutional network that segments images or signals of any size.

    An image has the shape (height, width) or (height, width, n_channels), and a signal (length,)
    or (length, n_channels). The channels may also come first. A mask has no axis of channels.
    `read_masks` reads them from files.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels, without the ignored one.
    history_ : list of dict
        The metrics of each epoch.
    chosen_ : dict
        The values chosen for settings that are "auto".

    Examples
    --------
    >>> import numpy as np
    >>> from dbnpipe import Segmenter
    >>> X = np.random.default_rng(0).random((8, 4, 4)).repeat(4, axis=1).repeat(4, axis=2)
    >>> model = Segmenter(depth=1, n_iter=5, random_state=0).fit(X, X > 0.5)
    >>> model.predict(X).shape, model.score(X, X > 0.5) > 0.9
    ((8, 16, 16), True)
    """

    settings_type = SegmenterSettings
    __init__ = create_constructor(SegmenterSettings)
    structured_task = "masks"
    row_name = "images or signals"

    encoder_: RasterEncoder
    network_: SegmentationNetwork

    @property
    def classes_(self) -> IndexArray:
        return self.encoder_.classes

    def fit(
        self,
        X: MatrixLike,
        y: LabelsLike = None,
        sample_weight: ArrayLike | None = None,
        *,
        validation: tuple[MatrixLike, LabelsLike] | None = None,
        start: Segmenter | None = None,
        context: FitContext | None = None,
    ) -> Self:
        """Standardize the channels, and train the network on random crops.

        Parameters
        ----------
        X : array, or list of arrays
            The images or the signals.
        y : integer array, or list of them
            Their masks.
        sample_weight : array-like of shape (n_samples,), optional
        validation : tuple of (X, y), optional
            Evaluated after each epoch.
        start : Segmenter, optional
            A fitted model whose preprocessing and weights are the starting point.
        context : FitContext, optional
            Checkpointing.

        Returns
        -------
        self
        """
        with self._start_structured_fit(X, y, context, start) as session:
            settings = session.settings
            rasters = session.data.rows
            indices, held_out = self._select_training_rows(
                session,
                sample_weight,
                np.ones(len(rasters), bool),
                has_validation=validation is not None,
            )
            train = rasters[indices]
            validation_rasters = rasters[held_out]
            if validation is not None:
                validation_rasters = self._convert_examples(*unpack_validation(validation))
            rng = session.create_rng()
            if session.previous:
                self.encoder_ = session.previous.encoder_
                self.network_ = session.previous.network_
            else:
                self.encoder_ = RasterEncoder.fit(train, settings)
                self.network_ = create_network(
                    settings,
                    train.channel_count,
                    len(self.classes_),
                    rng.spawn_generator(),
                    is_1d=train.is_1d,
                )
            for part in (train, validation_rasters):
                if incompatibility := self.find_incompatibility(part):
                    raise InputError(incompatibility)

            sampler = CropSampler(self.network_, self.encoder_, settings, train)
            crop_indices = sampler.list_epoch_indices(train)
            if session.data.sample_weight is not None:
                session.data.sample_weight = session.data.sample_weight[crop_indices]
            self._resolve_epoch_count(settings, len(crop_indices))
            self._record_choices(sampler)
            network = session.to_device(self.network_)
            objective = SegmentationObjective(network, sampler, settings, rng)
            objective.monitor_row_count = math.ceil(len(train) / MONITOR_ROW_DIVISOR)
            data = [train[crop_indices]]
            self._train_parameters(
                session, objective, data, [validation_rasters], rng, network_=network
            )
        return self

    def predict(self, X: MatrixLike) -> Any:
        """Predict the mask of each image or signal of `X`.

        Returns
        -------
        masks : ndarray if `X` is one, and otherwise a list of ndarray
            The labels, in the smallest unsigned dtype that holds `classes_`.
        """
        rasters = self.check_input(X)
        labels = self.classes_.astype(np.min_scalar_type(self.classes_[-1]))
        return self._map_tiles(X, rasters, lambda logits: labels[logits.argmax(axis=2)])

    def predict_proba(self, X: MatrixLike) -> Any:
        """Compute the probability of each class at each pixel of `X`.

        Returns
        -------
        probabilities : ndarray if `X` is one, and otherwise a list of ndarray
            Like the masks, with a last axis of length n_classes.
        """
        return self._map_tiles(X, self.check_input(X), _compute_probabilities)

    def score(self, X: MatrixLike, y: LabelsLike = None) -> float:
        """Return the mean Jaccard index of the classes, over all pixels of the masks `y`."""
        scores = PixelScores.from_confusions(self.count_confusions(X, y))
        return scores.compute_means().get("jaccard", math.nan)

    def count_confusions(self, X: MatrixLike, y: LabelsLike = None) -> IndexArray:
        """Return the pixel counts by true class (rows) and predicted class (columns)."""
        rasters = self.check_input(self._convert_examples(X, y))
        self.encoder_.check_labels(rasters)
        return count_confusions(self._to_device(self.network_), self.encoder_, rasters)

    def check_input(self, X: MatrixLike, *, reset: bool = False) -> Rasters:
        """Validate `X`, and return it as `Rasters`."""
        X = self._unwrap_rows(X, reset=reset)
        rasters = (
            X if isinstance(X, Rasters) else convert_rasters(X, None, len(self.encoder_.means))
        )
        if mismatch := self.find_input_mismatch(rasters):
            raise InputError(mismatch)
        return rasters

    def find_input_mismatch(self, rows: Any) -> str:
        if not isinstance(rows, Rasters):
            return "the data are not images or signals with masks"
        channel_count = len(self.encoder_.means)
        if len(rows) and rows.channel_count != channel_count:
            return (
                f"{rows.names[0]} has {rows.channel_count} channels, "
                f"but the model takes {channel_count}"
            )
        if len(rows) and rows.is_1d and not self.network_.is_1d:
            return f"{rows.names[0]} is a signal, but the model takes a list of images"
        return ""

    def find_incompatibility(self, rows: Any) -> str:
        return self.find_input_mismatch(rows) or self.encoder_.find_unknown_label(rows)

    def _convert_examples(self, X: MatrixLike, y: LabelsLike) -> Rasters:
        X = self._unwrap_rows(X, reset=True)
        if isinstance(X, Rasters) and X.labels is not None:
            return X
        if y is None:
            raise InputError("y must have the mask of each image or signal, got None")
        return convert_rasters(X, y)

    def _record_choices(self, sampler: CropSampler) -> None:
        choices = {
            "crop_size": max(sampler.shape),
            "ignore_label": self.encoder_.ignored_label,
            "flips": sampler.flips,
            "rotation": sampler.rotation,
        }
        self.chosen_ |= {key: value for key, value in choices.items() if vars(self)[key] == "auto"}

    def _map_tiles(
        self, X: MatrixLike, rasters: Rasters, convert: Callable[[Float32Array], NDArray[Any]]
    ) -> Any:
        """Assemble the results of `convert` for the logits of each tile."""
        example = convert(np.zeros((1, 1, len(self.classes_)), np.float32))
        areas = rasters.sizes.prod(axis=1)
        values = np.empty((areas.sum(), *example.shape[2:]), example.dtype)
        parts = np.split(values, areas.cumsum()[:-1])
        results = [
            part.reshape(*size, *example.shape[2:])
            for part, size in zip(parts, rasters.sizes.tolist(), strict=True)
        ]
        for tile, logits in iterate_logits(self._to_device(self.network_), self.encoder_, rasters):
            results[tile.raster][tile.region] = convert(logits)
        if rasters.is_1d:
            results = [result[0] for result in results]
        is_stack = not isinstance(X, Rasters) and len(getattr(X, "shape", ())) > 1
        return values.reshape(len(results), *results[0].shape) if is_stack else results


def _compute_probabilities(logits: Float32Array) -> Float32Array:
    rows = logits.reshape(-1, logits.shape[2])
    CPU.softmax_cross_entropy(rows, None, deltas=rows)
    return rows.reshape(logits.shape)
