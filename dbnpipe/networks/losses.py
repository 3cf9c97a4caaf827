"""Loss functions of a network's logits, the pre-activations of its output layer."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import CPU, Backend, Epilogue, Float32Array, IndexArray

# Class indices or real values: each loss narrows the dtype.
type Targets = NDArray[Any]


class Loss(Protocol):
    """A per-row loss, which includes the activation of the output layer."""

    @property
    def has_bounded_gradient(self) -> bool:
        """Whether the derivative is bounded, which allows SGD a larger learning rate."""

    def compute_deltas(self, logits: Float32Array, targets: Targets, /) -> None:
        """Overwrite `logits` with the derivative of the summed loss with respect to them.

        Parameters
        ----------
        logits : ndarray of shape (row_count, output_count)
            Updated.
        targets : ndarray of shape (row_count,) or (row_count, output_count)
        """

    def compute_metrics(self, logits: Float32Array, targets: Targets, /) -> dict[str, Float32Array]:
        """Return metrics of shape (row_count,) by name, the loss last. May overwrite `logits`."""


class ReconstructionLoss:
    """The squared error or binary cross-entropy of ``activation(logits)``, summed over outputs.

    Parameters
    ----------
    activation : {"identity", "sigmoid", "tanh", "relu"}
    squared : bool
        True for the squared error; False for the cross-entropy, which needs "sigmoid".
    backend : Backend
    """

    def __init__(self, activation: str, squared: bool, *, backend: Backend = CPU) -> None:
        self.epilogue = Epilogue(activation)
        self.squared = squared
        self.backend = backend
        self.has_bounded_gradient = activation == "sigmoid"

    def compute_deltas(self, logits: Float32Array, targets: Float32Array) -> None:
        self.backend.compute_reconstruction_loss(
            logits, targets, self.epilogue, squared=self.squared, deltas=logits
        )

    def compute_metrics(
        self, logits: Float32Array, targets: Float32Array
    ) -> dict[str, Float32Array]:
        return {
            "reconstruction_error": self._compute_losses(logits, targets, squared=True),
            "loss": self._compute_losses(logits, targets, squared=self.squared),
        }

    def _compute_losses(
        self, logits: Float32Array, targets: Float32Array, *, squared: bool
    ) -> Float32Array:
        xp = self.backend.xp
        unused_deltas = xp.empty_like(logits)
        losses = xp.empty(len(logits), np.float32)
        self.backend.compute_reconstruction_loss(
            logits, targets, self.epilogue, squared=squared, deltas=unused_deltas, losses=losses
        )
        return losses


class SquaredError(ReconstructionLoss):
    """The squared error of linear outputs, for regression."""

    def __init__(self, *, backend: Backend = CPU) -> None:
        super().__init__("identity", squared=True, backend=backend)

    def compute_metrics(
        self, logits: Float32Array, targets: Float32Array
    ) -> dict[str, Float32Array]:
        return {"squared_error": self._compute_losses(logits, targets, squared=True)}


class SoftmaxCrossEntropy:
    """The loss ``-log softmax(logits)[label]``. Targets are class indices."""

    has_bounded_gradient = True

    def __init__(self, *, backend: Backend = CPU) -> None:
        self.backend = backend

    def compute_deltas(self, logits: Float32Array, targets: Targets) -> None:
        self.backend.softmax_cross_entropy(logits, targets, deltas=logits)

    def compute_metrics(self, logits: Float32Array, targets: IndexArray) -> dict[str, Float32Array]:
        is_misclassified = logits.argmax(axis=1) != targets
        losses = self.backend.xp.empty(len(logits), np.float32)
        self.backend.softmax_cross_entropy(logits, targets, deltas=logits, losses=losses)
        return {"error": self.backend.xp.astype(is_misclassified, np.float32), "loss": losses}


class SoftTargetCrossEntropy(SoftmaxCrossEntropy):
    """The loss ``-sum(targets * log softmax(logits))``, for semi-supervised training.

    `compute_deltas` takes class probabilities of shape (row_count, class_count).
    `compute_metrics` takes class indices, and ignores the rows labeled -1.
    """

    def compute_deltas(self, logits: Float32Array, targets: Targets) -> None:
        self.backend.softmax_cross_entropy(logits, None, deltas=logits)
        logits -= targets

    def compute_metrics(self, logits: Float32Array, targets: IndexArray) -> dict[str, Float32Array]:
        is_labeled = targets >= 0
        metrics = super().compute_metrics(logits, targets * is_labeled)
        # With these weights, the mean over all rows is the mean over the labeled rows.
        xp = self.backend.xp
        row_weights = xp.astype(is_labeled, float)
        row_weights /= float(row_weights.mean()) or 1
        return {name: xp.astype(item * row_weights, np.float32) for name, item in metrics.items()}
