"""The estimator that predicts one class for each sequence."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin

from dbnpipe.backend import CPU, Float32Array
from dbnpipe.base import LabelsLike, MatrixLike, create_constructor
from dbnpipe.datasets.sequences import Sequences
from dbnpipe.errors import InputError
from dbnpipe.estimators import warm_starts
from dbnpipe.estimators.model import OPTIONAL_MODEL_FIELDS
from dbnpipe.estimators.sequence_base import SequenceModel, fit_step_encoder
from dbnpipe.estimators.structured_base import STRUCTURED_MODEL_FIELDS, unpack_validation
from dbnpipe.limits import MAX_SEQUENCE_LENGTH
from dbnpipe.preprocessing.labels import NO_CLASS, encode_labels, find_classes
from dbnpipe.recurrent.initialization import create_network, draw_sentiment_weights
from dbnpipe.recurrent.latent_semantics import initialize_embeddings
from dbnpipe.recurrent.network import RecurrentNetwork
from dbnpipe.recurrent.objectives import ClassificationObjective
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings.sequences import SequenceClassifierSettings
from dbnpipe.training.batches import TrainingData
from dbnpipe.training.context import FitContext

AUTO_PATIENCE = 10
MIN_ROWS_FOR_EARLY_STOPPING = 200
MIN_WORDS_FOR_LSA = 2000  # a small alphabet occurs in every sequence, which gives equal vectors


@serializable(
    "SequenceClassifier", [*STRUCTURED_MODEL_FIELDS, "network_", "classes_"], OPTIONAL_MODEL_FIELDS
)
class SequenceClassifier(ClassifierMixin, SequenceModel[SequenceClassifierSettings]):
    """A recurrent network that classifies texts and time series.

    A sequence is a text, a list of tokens, or an array of shape (length, n_features).
    `read_sequences` reads them from files.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    history_ : list of dict
        The metrics of each epoch.
    chosen_ : dict
        The values chosen for settings that are "auto".

    Examples
    --------
    >>> from dbnpipe import SequenceClassifier
    >>> X = ["A good film.", "A bad film.", "Good acting!", "Bad acting!"]
    >>> model = SequenceClassifier(random_state=0).fit(X, ["pos", "neg", "pos", "neg"])
    >>> model.predict(["a good plot"]).tolist()
    ['pos']
    """

    settings_type = SequenceClassifierSettings
    __init__ = create_constructor(SequenceClassifierSettings)
    structured_task = "classes"

    network_: RecurrentNetwork
    classes_: NDArray[Any]

    def fit(
        self,
        X: MatrixLike,
        y: LabelsLike,
        sample_weight: ArrayLike | None = None,
        *,
        validation: tuple[MatrixLike, LabelsLike] | None = None,
        start: SequenceClassifier | None = None,
        context: FitContext | None = None,
    ) -> Self:
        """Build the vocabulary, and train the network. Empty sequences are omitted.

        Parameters
        ----------
        X : list of sequences, or Sequences
        y : array-like of shape (n_sequences,)
            The classes. A sequence whose class is None or NaN is omitted.
        sample_weight : array-like of shape (n_sequences,), optional
        validation : tuple of (X, y), optional
            Evaluated after each epoch.
        start : SequenceClassifier, optional
            A fitted model whose vocabulary and weights are the starting point.
        context : FitContext, optional
            Checkpointing.

        Returns
        -------
        self
        """
        with self._start_structured_fit(X, y, context, start) as session:
            settings = session.settings
            sequences = session.data.rows
            if y is None:
                raise InputError("y must have the class of each sequence, got None")
            self.classes_ = find_classes(y)
            if session.previous:
                self.classes_ = warm_starts.check_classes(self.classes_, session.previous.classes_)
            labels = encode_labels(y, self.classes_, len(sequences))
            if settings.patience == "auto":
                is_large = np.count_nonzero(labels != NO_CLASS) >= MIN_ROWS_FOR_EARLY_STOPPING
                settings.patience = self.chosen_["patience"] = AUTO_PATIENCE if is_large else None
            max_length = settings.max_length or MAX_SEQUENCE_LENGTH
            is_short = sequences.lengths <= max_length
            indices, held_out = self._select_training_rows(
                session,
                sample_weight,
                is_short & (sequences.lengths > 0) & (labels != NO_CLASS),
                has_validation=validation is not None,
            )
            self._resolve_epoch_count(settings, len(indices))
            self.encoder_ = fit_step_encoder(session, sequences[indices])
            rng = session.create_rng()
            if session.previous:
                self.network_ = session.previous.network_
            else:
                self.network_ = create_network(
                    settings,
                    self.encoder_,
                    settings.pooling,
                    len(self.classes_),
                    draw_sentiment_weights,
                    rng.spawn_generator(),
                )
                self._resolve_embedding_init(settings)
                if self.encoder_.vocabulary and settings.embedding_init == "lsa":
                    data = self.encoder_.encode(sequences[indices])
                    initialize_embeddings(self.network_, data, settings.random_state)

            def encode_rows(rows: Sequences, classes: NDArray[Any], subset: Any) -> TrainingData:
                return [self.encoder_.encode(rows[subset]), classes[subset]]

            validation_data = encode_rows(sequences, labels, held_out)
            if validation is not None:
                X_validation, y_validation = unpack_validation(validation)
                rows = self.check_input(X_validation, reset=True)
                classes = encode_labels(y_validation, self.classes_, len(rows), ignore_unknown=True)
                is_used = (rows.lengths <= max_length) & (classes != NO_CLASS)
                validation_data = encode_rows(rows, classes, is_used)
            network = session.to_device(self.network_)
            self._train_parameters(
                session,
                ClassificationObjective("sequence classifier", network, settings, rng),
                encode_rows(sequences, labels, indices),
                validation_data,
                rng,
                network_=network,
            )
        return self

    def _resolve_embedding_init(self, settings: SequenceClassifierSettings) -> None:
        vocabulary = self.encoder_.vocabulary
        if vocabulary and settings.embedding_init == "auto":
            has_many_words = len(vocabulary.tables[0]) >= MIN_WORDS_FOR_LSA
            settings.embedding_init = "lsa" if has_many_words else "random"
            self.chosen_["embedding_init"] = settings.embedding_init

    def predict_proba(self, X: MatrixLike) -> Float32Array:
        """Compute the probability of each class for the sequences `X`.

        Returns
        -------
        probabilities : ndarray of shape (n_sequences, n_classes)
        """
        sequences = self.check_input(X)
        probabilities = np.empty((len(sequences), len(self.classes_)), np.float32)
        network = self._to_device(self.network_)
        for indices, logits in network.iterate_outputs(self.encoder_.encode(sequences)):
            probabilities[indices] = logits
        CPU.softmax_cross_entropy(probabilities, None, deltas=probabilities)
        return probabilities

    def predict(self, X: MatrixLike) -> NDArray[Any]:
        """Predict the class of each sequence of `X`.

        Returns
        -------
        labels : ndarray of shape (n_sequences,)
        """
        return self.select_classes(self.predict_proba(X))

    def select_classes(self, probabilities: Float32Array) -> NDArray[Any]:
        """Return the most probable class for each row of the result of `predict_proba`."""
        return self.classes_[probabilities.argmax(axis=1)]
