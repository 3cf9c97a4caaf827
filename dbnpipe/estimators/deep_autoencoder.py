"""The deep autoencoder."""

import math
from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import Self

from numpy.typing import ArrayLike

from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import LabelsLike, MatrixLike, create_constructor
from dbnpipe.errors import InputError
from dbnpipe.estimators import auto_defaults
from dbnpipe.estimators.dbn import DBN, pretrain_stack, select_pretrained_layers
from dbnpipe.estimators.distortion import FinetuningObjective, add_distortion
from dbnpipe.estimators.encoder_base import (
    AutoencoderBase,
    EncoderDecoder,
    create_reconstruction_loss,
)
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.estimators.initialization.autoencoder_init import (
    create_random_autoencoder,
    unroll_autoencoder,
)
from dbnpipe.estimators.initialization.pca_init import create_pca_autoencoder, fit_baseline_pca
from dbnpipe.estimators.model import MODEL_FIELDS, OPTIONAL_MODEL_FIELDS
from dbnpipe.layers.network import Network
from dbnpipe.networks.backpropagation import Backpropagation
from dbnpipe.preprocessing.preprocessor import PreprocessedData
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import DeepAutoencoderSettings, count_reused_layers
from dbnpipe.training.batches import TrainingData
from dbnpipe.training.checkpoints import get_cached_trial
from dbnpipe.training.context import FitContext
from dbnpipe.training.epoch_search import Trial, create_folds
from dbnpipe.training.loop import compute_mean_metrics
from dbnpipe.utils.blockwise import subsample_evenly

type Session = FitSession[DeepAutoencoderSettings]
# Returns new networks at their initial parameters. Each trial of the epoch search needs its own.
type Initializer = Callable[[CounterRNG], EncoderDecoder]

MAX_COMPARISON_ROWS = 10_000
# When fine-tuning from PCA, large steps would destroy the initialization, and many epochs overfit.
PCA_LEARNING_RATE_FACTOR = 1 / 10
PCA_EPOCH_FACTOR = 1 / 3


@serializable(
    "DeepAutoencoder", [*MODEL_FIELDS, "encoder_", "decoder_", "history_"], OPTIONAL_MODEL_FIELDS
)
class DeepAutoencoder(AutoencoderBase[DeepAutoencoderSettings]):
    """Deep autoencoder, unrolled from a stack of RBMs (Hinton and Salakhutdinov, 2006).

    The pretrained weights initialize the encoder and, transposed, the decoder. Both are then
    fine-tuned by backpropagation, with untied weights. The last of `layers` is the latent size.

    Attributes
    ----------
    encoder_ : Network
        From preprocessed rows to latent vectors of length ``layers[-1]``.
    decoder_ : Network
        From latent vectors to scaled rows. It includes the inverse of any whitening.
    coefs_, intercepts_ : list of ndarray
        The weights and biases of the encoder and the decoder, as in scikit-learn's MLPs.
    history_ : list of dict
        The metrics of each epoch of fine-tuning.
    chosen_ : dict
        The values chosen for settings that are "auto".
    n_features_in_ : int
        The number of input columns.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from dbnpipe import DeepAutoencoder
    >>> X, _ = load_digits(return_X_y=True)
    >>> model = DeepAutoencoder((32, 4), n_iter=2, pretrain={"n_iter": 1}, random_state=0).fit(X)
    >>> latent = model.transform(X)
    >>> latent.shape, model.inverse_transform(latent).shape
    ((1797, 4), (1797, 64))
    """

    settings_type = DeepAutoencoderSettings
    __init__ = create_constructor(DeepAutoencoderSettings)

    def fit(
        self,
        X: MatrixLike,
        y: LabelsLike = None,
        sample_weight: ArrayLike | None = None,
        *,
        validation: MatrixLike = None,
        start: DBN | DeepAutoencoder | None = None,
        context: FitContext | None = None,
    ) -> Self:
        """Fit the preprocessing, pretrain the layers, and fine-tune the unrolled network.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw training rows. NaN marks a missing value.
        y : ignored
        sample_weight : array-like of shape (n_samples,), optional
            Rows are drawn in proportion to their weights.
        validation : array-like, sparse matrix or data frame, optional
            Rows that are evaluated after each epoch, and used for early stopping and for the
            comparison with PCA.
        start : DBN or DeepAutoencoder, optional
            A fitted model that supplies the preprocessing and the initial weights, in place of
            pretraining. It is not modified.
        context : FitContext, optional
            Checkpointing and the directory for temporary files.

        Returns
        -------
        self
        """
        with self._start_fit(
            X, sample_weight, y=y, validation=validation, context=context, start=start
        ) as session:
            settings = session.settings
            session.data = session.data.without_zero_weights
            start = session.previous or start
            if start is None and settings.unrolls:
                start = _pretrain_layers(session)
            if start is None and settings.layers == "auto":
                settings.layers = auto_defaults.choose_layer_sizes(*session.data.rows.shape)
                self.chosen_["layers"] = settings.layers

            initialize = _create_initializer(start, session)
            init = settings.init
            if session.previous and init == "auto":  # a restart would discard the fitted weights
                init = session.previous.chosen_.get("init", "stack")
            if init == "pca" and start is session.previous:
                self._finetune_from_pca(session, initialize)
            elif init == "auto" and _can_compare_with_pca(session):
                self._finetune_with_pca_fallback(session, initialize)
            else:
                self._finetune_networks(session, initialize)
        return self

    def _finetune_networks(self, session: Session, initialize: Initializer) -> EncoderDecoder:
        """Train new networks, store them in `encoder_` and `decoder_`, and return them."""
        # The epoch search overwrites `n_iter`, which a later fit from PCA still needs.
        settings = copy(session.settings)
        data = _get_inputs_and_targets(session.data)
        validation = _get_inputs_and_targets(session.validation) if session.validation else None

        def make_objective(rng: CounterRNG) -> FinetuningObjective:
            objective = _create_objective(session.to_device(initialize(rng)), settings, rng)
            return add_distortion(
                objective, settings.distortion, self.preprocessor_, is_autoencoder=True
            )

        def make_trials() -> list[Trial]:
            # One trial suffices. Validation rows are preferred, as pretraining has seen each fold.
            if validation:
                return [Trial(data, validation)]
            return create_folds(data, settings.random_state)[:1]

        def get_attributes(objective: FinetuningObjective) -> dict[str, Network]:
            layers = session.to_host(objective.network).layers
            depth = len(layers) // 2
            return EncoderDecoder(Network(layers[:depth]), Network(layers[depth:])).to_attributes()

        self._train_with_epoch_search(
            replace(session, settings=settings),
            make_objective,
            data,
            validation,
            make_trials,
            get_attributes,
        )
        return EncoderDecoder(self.encoder_, self.decoder_)

    def _finetune_with_pca_fallback(self, session: Session, initialize: Initializer) -> None:
        """Fine-tune, and restart from PCA if that has the lower error, as on nearly linear data."""
        layer_sizes = initialize(CounterRNG(0)).encoder.sizes[1:]
        initialize_from_pca = _create_pca_initializer(session.data, layer_sizes)
        stack_error = get_cached_trial(
            session.context.checkpoints,
            lambda: _compute_error(self._finetune_networks(session, initialize), session),
        )
        self.chosen_["init"] = "stack"
        if stack_error > _compute_error(initialize_from_pca(CounterRNG(0)), session):
            self.chosen_["init"] = "pca"
            epoch_count = math.ceil(PCA_EPOCH_FACTOR * int(session.settings.n_iter))
            settings = replace(
                session.settings, optimizer="adamw", learning_rate="auto", n_iter=epoch_count
            )
            context = session.context.configure_callbacks(stage_format="{} from PCA")
            session = replace(session, settings=settings, context=context)
            self._finetune_from_pca(session, initialize_from_pca)

    def _finetune_from_pca(self, session: Session, initialize: Initializer) -> None:
        """Fine-tune at a reduced learning rate, and undo that if it increases the error."""
        settings = session.settings
        rng = CounterRNG(settings.random_state)
        initial_networks = initialize(rng)
        if settings.learning_rate == "auto":
            objective = _create_objective(initial_networks, settings, rng)
            learning_rate = PCA_LEARNING_RATE_FACTOR * objective.get_learning_rate(settings)
            settings = replace(settings, learning_rate=learning_rate)
        trained_networks = self._finetune_networks(replace(session, settings=settings), initialize)
        if _compute_error(trained_networks, session) > _compute_error(initial_networks, session):
            self.encoder_, self.decoder_ = initial_networks
            self.history_ = []
        self.chosen_["n_iter"] = len(self.history_)


def _pretrain_layers(session: Session) -> DBN:
    settings = session.settings
    # Real-valued latent units carry far more information than as many Bernoulli means.
    stack_defaults = {"layers": settings.layers or settings.default_layers, "top": "gaussian"}
    return pretrain_stack(session, stack_defaults)


def _create_initializer(start: DBN | DeepAutoencoder | None, session: Session) -> Initializer:
    settings = session.settings
    preprocessor = session.data.preprocessor
    if isinstance(start, DeepAutoencoder):
        start_sizes = start.encoder_.sizes[1:]
        if count_reused_layers(start_sizes, settings.layers) != len(start_sizes):
            raise InputError(f"layers must be all of those of start, {start_sizes}")
        return lambda rng: deepcopy(EncoderDecoder(start.encoder_, start.decoder_))
    if isinstance(start, DBN):
        pretrained_layers = select_pretrained_layers(start, settings)
        return lambda rng: unroll_autoencoder(pretrained_layers, preprocessor)
    if start is not None:
        raise InputError(f"start must be a DBN or a DeepAutoencoder, got a {type(start).__name__}")

    assert settings.layers != "auto"
    layer_sizes = settings.layers or settings.default_layers
    if settings.init == "pca":
        return _create_pca_initializer(session.data, layer_sizes)
    return partial(create_random_autoencoder, preprocessor, layer_sizes, settings.activation)


def _create_pca_initializer(data: PreprocessedData, layer_sizes: Sequence[int]) -> Initializer:
    pca = fit_baseline_pca(data.scaled_rows, min(layer_sizes))
    return partial(create_pca_autoencoder, pca, data.preprocessor.whitener, layer_sizes)


def _can_compare_with_pca(session: Session) -> bool:
    settings = session.settings
    return (
        settings.n_iter != 0
        and settings.loss != "cross_entropy"
        and session.data.effective_row_count > 1
    )


def _get_inputs_and_targets(data: PreprocessedData) -> TrainingData:
    return [data.rows, data.scaled_rows]


def _create_objective(
    networks: EncoderDecoder, settings: DeepAutoencoderSettings, rng: CounterRNG
) -> Backpropagation:
    encoder, decoder = networks
    hidden_rates = [float(settings.dropout)] * (len(encoder.layers) - 1)
    latent_rate = 0
    dropout_rates = [float(settings.input_dropout), *hidden_rates, latent_rate, *hidden_rates]
    loss = create_reconstruction_loss(settings.loss, decoder.layers[-1].activation, decoder.backend)
    return Backpropagation(
        "autoencoder", encoder + decoder, loss, dropout_rates, rng, settings.max_norm
    )


def _compute_error(networks: EncoderDecoder, session: Session) -> float:
    """Return the mean squared error on the validation rows, or else on the training rows."""
    data = session.validation or session.data
    indices = subsample_evenly(data.rows, MAX_COMPARISON_ROWS).indices
    networks = session.to_device(networks)
    objective = _create_objective(networks, DeepAutoencoderSettings(), CounterRNG(0))
    metrics = compute_mean_metrics(objective, _get_inputs_and_targets(data), indices)
    return metrics["reconstruction_error"]
