"""Writing ONNX files. This module can be imported without the `onnx` package."""

import os
from importlib.util import find_spec
from pathlib import Path

from dbnpipe.errors import InputError, logger
from dbnpipe.estimators.bundle import ModelBundle
from dbnpipe.utils.atomic_io import write_atomically
lazy from dbnpipe.export.methods import build_onnx_model


def export_model(model: object, path: str | os.PathLike[str], method: str | None = None) -> None:
    """Write `method` of the fitted `model` atomically to the ONNX file `path`."""
    path = Path(path)
    if find_spec("onnx") is None:
        raise InputError("exporting needs the package onnx; run pip install 'dbnpipe[onnx]'")
    if path.suffix.lower() != ".onnx":
        raise InputError(f"cannot write {path}: the file extension must be .onnx")
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a directory")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the directory {path.parent} does not exist")
    content = build_onnx_model(model, method).SerializeToString()
    write_atomically(path.resolve(), content)  # writes through a symbolic link


def export_bundle(bundle: ModelBundle, path: Path, method: str | None) -> None:
    """Export the model of `bundle` that has `method`, as the inference commands select it."""
    model = bundle.primary if method in (None, "predict") else bundle.unsupervised_model
    if model is None:
        raise InputError(f"this model only predicts; --method {method} needs [autoencoder]")
    export_model(model, path, method)
    if method is None and hasattr(model, "predict") and hasattr(model, "transform"):
        logger.warning("Exported the features of this %s, not its classes.", type(model).__name__)
