"""Downloading a catalog dataset, and verifying it against its digests."""

import gzip
import hashlib
import os
import zlib
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from numpy.typing import NDArray
lazy from sklearn.datasets import load_digits

from dbnpipe.datasets.arrays import read_idx
from dbnpipe.datasets.catalog import CatalogEntry, RemoteFile
from dbnpipe.errors import InputError

TIMEOUT_SECONDS = 30


@dataclass
class DownloadedDataset:
    """The training rows of a dataset, followed by its test rows."""

    rows: NDArray[np.uint8]  # (row_count, pixel_count)
    labels: NDArray[np.uint8]
    official_test: NDArray[np.bool_]  # all false if the dataset defines no test set


def download_dataset(entry: CatalogEntry) -> DownloadedDataset:
    """Load a dataset into memory, from DBNPIPE_MIRROR if possible, and else from `entry.urls`."""
    if not entry.urls:
        return _load_bundled_digits(entry)
    train_images, train_labels, test_images, test_labels = (
        read_idx(np.frombuffer(_fetch_file(entry, file), np.uint8), file.name)
        for file in entry.files
    )
    return DownloadedDataset(
        rows=np.concatenate([train_images, test_images]).reshape(-1, entry.column_count),
        labels=np.concatenate([train_labels, test_labels]),
        official_test=np.repeat([False, True], [len(train_labels), len(test_labels)]),
    )


def download_files(entry: CatalogEntry, directory: Path) -> list[Path]:
    """Write the uncompressed files of a dataset to `directory`, and return their paths."""
    paths = [directory / file.directory / file.name for file in entry.files]
    for file, path in zip(entry.files, paths, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_fetch_file(entry, file))
    return paths


def _fetch_file(entry: CatalogEntry, file: RemoteFile) -> bytes:
    """Return the decompressed content from the first URL at which it has the right digest."""
    failures = []
    for base_url in _list_base_urls(entry):
        url = f"{base_url}/{file.name}"
        try:
            with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                stream = gzip.open(response) if file.name.endswith(".gz") else response  # noqa: SIM115
                content = stream.read(file.size + 1)  # one more byte reveals an oversized file
            _verify_digest(content, file)
        except (OSError, EOFError, ValueError, HTTPException, zlib.error) as error:
            failures.append(f"{url} ({error})")
        else:
            return content
    raise InputError(
        f"could not download {entry.name}; tried {', '.join(failures)}. "
        f"Set DBNPIPE_MIRROR to a directory or URL that contains {entry.name}/{file.name}"
    )


def _list_base_urls(entry: CatalogEntry) -> list[str]:
    mirror = os.environ.get("DBNPIPE_MIRROR")
    if not mirror:
        return list(entry.urls)
    if "://" not in mirror:
        mirror = Path(mirror).expanduser().resolve().as_uri()
    return [f"{mirror.rstrip('/')}/{entry.name}", *entry.urls]


def _verify_digest(content: bytes, file: RemoteFile) -> None:
    digest = hashlib.sha256(content).hexdigest()
    if digest != file.sha256:
        raise InputError(f"the SHA-256 of {file.name} is {digest}, expected {file.sha256}")


def _load_bundled_digits(entry: CatalogEntry) -> DownloadedDataset:
    rows, labels = (array.astype(np.uint8) for array in load_digits(return_X_y=True))
    _verify_digest(rows.tobytes() + labels.tobytes(), entry.files[0])
    return DownloadedDataset(rows, labels, official_test=np.zeros(len(rows), bool))
