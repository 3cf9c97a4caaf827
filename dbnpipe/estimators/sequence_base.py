"""The base class of the recurrent estimators."""

from typing import Any

from dbnpipe.base import MatrixLike
from dbnpipe.datasets.sequences import Sequences
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.estimators.structured_base import StructuredModel
from dbnpipe.preprocessing.step_encoder import StepEncoder
from dbnpipe.sequence_readers.objects import convert_sequences
from dbnpipe.settings import PreprocessSettings, parse_settings
from dbnpipe.settings.sequences import RecurrentSettings, TokenSettings


class SequenceModel[Settings: RecurrentSettings](StructuredModel[Settings]):
    """An estimator whose rows are sequences."""

    row_name = "sequences"

    encoder_: StepEncoder

    def check_input(self, X: MatrixLike, *, reset: bool = False) -> Sequences:
        """Validate `X`, and return it as `Sequences`."""
        X = self._unwrap_rows(X, reset=reset)
        if isinstance(X, Sequences):
            return X
        splits_punctuation = self.structured_task == "classes"
        return convert_sequences(X, "X[{}]".format, splits_punctuation=splits_punctuation)

    def find_input_mismatch(self, rows: Any) -> str:
        if not isinstance(rows, Sequences):
            return "the data are not sequences"
        return self.encoder_.find_incompatibility(rows)


def fit_step_encoder[S: TokenSettings](session: FitSession[S], sequences: Sequences) -> StepEncoder:
    """Fit the vocabulary and the preprocessing, unless the session continues from a model."""
    if session.previous:
        return session.previous.encoder_
    preprocess = parse_settings(PreprocessSettings, session.settings.preprocess, "preprocess.")
    return StepEncoder.fit(sequences, session.settings, preprocess)
