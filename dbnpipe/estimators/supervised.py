"""The base class of the classifier and the regressor: an MLP with pretrained hidden layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast

from numpy.typing import ArrayLike, NDArray
from sklearn.utils.validation import check_array, column_or_1d

from dbnpipe.backend import IndexArray
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import LabelsLike, MatrixLike
from dbnpipe.datasets.splits import compute_split_keys
from dbnpipe.errors import InputError
from dbnpipe.estimators.distortion import FinetuningObjective, add_distortion
from dbnpipe.estimators.embedding_defaults import (
    create_embedding_encoder,
    resolve_embedding_settings,
)
from dbnpipe.estimators.embedding_ensemble import HeldOutOutputs, create_trainer
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.estimators.model import MODEL_FIELDS
from dbnpipe.estimators.network_utils import (
    OutputSpec,
    map_network,
)
from dbnpipe.estimators.semi_supervised import (
    LabeledData,
    append_unlabeled_rows,
    estimate_class_frequencies,
    subsample_labels,
)
from dbnpipe.estimators.supervised_init import (
    Initializer,
    RandomInitializer,
    WarmStartInitializer,
    create_initializer,
    pretrain_model,
)
from dbnpipe.estimators.supervised_networks import SupervisedNetworks
from dbnpipe.layers.image_layers import BatchNormalization
from dbnpipe.layers.network import Network
from dbnpipe.networks.backpropagation import Backpropagation
from dbnpipe.networks.batch_norm import fold_batch_norm, insert_batch_norm
from dbnpipe.networks.virtual_adversarial import PseudoLabeler, VirtualAdversarialObjective
from dbnpipe.preprocessing.labels import find_missing_labels
from dbnpipe.preprocessing.preprocessor import PreprocessedData
from dbnpipe.protocols import FeatureExtractor
from dbnpipe.settings import ClassifierSettings
from dbnpipe.training.context import FitContext
from dbnpipe.training.epoch_search import create_folds
from dbnpipe.utils.blockwise import Rows, concatenate_lazily, subsample_evenly, to_dense
from dbnpipe.utils.frames import is_data_frame
lazy from dbnpipe.tables import dataframes

type Session = FitSession[ClassifierSettings]

SUPERVISED_FIELDS = (*MODEL_FIELDS, "networks_", "extractor_", "embedding_encoder_")
BATCH_NORM_SAMPLE_SIZE = 1000


class SupervisedBase(SupervisedNetworks):
    """A fine-tuned MLP or, for a table, an ensemble of embedding networks.

    A subclass defines `_fit_targets`, `_encode_targets` and `predict`.
    """

    def fit(
        self,
        X: MatrixLike,
        y: LabelsLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_unlabelled: MatrixLike = None,
        validation: tuple[MatrixLike, LabelsLike] | None = None,
        start: FeatureExtractor | Self | None = None,
        context: FitContext | None = None,
    ) -> Self:
        """Fit the preprocessing, pretrain the hidden layers, and fine-tune the network on `y`.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw training rows. NaN marks a missing value.
        y : array-like of shape (n_samples,)
            The class label or the target value of each row.
        sample_weight : array-like of shape (n_samples,), optional
            Rows are drawn in proportion to their weights.
        X_unlabelled : array-like, sparse matrix or data frame, optional
            Additional rows for the preprocessing, for pretraining, and for `adversarial`.
        validation : tuple of (X, y), optional
            Rows that are evaluated after each epoch, and used for early stopping. Rows of a class
            that is not in `y` are skipped.
        start : estimator, optional
            A fitted model that supplies the preprocessing and replaces `init`. It is not modified.
            A `DBN`, a `DBM` or an encoder initializes the hidden layers. With ``frozen=True``, any
            `dbnpipe.protocols.FeatureExtractor` computes the inputs. A model of this class also
            supplies its output layer.
        context : FitContext, optional
            Checkpointing and the directory for temporary files.

        Returns
        -------
        self
        """
        y = self._check_targets(y)
        self._find_earlier_model(start)  # fails before the preprocessing
        X_validation, y_validation = validation or (None, None)
        with self._start_fit(
            X,
            sample_weight,
            y=y,
            validation=X_validation,
            context=context,
            start=start,
            X_unlabeled=X_unlabelled,
            resolve_auto=False,
        ) as session:
            start = session.previous or start
            earlier_model = self._find_earlier_model(start)
            output_spec = self._fit_targets(y, earlier_model)
            data = self._create_training_data(session, X, y, X_unlabelled, output_spec)
            validation_data = self._create_validation_data(session, y_validation)

            raw_rows = session.data.without_zero_weights.raw_rows
            if isinstance(X_unlabelled, PreprocessedData):  # any other is in `session.data`
                raw_rows = concatenate_lazily([raw_rows, X_unlabelled.raw_rows])
            self.embedding_encoder_ = create_embedding_encoder(session, start, raw_rows)
            if self.embedding_encoder_:
                held_out = self._fit_ensemble(
                    session, earlier_model, output_spec, data, validation_data, raw_rows
                )
            else:
                held_out = self._fit_network(
                    session, start, output_spec, data, validation_data, len(y)
                )
            self._fit_decision_rule(session.settings, data, held_out)
        return self

    def _fit_ensemble(
        self,
        session: Session,
        earlier_model: Self | None,
        output_spec: OutputSpec,
        data: LabeledData,
        validation_data: LabeledData | None,
        raw_rows: Rows,
    ) -> Callable[[], HeldOutOutputs | None]:
        """Train embedding networks. The result computes their outputs for held-out rows."""
        encoder = self.embedding_encoder_
        assert encoder
        self.extractor_ = None
        earlier_networks = earlier_model.networks_ if earlier_model else []
        self.chosen_ = resolve_embedding_settings(
            session.settings,
            len(data.targets),
            len(encoder.features),
            earlier_networks,
            has_classes=output_spec.has_classes,
        )
        trainer = create_trainer(self, session, encoder, output_spec, data, validation_data)
        if earlier_networks:
            self.networks_, self.history_ = trainer.continue_members(earlier_networks)
        else:
            self.networks_, self.history_, fraction = trainer.train_new_members(raw_rows)
            self.chosen_["pretrained_fraction"] = fraction
        return partial(trainer.compute_held_out_outputs, self.networks_)

    def _fit_network(
        self,
        session: Session,
        start: FeatureExtractor | Self | None,
        output_spec: OutputSpec,
        data: LabeledData,
        validation_data: LabeledData | None,
        row_count: int,
    ) -> Callable[[], HeldOutOutputs | None]:
        """Train one plain network. The result computes its outputs for the validation rows."""
        initializer = self._create_initializer(session, start, data.rows)
        self.extractor_ = initializer.extractor
        data = self._extract_features(session, data)
        validation = validation_data and self._extract_features(session, validation_data)
        self._resolve_network_settings(session, initializer, data, row_count)
        self._finetune_network(session, initializer, output_spec, data, validation)

        def compute_held_out_outputs() -> HeldOutOutputs | None:
            if not validation:
                return None
            outputs = map_network(self.network_, validation.rows, session.backend)
            return HeldOutOutputs(outputs, validation.targets, validation.weights)

        return compute_held_out_outputs

    def _fit_decision_rule(
        self,
        settings: ClassifierSettings,
        data: LabeledData,
        compute_held_out_outputs: Callable[[], HeldOutOutputs | None],
    ) -> None:
        """Fit whatever converts the outputs of the trained networks to predictions."""

    def _fit_targets(self, y: NDArray[Any], earlier_model: Self | None) -> OutputSpec:
        """Set the attributes that `_encode_targets` needs, from `earlier_model` if there is one."""
        raise NotImplementedError

    def _encode_targets(self, y: NDArray[Any]) -> tuple[IndexArray, NDArray[Any]]:
        """Return the indices of the rows that have a usable target, and those targets."""
        raise NotImplementedError

    def _check_targets(self, y: LabelsLike) -> NDArray[Any]:
        if y is None:  # scikit-learn's estimator checks match this message
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        targets = column_or_1d(y, warn=True)
        # check_array misses None, and NaN that NumPy has converted to the string "nan".
        if targets.dtype.kind in "OU" and len(missing_indices := find_missing_labels(y)):
            raise InputError(
                f"y contains NaN or None, first at index {missing_indices[0]}; "
                "pass rows without a label as X_unlabelled"
            )
        return check_array(targets, ensure_2d=False, dtype=None, input_name="y")

    def _find_earlier_model(self, start: object) -> Self | None:
        """Return `start` if it is a model of this class. Reject any other supervised model."""
        if isinstance(start, type(self)):
            return start
        if isinstance(start, SupervisedBase):
            raise InputError(f"a {type(self).__name__} cannot start from a {type(start).__name__}")
        return None

    def _attach_targets(self, data: PreprocessedData, y: NDArray[Any]) -> LabeledData:
        """Select the rows that have a usable target and a positive weight."""
        if len(y) != data.rows.shape[0]:
            raise InputError(f"X has {data.rows.shape[0]} rows, but y has {len(y)} labels")
        indices, targets = self._encode_targets(y)
        if data.sample_weight is not None:
            has_weight = data.sample_weight[indices] > 0
            indices = indices[has_weight]
            targets = targets[has_weight]
        selected = data.select_rows(indices)
        return LabeledData(selected.rows, targets, selected.sample_weight, selected)

    def _create_training_data(
        self,
        session: Session,
        X: MatrixLike,
        y: NDArray[Any],
        X_unlabeled: MatrixLike,
        output_spec: OutputSpec,
    ) -> LabeledData:
        """Return the rows to fine-tune on. Only `adversarial` uses any without a label."""
        settings = session.settings
        labeled = session.data
        if X_unlabeled is not None:  # `session.data` is `X` followed by `X_unlabeled`
            labeled = cast(PreprocessedData, self._preprocess_rows(X, session.context))
            if session.data.sample_weight is not None:
                labeled.sample_weight = session.data.sample_weight[: labeled.rows.shape[0]]
        schema = self.preprocessor_.schema
        if schema and schema.group and is_data_frame(X):
            groups = dataframes.encode_groups(X, schema)
            labeled.split_keys = compute_split_keys(labeled.raw_rows, schema, None, groups)
        data = self._attach_targets(labeled, y)

        unlabeled_parts = []
        if settings.n_labels and settings.n_labels < len(data.targets):
            data, other_rows = subsample_labels(data, settings.n_labels, settings.random_state)
            unlabeled_parts.append(other_rows)
        if not settings.adversarial:
            return data
        if not output_spec.has_classes:
            raise InputError("adversarial training needs classes; set adversarial=0 for regression")
        unlabeled = self._preprocess_rows(X_unlabeled, session.context)
        if unlabeled:
            unlabeled_parts.append(unlabeled.rows)
        return append_unlabeled_rows(data, unlabeled_parts)

    def _create_validation_data(self, session: Session, y: LabelsLike) -> LabeledData | None:
        if session.validation is None:
            return None
        data = self._attach_targets(session.validation, self._check_targets(y))
        return data if len(data.targets) else None

    def _create_initializer(
        self, session: Session, start: FeatureExtractor | SupervisedBase | None, rows: Rows
    ) -> Initializer:
        """Pretrain a model on all rows unless `start` is given, and return its initializer."""
        if isinstance(start, SupervisedBase):
            return WarmStartInitializer(session.settings, start.extractor_, start.network_)
        model = pretrain_model(session) if start is None else start
        return create_initializer(model, session.settings, self.preprocessor_, rows)

    def _extract_features(self, session: Session, data: LabeledData) -> LabeledData:
        if not self.extractor_:
            return data
        extractor = self.extractor_.share_on_device(self.device)
        features = extractor.transform_all(data.rows, session.context.scratch_directory)
        return data._replace(rows=features)

    def _resolve_network_settings(
        self, session: Session, initializer: Initializer, data: LabeledData, row_count: int
    ) -> None:
        """Resolve each "auto" for the network's inputs `data`. `X` has `row_count` rows."""
        settings = session.settings
        self._resolve_auto(settings, replace(session.data, rows=data.rows, sample_weight=None))
        if settings.layers == "auto" and not isinstance(initializer, WarmStartInitializer):
            settings.layers = initializer.choose_layer_sizes(row_count, session.data.rows.shape[1])
            self.chosen_["layers"] = settings.layers

    def _finetune_network(
        self,
        session: Session,
        initializer: Initializer,
        output_spec: OutputSpec,
        data: LabeledData,
        validation_data: LabeledData | None,
    ) -> None:
        """Train one network, and set `networks_`."""
        settings = session.settings

        def make_objective(rng: CounterRNG) -> FinetuningObjective:
            network: Network[Any]
            network = initializer.create_network(data.rows.shape[1], output_spec.output_count, rng)
            if settings.batch_norm:
                sample = to_dense(subsample_evenly(data.rows, BATCH_NORM_SAMPLE_SIZE)[:])
                is_trained = not isinstance(initializer, RandomInitializer)
                network = insert_batch_norm(network, sample, keep_outputs=is_trained)
            objective = _create_objective(
                session.to_device(network), output_spec, data, settings, rng
            )
            return add_distortion(
                objective, settings.distortion, self.preprocessor_, is_autoencoder=False
            )

        def get_attributes(objective: FinetuningObjective) -> dict[str, Any]:
            return {"networks_": [fold_batch_norm(session.to_host(objective.network))]}

        weighted_inputs = replace(session.data, rows=data.rows, sample_weight=data.sample_weight)
        training_data = data.to_training_data()
        self._train_with_epoch_search(
            replace(session, data=weighted_inputs),
            make_objective,
            training_data,
            validation_data.to_training_data() if validation_data else None,
            # Always cross-validate: the error rate on a small validation set is too noisy.
            make_trials=partial(create_folds, training_data, settings.random_state),
            get_attributes=get_attributes,
        )


def _create_objective(
    network: Network[Any],
    output_spec: OutputSpec,
    data: LabeledData,
    settings: ClassifierSettings,
    rng: CounterRNG,
) -> Backpropagation:
    # With batch normalization, a linear layer only computes pre-activations.
    hidden_rates = [
        0 if isinstance(next_layer, BatchNormalization) else float(settings.dropout)
        for next_layer in network.layers[1:]
    ]
    dropout_rates = [float(settings.input_dropout), *hidden_rates]
    if settings.adversarial:
        pseudo_labeler = None
        if data.has_unlabeled_rows:
            frequencies = estimate_class_frequencies(data, output_spec.output_count)
            if frequencies is not None:
                pseudo_labeler = PseudoLabeler(frequencies, network.backend)
        return VirtualAdversarialObjective(
            network,
            dropout_rates,
            rng,
            settings.max_norm,
            settings.adversarial,
            pseudo_labeler,
            noise_std=settings.noise,
        )
    loss = output_spec.loss_type(backend=network.backend)
    return Backpropagation(
        output_spec.model_name,
        network,
        loss,
        dropout_rates,
        rng,
        settings.max_norm,
        noise_std=settings.noise,
    )
