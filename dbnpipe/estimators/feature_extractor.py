"""A pretrained model that is not trained further, and computes the inputs of a network."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from dbnpipe.backend import CPU, IDENTITY, Float32Array
from dbnpipe.estimators.dbm import DBM
from dbnpipe.estimators.initialization.unrolling import create_encoder_layer
from dbnpipe.estimators.model import share_on_device
from dbnpipe.layers.network import Layer, Network
from dbnpipe.protocols import FeatureExtractor
from dbnpipe.serialization.registry import serializable
from dbnpipe.utils.blockwise import Rows, materialize_rows, subsample_evenly

MAX_CENTERING_ROWS = 1000


@serializable("FrozenExtractor", ["model", "layer_means"])
@dataclass(eq=False)
class FrozenExtractor:
    """Maps preprocessed rows to the inputs of a classifier's or a regressor's network.

    Attributes
    ----------
    model : FeatureExtractor
        Its `compute_features` gives the inputs, unless `layer_means` is set.
    layer_means : list of ndarray of shape (1, unit_count), optional
        The average mean-field state of each layer of a DBM that is fine-tuned. The inputs are then
        the rows, followed by the top-down and lateral inputs of the first hidden layer
        (Salakhutdinov and Hinton, 2009). These are centered, or they would act as a very large
        additional bias.
    """

    model: FeatureExtractor
    layer_means: list[Float32Array] | None = None

    @classmethod
    def from_dbm(cls, dbm: DBM, rows: Rows) -> Self:
        """Create the extractor for fine-tuning `dbm`, centered on the preprocessed `rows`."""
        states = dbm.compute_layer_means(subsample_evenly(rows, MAX_CENTERING_ROWS)[:])
        return cls(dbm, [state.mean(axis=0, keepdims=True) for state in states])

    def share_on_device(self, device: str) -> Self:
        """Return an extractor with the same fitted state whose model runs on `device`."""
        return replace(self, model=share_on_device(self.model, device))

    @property
    def includes_rows(self) -> bool:
        """Whether the first output columns are the preprocessed rows themselves."""
        return bool(self.layer_means)

    @property
    def width(self) -> int:
        """The number of output columns."""
        row = CPU.allocate_aligned(1, self.model.preprocessor_.width)
        return self.share_on_device("cpu").transform(row).shape[1]

    @property
    def max_width(self) -> int:
        """The most values that one row occupies during `transform`."""
        return max(self.model.max_width, self.width)

    def transform(self, rows: Float32Array) -> Float32Array:
        """Return the outputs for one block of preprocessed rows, of shape (row_count, width)."""
        if not self.layer_means:
            return self.model.compute_features(rows)
        assert isinstance(self.model, DBM)
        states = self.model.compute_layer_means(rows)
        source_layers = [edge.upper for edge in self.model.machine_.edges if edge.lower == 1]
        centered_states = [states[index] - self.layer_means[index] for index in source_layers]
        return np.hstack([rows, *centered_states])

    def transform_all(self, rows: Rows, scratch_directory: Path | None = None) -> Float32Array:
        """Apply `transform` block by block. A large result is stored in `scratch_directory`."""
        return materialize_rows(
            rows,
            self.width,
            self.transform,
            max_width=self.max_width,
            scratch_directory=scratch_directory,
        )

    def create_network(self) -> Network:
        """Unroll the DBM of `from_dbm` into hidden layers that read this extractor's outputs.

        The first layer reproduces the DBM's mean-field update. In the others, the top-down and
        lateral inputs are fixed at their averages.
        """
        assert isinstance(self.model, DBM) and self.layer_means
        machine = self.model.machine_
        bottom_up = create_encoder_layer(self.model)
        top_down_weights = [edge.coupling.to_numpy().T for edge in machine.edges if edge.lower == 1]
        first_weights = np.vstack([bottom_up.coupling.to_numpy(), *top_down_weights])
        layers = [Layer.from_arrays(first_weights, bottom_up.bias, "sigmoid")]
        for coupling, units in zip(machine.couplings[1:], machine.layers[2:], strict=True):
            layers.append(Layer.from_arrays(coupling.to_numpy(), units.bias, "sigmoid"))

        # Add the average top-down and lateral inputs to each hidden layer's bias, in place.
        for lower, upper, coupling in machine.edges:
            if lower > 0:
                bias = layers[lower - 1].bias[None]
                coupling.propagate_down(self.layer_means[upper], IDENTITY, bias=bias, mean=bias)
        return Network(layers)
