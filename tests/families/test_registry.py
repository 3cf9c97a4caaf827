import pytest
from dbnpipe.tasks.training import MODEL_STAGES

from dbnpipe.families import FAMILIES, find_selection_metric, register_family
from dbnpipe.settings.choices import CLASSIFIER_INITIALIZERS


def test_every_family_has_stage_and_matching_estimator():
    assert MODEL_STAGES.keys() == FAMILIES.keys()
    for family in FAMILIES.values():
        assert family.get_estimator_type(has_classes=True).settings_type is family.settings_type


def test_builtin_initializer_names_match_families():
    sections = {name for name, family in FAMILIES.items() if family.initializes_classifier}
    assert set(CLASSIFIER_INITIALIZERS.names) == sections | {"stack", "random"}


def test_duplicate_section_is_rejected():
    with pytest.raises(ValueError, match="section='dbm' is already registered"):
        register_family(FAMILIES["dbm"])


def test_selection_metric_follows_priority():
    by_priority = [
        "validation_error",
        "validation_rmse",
        "validation_reconstruction_error",
        "validation_log_loss",
        "validation_score_matching_loss",
        "validation_contrastive_loss",
    ]
    for index, expected in enumerate(by_priority):
        assert find_selection_metric(dict.fromkeys(reversed(by_priority[index:]), 0)) == expected
    assert find_selection_metric({"test_error": 0}) == ""
