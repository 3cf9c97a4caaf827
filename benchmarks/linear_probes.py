"""The accuracy of a linear classifier on frozen features of MNIST."""

from functools import partial

import numpy as np
lazy from matplotlib.figure import Figure

from benchmarks.datasets import SEEDS, load_images
from benchmarks.figures import DOCS_DIRECTORY
from benchmarks.harness import time_call
from benchmarks.recipes import load_parameters
from benchmarks.results import ResultTable
lazy from dbnpipe import DBN, ContrastiveEncoder, DBNClassifier, DeepAutoencoder, Whitener
lazy from dbnpipe.report import plots

PLOTTED_FEATURES = ("`default` autoencoder", "contrastive")


def fit_autoencoder(rows):
    stack = DBN(**load_parameters("default", "pretrain"), random_state=0).fit(rows)
    autoencoder = DeepAutoencoder(**load_parameters("default", "autoencoder"), random_state=0)
    return autoencoder.fit(rows, start=stack)


def fit_contrastive_encoder(rows, **changes):
    parameters = load_parameters("contrastive", "contrastive")
    parameters |= {"views": "image", "random_state": 0, **changes}
    return ContrastiveEncoder(**parameters).fit(rows)


# Each function fits a feature extractor on rows, and returns it.
FEATURE_TRAINERS = {
    "raw pixels": lambda _rows: None,
    "PCA": lambda rows: Whitener(100).fit(rows),
    "`default` autoencoder": fit_autoencoder,
    "contrastive encoder, untrained": partial(fit_contrastive_encoder, n_iter=0),
    "contrastive, with a memory bank": partial(fit_contrastive_encoder, negatives="bank"),
    "contrastive": fit_contrastive_encoder,
}


def measure_probes(feature_names):
    """Yield mean accuracies over `SEEDS`. With both `PLOTTED_FEATURES`, write embeddings.png."""
    train = load_images("mnist")
    test = load_images("mnist", "test")
    figure = Figure((10, 4.2), dpi=100, layout="tight")
    axes = dict(zip(PLOTTED_FEATURES, figure.subplots(1, 2), strict=True))
    for name in feature_names:
        extractor, seconds = time_call(FEATURE_TRAINERS[name], train.rows)
        training_features = train.rows
        test_features = test.rows
        if extractor is not None:
            training_features = extractor.transform(train.rows)
            test_features = extractor.transform(test.rows)
        probe = DBNClassifier([], init="random", learning_rate=0.003, preprocess={"whiten": "none"})
        accuracies = []
        for seed in SEEDS:
            probe.set_params(random_state=seed).fit(training_features, train.labels)
            accuracies.append(probe.score(test_features, test.labels))
        if name in axes:
            plots.codes(extractor, axes[name], test.rows, test.labels, method="tsne")
            axes[name].set_title(name.replace("`", ""))
        yield {
            "Features": name,
            "Dimensions": training_features.shape[1],
            "Accuracy": f"{np.mean(accuracies):.2%}",
            "Training seconds": round(seconds),
        }
    if axes.keys() <= set(feature_names):
        figure.savefig(DOCS_DIRECTORY / "embeddings.png")


RESULT_TABLES = [ResultTable("probes", FEATURE_TRAINERS, measure_probes)]
