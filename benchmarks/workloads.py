"""The RBM and MLP training workloads: one epoch, on the same rows in each library."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import expit

from benchmarks.datasets import CLASS_COUNT, PIXEL_COUNT, LabeledRows, load_images

HELD_OUT_ROW_COUNT = 1000
DEFAULTS_EPOCH_COUNT = 5  # half of the shortest default
HIDDEN_SOURCE_COLUMN_COUNT = 1000
WHITENED_SOURCE_COLUMN_COUNT = 150
SOURCE_LABELS = {"hidden": "no zeros", "fashion-mnist": "Fashion-MNIST", "whitened": "whitened"}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The data and the settings of one epoch.

    Attributes
    ----------
    source : str
        "mnist" or "fashion-mnist"; "hidden" for sigmoid activations of MNIST, which have no zeros,
        like the input of a DBN's upper layers; "whitened" for MNIST's whitened principal
        components; or "random" for uniform values.
    random_column_count, random_density : int, float
        The width of "random" rows, and the fraction of their values that is nonzero.
    uses_defaults : bool
        Whether dbnpipe keeps its estimator's default settings, instead of plain SGD on sigmoid
        units. An RBM is then centered, which the baselines omit. An MLP has rectified units and
        AdamW in every library. dbnpipe's time is the mean epoch of a fit of several, which share
        its preprocessing and initialization.
    """

    batch_size: int
    row_count: int
    source: str = "mnist"
    random_column_count: int = 0
    random_density: float = 1
    learning_rate: float = 0.05
    uses_defaults: bool = False

    @property
    def epoch_count(self):
        """Of dbnpipe's fit."""
        return DEFAULTS_EPOCH_COUNT if self.uses_defaults else 1

    @property
    def column_count(self):
        column_counts = {
            "hidden": HIDDEN_SOURCE_COLUMN_COUNT,
            "whitened": WHITENED_SOURCE_COLUMN_COUNT,
            "random": self.random_column_count,
        }
        return column_counts.get(self.source, PIXEL_COUNT)

    def format_shape(self, layer_sizes, *details):
        """Join the input width and `layer_sizes`, any notable source, `details` and the batch."""
        sizes = "-".join(map(str, [self.column_count, *layer_sizes]))
        parts = [sizes, SOURCE_LABELS.get(self.source), *details, f"batch {self.batch_size}"]
        return ", ".join(filter(None, parts))

    def load_data(self):
        """Return the training rows and the held-out rows, each as `LabeledRows`."""
        rng = np.random.default_rng(0)
        total_row_count = self.row_count + HELD_OUT_ROW_COUNT
        if self.source == "random":
            rows = rng.random((total_row_count, self.column_count), np.float32)
            rows *= rng.random(rows.shape, np.float32) < self.random_density
            labels = np.arange(total_row_count) % CLASS_COUNT
        else:
            dataset = "fashion-mnist" if self.source == "fashion-mnist" else "mnist"
            rows, labels = load_images(dataset).select_rows(slice(total_row_count))

        if self.source == "hidden":
            weights = rng.normal(0, 0.15, (PIXEL_COUNT, self.column_count)).astype(np.float32)
            rows = expit(rows @ weights - 2)
        elif self.source == "whitened":
            variances, axes = np.linalg.eigh(np.cov(rows.T))
            largest = slice(-self.column_count, None)
            whitening_matrix = axes[:, largest] / np.sqrt(variances[largest])
            rows = ((rows - rows.mean(axis=0)) @ whitening_matrix).astype(np.float32)

        train = LabeledRows(rows[: self.row_count], labels[: self.row_count])
        held_out = LabeledRows(rows[self.row_count :], labels[self.row_count :])
        return train, held_out


@dataclass(frozen=True, kw_only=True)
class RBMWorkload(Workload):
    """CD-k or PCD-k. The statistics use hidden means, and visible samples in the negative phase."""

    hidden_size: int
    k: int = 1
    is_persistent: bool = False

    @property
    def is_gaussian(self):
        """Whether the visible units are Gaussian rather than Bernoulli."""
        return self.source == "whitened"

    def describe_shape(self):
        method = "PCD" if self.is_persistent else "CD"
        return self.format_shape([self.hidden_size], f"{method}-{self.k}")

    def count_dense_flops(self):
        """Count the floating-point operations of the epoch's matmuls, without skipping zeros."""
        matmul_count = 3 + 2 * self.k
        return 2 * self.row_count * self.column_count * self.hidden_size * matmul_count


@dataclass(frozen=True, kw_only=True)
class MLPWorkload(Workload):
    """Hidden layers with random initial weights, and a softmax output."""

    hidden_sizes: tuple[int, ...]

    def describe_shape(self):
        return self.format_shape([*self.hidden_sizes, CLASS_COUNT])

    def count_dense_flops(self):
        """Count the floating-point operations of the epoch's matmuls, without skipping zeros."""
        sizes = [self.column_count, *self.hidden_sizes, CLASS_COUNT]
        weight_counts = [fan_in * fan_out for fan_in, fan_out in pairwise(sizes)]
        # Each layer has three matmuls, except that the first needs no input gradient.
        return 2 * self.row_count * (3 * sum(weight_counts) - weight_counts[0])


STANDARD_WORKLOADS = {
    "rbm-tutorial": RBMWorkload(
        hidden_size=500, batch_size=20, k=15, is_persistent=True, row_count=4000
    ),
    "dbn-layer1": RBMWorkload(hidden_size=1000, batch_size=10, row_count=10_000),
    "dbn-layer2": RBMWorkload(hidden_size=1000, batch_size=10, row_count=10_000, source="hidden"),
    "rbm-sklearn": RBMWorkload(
        hidden_size=256, batch_size=10, is_persistent=True, row_count=20_000
    ),
    "rbm-batch100": RBMWorkload(hidden_size=500, batch_size=100, row_count=30_000),
    "rbm-chains500": RBMWorkload(
        hidden_size=1000, batch_size=500, k=10, is_persistent=True, row_count=5000
    ),
    "mlp-tutorial": MLPWorkload(hidden_sizes=(500,), batch_size=20, row_count=30_000),
    "dbn-finetune": MLPWorkload(
        hidden_sizes=(1000, 1000, 1000), batch_size=10, row_count=4000, learning_rate=0.01
    ),
    "mlp-batch128": MLPWorkload(
        hidden_sizes=(500, 500, 2000), batch_size=128, row_count=12_800, learning_rate=0.01
    ),
}
OTHER_INPUT_WORKLOADS = {
    "rbm-fashion": RBMWorkload(
        hidden_size=500, batch_size=20, row_count=10_000, source="fashion-mnist"
    ),
    "rbm-whitened": RBMWorkload(
        hidden_size=500, batch_size=50, row_count=20_000, source="whitened", learning_rate=0.002
    ),
    "mlp-fashion": MLPWorkload(
        hidden_sizes=(500, 500), batch_size=32, row_count=9600, source="fashion-mnist"
    ),
    "mlp-whitened": MLPWorkload(
        hidden_sizes=(500, 500), batch_size=50, row_count=20_000, source="whitened"
    ),
}
LARGE_WORKLOADS = {
    "rbm-batch1000": RBMWorkload(hidden_size=2000, batch_size=1000, row_count=20_000),
    "mlp-batch1000": MLPWorkload(hidden_sizes=(2000, 2000), batch_size=1000, row_count=20_000),
}
SMALL_WORKLOADS = {
    "tiny RBM": RBMWorkload(
        hidden_size=16, batch_size=5, row_count=20_000, source="random", random_column_count=20
    ),
    "small RBM": RBMWorkload(
        hidden_size=100, batch_size=10, row_count=20_000, source="random", random_column_count=300
    ),
    "small MLP": MLPWorkload(
        hidden_sizes=(128, 128),
        batch_size=32,
        row_count=32_000,
        source="random",
        random_column_count=64,
    ),
}
