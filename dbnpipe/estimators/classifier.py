"""The MLP classifier with pretrained hidden layers."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from dbnpipe.backend import CPU, Float32Array, Float64Array, IndexArray
from dbnpipe.base import MatrixLike, create_constructor
from dbnpipe.errors import InputError
from dbnpipe.estimators.calibration import choose_threshold, fit_logit_scale, get_class_weights
from dbnpipe.estimators.embedding_ensemble import HeldOutOutputs
from dbnpipe.estimators.model import OPTIONAL_MODEL_FIELDS
from dbnpipe.estimators.network_utils import OutputSpec
from dbnpipe.estimators.network_weights import LayerArrays
from dbnpipe.estimators.semi_supervised import LabeledData
from dbnpipe.estimators.supervised import SUPERVISED_FIELDS, SupervisedBase
from dbnpipe.estimators.warm_starts import check_classes
from dbnpipe.networks.losses import SoftmaxCrossEntropy
from dbnpipe.preprocessing.labels import encode_labels
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import ClassifierSettings


@serializable(
    "DBNClassifier",
    [*SUPERVISED_FIELDS, "classes_", "class_weight_", "history_"],
    OPTIONAL_MODEL_FIELDS,
)
class DBNClassifier(ClassifierMixin, SupervisedBase):
    """MLP classifier with unsupervised pretraining (Hinton and Salakhutdinov, 2006).

    The hidden layers start from a stack of RBMs, from another unsupervised model, or from random
    weights. A softmax output layer is added, and all layers are trained on the cross-entropy.

    For a data frame, the default is a calibrated ensemble of networks that embed each column.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    coefs_, intercepts_ : list of ndarray
        The weights and biases of each layer, as in scikit-learn's `MLPClassifier`.
    networks_ : list of Network
        One network, or the members of an ensemble, whose outputs are averaged.
    embedding_encoder_ : EmbeddingEncoder or None
        Computes the inputs of embedding networks.
    class_weight_ : ndarray of shape (n_classes,) or None
        The factors of the probabilities in `predict`, from `class_weight` or `threshold`.
    extractor_ : FrozenExtractor or None
        Computes the network's inputs, with ``frozen=True`` or a pretrained DBM.
    history_ : list of dict
        The metrics of each epoch of fine-tuning.
    chosen_ : dict
        The values chosen for settings that are "auto".
    n_features_in_ : int
        The number of input columns.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from dbnpipe import DBNClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> model = DBNClassifier((64,), n_iter=10, pretrain={"n_iter": 2}, random_state=0).fit(X, y)
    >>> model.predict(X[:3])
    array([0, 1, 2])
    >>> model.predict_proba(X[:3]).shape
    (3, 10)
    """

    settings_type = ClassifierSettings
    __init__ = create_constructor(ClassifierSettings)

    classes_: NDArray[Any]
    class_weight_: Float64Array | None

    def predict_proba(self, X: MatrixLike) -> Float32Array:
        """Compute class probabilities.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw rows. NaN marks a missing value.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            In the order of `classes_`.
        """
        outputs = self._compute_outputs(X)
        CPU.softmax_cross_entropy(outputs, None, deltas=outputs)  # without labels, the softmax
        return outputs

    def predict(self, X: MatrixLike) -> NDArray[Any]:
        """Predict the most probable class of each row, subject to `class_weight` or `threshold`.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw rows. NaN marks a missing value.

        Returns
        -------
        labels : ndarray of shape (n_samples,)
        """
        if self.__dict__.get("class_weight_") is not None:
            return self.select_classes(self.predict_proba(X))
        class_indices = self._compute_outputs(X).argmax(axis=1)
        return self.classes_[class_indices]

    def select_classes(self, probabilities: Float32Array) -> NDArray[Any]:
        """Convert the result of `predict_proba` to that of `predict`."""
        scores = probabilities if self.class_weight_ is None else probabilities * self.class_weight_
        return self.classes_[scores.argmax(axis=1)]

    def _convert_output_layer(self, layer: LayerArrays) -> LayerArrays:
        if len(self.classes_) > 2:
            return layer._replace(activation="softmax")
        return LayerArrays(np.diff(layer.weights), np.diff(layer.bias), "sigmoid")

    def _fit_decision_rule(
        self,
        settings: ClassifierSettings,
        data: LabeledData,
        compute_held_out_outputs: Callable[[], HeldOutOutputs | None],
    ) -> None:
        needs_outputs = self.embedding_encoder_ or isinstance(settings.threshold, str)
        held_out = compute_held_out_outputs() if needs_outputs else None
        if self.embedding_encoder_ and held_out:
            scale = fit_logit_scale(*held_out)
            held_out.outputs[:] *= scale
            for network in self.networks_:
                network.layers[-1].scale_outputs(scale)

        if not (settings.class_weight or settings.threshold):
            return
        is_labeled = data.targets >= 0
        counts = np.bincount(data.targets[is_labeled], data.weights[is_labeled], len(self.classes_))
        if settings.class_weight:
            self.class_weight_ = get_class_weights(settings.class_weight, self.classes_, counts)
            return
        positive_index = int(counts[1] <= counts[0])
        threshold = settings.threshold
        if isinstance(threshold, str):
            threshold = self.chosen_["threshold"] = choose_threshold(
                held_out, positive_index, threshold
            )
        assert threshold is not None
        self.class_weight_ = np.where(np.arange(2) == positive_index, 1 - threshold, threshold)

    def _fit_targets(self, y: NDArray[Any], earlier_model: Self | None) -> OutputSpec:
        if y.dtype.kind not in "biu":
            check_classification_targets(y)
        classes = np.unique(y)
        if earlier_model is not None:
            classes = check_classes(classes, earlier_model.classes_)
        if len(classes) < 2:
            raise InputError(f"y has one class, {classes[0]}, but at least two are required")
        if self.threshold and len(classes) > 2:
            raise InputError(
                f"threshold needs two classes, but y has {len(classes)}; use class_weight"
            )
        if isinstance(self.class_weight, dict):  # fails before training, and not after it
            get_class_weights(self.class_weight, classes, np.ones(len(classes)))
        self.classes_ = classes
        self.class_weight_ = None  # until `_fit_decision_rule`
        return OutputSpec("classifier", len(classes), SoftmaxCrossEntropy)

    def _encode_targets(self, y: NDArray[Any]) -> tuple[IndexArray, IndexArray]:
        # Validation rows may have a class that is absent from the training rows.
        class_indices = encode_labels(y, self.classes_, len(y), ignore_unknown=True)
        row_indices = np.flatnonzero(class_indices >= 0)
        return row_indices, class_indices[row_indices]
