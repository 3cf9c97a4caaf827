"""Small labeled images, and helpers that store a source as a `MemmapDataset`."""

import tempfile
from pathlib import Path

import numpy as np

from dbnpipe.datasets.memmap_dataset import MemmapDataset, write_dataset
from dbnpipe.datasets.readers import open_training_source
from dbnpipe.datasets.sources import Source
from dbnpipe.datasets.splits import SPLIT_NAMES, split_rows
from dbnpipe.settings import DataSettings, SplitSettings

IMAGES = np.random.default_rng(0).integers(256, size=(40, 4, 3), dtype=np.uint8)
IMAGES[IMAGES < 150] = 0
FLAT_IMAGES = IMAGES.reshape(40, 12)
LABELS = np.arange(40, dtype=np.uint8) % 3


def store_dataset(location, label="", **settings):
    """Store a source in a new hidden subdirectory of the working directory."""
    directory = Path(tempfile.mkdtemp(prefix=".dataset-", dir=Path.cwd()))
    source = Source.from_location(location, label)
    data_settings = DataSettings(**settings)
    with open_training_source(source, data_settings) as stream:
        write_dataset(stream, directory, data_settings)
    dataset = MemmapDataset(directory)
    assert source.has_labels == bool(dataset.metadata.label)
    return dataset


def get_all_labels(dataset):
    _, labels = dataset.get_labels(np.arange(dataset.metadata.row_count))
    return labels


def assign_splits(rows, official_test=None, schema=None, identifiers=None, **settings):
    """Return the name of each row's split."""
    row_count = rows.shape[0]
    if official_test is None:
        official_test = np.zeros(row_count, bool)
    indices = split_rows(rows, official_test, SplitSettings(**settings), schema, identifiers)
    assert sum(map(len, indices.values())) == row_count
    split_names = np.full(row_count, None)
    for name in SPLIT_NAMES:
        split_names[indices[name]] = name
    return split_names


def assign_dataset_splits(dataset):
    official_test = dataset.load_array("official_test")
    return assign_splits(dataset.rows, official_test, dataset.metadata.schema, dataset.identifiers)
