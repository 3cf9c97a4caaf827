"""Running exported models with ONNX's reference evaluator."""

import numpy as np
import onnx
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

from dbnpipe import DBNClassifier, DBNRegressor


def create_feeds(graph, X):
    """Convert an array or a data frame to the inputs of `graph`, as the manual describes."""
    if not isinstance(X, pd.DataFrame):
        return {"X": np.asarray(X, float)}
    feeds = {}
    for declared in graph.input:
        column = X[declared.name]
        if declared.type.tensor_type.elem_type == onnx.TensorProto.STRING:
            column = column.astype("string").fillna("").str.replace(r"\s", " ", regex=True)
            column = column.to_numpy(object)
        elif declared.doc_string.startswith("date"):
            column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
            column = column.dt.total_seconds().to_numpy()
        elif declared.doc_string.startswith(("time", "duration")):
            column = pd.to_timedelta(column.astype("string")).dt.total_seconds().to_numpy()
        else:
            column = column.to_numpy(float, na_value=np.nan)
        feeds[declared.name] = column
    return feeds


def run_onnx_file(path, X):
    """Check the file, including its declared types and shapes, and return its outputs by name."""
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    evaluator = ReferenceEvaluator(model)
    with np.errstate(all="ignore"):  # the evaluator's Sigmoid overflows in the branch it discards
        outputs = evaluator.run(None, create_feeds(model.graph, X))
    return dict(zip(evaluator.output_names, outputs, strict=True))


def export_and_run(model, X, method=None):
    """Export to the working directory, and return the outputs for `X` by name."""
    model.export_onnx("model.onnx", method=method)
    return run_onnx_file("model.onnx", X)


def assert_export_matches(model, X):
    """Assert that the default export of `model` gives the model's own results for `X`."""
    outputs = export_and_run(model, X)
    if isinstance(model, DBNClassifier):
        assert list(outputs) == ["label", "probabilities"]
        assert_array_equal(outputs["label"], model.predict(X))
        actual, expected = outputs["probabilities"], model.predict_proba(X)
    elif isinstance(model, DBNRegressor):
        actual, expected = outputs["prediction"], model.predict(X)
    else:
        actual, expected = outputs["features"], model.transform(X)
    assert np.isfinite(expected).all()
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)
