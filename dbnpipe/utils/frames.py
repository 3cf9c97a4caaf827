"""Recognizing data frames without importing their libraries, which are not dependencies."""


def is_data_frame(X: object) -> bool:
    """Return whether `X` has named columns: a data frame, or a list of dicts."""
    return hasattr(X, "columns") or (isinstance(X, list) and bool(X) and isinstance(X[0], dict))


def is_pandas_frame(X: object) -> bool:
    return hasattr(X, "iloc")
