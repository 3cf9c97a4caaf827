"""Selection of the rows that a plot shows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbnpipe.base import LabelsLike, MatrixLike
from dbnpipe.protocols import FittedModel
from dbnpipe.utils.blockwise import subsample_evenly, to_dense

IMAGES_PER_LINE = 16
MAX_POINT_COUNT = 1000


def subsample_rows(model: FittedModel, X: MatrixLike, max_row_count: int) -> NDArray[Any]:
    """Return evenly spaced rows of `X`, dense and encoded by the model's schema."""
    return to_dense(subsample_evenly(model.check_input(X), max_row_count)[:])


def subsample_labels(y: LabelsLike, max_row_count: int) -> NDArray[Any]:
    """Return the labels of the rows that `subsample_rows` selects."""
    return subsample_evenly(np.ravel(y), max_row_count)[:]


def get_image_shape(model: FittedModel) -> list[int]:
    """Return the shape of the model's input images. If none is recorded, they must be square."""
    preprocessor = model.preprocessor_
    return preprocessor.image_shape or preprocessor.require_image_shape("this plot")[:2]
