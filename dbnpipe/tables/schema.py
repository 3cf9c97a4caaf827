"""The description of a table's columns. A model stores it to encode new rows consistently."""

import re
import unicodedata
from dataclasses import dataclass, field

import msgspec

from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import ColumnKind

UNSEEN_CODE = -1  # the code of a category that is not in the schema
OTHER_CATEGORY = "(other)"  # its name in an output

NUMERIC_KINDS = ("number", "integer", "boolean")
TEMPORAL_KINDS = ("date", "time", "duration")
CATEGORICAL_KINDS = ("category", "code")


def normalize_text(text: str) -> str:
    """Apply Unicode NFC normalization and collapse whitespace and NUL padding."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", " ").split())


def normalize_column_name(name: str) -> str:
    """Return the case-insensitive key by which column names are compared."""
    return normalize_text(name).casefold()


def make_positional_name(index: int) -> str:
    """Return the name of the unnamed column at the 0-based `index`."""
    return f"column{index + 1}"


def is_positional_name(name: str) -> bool:
    return re.fullmatch(r"column\d+", normalize_column_name(name)) is not None


def normalize_category(text: str) -> str:
    """Return the key by which categories are compared.

    Words are case-insensitive. Codes of one or two characters, such as `Aa` and `aa`, are not.
    """
    text = unicodedata.normalize("NFKC", text)  # full-width letters
    folded = text.casefold()
    return folded if len(folded) > 2 or folded == "no" else text


@serializable("Column", ["name", "kind", "categories", "literal_tokens", "value_type"])
@dataclass
class Column:
    """One column of a table. `dbnpipe.tables.codecs` converts its cells to numbers and back.

    Attributes
    ----------
    name : str
    kind : ColumnKind
        The semantic type.
    categories : list of str
        The names of the codes of a categorical column, or the words for false and true.
    literal_tokens : list of str
        The built-in spellings of a missing value that are ordinary values in this column.
    value_type : str
        The Arrow type of a decoded category, Boolean or date.
    """

    name: str
    kind: ColumnKind
    categories: list[str] = field(default_factory=list)
    literal_tokens: list[str] = field(default_factory=list)
    value_type: str = "string"

    @property
    def is_categorical(self) -> bool:
        return self.kind in CATEGORICAL_KINDS


@serializable(
    "Schema",
    [
        "columns",
        "header",
        "label",
        "identifier",
        "dropped_columns",
        "extra_missing_tokens",
        "day_first",
        "weight",
        "group",
    ],
)
class Schema(msgspec.Struct):
    """The role and kind of each column of a table.

    The JSON keys in `dataset.json` are fixed by store format 1, hence the `name` arguments.

    Attributes
    ----------
    columns : list of Column
        The features, in the order of the encoded matrix.
    header : list of str
        The names of all columns of the source.
    label : Column or None
        The target column.
    identifier : str or None
        The name of the column that identifies rows.
    dropped_columns : dict of str to str
        The reason for each column that is not a feature or the label.
    extra_missing_tokens : list of str
        The strings that denote a missing value, as `list_missing_tokens` takes them.
    day_first : bool or None
        Whether the source's dates like 01/02/2024 start with the day. None if it had none.
    weight : str or None
        The name of the column of sample weights.
    group : str or None
        The name of the column whose equal values are in one split.
    """

    columns: list[Column]
    header: list[str]
    label: Column | None = None
    identifier: str | None = None
    dropped_columns: dict[str, str] = msgspec.field(name="left_out", default_factory=dict)
    extra_missing_tokens: list[str] = msgspec.field(name="missing", default_factory=list)
    day_first: bool | None = None
    weight: str | None = None
    group: str | None = None

    @property
    def names(self) -> list[str]:
        """The names of the feature columns."""
        return [column.name for column in self.columns]

    def describe_dropped_columns(self) -> list[str]:
        """Return one sentence per dropped column, for the log and the report."""
        return [
            f"Dropped the column {name!r}: {reason}."
            for name, reason in self.dropped_columns.items()
        ]
