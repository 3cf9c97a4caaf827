"""Contrastive learning with the InfoNCE loss (van den Oord et al., 2018).

For the L2-normalized embedding ``z`` of a view, candidates ``c_j`` of which ``c_p`` is the
positive, and the temperature ``T``::

    loss = -log(exp(z . c_p / T) / sum_j exp(z . c_j / T))

The embeddings of a batch have the shape (2 * row_count, embedding_size): the first view of every
row, then the second view of every row.
"""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np

from dbnpipe.backend import (
    CPU,
    Backend,
    Float32Array,
    Gradient,
    GradientFactors,
    IndexArray,
    PackedMatrix,
    Parameter,
)
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.layers.network import Network
from dbnpipe.networks.augmentation import Augmentation
from dbnpipe.networks.backpropagation import Backpropagation
from dbnpipe.networks.losses import SoftmaxCrossEntropy
from dbnpipe.settings import TrainingSettings
from dbnpipe.training.batches import Batch
from dbnpipe.training.optimizer import resolve_learning_rate

MASKED_LOGIT = -1e30  # gives a candidate the probability 0


def l2_normalize(rows: Float32Array, backend: Backend = CPU) -> tuple[Float32Array, Float32Array]:
    """Return `rows` scaled to unit L2 norm, and their norms, of shape (row_count, 1)."""
    xp = backend.xp
    norms = xp.sqrt(xp.einsum("ij,ij->i", rows, rows) + np.float32(1e-12))[:, None]
    return rows / norms, norms


class Similarities(NamedTuple):
    """The cosine similarities of views to candidates, divided by the temperature."""

    logits: Float32Array  # (view_count, candidate_count)
    scaled_candidates: PackedMatrix  # candidates.T / temperature, reused by the backward pass


@dataclass(eq=False)
class InBatchInfoNCE:
    """InfoNCE over the other views in the batch, as in SimCLR (Chen et al., 2020).

    The positive of a view is the other view of the same row.
    """

    temperature: float
    _: KW_ONLY
    backend: Backend = CPU

    has_bounded_gradient = True

    def compute_deltas(self, embeddings: Float32Array, row_indices: IndexArray, /) -> None:
        """Overwrite `embeddings` with the gradient of the loss, summed over views.

        Parameters
        ----------
        embeddings : ndarray of shape (2 * row_count, embedding_size)
            Updated. Not yet normalized.
        row_indices : ndarray of shape (row_count,)
            The index of each row in the training set.
        """
        views, norms = l2_normalize(embeddings, self.backend)
        gradients = self._compute_view_gradients(views, row_indices)
        # The backward pass of the normalization removes the radial component.
        radial_components = self.backend.xp.einsum("ij,ij->i", gradients, views)[:, None]
        embeddings[:] = (gradients - views * radial_components) / norms

    def compute_metrics(self, embeddings: Float32Array, _: object, /) -> dict[str, Float32Array]:
        """Return each row's in-batch loss, averaged over its two views, minus the chance level."""
        views, _norms = l2_normalize(embeddings, self.backend)
        logits = self._compute_in_batch_similarities(views).logits
        positive_indices = self._get_positive_indices(len(views))
        cross_entropy = SoftmaxCrossEntropy(backend=self.backend)
        losses = cross_entropy.compute_metrics(logits, positive_indices)["loss"]
        # Without this offset, the metric would grow with the batch size.
        chance_loss = np.float32(np.log(len(views) - 1))
        return {"contrastive_loss": losses.reshape(2, -1).mean(axis=0) - chance_loss}

    def _compute_view_gradients(self, views: Float32Array, row_indices: IndexArray) -> Float32Array:
        """Return the gradient of the summed loss with respect to the normalized `views`."""
        backend = self.backend
        logits, scaled_candidates = self._compute_in_batch_similarities(views)
        deltas = logits  # overwritten in place
        backend.softmax_cross_entropy(logits, self._get_positive_indices(len(views)), deltas=deltas)

        # Each view is both a candidate and a query, so its gradient has two terms.
        candidate_gradients = backend.create_matrix(*views.shape)
        backend.accumulate_gradient(
            candidate_gradients, [GradientFactors(deltas, views, 1 / self.temperature)]
        )
        gradients = backend.xp.empty_like(views)
        scaled_candidates.matmul_transposed(
            deltas, bias=backend.xp.asarray(candidate_gradients.to_numpy()), mean=gradients
        )
        return gradients

    def _compute_similarities(self, views: Float32Array, candidates: Float32Array) -> Similarities:
        scaled_candidates = self.backend.pack_matrix(candidates / self.temperature).get_transposed()
        logits = self.backend.allocate_aligned(len(views), len(candidates))
        scaled_candidates.matmul(views, mean=logits)
        return Similarities(logits, scaled_candidates)

    def _compute_in_batch_similarities(self, views: Float32Array) -> Similarities:
        similarities = self._compute_similarities(views, views)
        self.backend.xp.fill_diagonal(similarities.logits, MASKED_LOGIT)
        return similarities

    def _get_positive_indices(self, view_count: int) -> IndexArray:
        """Return, for each view, the index of the other view of the same row."""
        return (self.backend.xp.arange(view_count) + view_count // 2) % view_count


@dataclass(eq=False)
class MemoryBankInfoNCE(InBatchInfoNCE):
    """InfoNCE over a memory bank, as in PIRL (Misra and van der Maaten, 2020).

    The positive of both views is their row's bank entry. Metrics still use in-batch candidates,
    because validation rows have no entry.

    Parameters
    ----------
    temperature : float
    bank : ndarray of shape (training_row_count, embedding_size)
        A normalized moving average of each row's embeddings. Updated by `compute_deltas`.
    negative_count : int
        The number of entries drawn at each step, in addition to those of the batch.
    rng : CounterRNG
    backend : Backend
    """

    bank: Float32Array
    negative_count: int
    rng: CounterRNG

    def _compute_view_gradients(self, views: Float32Array, row_indices: IndexArray) -> Float32Array:
        xp = self.backend.xp
        drawn_indices = xp.asarray(self.rng.sample_indices(len(self.bank), self.negative_count))
        negative_indices = xp.setdiff1d(drawn_indices, row_indices, assume_unique=True)
        # With sample weights, a batch can contain a row more than once.
        unique_indices, positive_indices = xp.unique(row_indices, return_inverse=True)
        candidates = self.bank[xp.concatenate([unique_indices, negative_indices])]

        logits, scaled_candidates = self._compute_similarities(views, candidates)
        deltas = logits  # overwritten in place
        self.backend.softmax_cross_entropy(logits, xp.tile(positive_indices, 2), deltas=deltas)
        gradients = xp.empty_like(views)
        scaled_candidates.matmul_transposed(deltas, mean=gradients)

        mean_views = views.reshape(2, len(row_indices), -1).mean(axis=0)
        self.bank[row_indices], _ = l2_normalize(self.bank[row_indices] + mean_views, self.backend)
        return gradients


class ContrastiveObjective(Backpropagation):
    """Minimize InfoNCE between two random views of each row, over batches ``[x, row_indices]``.

    Parameters
    ----------
    network : Network
        The encoder followed by the projection head. Trained in place.
    loss : InBatchInfoNCE or MemoryBankInfoNCE
    augmentation : Augmentation
    rng : CounterRNG
    """

    def __init__(
        self, network: Network, loss: InBatchInfoNCE, augmentation: Augmentation, rng: CounterRNG
    ) -> None:
        super().__init__("contrastive", network, loss, dropout_rates=(), rng=rng)
        self.augmentation = augmentation
        if isinstance(loss, MemoryBankInfoNCE):
            self.persistent_arrays = [loss.bank]
            self.is_recordable = False  # the number of candidates varies

    def get_learning_rate(self, settings: TrainingSettings) -> float:
        return resolve_learning_rate(settings, sgd=0.1, adamw=0.002)

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        x, row_indices = batch
        views = self._sample_views(x, self.rng)
        return super().compute_gradients([views, row_indices], scale / 2)  # the mean of two views

    def compute_metrics(self, batch: Batch) -> dict[str, Float32Array]:
        views = self._sample_views(batch[0], CounterRNG(0))  # the same views in every epoch
        return super().compute_metrics([views, batch[0]])

    def _sample_views(self, x: Float32Array, rng: CounterRNG) -> Float32Array:
        return self.augmentation(self.backend.xp.vstack([x, x]), rng)
