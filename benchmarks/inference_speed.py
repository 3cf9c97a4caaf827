"""The speed of `transform` and `predict`, and of PCA."""

import itertools
from functools import partial

import numpy as np
lazy import torch
lazy from scipy.sparse import random_array
lazy from sklearn.decomposition import PCA
lazy from sklearn.neural_network import BernoulliRBM, MLPClassifier

from benchmarks.comparison import Comparison, format_count
from benchmarks.datasets import CLASS_COUNT, PIXEL_COUNT, generate_low_rank_rows, load_images
from benchmarks.harness import Case
from benchmarks.models.dbm_convolutional import prepare_dbm_transform
lazy from dbnpipe import RBM, DBNClassifier, Whitener

METHODS = ("transform", "predict")
INFERENCE_ROW_COUNTS = (1, 60_000)
TORCH_BLOCK_ROW_COUNT = 2000  # blocks fit in the CPU cache, so they are faster than one matmul
SPARSE_ROW_COUNT = 20_000
SPARSE_COLUMN_COUNTS = (10_000, 100_000)
NONZEROS_PER_SPARSE_ROW = 100  # typical of bag-of-words data
LOW_RANK_SHAPES = ((500, 20_000), (5000, 20_000))


def prepare_torch_inference(method, rows):
    sizes = [PIXEL_COUNT, 500] if method == "transform" else [PIXEL_COUNT, 500, 500, CLASS_COUNT]
    modules = [torch.nn.Linear(fan_in, fan_out) for fan_in, fan_out in itertools.pairwise(sizes)]
    layers = [(module.weight.detach().T, module.bias.detach()) for module in modules]
    blocks = torch.from_numpy(rows).split(TORCH_BLOCK_ROW_COUNT)

    def forward(activations):
        for weights, bias in layers:
            logits = torch.addmm(bias, activations, weights)
            is_softmax_layer = len(bias) == CLASS_COUNT
            activations = logits.argmax(1) if is_softmax_layer else logits.sigmoid_()
        return activations

    if len(blocks) == 1:
        return Case(lambda: forward(blocks[0]))
    return Case(lambda: torch.cat([forward(block) for block in blocks]))


def prepare_dense_inference(library, method, row_count):
    """Prepare `transform` of a 784-500 RBM, or `predict` of a 784-500-500-10 MLP."""
    mnist = load_images("mnist")
    rows = mnist.rows[:row_count]
    if library == "torch":
        return prepare_torch_inference(method, rows)
    if library == "dbnpipe":
        models = {
            "transform": RBM(500, n_iter=1),
            "predict": DBNClassifier((500, 500), init="random", activation="sigmoid", n_iter=1),
        }
    else:
        models = {
            "transform": BernoulliRBM(500, n_iter=1),
            "predict": MLPClassifier((500, 500), activation="logistic", max_iter=1),
        }
    model = models[method].fit(mnist.rows[:200], mnist.labels[:200])
    bound_method = getattr(model, method)
    return Case(lambda: bound_method(rows))


def prepare_sparse_inference(library, method, column_count):
    """Prepare `transform` of an RBM or `predict` of an MLP, with 128 hidden units, on CSR rows."""
    rows = random_array(
        (SPARSE_ROW_COUNT, column_count),
        density=NONZEROS_PER_SPARSE_ROW / column_count,
        format="csr",
        dtype=np.float32,
        rng=0,
    )
    if library == "dbnpipe":
        models = {
            "transform": RBM(128, n_iter=1),
            "predict": DBNClassifier((128,), init="random", n_iter=1),
        }
    else:
        models = {
            "transform": BernoulliRBM(128, n_iter=1, batch_size=200),
            "predict": MLPClassifier((128,), max_iter=1),
        }
    model = models[method].fit(rows[:400], np.arange(400) % CLASS_COUNT)
    bound_method = getattr(model, method)
    return Case(lambda: bound_method(rows))


def prepare_pca(solver, component_count, shape=None):
    """Prepare PCA of MNIST, or of a low-rank matrix of `shape`.

    `solver` is "dbnpipe" or a solver of scikit-learn. The quality is the explained variance ratio.
    """
    rows = generate_low_rank_rows(*shape) if shape else load_images("mnist").rows
    if solver == "dbnpipe":
        model = Whitener(component_count)
    else:
        model = PCA(component_count, whiten=True, svd_solver=solver, random_state=0)
    return Case(lambda: model.fit(rows), lambda: model.explained_variance_ratio_.sum())


COMPARISONS = {
    **{
        f"`{method}`, {format_count(count, 'row')}": Comparison(
            partial(prepare_dense_inference, method=method, row_count=count), ("sklearn", "torch")
        )
        for method, count in itertools.product(METHODS, INFERENCE_ROW_COUNTS)
    },
    **{
        f"`{method}`, {count:,} sparse columns": Comparison(
            partial(prepare_sparse_inference, method=method, column_count=count), ("sklearn",)
        )
        for method, count in itertools.product(METHODS, SPARSE_COLUMN_COUNTS)
    },
    "DBM `transform`, 5,000 rows": Comparison(prepare_dbm_transform),
    "PCA of MNIST, 100 components": Comparison(
        partial(prepare_pca, component_count=100), ("covariance_eigh", "randomized")
    ),
    **{
        "PCA of {:,} x {:,}, 30 components".format(*shape): Comparison(
            partial(prepare_pca, component_count=30, shape=shape), ("randomized", "arpack")
        )
        for shape in LOW_RANK_SHAPES
    },
}
