"""The settings of the recurrent models."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from dbnpipe.errors import InputError
from dbnpipe.settings.fields import (
    BatchSize,
    Count,
    EpochCount,
    Fraction,
    LearningRate,
    NonEmptySizes,
    NonNegativeFloat,
    ScheduleName,
    Size,
    declare_setting,
)
from dbnpipe.settings.training import TrainingSettings

RecurrentOptimizerName = Literal["sgd", "momentum", "adamw", "rmsprop", "adadelta"]


@dataclass(repr=False, eq=False)
class RecurrentSettings(TrainingSettings):
    """The settings that all recurrent models share."""

    auto_step_count: ClassVar[int] = 8000

    layers: NonEmptySizes = declare_setting(
        (128,), "The number of units of each recurrent layer, in each direction.", kw_only=False
    )
    cell: Literal["lstm", "elman"] = declare_setting(
        "lstm", 'The recurrence: "lstm" has gates without peepholes, and "elman" has no gates.'
    )
    activation: Literal["tanh", "sigmoid", "relu"] = declare_setting(
        "tanh", 'The activation of `cell="elman"`.'
    )
    learn_initial_state: bool = declare_setting(
        False, "Whether the state before the first step is trained. If False, it is zero."
    )
    dropout: Fraction = declare_setting(
        0.5, "The probability of dropping each output of a recurrent layer during training."
    )
    input_dropout: Fraction = declare_setting(
        0.0,
        "The probability of dropping each value of an embedding, alike for a word's occurrences in "
        "a minibatch. In an `RNNRBM`, it applies to the notes that the recurrence reads.",
    )
    weight_init: Literal["auto", "tutorial"] = declare_setting(
        "auto",
        'The initial weights: "auto" scales them by the number of inputs, and "tutorial" uses '
        "those of the model's chapter.",
    )
    n_iter: EpochCount = declare_setting(
        "auto",
        'The number of epochs. "auto" gives about 8,000 steps, or 2,000 for a classifier, in 3 to '
        "100 epochs.",
    )
    batch_size: BatchSize = declare_setting(
        32,
        'The number of sequences in a minibatch, which groups similar lengths. "auto" is 1/250 of '
        "them, clipped to [16, 200].",
    )
    optimizer: RecurrentOptimizerName = declare_setting(  # type: ignore[assignment]
        "adamw",
        'The update rule: "sgd", "momentum", "adamw", "rmsprop" with a decay rate of 0.99, or '
        '"adadelta" with one of 0.95. A step updates only the embeddings of its minibatch.',
    )
    learning_rate: LearningRate = declare_setting("auto")
    schedule: ScheduleName = declare_setting("linear")
    clip_norm: NonNegativeFloat = declare_setting(
        5.0, "The maximum Euclidean norm of the whole gradient. 0 disables clipping."
    )

    def check_consistency(self, prefix: str = "") -> None:
        if self.data:
            raise InputError("data does not apply to sequences; pass its keys to read_sequences")
        if self.cell == "lstm" and self.activation != "tanh":
            raise InputError(f"{prefix}activation={self.activation!r} needs {prefix}cell='elman'")


@dataclass(repr=False, eq=False)
class TokenSettings(RecurrentSettings):
    """The settings of the recurrent models that read tokens and features."""

    bidirectional: bool = declare_setting(
        True, "Whether each layer also reads the sequence backward, which doubles its outputs."
    )
    embedding_size: Size = declare_setting(128, "The length of a token's embedding.")
    vocabulary_size: Count = declare_setting(
        30_000, "The maximum number of words. The others are the unknown word."
    )
    min_count: Count = declare_setting(
        2, "The number of occurrences in the training sequences that a word needs to be known."
    )
    lowercase: bool = declare_setting(True, "Whether words are compared in lower case.")
    normalize_digits: bool | Literal["auto"] = declare_setting(
        False,
        'Whether each digit of a word is read as 0. "auto" does so if fewer than a tenth of the '
        "training tokens have digits, as in text, but not in sequences of codes.",
    )
    subwords: bool = declare_setting(
        False,
        "Whether the embeddings of a token's last three characters and of its pattern of case and "
        "digits are added to that of its word. They describe unknown words.",
    )
    word_dropout: Fraction = declare_setting(
        0.0, "The probability that a word is read as unknown throughout a training minibatch."
    )
    window: Annotated[int, Meta(ge=1, le=99)] = declare_setting(
        1, "The odd number of adjacent tokens whose embeddings are the input of one step."
    )
    normalize_embeddings: bool = declare_setting(
        False, "Whether each embedding is scaled to unit length after every step."
    )

    def check_consistency(self, prefix: str = "") -> None:
        super().check_consistency(prefix)
        if self.window % 2 == 0:
            raise InputError(f"{prefix}window must be odd, got {self.window}")


@dataclass(repr=False, eq=False)
class TaggerSettings(TokenSettings):
    """The parameters of `SequenceTagger`, and the `[tagger]` section."""

    input_dropout: Fraction = declare_setting(0.4)
    batch_size: BatchSize = declare_setting(16)
    min_count: Count = declare_setting(1)
    normalize_digits: bool | Literal["auto"] = declare_setting("auto")
    subwords: bool = declare_setting(True)
    word_dropout: Fraction = declare_setting(0.1)
    constrained: bool = declare_setting(
        True,
        "Whether a prediction is the most probable sequence in which each `I-` or `E-` tag "
        "continues a chunk of its type, if the training tags follow that rule. If False, each "
        "step gets its most probable tag.",
    )


@dataclass(repr=False, eq=False)
class SequenceClassifierSettings(TokenSettings):
    """The parameters of `SequenceClassifier`, and the `[sequence_classifier]` section."""

    auto_step_count = 2000

    layers: NonEmptySizes = declare_setting((64,), kw_only=False)
    embedding_size: Size = declare_setting(100)
    dropout: Fraction = declare_setting(0.3)
    input_dropout: Fraction = declare_setting(0.3)
    word_dropout: Fraction = declare_setting(0.1)
    patience: Count | Literal["auto"] | None = declare_setting(  # type: ignore[assignment]
        "auto",
        "The number of epochs without a lower validation loss after which training stops and the "
        'best parameters are restored. "auto" is 10 for at least 200 sequences. None disables it.',
    )
    embedding_init: Literal["auto", "lsa", "random"] = declare_setting(
        "auto",
        'The initial embeddings: "lsa" derives them from the co-occurrence of words in the '
        'training sequences, by latent semantic analysis. "auto" does so for at least 2,000 words.',
    )
    pooling: Literal["max", "mean"] = declare_setting(
        "max", "How the last layer's outputs are reduced over the steps."
    )
    max_length: Count | None = declare_setting(
        None,
        "The maximum number of steps of a training or validation sequence. Longer ones are omitted "
        "from training. None keeps all.",
    )


@dataclass(repr=False, eq=False)
class RNNRBMSettings(RecurrentSettings):
    """The parameters of `RNNRBM`, and the `[rnnrbm]` section."""

    n_components: Size = declare_setting(150, "The number of hidden units of the RBM.")
    k: Count = declare_setting(15, "The number of Gibbs sweeps of contrastive divergence.")
    segment_length: Count = declare_setting(
        100, "Training cuts each piece into sequences of at most this many frames."
    )
    transpose: Annotated[int, Meta(ge=0, le=24)] | Literal["auto"] = declare_setting(
        "auto",
        "The maximum number of semitones by which a training sequence is shifted at random. The "
        'fraction of shifted ones follows `schedule`. "auto" is 5 for 88 keys, and otherwise 0.',
    )
    dropout: Fraction = declare_setting(0.3)
    batch_size: BatchSize = declare_setting(4)
