"""The registered model families."""

from collections.abc import Mapping
from typing import Any

from dbnpipe.families.family import ModelFamily
from dbnpipe.settings.choices import CLASSIFIER_INITIALIZERS

# By section, in the order of training.
FAMILIES: dict[str, ModelFamily[Any, Any]] = {}

# Any final model that predicts has one of these, and they outrank each family's own metrics.
PREDICTION_METRICS = {"validation_error": 101, "validation_rmse": 100}


def register_family(family: ModelFamily[Any, Any]) -> None:
    """Make the section of `family` valid in recipes. Call it before a recipe is loaded."""
    if family.section in FAMILIES:
        raise ValueError(f"a model family with section={family.section!r} is already registered")
    families = sorted([*FAMILIES.values(), family], key=lambda entry: entry.training_order)
    FAMILIES.clear()
    FAMILIES.update((entry.section, entry) for entry in families)
    if family.initializes_classifier:
        CLASSIFIER_INITIALIZERS.register_name(family.section)


def find_selection_metric(metrics: Mapping[str, float]) -> str:
    """Return the name in `metrics` by which models are compared, or "". Lower is better."""
    priorities = dict(PREDICTION_METRICS)
    for family in FAMILIES.values():
        priorities |= family.selection_metrics
    candidates = [name for name in priorities if name in metrics]
    return max(candidates, key=priorities.__getitem__, default="")
