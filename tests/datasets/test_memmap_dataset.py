"""The metadata of a stored dataset."""

import json
from pathlib import Path

import msgspec
import numpy as np
import pytest

from dbnpipe.datasets.memmap_dataset import DatasetMetadata, MemmapDataset
from dbnpipe.tables.schema import Column, Schema
from tests.support.sample_arrays import IMAGES, store_dataset


@pytest.mark.usefixtures("_use_small_blocks")
@pytest.mark.parametrize(
    ("labels", "target", "has_classes"),
    [
        (np.arange(40) % 20, "auto", True),
        (np.arange(40) % 21, "auto", False),
        (np.arange(40) % 2 / 2, "auto", False),
        (np.arange(40) % 21, "classes", True),
        (np.arange(40) % 2, "numbers", False),
        (np.arange(40) % 2 == 0, "auto", True),
    ],
)
def test_labels_and_target_select_classification_or_regression(labels, target, has_classes):
    np.savez("data.npz", X=IMAGES, y=labels)
    assert store_dataset("data.npz", target=target).metadata.has_classes == has_classes


def test_metadata_round_trips_with_keys_of_store_format_1():
    stored_json = {
        "rows": 5,
        "columns": 1,
        "sparse": False,
        "schema": {
            "columns": [{"name": "size", "kind": "number", "categories": []}],
            "header": ["id", "size"],
            "label": None,
            "identifier": "id",
            "left_out": {"id": "it identifies rows"},
            "missing": ["-999"],
            "day_first": None,
            "weight": None,
        },
        "image": None,
        "label": None,
        "has_classes": False,
    }
    expected_schema = Schema(
        columns=[Column("size", "number")],
        header=["id", "size"],
        identifier="id",
        dropped_columns={"id": "it identifies rows"},
        extra_missing_tokens=["-999"],
    )
    Path("dataset.json").write_text(json.dumps(stored_json))
    metadata = MemmapDataset(Path()).metadata
    assert metadata == DatasetMetadata(
        row_count=5,
        column_count=1,
        is_sparse=False,
        schema=expected_schema,
        image_shape=None,
        label=None,
    )
    written_json = json.loads(msgspec.json.encode(metadata))
    assert written_json.keys() >= stored_json.keys()
    assert written_json["schema"].keys() >= stored_json["schema"].keys()


def test_schemas_compare_by_value_and_do_not_share_defaults():
    schema = Schema(columns=[], header=[])
    assert schema == Schema(columns=[], header=[])
    schema.dropped_columns["id"] = "it is a row identifier"
    schema.extra_missing_tokens.append("-999")
    default_schema = Schema(columns=[], header=[])
    assert default_schema != schema
    assert default_schema.dropped_columns == {}
    assert default_schema.extra_missing_tokens == []
