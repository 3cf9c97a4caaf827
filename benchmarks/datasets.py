"""The data and the seeds that several suites share."""

import os
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

lazy from dbnpipe.datasets.catalog import CATALOG
lazy from dbnpipe.datasets.download import download_dataset

SEEDS = (0, 1, 2)
IMAGE_SHAPE = (28, 28)  # of MNIST and Fashion-MNIST
PIXEL_COUNT = 784
CLASS_COUNT = 10


class LabeledRows(NamedTuple):
    """A matrix of shape (row_count, column_count), and a class index for each row."""

    rows: np.ndarray
    labels: np.ndarray

    def select_rows(self, indices):
        return LabeledRows(self.rows[indices], self.labels[indices])


def get_mirror_path(*parts):
    """Return an absolute path in the directory that DBNPIPE_MIRROR names."""
    return Path(os.environ["DBNPIPE_MIRROR"], *parts).absolute()


@cache
def load_images(dataset, split="train"):
    """Load the "train" or "test" `split` of "mnist" or "fashion-mnist", with pixels in [0, 1]."""
    file_name = f"dbnpipe-benchmarks-{os.getuid()}-{dataset}-{split}.npz"
    cache_path = Path(tempfile.gettempdir(), file_name)
    if not cache_path.exists():
        data = download_dataset(CATALOG[dataset])
        is_in_split = data.official_test == (split == "test")
        np.savez(cache_path, rows=data.rows[is_in_split], labels=data.labels[is_in_split])
    with np.load(cache_path) as arrays:
        return LabeledRows(arrays["rows"] / np.float32(255), arrays["labels"].astype(np.int64))


@cache
def _binarize_mnist():
    rng = np.random.default_rng(0)
    binary_rows = {}
    for split in ("train", "test"):
        probabilities = load_images("mnist", split).rows
        uniforms = rng.random(probabilities.shape, np.float32)
        binary_rows[split] = (uniforms < probabilities).astype(np.float32)
    return binary_rows


def load_binarized_mnist(split="train"):
    """Load one fixed sample of MNIST in which each pixel is 1 with its value as the probability."""
    return _binarize_mnist()[split]


def generate_low_rank_rows(row_count, column_count, rank=20):
    """Generate a random matrix of the given `rank`, plus standard normal noise."""
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((row_count, rank), np.float32)
    loadings = rng.standard_normal((rank, column_count), np.float32)
    return factors @ loadings + rng.standard_normal((row_count, column_count), np.float32)


def load_haplotypes():
    """Load 961 haplotypes of the 1000 Genomes Project, as rows of 805 binary sites."""
    with np.load(get_mirror_path("genomes/haplotypes.npz")) as arrays:
        return arrays["x"]
