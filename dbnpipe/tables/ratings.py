"""Finding the user and the item among the columns of a table of ratings."""

import re
from dataclasses import replace

from dbnpipe.errors import InputError
from dbnpipe.settings import DataSettings, to_tuple
from dbnpipe.tables.table_reader import TableReader

_KEY_SUFFIX = r"[\W_]?(id|no|nr|number|key|name)?$"
NAME_BY_ROLE = {
    "user": re.compile(rf"(?i)(u|user|customer|client|member|reviewer|student|rater){_KEY_SUFFIX}"),
    "item": re.compile(
        rf"(?i)(i|item|movie|film|product|book|isbn|song|track|game|business|article){_KEY_SUFFIX}"
    ),
}


def declare_rating_columns(
    table: TableReader, label: str | None, settings: DataSettings
) -> tuple[DataSettings, list[str]]:
    """Return the settings that read only the user and the item, and those two columns' names."""
    if label is None:
        raise InputError(f"name the column of the ratings in {table.name} with --label")
    label = table.get_column_name(label)
    dropped = {table.get_column_name(name) for name in to_tuple(settings.drop)}
    candidates = [name for name in table.header if name != label and name not in dropped]
    if settings.ratings != "auto":
        keys = [table.get_column_name(name) for name in to_tuple(settings.ratings)]
    else:
        keys = _find_key_columns(table, candidates)
    if len({*keys, label}) < 3:
        raise InputError(f"the user, the item and the label must differ, got {[*keys, label]}")
    changes = {
        "types": dict.fromkeys(keys, "code"),
        "drop": tuple(name for name in table.header if name not in (*keys, label)),
        "target": "numbers",
    }
    return replace(settings, **changes), keys  # type: ignore[arg-type]


def _find_key_columns(table: TableReader, candidates: list[str]) -> list[str]:
    users, items = (list(filter(pattern.match, candidates)) for pattern in NAME_BY_ROLE.values())
    if len(users) == len(items) == 1:
        return [*users, *items]
    if len(candidates) == 2:  # the user is first, unless a name says otherwise
        is_swapped = users == candidates[1:] or items == candidates[:1]
        return candidates[::-1] if is_swapped else candidates
    if len(candidates) > 2 and len(table.unnamed_columns) == len(table.header):
        return candidates[:2]  # as in MovieLens's u.data
    raise InputError(
        f"cannot tell the user and the item among the columns {candidates} of {table.name}; "
        'set data.ratings=["USER", "ITEM"]'
    )
