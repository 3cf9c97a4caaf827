"""Upgrades of `model.json` from formats 1 to 9. No other module knows about those formats.

Formats 1 to 4 share one structure: a node is `{"kind": ..., "parts": {...}}`, and each format
only adds fields. The names and defaults below describe released files and must never change.
"""

from collections.abc import Callable
from typing import Any

from dbnpipe.serialization.schema import Document, Tensors, Value

type Fields = dict[str, Value]

RENAMED_TYPES = {
    "Activity": "LayerState",
    "Expansion": "ColumnEncoder",
    "Fast": "FastPCD",
    "Front": "FrozenExtractor",
    "Inlet": "VisibleEncoder",
    "Levels": "CategoryLevels",
    "Links": "LateralWeights",
    "Neurons": "SpikingNetwork",
    "Random": "CounterRNG",
    "Tempering": "ParallelTempering",
    "Tiles": "TiledWeights",
}

# By the old type name.
RENAMED_FIELDS = {
    "Categorical": {"stops": "group_ends"},
    "Centering": {"centres": "offsets"},
    "Convolution": {
        "image": "image_shape",
        "size": "filter_size",
        "pool": "pool_size",
        "keeps_all": "unpooled",
    },
    "Dense": {"upside_down": "transposed"},
    "Expansion": {
        "numbers": "numeric_columns",
        "incomplete": "incomplete_columns",
        "ends": "bounds",
    },
    "Fast": {"fast": "fast_machine", "rate": "fast_rate"},
    "Front": {"centres": "layer_means"},
    "Inlet": {
        "sources": "source_columns",
        "shift": "offset",
        "span": "scale",
        "matches": "category_values",
        "graded": "is_fractional",
        "classes": "class_count",
    },
    "Levels": {"shares": "frequencies"},
    "Links": {"upside_down": "transposed"},
    "Machine": {
        "means": "visible_means",
        "log_deviations": "log_stds",
        "keep": "keep_probability",
        "links": "lateral_weights",
        "doubled": "doubled_layers",
    },
    "Mixed": {"runs": "segments"},
    "Neurons": {"steps": "step_count"},
    "Optimizer": {"count": "step_count"},
    "Pooled": {"size": "pool_size", "filters": "filter_count"},
    "Preprocessor": {
        "columns": "column_count",
        "low": "min_value",
        "high": "max_value",
        "span": "divisor",
        "expansion": "column_encoder",
        "image": "image_shape",
    },
    "Random": {"count": "counter"},
    "Schema": {"left_out": "dropped_columns", "missing": "extra_missing_tokens"},
    "Tempering": {"levels": "betas", "rows": "chain_indices", "swaps": "swap_counts"},
    "Tiles": {"image": "image_shape", "window": "filter_shape"},
}

RENAMED_ESTIMATOR_FIELDS = {
    "backward_": "inverse_network_",
    "forward_": "forward_network_",
    "front_": "extractor_",
    "inlet_": "visible_encoder_",
    "knows_gaps_": "supports_nan_",
    "random_": "rng_",
    "reference_": "noise_gaussian_",
    "spread_": "data_std_",
}

_EMPTY_DICT = {"kind": "dict", "parts": {}}

# The fields that formats 2 to 4 added, with the values that an earlier file implies.
ADDED_FIELDS: dict[str, dict[str, Value]] = {
    "Convolution": {"keeps_all": False},
    "DBNClassifier": {"front_": None},
    "DBNRegressor": {"front_": None},
    "Dense": {"upside_down": False},
    "Expansion": {"ends": None, "decimals": None},
    "Machine": {"means": None, "log_deviations": None, "keep": 1, "links": [], "doubled": []},
    "Preprocessor": {"expansion": None, "schema": None, "image": None, "threshold": None},
    # An RBM of format 1 or 2 was trained on mean-imputed rows, never on NaN.
    "RBM": {"centering_": None, "knows_gaps_": False},
    "Schema": {"weight": None},
}

COMPANION_FIELDS = {"stack_": "stack", "contrastive_": "contrastive", "autoencoder_": "autoencoder"}

FORMAT_6_FIELDS: dict[str, dict[str, Value]] = {
    "Column": {"literal_tokens": [], "value_type": "string"},
    "DBNRegressor": {"target_tails_": None, "target_limits_": None},
    "Preprocessor": {"input_bounds": None, "tails": None, "is_robust": False},
    "Schema": {"group": None},
}


def migrate_document(document: Document, tensors: Tensors) -> Document:
    """Return `document` in the current format. `tensors` are only read."""
    if document.format < 5:
        document = Document(5, document.sha256, _upgrade_to_format_5(document.model, tensors))
    upgrades = {
        6: _upgrade_to_format_6,
        7: _upgrade_to_format_7,
        8: _upgrade_to_format_8,
        9: _upgrade_to_format_9,
        10: _upgrade_to_format_10,
    }
    for version, upgrade in upgrades.items():
        if document.format < version:
            document = Document(version, document.sha256, _map_fields(document.model, upgrade))
    return document


def _map_fields(value: Value, upgrade: Callable[[str, Fields], Fields]) -> Value:
    """Replace the fields of each object and estimator by ``upgrade(type_name, fields)``."""
    if isinstance(value, list):
        return [_map_fields(item, upgrade) for item in value]
    if not isinstance(value, dict):
        return value
    key = "items" if value["node"] == "dict" else "fields"
    if key not in value:
        return value
    items = {name: _map_fields(item, upgrade) for name, item in value[key].items()}
    return value | {key: upgrade(value["type"], items) if key == "fields" else items}


def _upgrade_to_format_10(type_name: str, fields: Fields) -> Fields:
    if type_name in ("CategoryLevels", "ValueLevels"):
        return {"draws_other": False} | fields
    if type_name == "VisibleEncoder":
        return {"constraints": []} | fields
    return {"modes": []} | fields if type_name == "AnomalyVariable" else fields


def _upgrade_to_format_9(type_name: str, fields: Fields) -> Fields:
    if type_name == "Convolution":
        return {"stride": 1, "padding": 0, "is_1d": False} | fields
    return {"sources": None} | fields if type_name == "Network" else fields


def _upgrade_to_format_8(type_name: str, fields: Fields) -> Fields:
    if "chains_" in fields:
        return {"chain_target_means_": None} | fields
    return {"is_discretized": False} | fields if type_name == "ColumnEncoder" else fields


def _upgrade_to_format_7(type_name: str, fields: Fields) -> Fields:
    if type_name in ("DBNClassifier", "DBNRegressor") and "network_" in fields:
        fields |= {"networks_": [fields.pop("network_")], "embedding_encoder_": None}
    return {"class_weight_": None} | fields if type_name == "DBNClassifier" else fields


def _upgrade_to_format_6(type_name: str, fields: Fields) -> Fields:
    if type_name == "Schema":  # in format 6, "" switches the built-in tokens off
        fields["extra_missing_tokens"] = list(filter(None, fields["extra_missing_tokens"]))
    return FORMAT_6_FIELDS.get(type_name, {}) | fields


def _upgrade_to_format_5(value: Value, tensors: Tensors) -> Value:
    if isinstance(value, list):
        return [_upgrade_to_format_5(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    kind = value["kind"]
    if kind in ("array", "Matrix"):
        return {"node": kind.lower(), "tensor": value["tensor"]}
    if kind == "names":
        return {"node": "strings", "dtype": value["dtype"], "values": value["values"]}

    is_estimator = "settings" in value
    fields = ADDED_FIELDS.get(kind, {}) | value["parts"]
    if is_estimator:
        _upgrade_estimator_fields(kind, fields, tensors)
    if kind == "Convolution":
        del fields["winners"]  # a training buffer, always null in a file
    new_names = RENAMED_ESTIMATOR_FIELDS if is_estimator else RENAMED_FIELDS.get(kind, {})
    fields = {
        new_names.get(name, name): _upgrade_to_format_5(item, tensors)
        for name, item in fields.items()
    }
    if kind == "dict":
        return {"node": "dict", "items": fields}
    if is_estimator:
        return {"node": "estimator", "type": kind, "settings": value["settings"], "fields": fields}
    return {"node": "object", "type": RENAMED_TYPES.get(kind, kind), "fields": fields}


def _upgrade_estimator_fields(kind: str, fields: dict[str, Value], tensors: Tensors) -> None:
    """Modify `fields` in place, still under their old names."""
    if kind != "Whitener":
        fields.setdefault("chosen_", _EMPTY_DICT)
    if kind == "RBM":
        fields.setdefault("inlet_", _make_identity_encoder(fields["machine_"], tensors))
    else:
        fields.pop("optimizer_", None)  # always empty: only RBM.partial_fit uses it
    fields.pop("started_from_", None)  # the retraining history records the same
    companions = {name: fields.pop(old) for old, name in COMPANION_FIELDS.items() if old in fields}
    if companions:
        fields["companions_"] = {"kind": "dict", "parts": companions}


def _make_identity_encoder(machine: dict[str, Any], tensors: Tensors) -> Value:
    """In formats 1 and 2, the visible units are the preprocessed columns."""
    visible_bias = machine["parts"]["layers"][0]["parts"]["bias"]
    fields = {
        "width": len(tensors[visible_bias["tensor"]]),
        "sources": None,
        "shift": 0,
        "span": 1,
        "matches": None,
        "graded": True,
        "classes": 0,
    }
    return {"kind": "Inlet", "parts": fields}
