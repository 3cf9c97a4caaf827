"""PCA, PCA whitening and ZCA whitening."""

import math
from typing import Self

import numpy as np
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from dbnpipe.backend import Float32Array
from dbnpipe.base import Estimator, LabelsLike, MatrixLike, Transformer, create_constructor
from dbnpipe.errors import InputError
from dbnpipe.layers.network import Layer, Network
from dbnpipe.preprocessing.pca import choose_shift, compute_principal_axes, subtract_shift
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import WhitenerSettings
from dbnpipe.utils.blockwise import Rows, map_blocks
from dbnpipe.utils.thread_limits import limit_blas_threads

# The criteria of `count_signal_components`.
MIN_AUTO_ROW_COUNT = 50
AUTO_COLUMN_COUNTS = range(50, 2001)
AUTO_SAMPLE_SIZE = 2000
MIN_SIGNAL_TO_MEDIAN_RATIO = 10
MAX_ROUNDING_VARIANCE_RATIO = 1e-6  # float32 rounding alone can explain this much
MAX_SIGNAL_COMPONENT_FRACTION = 0.25
MIN_SIGNAL_VARIANCE_RATIO = 0.999


@serializable(
    "Whitener",
    [
        "n_features_in_",
        "n_components_",
        "shift_",
        "mean_",
        "components_",
        "explained_variance_",
        "explained_variance_ratio_",
        "forward_network_",
        "inverse_network_",
    ],
    ["feature_names_in_"],
)
class Whitener(Transformer, Estimator[WhitenerSettings]):
    """Principal component analysis, with optional PCA or ZCA whitening.

    Rows are projected onto their principal axes, and each component is scaled to unit variance.
    Whitening maps a direction without training variance to zero.

    Attributes
    ----------
    n_components_ : int
        The number of components that are kept.
    mean_ : ndarray of shape (n_features,)
        The mean of the training rows.
    components_ : ndarray of shape (n_components_, n_features)
        The principal axes, in order of decreasing variance.
    explained_variance_ : ndarray of shape (n_components_,)
        The variance along each axis.
    explained_variance_ratio_ : ndarray of shape (n_components_,)
        The fraction of the total variance along each axis.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names. Defined only if `fit` received a data frame.

    Examples
    --------
    >>> import numpy as np
    >>> from dbnpipe import Whitener
    >>> X = np.random.default_rng(0).normal(size=(100, 3)) * [1, 10, 100]
    >>> whitened = Whitener(2).fit_transform(X)
    >>> whitened.shape
    (100, 2)
    >>> np.allclose(np.cov(whitened.T), np.eye(2), atol=1e-4)
    True
    """

    settings_type = WhitenerSettings
    __init__ = create_constructor(WhitenerSettings)

    def fit(self, X: MatrixLike, y: LabelsLike = None) -> Self:
        """Compute the principal axes of `X`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows, without missing values.
        y : ignored

        Returns
        -------
        self : Whitener
        """
        with self._rollback_on_error():
            settings = self.get_settings()
            rows = self.check_input(X, reset=True)
            if rows.shape[0] < 2:
                raise InputError("PCA requires at least 2 rows, but X has 1 sample")
            with limit_blas_threads():
                self._fit_components(rows, settings.n_components or min(rows.shape))
                self._create_networks(settings)
        return self

    def _fit_components(self, rows: Rows, n_components: int | float) -> None:
        """Keep `n_components` axes or, for a float, enough for that fraction of the variance."""
        max_count = min(rows.shape)
        count = n_components if isinstance(n_components, int) else max_count
        if count > max_count:
            raise InputError(
                f"n_components is {count}, but must be at most {max_count} for data of shape "
                f"{rows.shape}"
            )
        self.shift_ = choose_shift(rows)
        pca = compute_principal_axes(rows, self.shift_, count)
        ratios = pca.variances / (pca.total_variance or 1)
        if isinstance(n_components, float):
            sufficient_count = int(np.searchsorted(ratios.cumsum(), n_components)) + 1
            count = max(1, min(sufficient_count, int(np.count_nonzero(ratios))))
        self.n_components_ = count
        self.mean_ = pca.mean
        self.components_ = pca.axes[:count].copy()
        self.explained_variance_ = pca.variances[:count]
        self.explained_variance_ratio_ = ratios[:count]

    def _create_networks(self, settings: WhitenerSettings) -> None:
        """Express the transformation and its inverse as one linear layer each."""
        axes = self.components_
        variances = self.explained_variance_
        if settings.whiten == "none":
            stds = np.ones_like(variances)
        else:
            stds = np.where(variances > 0, np.sqrt(variances + settings.epsilon), 0)
        forward_weights = axes.T / np.where(stds > 0, stds, np.inf)
        inverse_weights = stds[:, None] * axes
        if settings.whiten == "zca":
            forward_weights = forward_weights @ axes
            inverse_weights = axes.T @ inverse_weights
        forward_bias = (self.shift_ - self.mean_) @ forward_weights
        forward_layer = Layer.from_arrays(forward_weights, forward_bias, "identity")
        inverse_layer = Layer.from_arrays(inverse_weights, self.mean_, "identity")
        self.forward_network_ = Network([forward_layer])
        self.inverse_network_ = Network([inverse_layer])

    def transform(self, X: MatrixLike) -> Float32Array:
        """Project `X` onto the principal axes, and whiten it as `whiten` specifies.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        whitened : ndarray of shape (n_samples, n_components_)
            With ``whiten="zca"``, the shape is (n_samples, n_features).
        """
        return map_blocks(self.check_input(X), self._n_features_out, self.project_block)

    def project_block(self, block: Rows, out: Float32Array | None = None) -> Float32Array:
        """Transform one block of validated rows, writing to `out` if it is given."""
        return self.forward_network_.forward(subtract_shift(block, self.shift_), out)

    def restore_block(self, rows: Float32Array) -> Float32Array:
        """Invert `project_block`."""
        return self.inverse_network_.forward(rows)

    def inverse_transform(self, X: MatrixLike) -> Float32Array:
        """Map a result of `transform` back to the original columns.

        Parameters
        ----------
        X : array-like of the shape that `transform` returns

        Returns
        -------
        reconstruction : ndarray of shape (n_samples, n_features)
        """
        check_is_fitted(self)
        rows = check_array(X, dtype=np.float32, order="C")
        return map_blocks(rows, self.n_features_in_, self.inverse_network_.forward)

    @property
    def _n_features_out(self) -> int:
        return self.forward_network_.sizes[-1]


def count_signal_components(rows: Rows) -> int:
    """Count the principal components above the noise floor, to resolve ``whiten="auto"``.

    Return 0 unless they are few and explain nearly all the variance, as those of spectra do.
    """
    row_count, column_count = rows.shape
    if row_count < MIN_AUTO_ROW_COUNT or column_count not in AUTO_COLUMN_COUNTS:
        return 0
    sample = rows[:: math.ceil(row_count / AUTO_SAMPLE_SIZE)]
    ratios = Whitener().fit(sample).explained_variance_ratio_
    noise_floor = max(MIN_SIGNAL_TO_MEDIAN_RATIO * np.median(ratios), MAX_ROUNDING_VARIANCE_RATIO)
    signal_ratios = ratios[ratios > noise_floor]
    is_low_rank = (
        len(signal_ratios) <= MAX_SIGNAL_COMPONENT_FRACTION * len(ratios)
        and signal_ratios.sum() > MIN_SIGNAL_VARIANCE_RATIO
    )
    return len(signal_ratios) if is_low_rank else 0
