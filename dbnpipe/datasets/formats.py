"""Inferring the format and the role of a file, mostly from its name."""

import codecs
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from dbnpipe.errors import InputError

type SourceKind = Literal[
    "tables", "arrays", "images", "conll", "json_lines", "texts", "piano_rolls", "midi", "rasters"
]
# What a recurrent model predicts: each step's tag, each sequence's class, or the next frame
type SequenceTask = Literal["tags", "classes", "frames"]
# The tasks whose rows vary in size. Segmentation predicts "masks".
type StructuredTask = Literal["tags", "classes", "frames", "masks"]

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
FASTA_FORMATS = (".fasta", ".fa", ".faa", ".fna", ".fas", ".afa", ".a2m", ".a3m")
_TABLE_KINDS: dict[str, SourceKind] = dict.fromkeys(
    (".csv", ".tsv", ".parquet", ".pq", ".xlsx", ".xlsm"), "tables"
)
KIND_BY_FORMAT: dict[str, SourceKind] = {
    **_TABLE_KINDS,
    **dict.fromkeys(FASTA_FORMATS, "tables"),
    **dict.fromkeys((".npy", ".npz", ".idx"), "arrays"),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp"), "images"),
    **dict.fromkeys((".tif", ".tiff", ".pgm", ".ppm", ".pbm"), "images"),
}
_RECORD_KINDS: dict[str, SourceKind] = {
    **_TABLE_KINDS,
    **dict.fromkeys((".jsonl", ".ndjson"), "json_lines"),
}
STRUCTURED_KINDS: dict[StructuredTask, dict[str, SourceKind]] = {
    "tags": {
        **dict.fromkeys((".conll", ".conllu", ".iob", ".iob2", ".bio", ".txt"), "conll"),
        **_RECORD_KINDS,
    },
    "classes": {".txt": "texts", **_RECORD_KINDS},
    "frames": {
        **dict.fromkeys((".mid", ".midi"), "midi"),
        **dict.fromkeys((".json", ".mat", ".npy", ".npz"), "piano_rolls"),
        **_TABLE_KINDS,
    },
    "masks": {
        suffix: "rasters"
        for suffix, kind in KIND_BY_FORMAT.items()
        if kind == "images" or suffix in (".npy", ".npz")
    },
}
RECIPE_BY_STRUCTURED_TASK = {
    "tags": "tagger",
    "classes": "lstm",
    "frames": "rnnrbm",
    "masks": "unet",
}
# These are read as tables if a path or a glob names them, but skipped in a directory.
GENERIC_TEXT_FORMATS = (".txt", ".dat", ".data", ".tab", ".psv")

SIGNATURE_BYTES = 2**16

# Each format's pattern for the start of a file, and a way to convert it.
_UNSUPPORTED_FORMATS = {
    "a SQLite database": (rb"SQLite format 3\0", "export one table as CSV or Parquet"),
    "an ARFF file": (rb"(?i)(?:\s|%[^\r\n]*+)*+@relation\s", "convert it to CSV"),
    "a libsvm file": (
        # A label and index:value pairs, one of which is not a time such as 9:30 or 1:23.4.
        rb"(?:\s|#[^\r\n]*+)*+(?:[-+.,\deE]++[ \r\n]++)++(?:qid:\d++ )?"
        rb"(?:\d++:[0-5]\d(?:\.\d++)?(?: ++|(?=\s)|\Z))*+\d++:[-+.\deE]++\s",
        "convert it with sklearn.datasets.load_svmlight_file and scipy.sparse.save_npz",
    ),
}
_LABEL_NAME = re.compile(r"(?i)(^|[\W_])(y|labels?|targets?)($|[\W_\d])")
_TEST_SET_NAME = re.compile(r"(?i)(^|[\W_])(test|testing|t10k)($|[\W_])")
_VALIDATION_SET_NAME = re.compile(r"(?i)(^|[\W_])(val|valid|validation|dev)($|[\W_])")
_TEST_DIRECTORIES = ("test", "testing")
_SPLIT_DIRECTORIES = ("train", "training", "val", "valid", "validation", *_TEST_DIRECTORIES)


class ImageRole(NamedTuple):
    """What the directories above an image say about it."""

    class_name: str | None
    is_test: bool


def detect_format(path: Path) -> str:
    """Return the lowercase suffix without compression, such as ".csv" for "A.CSV.gz"."""
    name = path.name.lower()
    if name.endswith(".zip"):
        name = get_single_zip_member(path).lower()
    elif name.endswith(COMPRESSION_SUFFIXES):
        name = Path(name).stem
    return ".idx" if re.search(r"idx\d(-\w+)?$", name) else Path(name).suffix


def check_supported_content(path: Path, name: str) -> None:
    """Raise if the file `path` has a known format that is not supported. `name` is for messages."""
    with path.open("rb") as file:
        head = file.read(SIGNATURE_BYTES).removeprefix(codecs.BOM_UTF8)
    for description, (pattern, hint) in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, head):
            raise InputError(f"{name} is {description}, which is not supported; {hint}")


def list_zip_members(path: Path) -> list[str]:
    """Return the names of the files in a zip archive, without hidden ones."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        raise InputError(f"{path} is truncated, or is not a zip archive") from None
    return [name for name in names if not name.endswith("/") and not is_hidden(Path(name).parts)]


def get_single_zip_member(path: Path) -> str:
    names = list_zip_members(path)
    if len(names) != 1:
        raise InputError(
            f"{path} contains {len(names)} files, but a zip archive must contain exactly one; "
            "extract it and pass the directory"
        )
    return names[0]


def escape_file_name(name: str) -> str:
    """Replace the bytes of `name` that are not UTF-8, which Arrow and JSON reject, by escapes."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def is_hidden(path_parts: Sequence[str]) -> bool:
    """Return whether a path is a dotfile, an Office lock file or macOS archive metadata."""
    return any(part.startswith((".", "~$", "__MACOSX")) for part in path_parts)


def is_label_name(name: str) -> bool:
    return bool(_LABEL_NAME.search(name))


def is_test_set_name(name: str) -> bool:
    return bool(_TEST_SET_NAME.search(name))


def find_split_name(name: str) -> str:
    """Return "test" or "validation" if a word of `name` says so, and otherwise ""."""
    if is_test_set_name(name):
        return "test"
    return "validation" if _VALIDATION_SET_NAME.search(name) else ""


def parse_image_path(relative_path: str) -> ImageRole:
    """Parse a path of the form ``[split/][class/...]file``."""
    directories = list(Path(relative_path).parts[:-1])
    top_directory = directories[0].lower() if directories else ""
    if top_directory in _SPLIT_DIRECTORIES:
        del directories[0]
    return ImageRole(
        class_name=directories[0] if directories else None,
        is_test=top_directory in _TEST_DIRECTORIES,
    )
