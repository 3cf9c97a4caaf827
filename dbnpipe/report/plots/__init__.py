"""Plots of fitted models. Each takes an estimator, a Matplotlib axis, then any raw X and y."""

from dbnpipe.report.plots.encoding_plots import codes, reconstructions, spectrum, spikes, views
from dbnpipe.report.plots.prediction_plots import confusion, mistakes, predictions
from dbnpipe.report.plots.probability_plots import calibration, precision_recall, roc
from dbnpipe.report.plots.sample_plots import completions, landscape, samples
from dbnpipe.report.plots.training_plots import filters, learning_curve

__all__ = [
    "calibration",
    "codes",
    "completions",
    "confusion",
    "filters",
    "landscape",
    "learning_curve",
    "mistakes",
    "precision_recall",
    "predictions",
    "reconstructions",
    "roc",
    "samples",
    "spectrum",
    "spikes",
    "views",
]
