"""The convolutional RBM."""

import math
from typing import cast

import numpy as np

from dbnpipe.backend import Float32Array
from dbnpipe.base import create_constructor
from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.units import Pooled, Units
from dbnpipe.estimators.boltzmann_base import BOLTZMANN_FIELDS, BoltzmannEstimator
from dbnpipe.estimators.model import OPTIONAL_MODEL_FIELDS
from dbnpipe.layers.convolution import Convolution
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import ConvolutionalRBMSettings, SettingsDict
from dbnpipe.settings.dbn import get_stack_preprocessing

# Each pixel receives input from so many hidden units that most of them must start inactive.
INITIAL_HIDDEN_ODDS = 0.02


@serializable("ConvolutionalRBM", [*BOLTZMANN_FIELDS, "history_"], OPTIONAL_MODEL_FIELDS)
class ConvolutionalRBM(BoltzmannEstimator[ConvolutionalRBMSettings]):
    """Convolutional RBM with probabilistic max-pooling (Lee and others, 2009).

    Each row is a flattened image. `transform` returns the probability that each pool is active,
    as flattened images of shape `image_above_`.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, filter_size, filter_size, n_channels)
        A copy of the filters.
    image_above_ : list of int
        The height, width and channel count of the pooled output.
    history_ : list of dict
        The metrics of each epoch.
    chosen_ : dict
        The values chosen for settings that are "auto".
    n_features_in_ : int
        The number of input columns.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from dbnpipe import ConvolutionalRBM
    >>> X, _ = load_digits(return_X_y=True)  # 8 x 8 pixels
    >>> rbm = ConvolutionalRBM(4, filter_size=3, n_iter=1, random_state=0).fit(X)
    >>> rbm.components_.shape, rbm.image_above_
    ((4, 3, 3, 1), [3, 3, 4])
    """

    settings_type = ConvolutionalRBMSettings
    __init__ = create_constructor(ConvolutionalRBMSettings)

    def _get_default_preprocessing(
        self, settings: ConvolutionalRBMSettings, start: object
    ) -> SettingsDict:
        values = get_stack_preprocessing({"model": "convolutional", "visible": settings.visible})
        return values | super()._get_default_preprocessing(settings, start)

    def _get_image_shape(self, settings: ConvolutionalRBMSettings) -> list[int]:
        return self.preprocessor_.require_image_shape("a convolution")

    def _create_machine(self, visible_units: Units, settings: ConvolutionalRBMSettings) -> Machine:
        filter_count = settings.n_components
        coupling = Convolution.create_zeroed(
            self._get_image_shape(settings),
            filter_count,
            settings.filter_size,
            settings.pool,
            unpooled=True,
        )
        initial_bias = math.log(settings.sparsity or INITIAL_HIDDEN_ODDS)
        bias = np.full(coupling.shape[1], initial_bias, np.float32)
        hidden_units = Pooled(bias, pool_size=settings.pool**2, filter_count=filter_count)
        return Machine(layers=[visible_units, hidden_units], couplings=[coupling])

    @property
    def convolution(self) -> Convolution:
        """The fitted coupling."""
        return cast(Convolution, self.machine_.couplings[0])

    @property
    def image_above_(self) -> list[int]:
        """The height, width and channel count of the pooled output."""
        return self.convolution.output_image_shape

    @property
    def components_(self) -> Float32Array:
        """A copy of the filters."""
        return self.convolution.get_filters().reshape(-1, *self.convolution.filter_shape)
