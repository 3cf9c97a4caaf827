"""Converting the steps of sequences to the inputs of a recurrent network."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float32Array, IndexArray
from dbnpipe.datasets.sequences import MISSING_CODE, SequenceFormat, Sequences
from dbnpipe.errors import InputError
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.preprocessing.vocabulary import PADDING_CODE, Vocabulary, count_tokens
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import PreprocessSettings
from dbnpipe.settings.sequences import TokenSettings
from dbnpipe.tables.conversion import can_convert_schema, convert_to_schema
from dbnpipe.utils.blockwise import RowSubset

PADDING_TYPE = 0
MAX_FITTED_STEPS = 1_000_000  # of the features' preprocessing


@dataclass(frozen=True, eq=False)
class EncodedSequences:
    """A view that encodes steps as they are read. Like `Sequences`, it has one row per sequence.

    Attributes
    ----------
    sequences : Sequences
    token_types : ndarray of shape (name_count,) or None
        The type of each token code. Tokens that select the same embeddings have the same type.
    type_codes : ndarray of shape (type_count, table_count) or None
        Each type's rows of the embedding table.
    convert_features : callable or None
        From the indices of steps to their preprocessed features.
    tag_classes : ndarray of shape (tag_name_count + 1,) or None
        The class of each tag code, followed by that of a missing tag.
    """

    sequences: Sequences
    token_types: IndexArray | None
    type_codes: IndexArray | None
    convert_features: Callable[[IndexArray], Float32Array] | None
    tag_classes: IndexArray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.sequences.shape

    @property
    def lengths(self) -> IndexArray:
        return self.sequences.lengths

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: Any) -> EncodedSequences:
        return EncodedSequences(
            self.sequences[index],
            self.token_types,
            self.type_codes,
            self.convert_features,
            self.tag_classes,
        )

    def read_types(self, steps: IndexArray) -> IndexArray:
        assert self.sequences.tokens and self.token_types is not None
        return self.token_types[self.sequences.tokens.codes[steps]]

    def read_classes(self, steps: IndexArray) -> IndexArray:
        assert self.sequences.tags and self.tag_classes is not None
        return self.tag_classes[self.sequences.tags.codes[steps]]

    def attach_classes(self, class_by_name: dict[str, int]) -> EncodedSequences:
        """Add `tag_classes`. Tags that `class_by_name` lacks are added to it."""
        assert self.sequences.tags
        names = map(str, self.sequences.tags.names)
        classes = [class_by_name.setdefault(name, len(class_by_name)) for name in names]
        return replace(self, tag_classes=np.array([*classes, MISSING_CODE], np.intp))


@serializable("StepEncoder", ["format", "feature_count", "vocabulary", "preprocessor"])
@dataclass(eq=False)
class StepEncoder:
    """The vocabulary and the preprocessing of a sequence model.

    Attributes
    ----------
    format : SequenceFormat
    feature_count : int
        Before preprocessing.
    vocabulary : Vocabulary or None
    preprocessor : Preprocessor or None
        Without one, any features are used as they are.
    """

    format: SequenceFormat
    feature_count: int
    vocabulary: Vocabulary | None = None
    preprocessor: Preprocessor | None = None

    @classmethod
    def fit(
        cls, sequences: Sequences, settings: TokenSettings, preprocess: PreprocessSettings
    ) -> Self:
        """Fit to the training `sequences`."""
        vocabulary = Vocabulary.fit(sequences, settings) if sequences.tokens else None
        if sequences.features is None:
            return cls(sequences.format, 0, vocabulary)
        spacing = 1 + int(sequences.lengths.sum()) // MAX_FITTED_STEPS
        rows = RowSubset(sequences.features, sequences[::spacing].list_steps())
        preprocessor = Preprocessor.fit(rows, preprocess, sequences.format.schema)
        sequence_format = replace(
            sequences.format, schema=preprocessor.schema or sequences.format.schema
        )
        return cls(sequence_format, sequences.features.shape[1], vocabulary, preprocessor)

    @property
    def feature_width(self) -> int:
        """The number of features after preprocessing."""
        return self.preprocessor.width if self.preprocessor else self.feature_count

    def find_incompatibility(self, sequences: Sequences) -> str:
        """Return why `sequences` cannot be encoded, or ""."""
        if not sequences.lengths.any():
            return ""
        if self.vocabulary and not sequences.tokens:
            return "the model was trained on tokens, but these sequences have none"
        if not self.feature_count:
            return ""
        feature_count = 0 if sequences.features is None else sequences.features.shape[1]
        if feature_count and self.format.schema and sequences.format.schema:
            is_convertible = can_convert_schema(sequences.format.schema, self.format.schema)
            return "" if is_convertible else "the data lack some of the model's feature columns"
        if feature_count != self.feature_count:
            return f"a step has {feature_count} features, but the model takes {self.feature_count}"
        return ""

    def encode(self, sequences: Sequences) -> EncodedSequences:
        """Return a view of `sequences` in this vocabulary and preprocessing."""
        if incompatibility := self.find_incompatibility(sequences):
            raise InputError(incompatibility)
        token_types = None
        type_codes = None
        if self.vocabulary and sequences.tokens:
            types = {(PADDING_CODE,) * len(self.vocabulary.tables): PADDING_TYPE}
            token_types = np.zeros(len(sequences.tokens.names), np.intp)
            for code, token in count_tokens(sequences):
                codes = self.vocabulary.encode_token(token)
                token_types[code] = types.setdefault(codes, len(types))
            type_codes = np.array(list(types), np.intp)
        if not self.feature_count or sequences.features is None:
            return EncodedSequences(sequences, token_types, type_codes, None)

        rows = convert_to_schema(sequences.features, sequences.format.schema, self.format.schema)

        def convert_features(steps: IndexArray) -> Float32Array:
            block: NDArray[Any] = rows[steps]
            if self.preprocessor:
                return self.preprocessor.transform(block)
            return block.astype(np.float32)

        return EncodedSequences(sequences, token_types, type_codes, convert_features)
