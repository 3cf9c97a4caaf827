"""Inferring the role of each column from its name and its profile."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from dbnpipe.errors import InputError
from dbnpipe.settings import ColumnKind, DataSettings, SplitSettings, to_tuple
from dbnpipe.tables.column_sampling import sample_columns
from dbnpipe.tables.missing_values import WORD_TOKENS
from dbnpipe.tables.ratings import declare_rating_columns
from dbnpipe.tables.schema import CATEGORICAL_KINDS, NUMERIC_KINDS, Column, Schema
from dbnpipe.tables.table_reader import TableReader
from dbnpipe.tables.value_kinds import ColumnProfile, profile_column

MIN_UNIQUE_FRACTION = 0.9  # of distinct values, for a column to count as unique
MIN_UNIQUE_PROSE_FRACTION = 0.5
MIN_VALUES_FOR_PATTERN = 20  # fewer values may be unique or consecutive by chance
MIN_VALUES_FOR_ANY_COUNTER = 500  # a shorter run that starts above 1 may be years
MIN_PERSON_GROUPS = 20
MIN_GROUPS = 50
MAX_ROWS_PER_GROUP = 50  # with more, a key such as store_id is a useful input
MIN_ROWS_PER_CODE = 10

_IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_])|[a-z](Id|ID)$")
_POSSIBLE_IDENTIFIER_NAME = re.compile(r"(?i)(id|[\W_](no|nr|number|code|key)\.?|^key)$")
_PERSON_NAME = re.compile(
    r"(?i)(id[\W_]?)?(patient|subject|participant|respondent|person|user|customer|client|member|"
    r"student|employee|household|speaker|e-?mail)([\W_]?(id|no|nr|nbr|number|key|address))?$"
)
_CODE_NAME = re.compile(r"(?i)(^|[\W_])(zip|zip[\W_]?code|post(al)?[\W_]?code|version|code)$")
_ROW_INDEX_NAME = re.compile(r"(?i)(index|idx|row[ _]?(names|number)?|no\.?|#)$")
_UNNAMED_INDEX_NAME = re.compile(r"(?i)(unnamed: \d+(\.\d+)?|\.\.\.1|level_0|__index_level_0__)$")

_IDENTIFIER_REASON = "it is a row identifier"
_GROUP_REASON = "it identifies groups of rows, which stay in one split"
_REASON_BY_KIND = {
    "identifier": _IDENTIFIER_REASON,
    "group": _GROUP_REASON,
    "text": "it is free text, or nearly all of its values are unique",
}


class InferredSchema(NamedTuple):
    """The result of `infer_schema`.

    Attributes
    ----------
    schema : Schema
        Its categories are complete only after a `TableEncoder` has read all rows.
    columns : dict of str to Column
        Every column that has a type, whatever its role, by name.
    time : Column or None
        The column that `split.time` names.
    """

    schema: Schema
    columns: dict[str, Column]
    time: Column | None


def infer_schema(
    tables: Sequence[TableReader],
    label: str | None,
    settings: DataSettings,
    split: SplitSettings | None = None,
    *,
    requires_features: bool = True,
) -> InferredSchema:
    """Decide the type and the role of each column.

    Parameters
    ----------
    tables : sequence of TableReader
        The parts of the data. The first one defines the columns.
    label : str or None
        The name of the target column.
    settings : DataSettings
        The column names given here override the inference.
    split : SplitSettings, optional
        Only `group` and `time` are read.
    requires_features : bool
        Whether it is an error if no column is a feature.
    """
    table = tables[0]
    split = split or SplitSettings()
    key_names: list[str] = []
    if settings.ratings:
        settings, key_names = declare_rating_columns(table, label, settings)
    label = _resolve_name(table, label)
    time_name = _resolve_name(table, split.time)
    dropped_names = _resolve_dropped_names(table, settings.drop)
    schema = Schema(
        columns=[],
        header=table.header,
        identifier=_resolve_name(table, settings.identifier),
        extra_missing_tokens=settings.missing_tokens,
        weight=_resolve_name(table, settings.weight),
        group=_resolve_name(table, split.group),
    )
    declared_kinds = _resolve_declared_kinds(table, settings, schema)
    skipped_names = dropped_names - {label, time_name, schema.group}
    names = [name for name in table.header if name not in skipped_names]
    samples, row_count = sample_columns(tables, names or table.header, settings.missing_tokens)
    profiles = {
        name: profile
        for name in names
        if (profile := profile_column(samples[name], settings.missing_tokens))
    }

    index_names = set()
    kinds: dict[str, ColumnKind] = {}
    for name, profile in profiles.items():
        if name in declared_kinds or name in (label, schema.weight):
            kinds[name] = declared_kinds.get(name, profile.kind)
            continue
        if _is_row_index(name, profile, table) and not _is_identifier(name, profile):
            kinds[name] = "integer"
            index_names.add(name)
        else:
            kinds[name] = _infer_kind(name, profile, row_count)
        if profile.may_be_serial_dates and kinds[name] in NUMERIC_KINDS:
            _warn_of_serial_dates(table, name)
    if label is not None and label in kinds and kinds[label] in _REASON_BY_KIND:
        raise InputError(f"the label {label!r} cannot also be of the type {kinds[label]}")
    _select_group(schema, kinds, profiles, declared_kinds)
    schema.identifier = schema.identifier or _select_identifier(kinds, profiles, row_count)
    schema.identifier = schema.identifier or schema.group
    columns = {name: _create_column(name, kind, profiles[name]) for name, kind in kinds.items()}

    for name in table.header:
        if name == label:
            schema.label = _create_label(name, columns.get(name), profiles.get(name), settings)
            columns[name] = schema.label
        elif name == schema.weight:
            schema.dropped_columns[name] = "it contains the sample weights"
        elif name in dropped_names:
            schema.dropped_columns[name] = (
                "it is not the user or the item" if key_names else "it is listed in data.drop"
            )
        elif name not in columns:
            if name not in table.unnamed_columns:
                schema.dropped_columns[name] = "it has no values"
        elif name in index_names:
            schema.dropped_columns[name] = "it is a row index"
        elif kinds[name] in _REASON_BY_KIND:
            schema.dropped_columns[name] = _REASON_BY_KIND[kinds[name]]
        else:
            schema.columns.append(columns[name])

    if key_names:
        schema.columns.sort(key=lambda column: key_names.index(column.name))
    if len(schema.columns) < max(len(key_names), requires_features):
        reasons = "".join(
            f"; dropped {name!r}: {reason}" for name, reason in schema.dropped_columns.items()
        )
        raise InputError(f"{table.name} has no feature columns{reasons[:500]}")
    return InferredSchema(schema, columns, _get_time_column(time_name, columns))


def _warn_of_serial_dates(table: TableReader, name: str) -> None:
    key = json.dumps(name, ensure_ascii=False)
    table.warn_once(
        f"Reading the column {name!r} as numbers, but they may be spreadsheet dates, where 45292 "
        f'is 2024-01-01. If so, set data.types={{{key}="date"}}; if not, add it to data.numbers.'
    )


def _resolve_name(table: TableReader, name: str | None) -> str | None:
    """Return a column name from a setting as it is spelled in the header."""
    return None if name is None else table.get_column_name(name)


def _resolve_dropped_names(table: TableReader, names: str | Sequence[str]) -> set[str]:
    """Resolve `data.drop`, in which a name that the header repeats selects all its columns."""
    copies = [copy for name in to_tuple(names) for copy in table.get_duplicates(name) or [name]]
    dropped_names = {table.get_column_name(name) for name in copies}
    for name, suffixed_names in table.duplicate_names.items():
        if not dropped_names.issuperset(suffixed_names):
            listed_names = ", ".join(map(repr, suffixed_names))
            table.warn_once(f"Renamed the columns {name!r} to {listed_names}.")
    return dropped_names


def _resolve_declared_kinds(
    table: TableReader, settings: DataSettings, schema: Schema
) -> dict[str, ColumnKind]:
    """Return the kinds that the settings assign. A later one overrides an earlier one."""
    kinds: dict[str, ColumnKind] = dict.fromkeys(to_tuple(schema.group), "group")
    kinds |= dict.fromkeys(to_tuple(settings.numbers), "number")
    kinds |= dict.fromkeys(to_tuple(settings.categories), "category")
    kinds |= settings.types or {}
    kinds = {table.get_column_name(name): kind for name, kind in kinds.items()}
    return kinds | dict.fromkeys(to_tuple(schema.identifier), "identifier")


def _is_row_index(name: str, profile: ColumnProfile, table: TableReader) -> bool:
    if profile.kind not in NUMERIC_KINDS or not profile.distinct_count:
        return False
    # R and pandas write the index without a name. It may be shuffled, filtered or repeated.
    is_unnamed_first = name == table.header[0] and name in table.unnamed_columns
    has_named_columns = len(table.unnamed_columns) < len(table.header)
    if _UNNAMED_INDEX_NAME.match(name) or (is_unnamed_first and has_named_columns):
        return True
    if profile.counter_start in (0, 1):
        return profile.value_count >= MIN_VALUES_FOR_PATTERN or is_unnamed_first
    if profile.counter_start is not None and profile.value_count >= MIN_VALUES_FOR_ANY_COUNTER:
        return True
    return bool(_ROW_INDEX_NAME.match(name)) and _is_unique(profile)


def _infer_kind(name: str, profile: ColumnProfile, row_count: int) -> ColumnKind:
    """Refine the kind of the values by the column's name and its number of distinct values."""
    if _is_identifier(name, profile):
        return "identifier"
    has_key_name = _IDENTIFIER_NAME.search(name) is not None
    if _is_person(name, profile) and profile.distinct_count >= MIN_PERSON_GROUPS:
        if _is_nearly_unique(profile):
            return "text" if profile.is_prose else "identifier"
        if not profile.is_prose:
            return "group"
    min_group_count = max(MIN_GROUPS, profile.value_count / MAX_ROWS_PER_GROUP)
    if has_key_name and profile.distinct_count >= min_group_count:
        return "group"

    kind = profile.kind
    if kind == "integer" or (kind == "number" and profile.distinct_count):
        kind = "code" if has_key_name or _CODE_NAME.search(name) else kind
    # A few values in an otherwise empty column are distinct by chance.
    has_enough_values = profile.value_count >= min(MIN_VALUES_FOR_PATTERN, row_count)
    if kind in CATEGORICAL_KINDS and has_enough_values:
        if _is_nearly_unique(profile):
            return "identifier" if kind == "code" and not profile.is_prose else "text"
        min_prose_count = max(MIN_GROUPS, MIN_UNIQUE_PROSE_FRACTION * profile.value_count)
        if profile.is_prose and profile.distinct_count >= min_prose_count:
            return "text"
    return kind


def _is_identifier(name: str, profile: ColumnProfile) -> bool:
    if _IDENTIFIER_NAME.search(name):
        return _is_nearly_unique(profile)
    if not (
        _POSSIBLE_IDENTIFIER_NAME.search(name)
        and _is_unique(profile)
        and profile.value_count >= MIN_VALUES_FOR_PATTERN
    ):
        return False
    if name.lower().endswith("id"):  # "userid", but not "paid"
        return profile.counter_start is not None or profile.kind in CATEGORICAL_KINDS
    return True


def _is_person(name: str, profile: ColumnProfile) -> bool:
    return profile.is_email or _PERSON_NAME.match(name) is not None


def _is_unique(profile: ColumnProfile) -> bool:
    return profile.distinct_count == profile.value_count


def _is_nearly_unique(profile: ColumnProfile) -> bool:
    return (
        profile.value_count > 1
        and profile.distinct_count >= MIN_UNIQUE_FRACTION * profile.value_count
    )


def _select_group(
    schema: Schema,
    kinds: dict[str, ColumnKind],
    profiles: dict[str, ColumnProfile],
    declared_kinds: dict[str, ColumnKind],
) -> None:
    """Set `schema.group`, and change the `kinds` of the other groups, as a split can keep one."""
    names = [name for name, kind in kinds.items() if kind == "group"]

    def rank_group(name: str) -> tuple[bool, bool, int, str]:
        is_person = _is_person(name, profiles[name])
        return name not in declared_kinds, not is_person, profiles[name].distinct_count, name

    schema.group = schema.group or min(names, key=rank_group, default=None)
    for name in set(names) - {schema.group}:
        profile = profiles[name]
        has_few_codes = profile.value_count >= MIN_ROWS_PER_CODE * profile.distinct_count
        is_input = has_few_codes and not _is_person(name, profile) and name not in declared_kinds
        kinds[name] = "code" if is_input else "identifier"


def _select_identifier(
    kinds: dict[str, ColumnKind], profiles: dict[str, ColumnProfile], row_count: int
) -> str | None:
    """Return the identifier with the most distinct values, or else a column of unique text."""

    def rank_identifier(name: str) -> tuple[bool, bool, int]:
        has_key_name = bool(_IDENTIFIER_NAME.search(name) or _POSSIBLE_IDENTIFIER_NAME.search(name))
        return has_key_name, kinds[name] == "identifier", profiles[name].distinct_count

    names = [
        name
        for name, kind in sorted(kinds.items())  # the name breaks ties
        if (kind == "identifier" or (kind == "text" and _is_unique(profiles[name])))
        and 2 * profiles[name].value_count >= row_count
    ]
    return max(names, key=rank_identifier, default=None)


def _create_column(name: str, kind: ColumnKind, profile: ColumnProfile) -> Column:
    column = Column(name, kind)
    if kind == "date":
        column.value_type = "date32"
    elif kind in (*CATEGORICAL_KINDS, *_REASON_BY_KIND):
        column.literal_tokens = list(profile.literal_tokens)
    if kind == "boolean" or (kind in CATEGORICAL_KINDS and profile.kind != "date"):
        column.value_type = profile.value_type
    if kind == profile.kind:
        column.categories = list(profile.categories)
    return column


def _create_label(
    name: str, column: Column | None, profile: ColumnProfile | None, settings: DataSettings
) -> Column:
    """Return the label as a number, a duration or a category."""
    if column is None or profile is None:
        raise InputError(f"the label {name!r} has no values")
    has_words = column.kind == "boolean" and bool(column.categories)
    if column.kind == "duration" and settings.target != "classes":
        return column
    if settings.target == "numbers" or (column.kind in NUMERIC_KINDS and not has_words):
        return Column(name, "number")
    if column.kind in ("date", "time") and settings.target == "auto":
        raise InputError(
            f"the label {name!r} contains {column.kind}s; set data.target to classes to classify "
            "them"
        )
    literal_tokens = WORD_TOKENS if has_words else profile.literal_tokens
    return Column(name, "category", literal_tokens=list(literal_tokens))


def _get_time_column(name: str | None, columns: dict[str, Column]) -> Column | None:
    if name is None:
        return None
    column = columns.get(name)
    if column is None or column.kind not in ("date", "integer", "number"):
        content = f"is of the type {column.kind}" if column else "has no values"
        raise InputError(f"split.time needs dates or numbers, but the column {name!r} {content}")
    return column
