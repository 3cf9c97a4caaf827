"""The exception for invalid user input, and the package's logger."""

import logging
from collections.abc import Iterable
from difflib import get_close_matches

MAX_COMPARED_NAMES = 2000  # fuzzy matching is slow on the header of a wide table
MAX_LISTED_NAMES = 30

logger = logging.getLogger("dbnpipe")


class InputError(ValueError):
    """A setting, a file or the data is invalid.

    Commands print the message as one line, without a traceback.
    """


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Create the error for an unknown name, which suggests the closest valid one.

    Parameters
    ----------
    kind : str
        What the name refers to, such as "column" or "setting".
    name : str
        The unknown name.
    valid_names : iterable of str
        The message lists these if none is similar to `name`.
    """
    sorted_names = sorted(valid_names)
    by_lowercase = {valid.lower(): valid for valid in sorted_names[:MAX_COMPARED_NAMES]}
    matches = get_close_matches(name.lower(), by_lowercase, n=1)
    # A short name with another initial is another word, as "gpu" is to "cpu".
    if matches and (len(name) > 3 or matches[0][0] == name[0].lower()):
        hint = f"did you mean {by_lowercase[matches[0]]!r}?"
    else:
        hint = f"choose from {', '.join(sorted_names[:MAX_LISTED_NAMES])}"
        if len(sorted_names) > MAX_LISTED_NAMES:
            hint += ", ..."
    return InputError(f"unknown {kind} {name!r}; {hint}")


def make_cpu_only_error(feature: str) -> InputError:
    """Create the error for a model or a setting that the CUDA back end does not cover."""
    return InputError(f"{feature} is not supported with device='cuda'; use device='cpu'")
