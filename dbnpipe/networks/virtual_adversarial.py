"""Virtual adversarial training (Miyato et al., 2018), for semi-supervised classification."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from dbnpipe.backend import Backend, BoolArray, Float32Array, Gradient, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.layers.forward_backward import ForwardBackward
from dbnpipe.layers.network import Network
from dbnpipe.networks.backpropagation import Backpropagation
from dbnpipe.networks.losses import SoftTargetCrossEntropy
from dbnpipe.training.batches import Batch

# The norm of the initial random perturbation, as a fraction of the radius. The divergence has no
# gradient at the unperturbed input.
PROBE_RADIUS_FRACTION = 0.25
MEAN_UPDATE_RATE = 0.05  # of the exponential moving average of the predictions
MIN_MEAN_PROBABILITY = 1e-6


class PseudoLabeler:
    """Converts the predictions for unlabeled rows to their targets (Berthelot et al., 2020).

    Each class is reweighted until it is predicted about as often as it occurs among the labels, or
    one class could absorb another. The result is squared and normalized, or a network could fit
    the few labeled rows and predict uniform probabilities everywhere else.

    Parameters
    ----------
    class_frequencies : ndarray of shape (class_count,)
    backend : Backend

    Attributes
    ----------
    mean_probabilities : ndarray of shape (class_count,)
        The moving average of the predictions for unlabeled rows.
    """

    def __init__(self, class_frequencies: Float32Array, backend: Backend) -> None:
        self.backend = backend
        self.class_frequencies = backend.to_device(class_frequencies)
        self.mean_probabilities = backend.to_device(class_frequencies.copy())

    def compute_targets(self, probabilities: Float32Array, is_unlabeled: BoolArray) -> Float32Array:
        """Update the average, and return targets of the shape (row_count, class_count).

        `is_unlabeled` has the shape (row_count, 1).
        """
        xp = self.backend.xp
        deviations = xp.where(is_unlabeled, probabilities - self.mean_probabilities, 0)
        self.mean_probabilities += MEAN_UPDATE_RATE * deviations.mean(axis=0)
        class_weights = self.class_frequencies / (self.mean_probabilities + MIN_MEAN_PROBABILITY)
        targets = xp.square(probabilities * class_weights + MIN_MEAN_PROBABILITY)
        return targets / targets.sum(axis=1, keepdims=True)


class VirtualAdversarialObjective(Backpropagation):
    """Minimize ``cross_entropy(label, p(x)) + KL(p(x) || p(x + r))`` over ``[x, labels]``.

    ``p(x)`` is held constant in the second term. The perturbation ``r`` has the norm `radius`, and
    approximately maximizes that term, by one step of power iteration. A row labeled -1 is
    unlabeled, and uses ``p(x)`` in place of its label.

    Parameters
    ----------
    network, dropout_rates, rng, max_norm, noise_std
        As in `Backpropagation`.
    radius : float
        The L2 norm of the perturbation.
    pseudo_labeler : PseudoLabeler, optional
        If given, each row's label or pseudo-label is the target of both terms.
    """

    def __init__(
        self,
        network: Network[Any],
        dropout_rates: Sequence[float],
        rng: CounterRNG,
        max_norm: float | None,
        radius: float,
        pseudo_labeler: PseudoLabeler | None = None,
        *,
        noise_std: float = 0.0,
    ) -> None:
        loss = SoftTargetCrossEntropy(backend=network.backend)
        super().__init__(
            "classifier", network, loss, dropout_rates, rng, max_norm, noise_std=noise_std
        )
        self.radius = radius
        self.pseudo_labeler = pseudo_labeler
        if pseudo_labeler:
            self.persistent_arrays = [pseudo_labeler.mean_probabilities]
        self.has_noise = noise_std > 0 or any(dropout_rates)
        # The perturbed rows are a batch of their own, so that batch normalization uses their own
        # statistics (Xie et al., 2020). Both functions take a row count.
        self.get_adversarial_pass = cache(
            partial(ForwardBackward, network, dropout_rates=dropout_rates, noise_std=noise_std)
        )
        self.get_noiseless_pass = cache(partial(ForwardBackward, network))

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        x, labels = batch
        xp = self.backend.xp
        clean_pass = self.get_forward_backward(len(x))
        logits = clean_pass.forward(x, self.rng)
        probabilities = self.backend.allocate_aligned(*logits.shape)
        noiseless_logits = self.get_noiseless_pass(len(x)).forward(x) if self.has_noise else logits
        self.backend.softmax_cross_entropy(noiseless_logits, None, deltas=probabilities)

        one_hot_labels = labels[:, None] == xp.arange(probabilities.shape[1])
        is_unlabeled = labels[:, None] < 0
        targets = xp.where(is_unlabeled, probabilities, one_hot_labels)
        adversarial_targets = probabilities
        if self.pseudo_labeler:
            pseudo_labels = self.pseudo_labeler.compute_targets(probabilities, is_unlabeled)
            targets = adversarial_targets = xp.where(is_unlabeled, pseudo_labels, targets)
        self.loss.compute_deltas(logits, targets)

        adversarial_x = self._perturb_rows(x, probabilities)
        adversarial_pass = self.get_adversarial_pass(len(x))
        logits = adversarial_pass.forward(adversarial_x, self.rng, is_perturbed=True)
        self.loss.compute_deltas(logits, adversarial_targets)

        return map(
            self._add_gradients,
            clean_pass.compute_parameter_gradients(scale),
            adversarial_pass.compute_parameter_gradients(scale),
            strict=True,
        )

    def _add_gradients(
        self, first: tuple[Parameter, Any], second: tuple[Parameter, Any]
    ) -> tuple[Parameter, Gradient]:
        """Return a parameter with the sum of its gradients from two passes."""
        parameter, gradient = first
        if isinstance(gradient, list):
            return parameter, gradient + second[1]
        self.backend.axpy(1, second[1], gradient)
        return first

    def _perturb_rows(self, x: Float32Array, probabilities: Float32Array) -> Float32Array:
        """Return ``x + r``, given ``p(x)``."""
        noise = self.rng.sample_normal(x.shape, 1, self.backend)
        probe_x = x + self._rescale_rows(noise, PROBE_RADIUS_FRACTION * self.radius)
        probe_pass = self.get_noiseless_pass(len(x))
        self.loss.compute_deltas(probe_pass.forward(probe_x, is_perturbed=True), probabilities)
        return x + self._rescale_rows(probe_pass.compute_input_gradient(), self.radius)

    def _rescale_rows(self, rows: Float32Array, norm: float) -> Float32Array:
        """Scale each row to the L2 norm `norm` in place, and return `rows`. Zero rows stay zero."""
        xp = self.backend.xp
        # Divide by the largest magnitude first, or the squares of tiny values would underflow.
        rows /= xp.maximum(xp.max(xp.abs(rows), axis=1, keepdims=True), 1e-30)
        norms = xp.sqrt(xp.einsum("ij,ij->i", rows, rows))
        rows *= norm / xp.maximum(norms, 1)[:, None]
        return rows
