"""The losses of pixels, and their derivatives with respect to the logits."""

from typing import Any

import numpy as np

from dbnpipe.backend import CPU, Backend, Float32Array, IndexArray
from dbnpipe.preprocessing.raster_encoder import IGNORED_CLASS

DICE_SMOOTHING = 1  # in pixels; it defines the score of a class that a batch lacks


def replace_logits_by_deltas(
    logits: Float32Array, classes: IndexArray, backend: Backend = CPU
) -> tuple[Any, int]:
    """Overwrite `logits` with the derivatives of the summed cross-entropy.

    Parameters
    ----------
    logits : ndarray of shape (pixel_count, class_count)
    classes : ndarray of shape (pixel_count,)
        On the host.
    backend : Backend

    Returns
    -------
    loss_sum : scalar of `backend`
    labeled_count : int
        The number of pixels that are not ignored.
    """
    losses = backend.xp.empty(len(classes), np.float32)
    labels = backend.to_device(np.maximum(classes, 0))
    backend.softmax_cross_entropy(logits, labels, deltas=logits, losses=losses)
    ignored_indices = backend.to_device(np.flatnonzero(classes == IGNORED_CLASS))
    logits[ignored_indices] = 0
    losses[ignored_indices] = 0
    return losses.sum(), len(classes) - len(ignored_indices)


def add_dice_deltas(
    deltas: Float32Array, classes: IndexArray, factor: float, backend: Backend
) -> Any:
    """Add `factor` times the derivatives of the soft Dice loss to `deltas`, and return that loss.

    It is 1 minus the mean over the classes of ``2 * sum(p * y) / sum(p + y)``, for probabilities
    ``p`` and one-hot targets ``y`` (Milletari and others, 2016).

    Parameters
    ----------
    deltas : ndarray of shape (pixel_count, class_count)
        From `replace_logits_by_deltas`, and so equal to ``p - y``.
    classes : ndarray of shape (pixel_count,)
        On the host.
    factor : float
    backend : Backend
    """
    xp = backend.xp
    class_count = deltas.shape[1]
    # One row per class, as NumPy is slow on short rows. An ignored pixel is zero in both arrays.
    targets = xp.astype(backend.to_device(classes) == xp.arange(class_count)[:, None], np.float32)
    probabilities = xp.add(targets, deltas.T, out=xp.empty_like(targets))
    sizes = probabilities.sum(axis=1) + targets.sum(axis=1) + DICE_SMOOTHING
    scores = (2 * xp.einsum("cn,cn->c", probabilities, targets) + DICE_SMOOTHING) / sizes

    derivatives = (scores[:, None] - 2 * targets) * (factor / class_count / sizes[:, None])
    derivatives -= xp.einsum("cn,cn->n", probabilities, derivatives)
    derivatives *= probabilities
    for index in range(class_count):
        deltas[:, index] += derivatives[index]
    return 1 - scores.mean()
