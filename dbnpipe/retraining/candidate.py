"""The inputs of the retraining gate: the new data, and the model that was trained on them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from dbnpipe.backend import IndexArray
from dbnpipe.datasets.memmap_dataset import MemmapDataset
from dbnpipe.estimators import load
from dbnpipe.protocols import FittedModel
from dbnpipe.store.model_registry import TrainingStart


class Export(NamedTuple):
    """The new data, and the hash of the settings with which they were read."""

    dataset: MemmapDataset
    settings_hash: str


@dataclass(frozen=True)
class Candidate:
    """A trained model that may be published.

    Attributes
    ----------
    model_path, report_path : Path
    model_key : str
        The cache key of the model's artifact.
    section : str
        The recipe section of the final model.
    architecture_hash : str
    metrics : dict of str to float
    start : TrainingStart
    export : Export
    train_indices, validation_indices : ndarray
        Indices into the export's rows.
    reference : MemmapDataset or None
        The fixed dataset of `GateOptions.reference`.
    """

    model_path: Path
    report_path: Path
    model_key: str
    section: str
    architecture_hash: str
    metrics: dict[str, float]
    start: TrainingStart
    export: Export
    train_indices: IndexArray
    validation_indices: IndexArray
    reference: MemmapDataset | None = None

    @cached_property
    def model(self) -> FittedModel:
        return load_validation_model(self.model_path)


def load_validation_model(directory: Path) -> FittedModel:
    """Load a model, without any ensemble members that were trained on its validation rows."""
    model = load(directory)
    return model.get_validation_model() if hasattr(model, "get_validation_model") else model
