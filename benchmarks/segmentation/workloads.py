"""A recipe's network with its first batches, and its description for the peers."""

import tempfile
from typing import NamedTuple

import numpy as np

from benchmarks.recipes import load_settings
from benchmarks.segmentation.data import locate_dataset
lazy import dbnpipe
lazy from dbnpipe.backend.rng import CounterRNG
lazy from dbnpipe.layers.convolution import TransposedConvolution
lazy from dbnpipe.layers.network import Layer
lazy from dbnpipe.preprocessing.raster_encoder import RasterEncoder
lazy from dbnpipe.raster_readers.objects import convert_rasters
lazy from dbnpipe.segmentation.architectures import create_network
lazy from dbnpipe.segmentation.crops import CropSampler
lazy from dbnpipe.segmentation.objective import SegmentationObjective
lazy from dbnpipe.training.optimizer import Optimizer, compute_step_variables

PEER_LEARNING_RATE = 0.003  # what "auto" means for AdamW


class Operation(NamedTuple):
    """One layer. `arrays` has filters of shape (out, height, width, in) and any bias, or a gain."""

    kind: str
    sources: list
    arrays: tuple = ()
    activation: str = "identity"
    strides: tuple = (1, 1)
    padding: tuple = (0, 0)
    dropout: float = 0


class Workload:
    """The first training steps of `recipe` on its dataset, with the settings `changes`."""

    def __init__(self, recipe, **changes):
        self.settings = load_settings(recipe, **changes)
        with tempfile.TemporaryDirectory() as directory:
            X, y = dbnpipe.read_masks(locate_dataset(recipe, directory), split="train")
        self.rasters = convert_rasters(X, y)
        self.generator = np.random.default_rng(0)
        encoder = RasterEncoder.fit(self.rasters, self.settings)
        self.network = create_network(
            self.settings,
            self.rasters.channel_count,
            len(encoder.classes),
            self.generator,
            is_1d=False,
        )
        self.sampler = CropSampler(self.network, encoder, self.settings, self.rasters)
        rate = self.settings.learning_rate
        self.learning_rate = PEER_LEARNING_RATE if rate == "auto" else rate

    def sample_rasters(self):
        return self.rasters[
            self.generator.integers(len(self.rasters), size=self.settings.batch_size)
        ]

    def sample_batch(self):
        """Return the pixels and the classes of random crops."""
        return self.sampler.sample_crops(self.sample_rasters(), self.generator)

    def list_operations(self):
        graph = self.network.graph
        operations = []
        for level, (layer, sources) in enumerate(zip(graph.layers, graph.sources, strict=True), 1):
            operation = Operation(type(layer).__name__, sources)
            if isinstance(layer, Layer):
                is_transposed = isinstance(layer.coupling, TransposedConvolution)
                convolution = layer.coupling.convolution if is_transposed else layer.coupling
                filters = convolution.get_filters().reshape(-1, *convolution.filter_shape)
                operation = Operation(
                    type(layer.coupling).__name__,
                    sources,
                    (filters, layer.bias)[: len(layer.parameters)],
                    layer.activation,
                    convolution.geometry.strides,
                    convolution.geometry.padding,
                    self.settings.dropout * (level in self.network.dropout_levels),
                )
            elif operation.kind == "BatchNormalization":
                arrays = (layer.gain, layer.bias)
                operation = operation._replace(arrays=arrays, activation=layer.activation)
            elif operation.kind == "MaxPooling":
                operation = operation._replace(strides=tuple(layer.pool_shape))
            operations.append(operation)
        return operations


class Trainer:
    """dbnpipe's steps, with the interface of the peers' trainers."""

    def __init__(self, workload):
        self.settings = workload.settings
        self.learning_rate = workload.learning_rate
        self.objective = SegmentationObjective(
            workload.network, workload.sampler, self.settings, CounterRNG(0)
        )
        self.optimizer = Optimizer()

    def take_step(self, pixels, classes):
        """Return the loss before the step, without any penalty."""
        step_indices = np.array([self.optimizer.step_count])
        [variables] = compute_step_variables(
            self.settings, np.array([self.learning_rate]), step_indices
        )
        gradients = self.objective.compute_crop_gradients(pixels, classes)
        self.optimizer.apply_step(variables, gradients, self.settings, self.objective.backend)
        self.optimizer.step_count += 1
        return self.objective.get_diagnostics()["crop_loss"]
