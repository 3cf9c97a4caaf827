"""The conditional RBM of Salakhutdinov, Mnih and Hinton (2007), with one row per item.

An item's machine has a Gaussian visible unit for each user who rated it, and spin hidden units.
All items share the weights. With the standardized residuals ``v_u`` of the users ``u`` who rated
it ::

    E(v, h) = sum_u v_u**2 / 2 - s * sum_u v_u * W_u @ h - s * sum_u D_u @ h

``D`` lets the hidden units learn from who rated an item, apart from how. The factor ``s`` falls
with the square root of the item's number of ratings, which may differ a thousandfold. It applies
only upward, so that the predictions of all items have one scale.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from dbnpipe.backend import CPU, Epilogue, Float32Array, Gradient, IndexArray, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.units import Gaussian, Spin
from dbnpipe.settings import TrainingSettings
from dbnpipe.training.batches import Batch
from dbnpipe.training.objective import Objective
from dbnpipe.training.optimizer import resolve_learning_rate

INITIAL_STD = 0.05
COUNT_OFFSET = 10  # added to an item's number of ratings in `s`
HIDDEN_MEAN = Epilogue(Spin.activation)


class RatingsObjective(Objective):
    """CD-1 on batches of a CSR matrix of shape (item_count, user_count).

    Parameters
    ----------
    residuals : csr_array
        All training rows.
    hidden_count : int
    penalty : float
        The precision of the weights' normal prior.
    rng : CounterRNG

    Attributes
    ----------
    weights, mask_weights : ndarray of shape (user_count, hidden_count)
        ``W`` and ``D``.
    """

    backend = CPU

    def __init__(
        self, residuals: csr_array, hidden_count: int, penalty: float, rng: CounterRNG
    ) -> None:
        item_count, user_count = residuals.shape
        self.name = f"ratings RBM {user_count}-{hidden_count}"
        self.rng = rng
        self.penalty_per_row = penalty / item_count
        self.mean_count = residuals.nnz / item_count
        self.weights = rng.sample_normal((user_count, hidden_count), INITIAL_STD)
        self.mask_weights = np.zeros_like(self.weights)
        # The optimizer updates flat arrays, whose rows the kernels can then read in place.
        self.parameters = [self.weights.reshape(-1), self.mask_weights.reshape(-1)]

    def get_learning_rate(self, settings: TrainingSettings) -> float:
        return resolve_learning_rate(settings, sgd=0.1, adamw=0.01)

    def compute_hidden_means(self, rows: csr_array) -> Float32Array:
        """Return the hidden means of the items `rows`, of shape (row_count, hidden_count)."""
        hidden_biases = _replace_values(rows, np.ones_like(rows.data)) @ self.mask_weights
        return CPU.apply_elementwise(self._propagate_up(rows, hidden_biases), HIDDEN_MEAN)

    def _propagate_up(self, rows: csr_array, hidden_biases: Float32Array) -> Float32Array:
        scales = np.sqrt(self.mean_count / (np.diff(rows.indptr) + COUNT_OFFSET), dtype=np.float32)
        return (rows @ self.weights + hidden_biases) * scales[:, None]

    def _propagate_down(self, rows: csr_array, hidden: Float32Array) -> Float32Array:
        """Return the visible means at the entries that `rows` stores."""
        return CPU.compute_product_entries(
            hidden, self.weights, _list_row_indices(rows), rows.indices.astype(np.intp)
        )

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        rows: csr_array = batch[0]
        mask = _replace_values(rows, np.ones_like(rows.data))
        hidden_biases = mask @ self.mask_weights
        preactivations = self._propagate_up(rows, hidden_biases)
        hidden_means = CPU.apply_elementwise(preactivations, HIDDEN_MEAN)
        hidden = CPU.apply_elementwise(preactivations, Spin.response, self.rng.next_key())
        visible_means = self._propagate_down(rows, hidden)
        visible = CPU.apply_elementwise(visible_means, Gaussian.response, self.rng.next_key())
        samples = _replace_values(rows, visible)
        model_means = CPU.apply_elementwise(self._propagate_up(samples, hidden_biases), HIDDEN_MEAN)

        gradients = (
            samples.T @ model_means - rows.T @ hidden_means,
            mask.T @ (model_means - hidden_means),
        )
        decay = self.penalty_per_row * rows.shape[0]
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            yield parameter, (gradient.reshape(-1) + decay * parameter) * np.float32(scale)

    def compute_metrics(self, batch: Batch) -> dict[str, Float32Array]:
        rows: csr_array = batch[0]
        errors = np.square(self._propagate_down(rows, self.compute_hidden_means(rows)) - rows.data)
        sums = np.bincount(_list_row_indices(rows), errors, rows.shape[0])
        return {"reconstruction_error": (sums / self.mean_count).astype(np.float32)}


def _replace_values(rows: csr_array, values: Float32Array) -> csr_array:
    return csr_array((values, rows.indices, rows.indptr), rows.shape)


def _list_row_indices(rows: csr_array) -> IndexArray:
    return np.arange(rows.shape[0]).repeat(np.diff(rows.indptr))
