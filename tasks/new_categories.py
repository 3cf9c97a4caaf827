"""Finding categories and words that a cold start would use, but that a warm start would ignore."""

from typing import Any

from dbnpipe.datasets.sequences import Sequences
from dbnpipe.estimators import load
from dbnpipe.estimators.sequence_base import SequenceModel
from dbnpipe.preprocessing.level_selection import MIN_ROWS_PER_LEVEL
from dbnpipe.preprocessing.levels import CategoryLevels
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.preprocessing.step_encoder import StepEncoder
from dbnpipe.preprocessing.vocabulary import UNKNOWN_WORD_CODE, Vocabulary, count_tokens
from dbnpipe.tables.schema import normalize_category, normalize_column_name

from .training import ModelStage


def describe_new_categories(model: Any, cold_stage: ModelStage) -> str:
    """Return what `model` cannot encode but `cold_stage` would, or "".

    Parameters
    ----------
    model : estimator
        The published model, which is otherwise compatible with the dataset.
    cold_stage : ModelStage
        The stage of the final model without a warm start. Its `data` must be complete.
    """
    data = cold_stage.data
    if not isinstance(model, SequenceModel):
        has_embeddings = getattr(model, "embedding_encoder_", None) is not None
        return _compare_categories(model.preprocessor_, load(data.product()), has_embeddings)

    encoder = model.encoder_
    if not (encoder.vocabulary or encoder.preprocessor):
        return ""
    sequences = data.load_raw_rows("train")[:]
    if data.dataset.has_labels:
        labeled_positions, _ = data.load_labels("train")
        sequences = sequences[labeled_positions]
    settings = cold_stage.get_section(cold_stage.part)
    cold_encoder = StepEncoder.fit(sequences, settings, cold_stage.recipe.preprocess)
    if _has_new_words(encoder.vocabulary, cold_encoder.vocabulary, sequences):
        return "there are frequent new words"
    return _compare_categories(encoder.preprocessor, cold_encoder.preprocessor, False)


def _has_new_words(old: Vocabulary | None, new: Vocabulary | None, sequences: Sequences) -> bool:
    """Rare words do not count, because almost any new text has some."""
    if not (old and new):
        return False
    return any(
        old.encode_token(token)[0] == UNKNOWN_WORD_CODE != new.encode_token(token)[0]
        for (_, token), count in count_tokens(sequences).items()
        if count >= MIN_ROWS_PER_LEVEL
    )


def _compare_categories(
    old: Preprocessor | None, new: Preprocessor | None, has_embeddings: bool
) -> str:
    if not (old and new):
        return ""
    old_categories = {
        normalize_column_name(name): categories
        for name, categories in _get_used_categories(old, has_embeddings).items()
    }
    for name, categories in _get_used_categories(new, has_embeddings).items():
        if categories - old_categories.get(normalize_column_name(name), set()):
            return f"the column {name!r} has a new category"
    return ""


def _get_used_categories(preprocessor: Preprocessor, has_embeddings: bool) -> dict[str, set[Any]]:
    """Return each column's values that have a one-hot column or an embedding of their own."""
    categories: dict[str, set[Any]] = {}
    schema = preprocessor.schema
    for levels in preprocessor.column_encoder.levels if preprocessor.column_encoder else ():
        if not isinstance(levels, CategoryLevels):
            continue
        values = levels.codes.tolist()
        if schema and (column := schema.columns[levels.column]).is_categorical:
            names = column.categories
            used_names = names if has_embeddings else [names[code] for code in values]
            values = list(map(normalize_category, used_names))
        categories[str(preprocessor.get_column_name(levels.column))] = set(values)
    return categories
