"""The MLP regressor with pretrained hidden layers."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import RegressorMixin

from dbnpipe.backend import Float32Array, Float64Array, IndexArray
from dbnpipe.base import MatrixLike, create_constructor
from dbnpipe.errors import InputError, logger
from dbnpipe.estimators.model import OPTIONAL_MODEL_FIELDS
from dbnpipe.estimators.network_utils import OutputSpec
from dbnpipe.estimators.network_weights import LayerArrays
from dbnpipe.estimators.semi_supervised import LabeledData
from dbnpipe.estimators.supervised import SUPERVISED_FIELDS, Session, SupervisedBase
from dbnpipe.networks.losses import SquaredError
from dbnpipe.preprocessing.conversion import to_finite_float32
from dbnpipe.preprocessing.preprocessor import PreprocessedData
from dbnpipe.preprocessing.tails import TailCompression
from dbnpipe.preprocessing.targets import find_outliers, find_target_limits
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import ClassifierSettings
from dbnpipe.utils.blockwise import Rows

MAX_SCALE_GROWTH = 10  # beyond which a warm start standardizes the target anew


@serializable(
    "DBNRegressor",
    [
        *SUPERVISED_FIELDS,
        "target_mean_",
        "target_scale_",
        "target_tails_",
        "target_limits_",
        "history_",
    ],
    OPTIONAL_MODEL_FIELDS,
)
class DBNRegressor(RegressorMixin, SupervisedBase):
    """MLP regressor with unsupervised pretraining (Hinton and Salakhutdinov, 2006).

    The hidden layers are initialized as in `DBNClassifier`. One linear output is added, and all
    layers are trained on the squared error of the standardized target.

    Attributes
    ----------
    coefs_, intercepts_ : list of ndarray
        The weights and biases of each layer, as in scikit-learn's `MLPRegressor`.
    networks_ : list of Network
        One network, or the members of an ensemble, whose outputs are averaged.
    embedding_encoder_ : EmbeddingEncoder or None
        Computes the inputs of embedding networks.
    extractor_ : FrozenExtractor or None
        Computes the network's inputs, with ``frozen=True`` or a pretrained DBM.
    target_mean_, target_scale_ : float
        The mean and the standard deviation with which the target is standardized.
    target_tails_ : TailCompression or None
        None after `fit`. A loaded model may have one, and `predict` then inverts it.
    target_limits_ : ndarray of shape (2,) or None
        A target outside this interval is an outlier, and its row is not fine-tuned on.
    history_ : list of dict
        The metrics of each epoch of fine-tuning.
    chosen_ : dict
        The values chosen for settings that are "auto".
    n_features_in_ : int
        The number of input columns.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from dbnpipe import DBNRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = DBNRegressor((16,), n_iter=10, random_state=0).fit(X, y)
    >>> model.predict(X).shape
    (442,)
    """

    settings_type = ClassifierSettings
    __init__ = create_constructor(ClassifierSettings)

    target_mean_: float
    target_scale_: float
    target_tails_: TailCompression | None
    target_limits_: Float64Array | None

    def predict(self, X: MatrixLike) -> Float64Array:
        """Predict the conditional mean of the target for each row.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw rows. NaN marks a missing value.

        Returns
        -------
        predictions : ndarray of shape (n_samples,)
            In the units of `y`.
        """
        values = self._compute_outputs(X).astype(float) * self.target_scale_ + self.target_mean_
        return (self.target_tails_.expand_values(values) if self.target_tails_ else values)[:, 0]

    def _convert_output_layer(self, layer: LayerArrays) -> LayerArrays:
        scale = self.target_scale_
        return layer._replace(
            weights=scale * layer.weights, bias=scale * layer.bias + self.target_mean_
        )

    def _resolve_auto(self, settings: ClassifierSettings, data: PreprocessedData) -> None:
        super()._resolve_auto(settings, data)
        # Dropout biases a predicted value, whereas it rarely changes a predicted class.
        if "dropout" in self.chosen_:
            settings.dropout = 0.0
            self.chosen_["dropout"] = settings.dropout

    def _fit_targets(self, y: NDArray[Any], earlier_model: Self | None) -> OutputSpec:
        for name in ("class_weight", "threshold"):
            if getattr(self, name):
                raise InputError(f"{name} needs classes, but the label is a number")
        self.target_tails_ = None
        self.target_mean_ = self.target_scale_ = 0.0  # `_fit_target_range` replaces a scale of 0
        if earlier_model and not earlier_model.target_tails_:
            self.target_mean_ = earlier_model.target_mean_
            self.target_scale_ = earlier_model.target_scale_
        return OutputSpec("regressor", 1, SquaredError)

    def _create_training_data(
        self,
        session: Session,
        X: MatrixLike,
        y: NDArray[Any],
        X_unlabeled: MatrixLike,
        output_spec: OutputSpec,
    ) -> LabeledData:
        if len(y) <= session.data.rows.shape[0]:  # the base class rejects any mismatch
            self._fit_target_range(y.astype(float), session.data.rows)
        return super()._create_training_data(session, X, y, X_unlabeled, output_spec)

    def _fit_target_range(self, values: Float64Array, inputs: Rows) -> None:
        """Set `target_limits_`, and standardize unless an earlier model's scale still applies."""
        is_robust = self.preprocessor_.is_robust
        self.target_limits_ = find_target_limits(values, inputs) if is_robust else None
        is_outlier = find_outliers(values, self.target_limits_)
        if is_outlier.any():
            logger.warning(
                "Labels that are sentinels, or extreme and not predictable from the inputs, such "
                "as %g, are treated as missing: %d.",
                values[is_outlier][0],
                np.count_nonzero(is_outlier),
            )
        values = values[~is_outlier]
        if values.std() >= MAX_SCALE_GROWTH * self.target_scale_:
            self.target_mean_ = float(values.mean())
            self.target_scale_ = float(values.std()) or 1.0

    def _encode_targets(self, y: NDArray[Any]) -> tuple[IndexArray, Float32Array]:
        values = y.astype(float)
        indices = np.flatnonzero(~find_outliers(values, self.target_limits_))
        targets = (values[indices, None] - self.target_mean_) / self.target_scale_
        return indices, to_finite_float32(targets)
