"""The base of the recurrent objectives, and the cross-entropy of tags and of classes."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from dbnpipe.backend import CPU, Float32Array, Gradient, IndexArray, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.layers.base import ParameterGradients
from dbnpipe.layers.recurrent import Workspace
from dbnpipe.preprocessing.step_encoder import EncodedSequences
from dbnpipe.recurrent.chunks import TagScheme
from dbnpipe.recurrent.network import NetworkPass, RecurrentNetwork, Regularization
from dbnpipe.settings import TrainingSettings
from dbnpipe.settings.sequences import RecurrentSettings
from dbnpipe.training.batches import Batch
from dbnpipe.training.clipping import GradientClipper
from dbnpipe.training.objective import Objective
from dbnpipe.training.optimizer import resolve_learning_rate


class RecurrentObjective(Objective):
    """The mean over a batch of a loss on each row of a network's outputs.

    The first item of a batch is `EncodedSequences`, none of them empty.
    """

    reads_host_batches = True
    adamw_learning_rate = 0.01

    def __init__(
        self, name: str, network: RecurrentNetwork, settings: RecurrentSettings, rng: CounterRNG
    ) -> None:
        sizes = "-".join(str(directions[0].unit_count) for directions in network.layers)
        self.name = f"{name} {sizes}"
        self.network = network
        self.backend = network.weights.backend
        self.parameters = network.parameters
        self.rng = rng
        self.regularization = Regularization(
            rng, settings.dropout, settings.input_dropout, getattr(settings, "word_dropout", 0)
        )
        self.normalizes_embeddings = getattr(settings, "normalize_embeddings", False)
        self.clipper = settings.clip_norm and GradientClipper(settings.clip_norm, self.backend)
        self.workspace = Workspace(self.backend)

    def get_learning_rate(self, settings: TrainingSettings) -> float:
        return resolve_learning_rate(settings, sgd=0.1, adamw=self.adamw_learning_rate)

    def replace_outputs_by_deltas(
        self, outputs: Float32Array, batch: Batch, scale: float
    ) -> ParameterGradients:
        """Write the loss's derivatives to `outputs`, and return any other parameters' gradients."""
        raise NotImplementedError

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        sequences = get_sequences(batch)
        self.current_pass = NetworkPass(
            self.network, sequences, self.workspace, self.regularization
        )
        outputs = self.current_pass.forward()
        scale *= len(sequences) / len(outputs)
        gradients = self.replace_outputs_by_deltas(outputs, batch, scale)
        gradients += self.current_pass.backward(outputs, scale)
        return iter(self.clipper.clip_gradients(gradients) if self.clipper else gradients)

    def after_step(self) -> None:
        selection = self.current_pass.selection
        if self.normalizes_embeddings and selection is not None:
            assert self.network.embeddings is not None
            self.backend.normalize_rows(self.network.embeddings, selection.indices)


class ClassificationObjective(RecurrentObjective):
    """The cross-entropy of each sequence's class, whose index is the batch's second item."""

    adamw_learning_rate = 0.005

    def replace_outputs_by_deltas(
        self, outputs: Float32Array, batch: Batch, scale: float
    ) -> ParameterGradients:
        self.backend.softmax_cross_entropy(
            outputs, self.backend.to_device(batch[1]), deltas=outputs
        )
        return []

    def compute_metrics(self, batch: Batch) -> dict[str, Float32Array]:
        errors, losses = np.zeros((2, len(batch[1])), np.float32)
        for indices, logits in self.network.iterate_outputs(get_sequences(batch)):
            errors[indices] = logits.argmax(axis=1) != batch[1][indices]
            losses[indices] = _compute_known_losses(logits, batch[1][indices])
        return {"loss": losses, "error": errors}


class TaggingObjective(RecurrentObjective):
    """The cross-entropy of each step's tag. Steps without a tag add nothing."""

    scheme: TagScheme  # of the model's tags, followed by any others of the validation data

    def replace_outputs_by_deltas(
        self, outputs: Float32Array, batch: Batch, scale: float
    ) -> ParameterGradients:
        classes = get_sequences(batch).read_classes(self.current_pass.steps)
        backend = self.backend
        backend.softmax_cross_entropy(
            outputs, backend.to_device(np.maximum(classes, 0)), deltas=outputs
        )
        outputs[backend.to_device(classes < 0)] = 0
        return []

    def compute_metrics(self, batch: Batch) -> dict[str, Float32Array]:
        """The metric "chunk_errors" counts the false negative and false positive chunks."""
        data = get_sequences(batch)
        errors, losses = np.zeros((2, len(data)), np.float32)
        for indices, logits in self.network.iterate_outputs(data):
            block = data[indices]
            classes = block.read_classes(block.sequences.list_steps())
            counts = self.scheme.count_chunks(classes, logits.argmax(axis=1), block.lengths)
            errors[indices] = counts.count_errors_by_sequence(len(indices))
            sequence_indices = np.arange(len(indices)).repeat(block.lengths)
            loss_sums = np.bincount(
                sequence_indices, _compute_known_losses(logits, classes), len(indices)
            )
            losses[indices] = loss_sums / np.maximum(block.lengths, 1)
        return {"chunk_errors": errors, "loss": losses}


def get_sequences(batch: Batch) -> EncodedSequences:
    return cast(Any, batch[0])


def _compute_known_losses(logits: Float32Array, classes: IndexArray) -> Float32Array:
    """Return each row's cross-entropy, or 0 if the model lacks its class. Overwrites `logits`."""
    is_known = (classes >= 0) & (classes < logits.shape[1])
    losses = np.empty(len(classes), np.float32)
    CPU.softmax_cross_entropy(logits, classes * is_known, deltas=logits, losses=losses)
    return losses * is_known
