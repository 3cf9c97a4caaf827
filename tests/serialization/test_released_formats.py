"""Models of every released format load and keep their outputs, and the schema stays fixed."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import dbnpipe
from dbnpipe.serialization.registry import STORED_TYPES
from dbnpipe.serialization.schema import FORMAT_VERSION
from tests.support.estimators import compute_outputs

ROOT = Path(__file__).parents[2]
MODEL_DIRECTORIES = sorted(ROOT.glob("tests/saved/format-*/*"))
for_each_saved_model = pytest.mark.parametrize(
    "directory", MODEL_DIRECTORIES, ids=lambda path: f"{path.parent.name}-{path.name}"
)


def read_tensor_contents(directory):
    (path,) = directory.glob("*.safetensors")
    return sorted(tensor.tobytes() for tensor in load_file(path).values())


def iterate_nodes(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from iterate_nodes(item)


@for_each_saved_model
def test_saved_model_gives_recorded_outputs(directory):
    expected = json.loads((directory / "expected.json").read_text())
    outputs = compute_outputs(dbnpipe.load(directory), expected["rows"])
    assert_allclose(outputs, expected["outputs"], atol=1e-4)


@for_each_saved_model
def test_resaving_keeps_every_tensor_and_uses_only_declared_fields(directory, tmp_path):
    model = dbnpipe.load(directory)
    model.save(tmp_path)
    rows = json.loads((directory / "expected.json").read_text())["rows"]
    assert_array_equal(compute_outputs(dbnpipe.load(tmp_path), rows), compute_outputs(model, rows))
    assert read_tensor_contents(tmp_path) == read_tensor_contents(directory)

    document = json.loads((tmp_path / "model.json").read_text())
    assert document["format"] == FORMAT_VERSION
    for node in iterate_nodes(document):
        if node.get("node") in ("object", "estimator"):
            stored_type = STORED_TYPES[node["type"]]
            assert node["fields"].keys() <= {*stored_type.fields, *stored_type.optional_fields}


def test_current_format_and_every_stored_type_have_fixtures():
    assert (ROOT / f"tests/saved/format-{FORMAT_VERSION}").is_dir()
    found_types = set()
    for path in ROOT.glob("tests/saved/format-*/*/model.json"):
        nodes = iterate_nodes(json.loads(path.read_text()))
        found_types |= {node["type"] for node in nodes if "node" in node and "type" in node}
    assert found_types == list_builtin_types().keys()


def list_builtin_types():
    assert dbnpipe.load  # importing the estimators registers their types
    return {
        name: stored_type
        for name, stored_type in STORED_TYPES.items()
        if stored_type.cls.__module__.startswith("dbnpipe.")
    }


def test_manual_lists_fields_of_every_stored_type():
    """A failure here means that the format changed: raise its version, and add a migration."""
    documented_fields = {}
    for line in (ROOT / "docs/model-format.md").read_text().partition("## Types")[2].splitlines():
        if line.startswith("| `"):
            names, fields = line.split("|")[1:3]
            for name in names.split("`")[1::2]:
                documented_fields[name] = set(fields.split("`")[1::2])
    common_fields = {
        "n_features_in_",
        "preprocessor_",
        "chosen_",
        "feature_names_in_",
        "companions_",
        "frame_format_",
    }
    assert documented_fields == {
        name: {*stored_type.fields, *stored_type.optional_fields} - common_fields
        for name, stored_type in list_builtin_types().items()
    }
