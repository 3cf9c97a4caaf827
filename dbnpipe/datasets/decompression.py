"""Decompressing files to disk, where they can be memory-mapped and read more than once."""

import bz2
import gzip
import lzma
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from dbnpipe import limits
from dbnpipe.datasets.formats import COMPRESSION_SUFFIXES, get_single_zip_member
from dbnpipe.errors import InputError

OPENER_BY_SUFFIX: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
CHUNK_BYTES = 2**20
ZIP_TIME_OFFSET = 10  # of the modification time and date in a local file header


def decompress_file(path: Path, scratch_directory: Path, zip_member: str | None = None) -> Path:
    """Return the path of the decompressed content, which is `path` if it is not compressed.

    Parameters
    ----------
    path : Path
    scratch_directory : Path
        The directory for the new file. The caller deletes it.
    zip_member : str, optional
        The member to extract. It implies that `path` is a zip archive, whatever its suffix.
    """
    suffix = path.suffix.lower()
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    if zip_member is None and suffix not in COMPRESSION_SUFFIXES:
        return path
    with (
        path.open("rb") as compressed_file,
        tempfile.NamedTemporaryFile(dir=scratch_directory, delete=False) as output_file,
    ):
        if zip_member or suffix == ".zip":
            member_name = zip_member or get_single_zip_member(path)
            stream = _open_zip_member(compressed_file, path, member_name)
        else:
            stream = OPENER_BY_SUFFIX[suffix](compressed_file)
        start_offset = compressed_file.tell()
        while chunk := _read_chunk(stream, path):
            output_file.write(chunk)
            _check_size(path, output_file.tell(), compressed_file.tell() - start_offset)
        if not output_file.tell():
            raise InputError(f"{path} is empty")
    return Path(output_file.name)


def repair_zip_times(path: Path, scratch_directory: Path) -> Path:
    """Return `path`, or a copy whose local headers have the times of the central directory.

    Some programs write workbooks in which they differ. Excel accepts those, but calamine does not.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile, NotImplementedError, UnicodeError:
        return path  # the reader reports it
    corrections = {}
    with path.open("rb") as file:
        for member in members:
            year, month, day, hour, minute, second = member.date_time
            dos_time = struct.pack(
                "<HH", hour << 11 | minute << 5 | second // 2, (year - 1980) << 9 | month << 5 | day
            )
            file.seek(max(0, member.header_offset))
            header = file.read(ZIP_TIME_OFFSET + len(dos_time))
            if header.startswith(b"PK\3\4") and not header.endswith(dos_time):
                corrections[member.header_offset + ZIP_TIME_OFFSET] = dos_time
        if not corrections:
            return path
        with tempfile.NamedTemporaryFile(dir=scratch_directory, delete=False) as output_file:
            file.seek(0)
            shutil.copyfileobj(file, output_file)
            for offset, dos_time in corrections.items():
                output_file.seek(offset)
                output_file.write(dos_time)
    return Path(output_file.name)


def _open_zip_member(file: IO[bytes], path: Path, member_name: str) -> IO[bytes]:
    try:
        archive = zipfile.ZipFile(file)
        member = archive.getinfo(member_name)
        _check_size(path, member.file_size, member.compress_size)
        return archive.open(member_name)
    except (zipfile.BadZipFile, RuntimeError) as error:  # encryption, or an unsupported method
        raise InputError(f"cannot decompress {path}: {error}") from None


def _read_chunk(stream: IO[bytes], path: Path) -> bytes:
    try:
        return stream.read(CHUNK_BYTES)
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is truncated or corrupt: {error}") from None


def _check_size(path: Path, decompressed_bytes: int, compressed_bytes: int) -> None:
    """Reject a decompression bomb before it fills the disk."""
    limits.check_limit(
        limits.MAX_DECOMPRESSED_BYTES, decompressed_bytes, "bytes when decompressed", path
    )
    max_bytes = limits.MAX_COMPRESSION_RATIO * compressed_bytes
    if decompressed_bytes > max(limits.RATIO_CHECK_THRESHOLD_BYTES, max_bytes):
        raise InputError(
            f"{path} exceeds the compression ratio limit of {limits.MAX_COMPRESSION_RATIO}; "
            "if the file is valid, decompress it first"
        )
