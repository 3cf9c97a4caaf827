"""The settings for reading, splitting and preprocessing data."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from dbnpipe.settings.fields import (
    Count,
    Fraction,
    NonNegativeFloat,
    Seed,
    SettingsDict,
    Size,
    declare_setting,
    settings_to_dict,
    to_tuple,
)

ColumnKind = Literal[
    "number",
    "integer",
    "boolean",
    "category",
    "code",
    "date",
    "time",
    "duration",
    "identifier",
    "group",
    "text",
]
ColumnNames = str | tuple[str, ...]
ComponentCount = Count | Annotated[float, Meta(gt=0, le=1)] | None
BinCount = Annotated[int, Meta(ge=2, le=400)] | Literal["auto"] | None
Alphabet = (
    Annotated[str, Meta(max_length=400)]
    | Annotated[tuple[str | int | float, ...], Meta(max_length=400)]
    | None
)
ImageShape = Annotated[tuple[Size, ...], Meta(min_length=2, max_length=3)]

# The keys of `DataSettings` that also apply to a table in memory
COLUMN_SETTING_KEYS = (
    *("identifier", "drop", "categories", "numbers", "types"),
    *("missing", "decimal", "dates"),
)


@dataclass(repr=False, eq=False)
class DataSettings:
    """The `[data]` section: overrides for what the readers would otherwise detect."""

    target: Literal["auto", "classes", "numbers"] = declare_setting(
        "auto",
        'The type of the label: "classes" for classification, or "numbers" for regression. "auto" '
        'selects "classes" for text or at most 20 distinct integers.',
    )
    identifier: str | None = declare_setting(
        None,
        "The name of the column of row identifiers, which determines the split and is not a "
        "feature. None detects it by a name such as `id` or `customer_id`.",
    )
    weight: str | None = declare_setting(
        None,
        "The name of the column of sample weights for training. None weights all rows equally.",
    )
    drop: ColumnNames = declare_setting(
        (), "The names of the columns to ignore. A repeated name selects all of its columns."
    )
    categories: ColumnNames = declare_setting(
        (), "The names of the columns to read as categorical, regardless of their inferred type."
    )
    numbers: ColumnNames = declare_setting(
        (), "The names of the columns to read as numeric, regardless of their inferred type."
    )
    types: dict[str, ColumnKind] | None = declare_setting(
        None,
        'The types of columns by name, such as `{shop = "code"}`, regardless of their inferred '
        'type: "number", "integer", "boolean", "category", "code", "date", "time", "duration", '
        '"identifier", "group" or "text".',
        omit_default=True,
    )
    ratings: Literal["auto"] | tuple[str, str] | None = declare_setting(
        None,
        "The columns of the user and of the item in a table of ratings, of which only they and the "
        'label are read. "auto", the default with `[ratings]`, finds them by their names.',
        omit_default=True,
    )
    missing: str | int | float | tuple[str | int | float, ...] | None = declare_setting(
        None,
        "Values that mark a missing cell, such as -999, in addition to built-in ones such as `NA`. "
        'An empty list, or a list that contains "", switches the built-in ones off.',
        omit_default=True,
    )
    decimal: Literal["auto", "point", "comma"] = declare_setting(
        "auto",
        'The decimal separator: "point" for 1,234.5, or "comma" for 1.234,5. "auto" infers it '
        "from the values.",
    )
    dates: Literal["auto", "day-first", "month-first"] = declare_setting(
        "auto",
        'The order of the day and the month in a date such as 01/02/2024. "auto" infers it from '
        "the other dates, and reports an error if it remains ambiguous.",
    )
    header: Annotated[int, Meta(ge=0, lt=200)] | None = declare_setting(
        None,
        "The line number of the column names, counted from 1, or 0 if there is no header. None "
        "detects it.",
    )
    separator: Annotated[str, Meta(pattern=r"^[\t !#-~]$")] | None = declare_setting(
        None,
        "The character that delimits the cells of a text file. None detects a comma, a semicolon, "
        "a tab, a vertical bar or runs of whitespace.",
    )
    encoding: str | None = declare_setting(
        None,
        "The character encoding of a text file. None detects UTF-8, UTF-16 or Windows-1252; "
        'any other must be set, such as "cp1251" or "shift_jis".',
    )
    sheet: str | None = declare_setting(
        None,
        "The name of the sheet to read from a workbook. None selects the only visible sheet that "
        "contains the table.",
    )
    image_size: Annotated[int, Meta(ge=1, le=512)] = declare_setting(
        64,
        "The maximum length of the longer side of an image, in pixels. Larger image files are "
        "downscaled when they are read.",
    )
    text: str | int | None = declare_setting(
        None,
        "For sequences, the column of the texts or tokens: its name or, in a CoNLL file, its "
        "number. None detects it by a name such as `text` or `tokens`.",
        omit_default=True,
    )
    time: str | None = declare_setting(
        None,
        "For sequences, the column that orders the rows of a table with one row per step. The rows "
        "of a sequence then have the same `identifier`.",
        omit_default=True,
    )
    frame_seconds: Annotated[float, Meta(ge=0.001, le=16)] = declare_setting(
        0.3, "The duration of one frame of a piano roll in a MIDI file.", omit_default=True
    )
    mask_threshold: Annotated[int, Meta(ge=1, le=65535)] | None = declare_setting(
        None,
        "For segmentation, the gray level from which a pixel of a mask file is the label 255, "
        "while all others are 0. None keeps the labels, and uses 128 for a JPEG file.",
        omit_default=True,
    )

    @property
    def text_column(self) -> str | None:
        """The `text` setting as a string."""
        return None if self.text is None else str(self.text)

    @property
    def missing_tokens(self) -> list[str]:
        """The `missing` setting as strings. It contains "" if the built-in ones are off."""
        if self.missing is None:
            return []
        return list(map(str, to_tuple(self.missing))) or [""]

    def to_key_dict(self) -> SettingsDict:
        """Return the settings for a cache key, in which the default of `missing` is ``()``."""
        values = {"missing": ()} | settings_to_dict(self)
        return values | {"missing": self.missing_tokens} if self.missing == () else values


@dataclass(repr=False, eq=False)
class SplitSettings:
    """The `[split]` section: the assignment of rows to the training, validation and test sets."""

    validation: Fraction = declare_setting(
        0.1,
        "The expected fraction of the non-test rows that forms the validation set. It is ignored "
        "if `folds` is set.",
    )
    test: Fraction = declare_setting(
        0.2,
        "The expected fraction of all rows that forms the test set. It is ignored if the data "
        "source defines its own test set.",
    )
    folds: Annotated[int, Meta(ge=2, le=100)] | None = declare_setting(
        None,
        "The number of cross-validation folds into which the non-test rows are divided. None "
        "splits them by `validation` instead.",
    )
    fold: Count = declare_setting(
        1, "The fold, counted from 1, that forms the validation set if `folds` is set."
    )
    seed: Seed = declare_setting(0, "The seed of the hash that assigns each row to a set.")
    group: str | None = declare_setting(
        None,
        "The name of a column whose equal values must be in one set, such as a patient's number. "
        "None uses any column whose type is group. For segmentation, it is the name of an array, "
        "or a regular expression whose match in a file's name is the group.",
        omit_default=True,
    )
    time: str | None = declare_setting(
        None,
        "The name of a column of dates or numbers. The test set is then the latest rows, and the "
        "validation set the latest of the others. None assigns rows by a hash.",
        omit_default=True,
    )


@dataclass(repr=False, eq=False)
class WhitenerSettings:
    """The parameters of `Whitener`."""

    n_components: ComponentCount = declare_setting(
        None,
        "The number of principal components to keep or, as a float in (0, 1], the fraction of the "
        "variance that they must explain. None keeps all components.",
        kw_only=False,
    )
    whiten: Literal["none", "pca", "zca"] = declare_setting(
        "pca",
        'The whitening method: "none" only projects onto the principal axes, "pca" also scales '
        'each component to unit variance, and "zca" then rotates back to the original columns.',
    )
    epsilon: NonNegativeFloat = declare_setting(
        0.0,
        "A constant that is added to each component's variance before whitening, which limits the "
        "amplification of noise.",
    )


@dataclass(repr=False, eq=False)
class PreprocessSettings(WhitenerSettings):
    """The `[preprocess]` section, and the `preprocess` parameter of the estimators."""

    n_components: ComponentCount = declare_setting(
        None,
        "The number of principal components to keep or, as a float in (0, 1], the fraction of the "
        "variance that they must explain. None applies PCA only if `whiten` requires it, and then "
        'keeps all components unless `whiten` is "auto".',
        kw_only=False,
    )
    whiten: Literal["auto", "none", "pca", "zca", "photographs"] = declare_setting(  # type: ignore[assignment]
        "auto",
        'The whitening after scaling: "none" disables it, "pca" scales each principal component to '
        'unit variance, and "zca" then rotates back to the original columns. "auto" selects "pca" '
        "if `n_components` is set, or if a few components explain nearly all the variance of 50 to "
        '2,000 automatically standardized columns. "photographs", the default for a convolutional '
        "RBM, whitens the spatial frequencies and colors of automatically scaled images, unless "
        "they have a black or white background.",
    )
    scale: Literal["auto", "none", "range", "columns", "standard"] = declare_setting(
        "auto",
        'The scaling of numeric columns: "none" keeps the values, "range" maps the common range of '
        'all columns to [0, 1], "columns" maps each column\'s range to [0, 1], and "standard" '
        'gives each column mean 0 and variance 1. "auto" brings images, sparse counts and columns '
        "with a common range into [0, 1], and standardizes other data outside [0, 1].",
    )
    threshold: Fraction | None = declare_setting(
        None,
        "The binarization threshold: scaled values above it become 1, and the others 0. If it is "
        'set, `scale="auto"` means "range".',
    )
    image: ImageShape | None = declare_setting(
        None,
        "The shape of the image in each row: the height, the width and optionally the channel "
        "count. None uses the shape that the data source reports; without one, a model that needs "
        "images assumes square grayscale ones.",
    )
    outliers: Literal["auto", "keep"] = declare_setting(
        "auto",
        'The handling of extreme values, except in images: "auto" compresses long tails if `scale` '
        'is "auto", bounds the inputs of a prediction, and protects a regression from extreme '
        'labels. "keep" uses all values as they are.',
        omit_default=True,
    )
    bins: BinCount = declare_setting(
        None,
        "The approximate number of bins into which each numeric column is discretized, which lets "
        'a Boltzmann machine keep its point masses, skew and missing rate. "auto", the default of '
        "`RBM`, gives up to 48 bins to the columns of a table, unless `scale`, `whiten` or "
        "`visible` requires numbers. None keeps the numbers.",
        omit_default=True,
    )
    alphabet: Alphabet = declare_setting(
        None,
        'The states of every categorical column, as a list or a string such as "ACGT-". '
        "Each gets a unit, even where the training rows lack it. None uses the states that occur.",
        omit_default=True,
    )

    @property
    def alphabet_states(self) -> list[str]:
        """The `alphabet` setting as distinct strings."""
        return list(dict.fromkeys(map(str, self.alphabet or ())))

    @property
    def rotates(self) -> bool:
        """Whether these settings request PCA explicitly, whatever the data are."""
        return self.whiten in ("pca", "zca") or self.n_components is not None
