"""Loading a saved model. Importing this package has registered every estimator's type."""

import os
from typing import Any

from dbnpipe.backend.devices import get_backend
from dbnpipe.serialization.model_files import read_model


def load(path: str | os.PathLike[str], *, device: str = "cpu") -> Any:
    """Load a model that was written by an estimator's `save` method or by the pipeline.

    Parameters
    ----------
    path : path-like
        The model directory, which contains `model.json`. Every released format is supported.
    device : {"cpu", "cuda"}
        Where the model runs, whichever device trained it.

    Returns
    -------
    model : estimator
        The fitted estimator, including its preprocessing.

    Raises
    ------
    ValueError
        If the directory contains no model, a damaged one, or one of a newer format.
    """
    model = read_model(path)
    if device != "cpu":
        get_backend(device)  # fails now if the GPU or the extra is missing
        for estimator in (model, *getattr(model, "companions_", {}).values()):
            estimator.device = device
    return model
