"""The figures of the manual that accompany no table."""

import math
from functools import partial

import numpy as np
lazy from sklearn.datasets import load_sample_images
lazy from sklearn.feature_extraction.image import extract_patches_2d

from benchmarks.datasets import load_images
from benchmarks.figures import save_figure
from benchmarks.results import ResultTable
lazy from dbnpipe import RBM, SpikingRBM, Whitener
lazy from dbnpipe.report import plots

PATCH_SHAPE = (12, 12)
PATCHES_PER_PHOTOGRAPH = 50_000


def load_whitened_patches():
    """Load patches of scikit-learn's photographs by danielbuechele and vultilion (CC BY 2.0)."""
    patches = [
        extract_patches_2d(
            photograph.mean(axis=2), PATCH_SHAPE, max_patches=PATCHES_PER_PHOTOGRAPH, random_state=0
        )
        for photograph in load_sample_images().images
    ]
    rows = np.vstack(patches).reshape(-1, math.prod(PATCH_SHAPE))
    rows -= rows.mean(axis=1, keepdims=True)
    # Without contrast normalization, the few patches of the highest contrast would dominate.
    rows /= np.sqrt(rows.var(axis=1, keepdims=True) + 10)
    return Whitener(whiten="zca", epsilon=0.3).fit_transform(rows)


def save_edge_filters(file_name):
    """Train a Gaussian RBM on image patches, and draw its filters."""
    model = RBM(
        100,
        method="cd",
        optimizer="adamw",
        learning_rate=0.003,
        centering=True,
        n_iter=50,
        batch_size=100,
        sparsity=0.03,
        random_state=0,
    )
    model.fit(load_whitened_patches())
    save_figure(file_name, partial(plots.filters, model, image=PATCH_SHAPE, count=100), (5, 5))


def save_spike_raster(file_name):
    """Train a spiking RBM on MNIST, and draw its spikes for the first six test digits."""
    model = SpikingRBM(n_iter=3, random_state=0).fit(*load_images("mnist"))
    test_rows = load_images("mnist", "test").rows[:6]
    save_figure(file_name, partial(plots.spikes, model, X=test_rows), (9, 3.8))


FIGURES = {"edges.png": save_edge_filters, "spikes.png": save_spike_raster}


def save_figures(file_names):
    for file_name in file_names:
        FIGURES[file_name](file_name)
        yield {"Written": f"docs/{file_name}"}


RESULT_TABLES = [ResultTable("figures", FIGURES, save_figures)]
