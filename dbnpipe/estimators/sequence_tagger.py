"""The estimator that predicts a tag for each step."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dbnpipe.backend import CPU, Float32Array, IndexArray
from dbnpipe.base import LabelsLike, MatrixLike, create_constructor
from dbnpipe.datasets.sequences import Sequences, expand_ranges
from dbnpipe.errors import InputError
from dbnpipe.estimators import warm_starts
from dbnpipe.estimators.model import OPTIONAL_MODEL_FIELDS
from dbnpipe.estimators.sequence_base import SequenceModel, fit_step_encoder
from dbnpipe.estimators.structured_base import STRUCTURED_MODEL_FIELDS, unpack_validation
from dbnpipe.limits import MAX_CLASSES, check_limit
from dbnpipe.preprocessing.step_encoder import EncodedSequences
from dbnpipe.recurrent.chunks import ChunkCounts, TagScheme
from dbnpipe.recurrent.initialization import create_network, draw_slot_filling_weights
from dbnpipe.recurrent.network import RecurrentNetwork
from dbnpipe.recurrent.objectives import TaggingObjective
from dbnpipe.sequence_readers.objects import attach_tags
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings.sequences import TaggerSettings
from dbnpipe.training.context import FitContext

MAX_INVALID_FRACTION = 0.02  # of the I- and E- tags; with more, they may also start chunks


@serializable(
    "SequenceTagger",
    [*STRUCTURED_MODEL_FIELDS, "network_", "classes_", "is_constrained_"],
    OPTIONAL_MODEL_FIELDS,
)
class SequenceTagger(SequenceModel[TaggerSettings]):
    """A recurrent network that tags each step, as in slot filling and named entity recognition.

    A sequence is a list of tokens, a string of tokens separated by whitespace, or an array of shape
    (length, n_features). `read_sequences` reads them from files.

    Attributes
    ----------
    classes_ : ndarray of shape (n_tags,)
        The tags of the training sequences, sorted.
    history_ : list of dict
        The metrics of each epoch.
    chosen_ : dict
        The values chosen for settings that are "auto".

    Examples
    --------
    >>> from dbnpipe import SequenceTagger
    >>> X = ["fly to new york", "fly from new york", "fly to boston"]
    >>> y = ["O O B-to I-to", "O O B-from I-from", "O O B-to"]
    >>> tagger = SequenceTagger(random_state=0).fit(X, y)
    >>> tagger.predict(["fly to new york"])
    [['O', 'O', 'B-to', 'I-to']]
    """

    settings_type = TaggerSettings
    __init__ = create_constructor(TaggerSettings)
    structured_task = "tags"

    network_: RecurrentNetwork
    classes_: NDArray[Any]
    is_constrained_: bool

    def fit(
        self,
        X: MatrixLike,
        y: LabelsLike = None,
        sample_weight: ArrayLike | None = None,
        *,
        validation: tuple[MatrixLike, LabelsLike] | None = None,
        start: SequenceTagger | None = None,
        context: FitContext | None = None,
    ) -> Self:
        """Build the vocabulary, and train the network.

        Parameters
        ----------
        X : list of sequences, or Sequences
        y : list of lists of str or int
            One tag per step, or None for a step without one. A string is split at whitespace. It
            may be omitted if `X` comes from `read_sequences`.
        sample_weight : array-like of shape (n_sequences,), optional
        validation : tuple of (X, y), optional
            Evaluated after each epoch.
        start : SequenceTagger, optional
            A fitted model whose vocabulary and weights are the starting point.
        context : FitContext, optional
            Checkpointing.

        Returns
        -------
        self
        """
        with self._start_structured_fit(X, y, context, start) as session:
            settings = session.settings
            sequences = _require_tags(session.data.rows, y)
            indices, held_out = self._select_training_rows(
                session, sample_weight, sequences.lengths > 0, has_validation=validation is not None
            )
            train = sequences[indices]
            self._resolve_epoch_count(settings, len(train))
            self.encoder_ = fit_step_encoder(session, train)
            self.classes_ = _find_tags(train)
            rng = session.create_rng()
            if session.previous:
                self.classes_ = warm_starts.check_classes(self.classes_, session.previous.classes_)
                self.network_ = session.previous.network_
            else:
                self.network_ = create_network(
                    settings,
                    self.encoder_,
                    "current",
                    len(self.classes_),
                    draw_slot_filling_weights,
                    rng.spawn_generator(),
                )

            validation_sequences = sequences[held_out]
            if validation is not None:
                X_validation, y_validation = unpack_validation(validation)
                validation_sequences = self.check_input(X_validation, reset=True)
                validation_sequences = _require_tags(validation_sequences, y_validation)
            network = session.to_device(self.network_)
            objective = TaggingObjective("tagger", network, settings, rng)
            (data, validation_data), objective.scheme = self._encode_tagged(
                train, validation_sequences
            )
            self.is_constrained_ = settings.constrained and _has_valid_tags(data, objective.scheme)
            self._train_parameters(
                session, objective, [data], [validation_data], rng, network_=network
            )
        return self

    def predict(self, X: MatrixLike) -> list[list[Any]]:
        """Predict the tags of each sequence of `X`.

        Returns
        -------
        tags : list of lists
            One tag per step.
        """
        sequences = self.check_input(X)
        return sequences.split_by_sequence(self.classes_[self.predict_indices(sequences)].tolist())

    def predict_indices(self, X: MatrixLike) -> IndexArray:
        """Return the index into `classes_` of the tag of every step of all sequences in turn."""
        sequences = self.check_input(X)
        scheme = TagScheme(self.classes_.tolist()) if self.is_constrained_ else None
        tags = np.empty(sequences.lengths.sum(), np.intp)
        for positions, lengths, logits in self._iterate_logits(sequences):
            tags[positions] = (
                scheme.decode_valid_tags(logits, lengths) if scheme else logits.argmax(axis=1)
            )
        return tags

    def predict_proba(self, X: MatrixLike) -> list[Float32Array]:
        """Compute the probabilities of the tags of each sequence of `X`, without constraints.

        Returns
        -------
        probabilities : list of ndarray of shape (length, n_tags)
        """
        sequences = self.check_input(X)
        probabilities = np.empty((sequences.lengths.sum(), len(self.classes_)), np.float32)
        for positions, _, logits in self._iterate_logits(sequences):
            CPU.softmax_cross_entropy(logits, None, deltas=logits)
            probabilities[positions] = logits
        return sequences.split_by_sequence(probabilities)

    def score(self, X: MatrixLike, y: LabelsLike = None) -> float:
        """Return the F1 score of the chunks, as conlleval computes it, for `X` and `y` as in `fit`.

        Tags without a prefix such as "B-" are chunks of one step, so their F1 is the accuracy.
        """
        return self.compare_chunks(X, y)[0].compute_scores()["f1"]

    def compare_chunks(self, X: MatrixLike, y: LabelsLike = None) -> tuple[ChunkCounts, TagScheme]:
        """Return the true and the predicted chunks, and the scheme that names their types."""
        sequences = _require_tags(self.check_input(X), y)
        (data,), scheme = self._encode_tagged(sequences)
        true_tags = data.read_classes(sequences.list_steps())
        predicted_tags = self.predict_indices(sequences)
        return scheme.count_chunks(true_tags, predicted_tags, sequences.lengths), scheme

    def find_incompatibility(self, sequences: Sequences) -> str:
        if not set(_find_tags(sequences).tolist()) <= set(self.classes_.tolist()):
            return "there are new tags"
        return super().find_incompatibility(sequences)

    def _encode_tagged(self, *parts: Sequences) -> tuple[list[EncodedSequences], TagScheme]:
        """The scheme lists `classes_`, and then the other tags of `parts`."""
        class_by_name = {str(name): index for index, name in enumerate(self.classes_.tolist())}
        encoded = [self.encoder_.encode(part).attach_classes(class_by_name) for part in parts]
        return encoded, TagScheme(list(class_by_name))

    def _iterate_logits(
        self, sequences: Sequences
    ) -> Iterator[tuple[IndexArray, IndexArray, Float32Array]]:
        """Yield the positions of some steps among all, their sequences' lengths, and the logits."""
        starts = sequences.lengths.cumsum() - sequences.lengths
        network = self._to_device(self.network_)
        for indices, logits in network.iterate_outputs(self.encoder_.encode(sequences)):
            lengths = sequences.lengths[indices]
            yield expand_ranges(starts[indices], lengths), lengths, logits


def _require_tags(sequences: Sequences, y: LabelsLike) -> Sequences:
    if y is not None:
        return attach_tags(sequences, y, "sequence {}".format)
    if sequences.tags is None:
        raise InputError("y must have the tags of each sequence, got None")
    return sequences


def _find_tags(sequences: Sequences) -> NDArray[Any]:
    """Return the sorted tags that occur. Integers mixed with strings become strings."""
    assert sequences.tags
    codes, names = sequences.tags
    used_codes = set()
    for block in sequences.iterate_blocks():
        used_codes.update(np.unique(codes[block.list_steps()]).tolist())
    tags = np.unique([names[code] for code in used_codes if code >= 0])
    if len(tags) < 2:
        raise InputError(f"training needs at least 2 distinct tags, got {tags.tolist()}")
    check_limit(MAX_CLASSES, len(tags), "distinct tags", "the training set")
    return tags


def _has_valid_tags(data: EncodedSequences, scheme: TagScheme) -> bool:
    """Return whether there are I- or E- tags, and nearly all of them continue a chunk."""
    invalid_count = 0
    continuation_count = 0
    for block in data.sequences.iterate_blocks():
        tags = data.read_classes(block.list_steps())
        invalid_count += int(scheme.find_invalid_steps(tags, block.lengths).sum())
        continuation_count += int(scheme.is_continuation[tags].sum())
    return invalid_count < MAX_INVALID_FRACTION * continuation_count
