"""The final model of a run, with the other models that serve its commands."""

import os
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Self

from dbnpipe.estimators.loading import load
from dbnpipe.estimators.supervised import SupervisedBase
from dbnpipe.protocols import AnomalyScorer, FittedModel
from dbnpipe.serialization.model_files import write_model

GENERATOR_NAME = "stack"
DETECTOR_NAME = "anomaly_detector"


@dataclass(frozen=True)
class ModelBundle:
    """The models that are saved in one directory.

    A classifier cannot sample or encode, so a run stores its generative model and its encoders
    with it. `dbnpipe.load` returns the primary model, with the others in `companions_`.

    Attributes
    ----------
    primary : estimator
        The model that was trained last.
    companions : mapping of str to estimator
        The generative model under `GENERATOR_NAME`, the `AnomalyDetector` of a table under
        `DETECTOR_NAME`, and encoders by recipe section, in the order of their training.
    """

    primary: FittedModel
    companions: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, directory: str | os.PathLike[str], device: str = "cpu") -> Self:
        """Read the models in `directory`, to run on `device`."""
        primary = load(directory, device=device)
        return cls(primary, getattr(primary, "companions_", {}))

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write the models to `directory`, without modifying them."""
        primary = copy(self.primary)
        if self.companions:
            vars(primary)["companions_"] = dict(self.companions)
        write_model(primary, directory)

    @property
    def generator(self) -> FittedModel:
        """The model to sample from, if any of them can."""
        return self.companions.get(GENERATOR_NAME, self.primary)

    @property
    def unsupervised_model(self) -> FittedModel | None:
        """The model that provides latent vectors, if there is one."""
        if not isinstance(self.primary, SupervisedBase):
            return self.primary
        encoders = [
            model
            for name, model in self.companions.items()
            if name not in (GENERATOR_NAME, DETECTOR_NAME)
        ]
        return encoders[-1] if encoders else self.primary.frozen_model

    @property
    def anomaly_detector(self) -> AnomalyScorer | None:
        """The model that provides anomaly scores in place of `unsupervised_model`, if any."""
        return self.companions.get(DETECTOR_NAME)
