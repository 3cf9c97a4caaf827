"""Population fractions and two-site correlations of samples of 1000 Genomes haplotypes."""

from functools import cache, partial

import numpy as np
lazy from sklearn.cluster import KMeans
lazy from sklearn.decomposition import PCA

from benchmarks.datasets import SEEDS, load_haplotypes
from benchmarks.figures import save_figure
from benchmarks.harness import time_call
from benchmarks.recipes import create_dbn_from_recipe
from benchmarks.results import ResultTable
lazy from dbnpipe import RBM

SAMPLE_COUNT = 4000
MODEL_NAMES = ("RBM()", "rbm", "genomes")  # the last two are recipes


@cache
def cluster_haplotypes():
    """Return the rows, and a clustering into the three populations."""
    rows = load_haplotypes().astype(np.float32)
    return rows, KMeans(3, n_init=3, random_state=0).fit(rows)


def measure_samples(samples):
    """Return the largest error of a population's fraction, and the two-site correlation."""
    rows, clustering = cluster_haplotypes()
    fractions = [np.bincount(clustering.predict(x), minlength=3) / len(x) for x in (rows, samples)]
    pairs = np.triu_indices(rows.shape[1], 1)
    correlation = np.corrcoef([np.cov(x.T)[pairs] for x in (rows, samples)])[0, 1]
    return np.abs(np.subtract(*fractions)).max(), correlation


def format_measures(measures):
    error, correlation = np.mean(measures, axis=0)
    return f"{100 * error:.1f}, {correlation:.3f}"


def draw_populations(samples, axis):
    rows, _ = cluster_haplotypes()
    pca = PCA(2, random_state=0).fit(rows)
    for label, points in ("haplotypes", rows), ("fresh samples", samples[: len(rows)]):
        axis.scatter(*pca.transform(points).T, 6, label=label, alpha=0.6, lw=0)
    axis.set(xlabel="first principal component", ylabel="second principal component")
    axis.legend(frameon=False)
    axis.spines[["top", "right"]].set_visible(False)


def measure_models(model_names):
    """Yield means over `SEEDS`. The recipe `genomes` writes genomes.png."""
    rows, _ = cluster_haplotypes()
    for name in model_names:
        seconds, stored, fresh, log_z_gaps = [], [], [], []
        for seed in SEEDS:
            model = RBM() if name == "RBM()" else create_dbn_from_recipe(name)
            _, fit_seconds = time_call(model.set_params(random_state=seed).fit, rows)
            samples, sample_seconds = time_call(model.sample, SAMPLE_COUNT)
            seconds.append(fit_seconds + sample_seconds)
            stored.append(measure_samples(samples))
            if name == "genomes":
                samples = model.sample(SAMPLE_COUNT, start="fresh")
                fresh.append(measure_samples(samples))
                log_z = model.log_partition()
                log_z_gaps.append(abs(log_z.forward - log_z.reverse))
                save_figure("genomes.png", partial(draw_populations, samples), (5.5, 3.8))
        yield {
            "Model": f"`{name}`",
            "Seconds": f"{np.mean(seconds):.0f}",
            "Default samples": format_measures(stored),
            "Fresh chains": format_measures(fresh) if fresh else "",
            "Largest gap between two estimates of log Z": f"{max(log_z_gaps):.2f}" if fresh else "",
        }


RESULT_TABLES = [ResultTable("genomes", MODEL_NAMES, measure_models)]
