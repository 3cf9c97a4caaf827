"""Finding the columns of a table, or the keys of a JSON object, by their role."""

import re
from collections.abc import Sequence

from dbnpipe.errors import InputError, make_unknown_name_error
from dbnpipe.tables.schema import normalize_column_name

# For each role, patterns of names in order of preference
NAME_PATTERNS = {
    "text": (r"tokens|words", r"text", r"sentence|review|message|content|body|comment|utterance"),
    "token": (r"token|word",),
    "tags": (r"tags?|labels?", r"\w+[ _](tags?|labels?)|slots?|ner|pos"),
    "classes": (r"label|class|target", r"category|sentiment|intent|topic"),
    "identifier": (r"id", r"(\w+[ _])(id|uuid)"),
}
HINTS = {
    "text": "name it with data.text or, for a table with one row per step, set data.identifier "
    "and data.time",
    "tags": "name it with --label",
    "classes": "name it with --label",
    "identifier": "name it with data.identifier",
}


def find_column(header: Sequence[str], role: str, requested: str | None, source: str) -> str | None:
    """Return the name in `header` that is `requested`, or else the only one typical of `role`."""
    if requested:
        for name in sorted(header, key=requested.__ne__):
            if _normalize_name(name) == _normalize_name(requested):
                return name
        raise InputError(f"{source}: {make_unknown_name_error('column', requested, header)}")
    for pattern in NAME_PATTERNS[role]:
        if names := [name for name in header if re.fullmatch(pattern, _normalize_name(name))]:
            return names[0] if len(names) == 1 else None
    return None


def require_column(header: Sequence[str], role: str, requested: str | None, source: str) -> str:
    """Like `find_column`, but raise `InputError` if there is no such column."""
    if name := find_column(header, role, requested, source):
        return name
    raise InputError(
        f"{source}: cannot tell which of the columns {', '.join(header[:30])} has the {role}; "
        f"{HINTS[role]}"
    )


def _normalize_name(name: str) -> str:
    return normalize_column_name(name).replace(" ", "_")
