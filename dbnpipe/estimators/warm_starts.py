"""The checks that a fit with ``warm_start=True`` is compatible with the previous one."""

import zlib
from collections.abc import Collection
from typing import Any

from numpy.typing import NDArray

from dbnpipe.base import MatrixLike
from dbnpipe.errors import InputError
from dbnpipe.settings import BoltzmannSettings, SettingsDict
from dbnpipe.tables.schema import Schema

# They determine the shapes and the meaning of the weights.
ARCHITECTURE_SETTINGS = frozenset(
    {"data", "preprocess"}
    | {"n_components", "layers", "n_layers", "model", "activation", "tied", "head", "frozen"}
    | {"visible", "hidden", "top", "levels", "labels", "variance", "doubled", "links"}
    | {"filters", "filter_size", "pool", "overlap"}
    | {"embedding", "ensemble_size", "kind", "n_experts"}
    | {"cell", "bidirectional", "embedding_size", "window", "pooling", "learn_initial_state"}
    | {"vocabulary_size", "min_count", "lowercase", "normalize_digits", "subwords"}
    | {"architecture", "width", "depth", "stride", "variant", "ignore_label"}
)
# If one of them changes, a Boltzmann machine starts new chains.
CHAIN_SETTINGS = frozenset({"method", "n_chains", "n_temperatures", "fast_rate"})
COLD_START_HINT = "set warm_start=False to train a new model"


def get_architecture(settings: object) -> SettingsDict:
    """Return the settings that a warm start cannot change, including a DBN's layer overrides."""
    names = ARCHITECTURE_SETTINGS
    if isinstance(settings, BoltzmannSettings):
        names |= {"dropout"}  # the weights are scaled for it
    values = select_settings(vars(settings), names)
    for layer_number, overrides in (getattr(settings, "layer", None) or {}).items():
        for name, value in select_settings(overrides, names).items():
            values[f"layer.{layer_number}.{name}"] = value
    return values


def select_settings(values: SettingsDict, names: Collection[str]) -> SettingsDict:
    """Return the items of `values` whose keys are in `names`."""
    return {name: value for name, value in values.items() if name in names}


def check_architecture(current: SettingsDict, fitted: SettingsDict) -> None:
    """Raise `InputError` if two results of `get_architecture` differ."""
    for name in current | fitted:
        if current.get(name) != fitted.get(name):
            raise InputError(
                f"warm_start=True cannot change {name} from {fitted.get(name)!r} to "
                f"{current.get(name)!r}; {COLD_START_HINT}"
            )


def check_columns(X: MatrixLike, schema: Schema | None) -> None:
    """Reject a data frame with columns that `schema` lacks, which `check_input` would ignore."""
    if schema and hasattr(X, "columns"):
        names = map(str, getattr(X, "column_names", X.columns))
        if new_names := [name for name in names if name not in schema.header]:
            raise InputError(
                f"warm_start=True cannot add the columns {new_names}; {COLD_START_HINT}"
            )


def check_classes(classes: NDArray[Any], fitted_classes: NDArray[Any]) -> NDArray[Any]:
    """Return `fitted_classes`, or raise `InputError` if they lack any of `classes`."""
    if new_classes := set(classes.tolist()) - set(fitted_classes.tolist()):
        raise InputError(
            f"the model of the warm start lacks the class {min(new_classes)!r}, which is in y"
        )
    return fitted_classes


def derive_seed(seed: int, previous: object) -> int:
    """Return a seed that differs in each of a series of warm starts, but is reproducible.

    With `seed` itself, each fit would repeat the row order and the noise of the previous one.
    """
    metrics = [sorted(epoch.items()) for epoch in getattr(previous, "history_", [])]
    return zlib.crc32(repr(metrics).encode(), seed)
