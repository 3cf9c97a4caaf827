"""Python lists and arrays to `Sequences`."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from dbnpipe import limits
from dbnpipe.datasets.sequences import MISSING_CODE, Sequences, Symbols
from dbnpipe.errors import InputError
from dbnpipe.utils.frames import is_data_frame
lazy from dbnpipe.sequence_readers.tokenizer import tokenize_texts

# Maps the index of a sequence to text such as "X[3]" or "train.jsonl, line 4".
type Locator = Callable[[int], str]

EXPECTED_INPUT = "texts, lists of tokens, or arrays of shape (length, n_features)"


def convert_sequences(X: Any, describe_location: Locator, *, splits_punctuation: bool) -> Sequences:
    """Convert texts, lists of tokens or 2-D arrays. None is an empty sequence."""
    if is_data_frame(X) or isinstance(X, str | bytes | dict) or not np.iterable(X):
        raise InputError(f"X must be a list of {EXPECTED_INPUT}, got a {type(X).__name__}")
    items = ["" if _is_missing(item) else item for item in _to_list(X)]
    kinds = [_detect_kind(item, index, describe_location) for index, item in enumerate(items)]
    main_kind = next(filter(None, kinds), "tokens")
    for index, kind in enumerate(kinds):
        if kind not in ("", main_kind):
            raise InputError(
                f"{describe_location(index)} has {kind}, but earlier sequences have {main_kind}"
            )

    if main_kind == "text":
        texts = [item if len(item) else "" for item in items]
        sequences = tokenize_texts(texts, splits_punctuation=splits_punctuation)
    elif main_kind == "tokens":
        tokens = _encode_symbols(items, "token", describe_location)
        names = list(map(str, tokens.names))
        codes = np.where(tokens.codes == MISSING_CODE, np.int32(len(names)), tokens.codes)
        sequences = Sequences.from_lengths(
            list(map(len, items)), tokens=Symbols(codes, [*names, ""])
        )
    else:
        sequences = _stack_features(items, describe_location)
    check_lengths(sequences, describe_location)
    return sequences


def attach_tags(sequences: Sequences, y: Any, describe_location: Locator) -> Sequences:
    """Return `sequences` with the tags `y`: for each, a list or a whitespace-separated string."""
    if not np.iterable(y) or len(items := _to_list(y)) != len(sequences):
        raise InputError(f"y must have one list of tags for each of the {len(sequences)} sequences")
    items = [item.split() if isinstance(item, str) else item for item in items]
    for index, length in enumerate(sequences.lengths.tolist()):
        if _is_missing(items[index]):
            items[index] = [None] * length
        if not hasattr(items[index], "__len__"):
            raise InputError(
                f"{describe_location(index)} needs a list of tags, got {items[index]!r}"
            )
        if len(items[index]) != length:
            raise InputError(
                f"{describe_location(index)} has {length} steps, but {len(items[index])} tags"
            )
    tags = _encode_symbols(items, "tag", describe_location)
    steps = sequences.list_steps()
    codes = np.full(steps.max(initial=-1) + 1, MISSING_CODE, np.int32)
    codes[steps] = tags.codes
    return replace(sequences, tags=Symbols(codes, tags.names))


def check_lengths(sequences: Sequences, describe_location: Locator) -> None:
    """Raise `InputError` if a sequence exceeds the limit of steps."""
    if len(sequences):
        index = int(sequences.lengths.argmax())
        length = int(sequences.lengths[index])
        limits.check_limit(limits.MAX_SEQUENCE_LENGTH, length, "steps", describe_location(index))


def _to_list(values: Any) -> list[Any]:
    if hasattr(values, "iloc"):  # pandas.NA cannot be compared
        return list(values.to_numpy(object, na_value=None))
    return values.to_pylist() if hasattr(values, "to_pylist") else list(values)


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def _detect_kind(item: Any, index: int, describe_location: Locator) -> str:
    """Return "text", "tokens" or "features", or "" for an empty sequence."""
    if not hasattr(item, "__len__") or isinstance(item, bytes | dict | set):
        raise InputError(f"{describe_location(index)} is not a sequence; expected {EXPECTED_INPUT}")
    if not len(item):
        return ""
    if isinstance(item, str):
        return "text"
    if isinstance(item, list | tuple):
        first = item[0]
        # `np.ndim` would raise for a ragged list.
        is_features = isinstance(first, float | np.floating | list | tuple) or np.ndim(first)
        return "features" if is_features else "tokens"
    item = np.asarray(item)
    return "features" if item.ndim > 1 or item.dtype.kind == "f" else "tokens"


def _encode_symbols(items: list[Any], noun: str, describe_location: Locator) -> Symbols:
    lists = [item.tolist() if hasattr(item, "tolist") else item for item in items]
    values = list(chain.from_iterable(lists))
    if not set(map(type, values)) <= {str, int, type(None)}:
        for index, item in enumerate(lists):
            for value in item:
                if not (isinstance(value, str | int | np.integer) or _is_missing(value)):
                    raise InputError(
                        f"{describe_location(index)} has the {noun} {value!r}; "
                        "expected a string or an integer"
                    )
        values = [None if _is_missing(value) else np.asarray(value).item() for value in values]
    return Symbols.from_values(values)


def _stack_features(items: list[Any], describe_location: Locator) -> Sequences:
    arrays: list[Any] = []
    for index, item in enumerate(items):
        if not len(item):
            continue
        try:
            array = np.asarray(item, None if isinstance(item, np.ndarray) else float)
            array = array if array.dtype.kind in "biuf" else array.astype(float)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{describe_location(index)} is not an array of numbers: {error}"
            ) from None
        array = array[:, None] if array.ndim == 1 else array
        width = arrays[0].shape[1] if arrays else array.shape[1]
        if array.shape[1:] != (width,) or not width:
            raise InputError(
                f"{describe_location(index)} has shape {array.shape}, "
                f"expected (length, {width or 1})"
            )
        if (np.abs(array) > np.finfo(np.float32).max).any():
            raise InputError(
                f"{describe_location(index)} contains an infinite value, or one that is too large "
                "for float32"
            )
        arrays.append(array)
    return Sequences.from_lengths(list(map(len, items)), features=np.concatenate(arrays))
