"""The encoder that is trained on two augmented views of each row."""

import math
from copy import deepcopy
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import LabelsLike, MatrixLike, create_constructor
from dbnpipe.estimators.encoder_base import EncoderBase
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.estimators.model import MODEL_FIELDS, OPTIONAL_MODEL_FIELDS
from dbnpipe.layers.network import Network
from dbnpipe.networks.augmentation import Augmentation, GaussianNoise, SwapNoise
from dbnpipe.networks.elastic_distortion import ElasticDistortion
from dbnpipe.networks.info_nce import (
    ContrastiveObjective,
    InBatchInfoNCE,
    MemoryBankInfoNCE,
    l2_normalize,
)
from dbnpipe.preprocessing.preprocessor import PreprocessedData, Preprocessor
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import ContrastiveSettings, SettingsDict
from dbnpipe.training.context import FitContext
from dbnpipe.training.loop import compute_mean_metrics
from dbnpipe.utils.blockwise import materialize_rows


@serializable(
    "ContrastiveEncoder", [*MODEL_FIELDS, "encoder_", "head_", "history_"], OPTIONAL_MODEL_FIELDS
)
class ContrastiveEncoder(EncoderBase[ContrastiveSettings]):
    """Self-supervised encoder, trained with the InfoNCE loss as in SimCLR (Chen and others, 2020).

    Training makes the projections of two augmented views of a row more similar, by cosine, than
    those of different rows. `transform` returns the embedding, which precedes the projection head.

    Attributes
    ----------
    encoder_ : Network
        From preprocessed rows to embeddings of length ``layers[-1]``.
    head_ : Network
        From embeddings to projections of length ``head[-1]``. Only the loss uses it.
    coefs_, intercepts_ : list of ndarray
        The weights and biases of `encoder_`, as in scikit-learn's MLPs.
    history_ : list of dict
        The metrics of each epoch.
    chosen_ : dict
        The values chosen for settings that are "auto".
    n_features_in_ : int
        The number of input columns.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from dbnpipe import ContrastiveEncoder
    >>> X, _ = load_digits(return_X_y=True)  # 8 x 8 pixels
    >>> model = ContrastiveEncoder((32,), head=(8,), views="image", n_iter=1, random_state=0)
    >>> model.fit_transform(X).shape
    (1797, 32)
    """

    settings_type = ContrastiveSettings
    __init__ = create_constructor(ContrastiveSettings)

    head_: Network

    def fit(
        self,
        X: MatrixLike,
        y: LabelsLike = None,
        sample_weight: ArrayLike | None = None,
        *,
        validation: MatrixLike = None,
        context: FitContext | None = None,
    ) -> Self:
        """Fit the preprocessing, and train the encoder and the projection head.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw training rows. NaN marks a missing value.
        y : ignored
        sample_weight : array-like of shape (n_samples,), optional
            Rows are drawn in proportion to their weights.
        validation : array-like, sparse matrix or data frame, optional
            Rows that are evaluated after each epoch, and used for early stopping.
        context : FitContext, optional
            Checkpointing and the directory for temporary files.

        Returns
        -------
        self
        """
        with self._start_fit(
            X, sample_weight, y=y, validation=validation, context=context
        ) as session:
            settings = session.settings
            rng = session.create_rng()
            if session.previous:
                self.encoder_, self.head_ = deepcopy((self.encoder_, self.head_))
            else:
                self.encoder_ = _create_encoder(self.preprocessor_, settings, rng)
                self.head_ = _create_head(settings, rng)
            network = self.encoder_ + self.head_
            loss = _create_loss(network, session, rng)
            objective = ContrastiveObjective(network, loss, self.create_augmentation(), rng)
            rows = session.data.rows
            row_indices = np.arange(rows.shape[0])  # into the memory bank
            self._train_objective(
                session, objective, [rows, row_indices], session.validation_rows, rng
            )
        return self

    def _get_default_preprocessing(
        self, settings: ContrastiveSettings, start: object
    ) -> SettingsDict:
        return {"scale": "range"} if settings.views == "image" else {}

    def _resolve_auto(self, settings: ContrastiveSettings, data: PreprocessedData) -> None:
        super()._resolve_auto(settings, data)
        if settings.views == "auto":
            is_image = data.preprocessor.image_shape and data.preprocessor.has_uniform_scale
            self.chosen_["views"] = "image" if is_image else "table"

    def create_augmentation(self) -> Augmentation:
        """Create the random transformation that generates this fitted model's views.

        Returns
        -------
        augmentation : callable
            ``augmentation(rows, rng)`` takes preprocessed rows and a `CounterRNG`, and returns an
            array of the same shape, which the next call may overwrite.
        """
        check_is_fitted(self)
        settings = self.get_settings()
        preprocessor = self.preprocessor_
        augmentation: Augmentation
        if self.chosen_.get("views", settings.views) == "image":
            image_shape = preprocessor.require_uniform_pixels("views 'image'")
            displacement_std = settings.bend * math.sqrt(image_shape[0] * image_shape[1])
            augmentation = ElasticDistortion(
                image_shape, displacement_std, max_shift=settings.shift, max_zoom=settings.crop
            )
        elif preprocessor.column_encoder and not preprocessor.whitener:
            augmentation = SwapNoise(settings.swap, preprocessor.column_encoder.source_columns)
        else:
            augmentation = SwapNoise(settings.swap, np.arange(preprocessor.width))
        return GaussianNoise(augmentation, settings.noise) if settings.noise else augmentation

    def score(self, X: MatrixLike, y: LabelsLike = None) -> float:
        """Compute by how much the InfoNCE loss is below that of a random guess.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw rows. NaN marks a missing value.
        y : ignored

        Returns
        -------
        score : float
            In nats. Higher is better.
        """
        rows = self._make_lazy_view(X)
        loss = InBatchInfoNCE(self.get_settings().temperature)
        network = self.encoder_ + self.head_
        objective = ContrastiveObjective(network, loss, self.create_augmentation(), CounterRNG(0))
        order = np.random.default_rng(0).permutation(rows.shape[0])  # X may be sorted by class
        return -compute_mean_metrics(objective, [rows], order)["contrastive_loss"]


def _create_encoder(
    preprocessor: Preprocessor, settings: ContrastiveSettings, rng: CounterRNG
) -> Network:
    input_shape = [preprocessor.width]
    if settings.filters:
        input_shape = preprocessor.require_image_shape("a convolution")
    return Network.create_hidden_layers(input_shape, settings, settings.layers, "relu", rng)


def _create_head(settings: ContrastiveSettings, rng: CounterRNG) -> Network:
    hidden_activations = ["relu"] * (len(settings.head) - 1)
    sizes = [settings.layers[-1], *settings.head]
    return Network.create_random(sizes, [*hidden_activations, "identity"], rng)


def _create_loss(
    network: Network, session: FitSession[ContrastiveSettings], rng: CounterRNG
) -> InBatchInfoNCE:
    settings = session.settings
    if settings.negatives != "bank":
        return InBatchInfoNCE(settings.temperature)
    projections = materialize_rows(
        session.data.rows,
        network.sizes[-1],
        lambda block: l2_normalize(network.forward(block))[0],
        max_width=max(network.sizes),
        scratch_directory=session.context.scratch_directory,
    )
    bank = np.array(projections)  # a writable copy in memory, as each step updates it
    return MemoryBankInfoNCE(settings.temperature, bank, settings.n_negatives, rng)
