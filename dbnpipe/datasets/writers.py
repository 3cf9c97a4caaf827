"""Writing predictions and generated rows, in the format that the file extension selects."""

import math
import shutil
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
lazy import pyarrow.parquet as pq
lazy from PIL import Image

from dbnpipe import limits
from dbnpipe.datasets.arrays import IDX_DTYPE_BY_CODE
from dbnpipe.datasets.csv_writer import SourceStyle, write_csv
from dbnpipe.datasets.decompression import OPENER_BY_SUFFIX
from dbnpipe.datasets.formats import detect_format
from dbnpipe.errors import InputError
from dbnpipe.tables.formatting import format_cells
from dbnpipe.utils.atomic_io import replace_atomically
from dbnpipe.utils.blockwise import NpyWriter
from dbnpipe.utils.image_grid import make_image_grid
lazy from dbnpipe.datasets.workbook_writer import write_workbook
lazy from dbnpipe.tables.fasta import write_fasta

# The same rows twice: named columns for table formats, and one array for the other formats
type OutputBlock = tuple[pa.Table, np.ndarray]

_IDX_FLOAT32_CODE = 13
_IDX_FLOAT64_CODE = 14
SEPARATOR_BY_FORMAT = {".csv": ",", ".tsv": "\t"}


def write_output(
    blocks: Iterable[OutputBlock], output: Path | None, csv_style: SourceStyle | None = None
) -> None:
    """Write `blocks` atomically to the file `output`, or as CSV to stdout if it is None.

    The extension selects the format, and may be followed by .gz, .bz2 or .xz.
    """
    if output is None:
        write_csv((table for table, _ in blocks), sys.stdout.buffer, ",", csv_style)
        return
    if output.is_dir():
        raise InputError(f"cannot write {output}: it is a directory")
    file_format = _detect_output_format(output)
    write_file = WRITER_BY_FORMAT.get(file_format)
    if separator := SEPARATOR_BY_FORMAT.get(file_format):
        write_file = partial(_write_delimited, separator=separator, style=csv_style)
    if write_file is None:
        extensions = ", ".join([*SEPARATOR_BY_FORMAT, *WRITER_BY_FORMAT])
        raise InputError(f"cannot write {output}: the file extension must be one of {extensions}")
    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: the directory {output.parent} does not exist")

    output = output.resolve()  # writes through a symbolic link instead of replacing it
    open_compressed = OPENER_BY_SUFFIX.get(output.suffix.lower())
    # The temporary path is in a private directory, which also takes intermediate files.
    with replace_atomically(output) as temporary_path:
        if open_compressed is None:
            write_file(iter(blocks), temporary_path)
        else:
            uncompressed_path = temporary_path.with_name("uncompressed")
            write_file(iter(blocks), uncompressed_path)
            with (
                uncompressed_path.open("rb") as source,
                open_compressed(temporary_path, "wb") as target,
            ):
                shutil.copyfileobj(source, target)


def has_column_types(output: Path | None) -> bool:
    """Return whether `output` is a table format in which numbers differ from text."""
    return output is not None and _detect_output_format(output) in (".parquet", ".xlsx")


def _detect_output_format(output: Path) -> str:
    # `detect_format` would try to open an archive.
    return ".zip" if output.suffix.lower() == ".zip" else detect_format(output)


def _write_delimited(
    blocks: Iterator[OutputBlock], path: Path, separator: str, style: SourceStyle | None
) -> None:
    with path.open("wb") as file:
        write_csv((table for table, _ in blocks), file, separator, style)


def _write_parquet(blocks: Iterator[OutputBlock], path: Path) -> None:
    tables = (_format_unions(table) for table, _ in blocks)
    first_table = next(tables)
    with pq.ParquetWriter(path, first_table.schema) as writer:
        for table in chain([first_table], tables):
            for field, first_field in zip(table.schema, first_table.schema, strict=True):
                if field.type != first_field.type:
                    raise InputError(
                        f"the column {field.name!r} has values of the types {first_field.type} "
                        f"and {field.type}, which .parquet cannot hold; write .csv"
                    )
            writer.write_table(table)


def _format_unions(table: pa.Table) -> pa.Table:
    """Convert columns of mixed types to text, as Parquet has no unions."""
    for index, field in enumerate(table.schema):
        if pa.types.is_union(field.type):
            table = table.set_column(index, field.name, format_cells(table[index].combine_chunks()))
    return table


def _write_xlsx(blocks: Iterator[OutputBlock], path: Path) -> None:
    write_workbook((table for table, _ in blocks), path)


def _write_npy(blocks: Iterator[OutputBlock], path: Path) -> None:
    with path.open("wb") as file:
        writer = NpyWriter(file)
        for _, array in blocks:
            writer.append(array)
        writer.finalize_file()


def _write_npz(blocks: Iterator[OutputBlock], path: Path) -> None:
    member_path = path.with_name("npz-member")
    _write_npy(blocks, member_path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(member_path, "arr_0.npy")


def _write_idx(blocks: Iterator[OutputBlock], path: Path) -> None:
    with path.open("wb") as file:
        row_count = 0
        for _, array in blocks:
            if array.dtype.kind not in "biuf":
                raise InputError("the IDX format cannot store class names; write .csv or .npy")
            dtype_code = _IDX_FLOAT32_CODE if array.dtype == np.float32 else _IDX_FLOAT64_CODE
            header_size = 4 + 4 * array.ndim
            file.seek(max(file.tell(), header_size))
            file.write(array.astype(IDX_DTYPE_BY_CODE[dtype_code]).tobytes())
            row_count += len(array)
        # The header comes last, because it contains the row count.
        file.seek(0)
        file.write(bytes([0, 0, dtype_code, array.ndim]))
        file.write(np.array([row_count, *array.shape[1:]], ">u4").tobytes())


def _write_png(blocks: Iterator[OutputBlock], path: Path) -> None:
    """Write all images as one grid, with gray for NaN."""
    arrays = []
    pixel_count = 0
    for _, array in blocks:
        if array.ndim < 3:
            raise InputError(
                "cannot write .png, because the output rows are not images; write .csv or .npy"
            )
        arrays.append(array)
        pixel_count += math.prod(array.shape[:3])
        if pixel_count > limits.MAX_IMAGE_PIXELS:
            raise InputError(
                f"the images exceed the .png limit of {limits.MAX_IMAGE_PIXELS:,} pixels in "
                "total; write .npy"
            )
    images = np.concatenate(arrays)
    grid = make_image_grid(images.reshape(len(images), -1), images.shape[1:])
    Image.fromarray(np.nan_to_num(grid, nan=128).astype(np.uint8)).save(path, "PNG")


WRITER_BY_FORMAT: dict[str, Callable[[Iterator[OutputBlock], Path], None]] = {
    ".parquet": _write_parquet,
    ".xlsx": _write_xlsx,
    ".npy": _write_npy,
    ".npz": _write_npz,
    ".idx": _write_idx,
    ".png": _write_png,
    ".fasta": lambda blocks, path: write_fasta((table for table, _ in blocks), path),
}
