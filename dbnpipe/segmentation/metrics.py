"""The scores of a confusion matrix of pixels."""

from typing import NamedTuple

import numpy as np

from dbnpipe.backend import Float64Array, IndexArray


class PixelScores(NamedTuple):
    """The accuracy, and one score per class: NaN for one that is neither true nor predicted."""

    accuracy: float
    jaccard: Float64Array
    dice: Float64Array

    @classmethod
    def from_confusions(cls, counts: IndexArray) -> PixelScores:
        """Score the pixels of all rasters together."""
        intersections = counts.diagonal()
        sizes = counts.sum(axis=0) + counts.sum(axis=1)
        with np.errstate(invalid="ignore"):
            accuracy = float(intersections.sum() / counts.sum())
            return cls(accuracy, intersections / (sizes - intersections), 2 * intersections / sizes)

    def compute_means(self) -> dict[str, float]:
        """Return the accuracy and the means over the classes, or nothing if no pixel is labeled."""
        if np.isnan(self.accuracy):
            return {}
        return {
            "jaccard": float(np.nanmean(self.jaccard)),
            "dice": float(np.nanmean(self.dice)),
            "accuracy": self.accuracy,
        }
