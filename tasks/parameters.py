"""Luigi parameter types, and the descriptions of the parameters that several tasks share."""

import json
from typing import Any

import luigi

from dbnpipe.datasets.catalog import CATALOG
from dbnpipe.datasets.sources import Source
from dbnpipe.recipes import Recipe

from .upstream import UpstreamDataset

RECIPE_DESCRIPTION = "name of a shipped recipe, or path of a TOML file"
DATASET_DESCRIPTION = f"path of a file or directory, glob pattern, or one of {', '.join(CATALOG)}"
LABEL_DESCRIPTION = "name of the target column; omit it for unsupervised training"
STORE_DESCRIPTION = "directory of cached artifacts (default: $DBNPIPE_STORE or data/store)"
DEVICE_DESCRIPTION = "cpu or cuda; overrides the device of the recipe"
SET_DESCRIPTION = "override one recipe setting as KEY=VALUE; repeatable"

# The argument and result types of `luigi.Task.get_param_values`.
type ParameterDefinitions = list[tuple[str, luigi.Parameter]]
type ParameterValues = list[tuple[str, object]]


def load_recipe(values: dict[str, Any]) -> Recipe:
    """Return the recipe of a task's parameter `values`, and reset the overrides that it absorbs."""
    # `device` may come from luigi.cfg, so `--set device=...` takes precedence.
    overrides = [*([f"device={values['device']}"] if values["device"] else []), *values["set"]]
    values.update(set=(), device="")
    return Recipe.load(values["recipe"], overrides)


class RecipeParameter(luigi.Parameter):
    """A name or a path. It is serialized as the full recipe, so no worker rereads the file."""

    def parse(self, x: str) -> Recipe | str:
        if not x.startswith("{"):
            return x
        fields = json.loads(x)
        return Recipe.from_dict(fields["name"], fields["settings"])

    def serialize(self, x: object) -> str:
        return x.to_json() if isinstance(x, Recipe) else str(x)


class SourceParameter(luigi.Parameter):
    """A name, a path, a task or a target. A resolved one is serialized with its content hash."""

    def normalize(self, x: object) -> object:
        return UpstreamDataset.from_value(x) if isinstance(x, luigi.Task | luigi.Target) else x

    def parse(self, x: str) -> Source | UpstreamDataset | str:
        if x.startswith('{"task"'):
            return UpstreamDataset.from_json(x)
        return Source(**json.loads(x)) if x.startswith('{"location"') else x

    def serialize(self, x: object) -> str:
        if isinstance(x, UpstreamDataset):
            return x.to_json()
        return json.dumps(vars(x)) if isinstance(x, Source) else str(x)


class RepeatedParameter(luigi.ListParameter):
    """A list of strings whose command-line flag is given once per item."""

    def parse(self, x: list[str] | str) -> list[str]:
        return x if isinstance(x, list) else super().parse(x)

    @classmethod
    def _parser_kwargs(cls, param_name: str, task_name: str | None = None) -> dict[str, Any]:
        return super()._parser_kwargs(param_name, task_name) | {"action": "append"}
