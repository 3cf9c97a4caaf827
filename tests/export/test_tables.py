"""Exported models of tables take one input per column, and give the results of the estimators."""

import numpy as np
import onnx
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from dbnpipe import DBN, RBM, DBNClassifier, DBNRegressor, DeepAutoencoder
from tests.support.onnx_runs import assert_export_matches, create_feeds, export_and_run
from tests.support.typed_table import INPUT_KINDS, generate_columns

FAST = {"n_iter": 3, "random_state": 0}
ENSEMBLE = {"embedding": 4, "ensemble_size": 2, "init": "random"}
TEXT_COLUMNS = ["active", "allergy", "region", "postcode"]


def create_frame(seed):
    return pd.DataFrame(generate_columns(seed))


def create_unusual_frame():
    frame = create_frame(1).astype(dict.fromkeys(TEXT_COLUMNS, "string"))
    frame.loc[0, list(INPUT_KINDS)] = None
    frame.loc[1, TEXT_COLUMNS] = ["maybe", "dust mites in the attic of the house", "US", "99999"]
    frame.loc[2, TEXT_COLUMNS] = ["YES", "  PENICILLIN ", "Apac", "501"]
    frame.loc[3, TEXT_COLUMNS] = ["n/a", "süßholz   wurzel", "?", "94105.0"]
    frame.loc[4, TEXT_COLUMNS] = ["0", "Penicillin.", "NA", "NULL"]
    frame.loc[5, ["weight", "visits"]] = [1e20, -(10**9)]
    frame.loc[6, "seen"] = pd.Timestamp("1900-02-28 23:00")
    frame.loc[7, "seen"] = pd.Timestamp("2200-03-01")
    return frame


@pytest.mark.parametrize(
    "estimator",
    [
        RBM(8, **FAST),
        DBN((8, 3), **FAST),
        DeepAutoencoder((8, 2), **FAST),
        DBNClassifier((8,), **FAST),
        DBNClassifier((8,), frozen=True, class_weight="balanced", **FAST),
        DBNClassifier(**FAST),
        DBNRegressor((8,), **ENSEMBLE, **FAST),
    ],
    ids=repr,
)
def test_model_matches_on_missing_unseen_misspelled_and_extreme_cells(estimator):
    frame = create_frame(0)
    model = clone(estimator).fit(frame, np.arange(len(frame)) % 3)
    assert_export_matches(model, create_unusual_frame())


def test_inputs_are_the_feature_columns_with_documented_types():
    model = RBM(4, **FAST).fit(create_frame(0))
    model.export_onnx("model.onnx")
    inputs = {item.name: item for item in onnx.load("model.onnx").graph.input}
    assert inputs.keys() == INPUT_KINDS.keys()
    for name, declared in inputs.items():
        expected_type = onnx.TensorProto.STRING if name in TEXT_COLUMNS else onnx.TensorProto.DOUBLE
        assert declared.type.tensor_type.elem_type == expected_type
    assert inputs["seen"].doc_string == "date in seconds since 1970-01-01 UTC; NaN if missing"


def test_calendar_fields_match_on_each_day_around_leap_years():
    dates = pd.date_range("2023-01-01", periods=400, freq="25h")
    model = DBNRegressor((8,), **ENSEMBLE, **FAST).fit(pd.DataFrame({"day": dates}), dates.month)
    assert len(model.embedding_encoder_.features) == 4
    ranges = [pd.date_range(f"{year}-01-01", periods=400) for year in (1900, 1969, 2000, 2024)]
    assert_export_matches(model, pd.DataFrame({"day": dates.append(ranges)}))


@pytest.mark.parametrize("settings", [{}, ENSEMBLE])
def test_table_of_only_categories_has_more_of_them_than_one_hot_columns(settings):
    codes = np.arange(6000) % 600
    frame = pd.DataFrame({"shop": [f"shop {code}" for code in codes]})
    model = DBNRegressor((4,), **settings, n_iter=1, random_state=0).fit(frame, codes)
    assert_export_matches(model, frame[:600])


def test_extra_missing_tokens_apply_to_numbers_and_categories():
    frame = pd.DataFrame({"age": [20.5, -999, 31, 45] * 10, "plan": ["a", "b", "-999", "a"] * 10})
    model = DBNRegressor((4,), data={"missing": ["-999"]}, **FAST).fit(frame, np.arange(40))
    assert_export_matches(model, frame)


def test_output_is_renamed_if_a_column_has_its_name():
    frame = pd.DataFrame({"label": [0.5, 1.5] * 10, "constant_3": [2.5, 1.5] * 10})
    model = DBNClassifier((4,), **FAST).fit(frame, ["a", "b"] * 10)
    assert list(export_and_run(model, frame)) == ["label_", "probabilities"]


def test_autoencoder_reconstructs_each_column_in_the_unit_of_its_input():
    model = DeepAutoencoder((8, 2), **FAST).fit(create_frame(0))
    frame = create_unusual_frame()
    outputs = export_and_run(model, frame, "reconstruct")
    expected_frame = pd.DataFrame(
        model.reconstruct(frame), columns=model.preprocessor_.schema.names
    )
    expected = create_feeds(onnx.load("model.onnx").graph, expected_frame)
    for name, kind in INPUT_KINDS.items():
        actual = outputs[f"reconstructed_{name}"]
        if name in TEXT_COLUMNS:
            assert list(map(str.lower, actual)) == list(map(str.lower, expected[name]))
        else:  # the estimator rounds times to seconds
            atol = 1e-3 if kind in ("number", "integer") else 1
            assert_allclose(actual, expected[name], rtol=1e-5, atol=atol + 1e-6 * np.ptp(actual))
    scores = export_and_run(model, frame, "score_samples")["score"]
    assert_allclose(scores, model.score_samples(frame), rtol=1e-4)
