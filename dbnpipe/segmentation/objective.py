"""The objective of a `Segmenter`."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from dbnpipe.backend import Float32Array, Gradient, IndexArray, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.datasets.rasters import Rasters
from dbnpipe.layers.forward_backward import ForwardBackward
from dbnpipe.preprocessing.raster_encoder import IGNORED_CLASS
from dbnpipe.segmentation.architectures import SegmentationNetwork
from dbnpipe.segmentation.crops import CropSampler
from dbnpipe.segmentation.losses import add_dice_deltas, replace_logits_by_deltas
from dbnpipe.segmentation.tiling import iterate_logits
from dbnpipe.settings import TrainingSettings
from dbnpipe.settings.segmentation import SegmenterSettings
from dbnpipe.training.batches import Batch
from dbnpipe.training.objective import Objective
from dbnpipe.training.optimizer import resolve_learning_rate


class SegmentationObjective(Objective):
    """The mean cross-entropy plus the Dice loss, of one random crop of each raster of a batch.

    The first item of a batch is `Rasters`, of `settings.batch_size` rows. The metrics are those of
    whole rasters.
    """

    reads_host_batches = True

    def __init__(
        self,
        network: SegmentationNetwork,
        sampler: CropSampler,
        settings: SegmenterSettings,
        rng: CounterRNG,
    ) -> None:
        self.name = f"{settings.architecture} of width {settings.width}"
        self.network = network
        self.backend = network.graph.backend
        self.sampler = sampler
        self.l2_penalty = settings.l2_penalty
        self.dice_weight = settings.dice_weight
        self.rng = rng
        self.parameters = network.graph.parameters
        self.loss_totals = self.backend.xp.zeros(2, np.float32)  # this epoch's losses and steps
        self.persistent_arrays = [self.loss_totals]
        dropout_rates = [
            settings.dropout * (level in network.dropout_levels)
            for level in range(len(network.graph.layers))
        ]
        graph = network.create_graph(*sampler.shape)
        self.forward_backward = ForwardBackward(graph, int(settings.batch_size), dropout_rates)

    def get_learning_rate(self, settings: TrainingSettings) -> float:
        return resolve_learning_rate(settings, sgd=0.1, adamw=0.003)

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        crops = self.sampler.sample_crops(cast(Rasters, batch[0]), self.rng.spawn_generator())
        return self.compute_crop_gradients(*crops)

    def compute_crop_gradients(
        self, pixels: Float32Array, classes: IndexArray
    ) -> Iterator[tuple[Parameter, Gradient]]:
        """Yield the gradients for the results of `CropSampler.sample_crops`."""
        backend = self.backend
        rows = backend.to_device(pixels.reshape(len(pixels), -1))
        logits = self.forward_backward.forward(rows, self.rng)
        classes = classes.reshape(-1)
        logits = logits.reshape(len(classes), -1)
        loss_sum, labeled_count = replace_logits_by_deltas(logits, classes, backend)
        scale = 1 / max(labeled_count, 1)
        loss = loss_sum * scale
        if self.dice_weight:
            dice_loss = add_dice_deltas(logits, classes, self.dice_weight / scale, backend)
            loss += self.dice_weight * dice_loss
        self.loss_totals[0] += loss
        self.loss_totals[1] += 1
        for parameter, gradient in self.forward_backward.compute_parameter_gradients(scale):
            if self.l2_penalty and isinstance(gradient, backend.matrix_type):
                backend.axpy(2 * self.l2_penalty, parameter, gradient)
            yield parameter, gradient

    def compute_metrics(self, batch: Batch) -> dict[str, Float32Array]:
        rasters = cast(Rasters, batch[0])
        encoder = self.sampler.encoder
        totals = np.zeros((len(rasters), 3))
        for tile, logits in iterate_logits(self.network, encoder, rasters):
            classes = encoder.encode_labels(rasters.get_mask(tile.raster)[tile.region])
            is_misclassified = (logits.argmax(axis=2) != classes) & (classes != IGNORED_CLASS)
            losses = replace_logits_by_deltas(logits.reshape(classes.size, -1), classes.ravel())
            totals[tile.raster] += np.array([np.count_nonzero(is_misclassified), *losses])
        errors, losses = (totals[:, :2] / np.maximum(totals[:, 2:], 1)).T.astype(np.float32)
        return {"pixel_error": errors, "loss": losses}

    def get_diagnostics(self) -> dict[str, float]:
        loss_sum, step_count = self.loss_totals.tolist()
        self.loss_totals[:] = 0
        return {"crop_loss": loss_sum / step_count}
