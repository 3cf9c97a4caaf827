"""The kinds and the display names of a model's raw columns."""

import numpy as np

from dbnpipe.backend import BoolArray
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.tables.schema import Column


def get_categorical_mask(preprocessor: Preprocessor) -> BoolArray:
    """Return which raw columns hold category codes."""
    if not preprocessor.schema:
        return np.zeros(preprocessor.column_count, bool)
    return np.array([column.is_categorical for column in preprocessor.schema.columns])


def get_display_column(preprocessor: Preprocessor, index: int) -> Column:
    """Return the raw column at `index`. Without a schema, it is numeric and named by its number."""
    schema = preprocessor.schema
    return schema.columns[index] if schema else Column(f"column {index + 1}", "number")
