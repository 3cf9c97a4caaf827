from dataclasses import dataclass, fields

import pytest

import dbnpipe
from dbnpipe import settings
from dbnpipe.base import Estimator
from dbnpipe.settings.documentation import describe_settings, insert_parameters_section
from dbnpipe.settings.fields import Count, declare_setting

SETTINGS_TYPES = [getattr(settings, name) for name in settings.__all__ if name.endswith("Settings")]
EXPORTS = [getattr(dbnpipe, name) for name in dbnpipe.__all__]
ESTIMATOR_TYPES = [cls for cls in EXPORTS if isinstance(cls, type) and issubclass(cls, Estimator)]


@dataclass
class BaseSettings:
    verbose: bool = declare_setting(False, "Whether to print progress.", in_recipe=False)
    size: Count = declare_setting(1, "The number of units.", kw_only=False)


@dataclass
class DerivedSettings(BaseSettings):
    size: Count | None = declare_setting(None, kw_only=False)


def find_setting(settings_type, name):
    return next(setting for setting in describe_settings(settings_type) if setting.name == name)


@pytest.mark.parametrize("settings_type", SETTINGS_TYPES)
def test_every_setting_is_described_in_full_sentences(settings_type):
    descriptions = describe_settings(settings_type)
    assert len(descriptions) == len(fields(settings_type))
    for setting in descriptions:
        assert setting.text[0].isupper(), setting.name
        assert setting.text.endswith("."), setting.name


@pytest.mark.parametrize("settings_type", SETTINGS_TYPES)
def test_description_explains_auto_wherever_it_is_valid(settings_type):
    unexplained = {
        setting.name
        for setting in describe_settings(settings_type)
        if "'auto'" in setting.type_text and '"auto"' not in setting.text
    }
    expected = {
        settings.EnergySettings: {"precision"},  # `check_consistency` rejects "auto"
        settings.NetworkSettings: {"layers"},  # each subclass describes its own
    }
    assert unexplained == expected.get(settings_type, set())


@pytest.mark.parametrize("estimator_type", ESTIMATOR_TYPES)
def test_estimator_docstring_lists_every_parameter_with_default(estimator_type):
    lines = estimator_type.__doc__.splitlines()
    assert lines.count("Parameters") == 1
    for name, default in estimator_type().get_params().items():
        matches = [line for line in lines if line.startswith(f"{name} : ")]
        assert len(matches) == 1, name
        assert matches[0].endswith(f", default={default!r}")


def test_redeclared_setting_inherits_description_but_not_type_or_default():
    size = find_setting(DerivedSettings, "size")
    assert size == ("size", "int or None", None, "The number of units.", True)


def test_setting_without_description_is_rejected():
    @dataclass
    class UndocumentedSettings:
        size: int = declare_setting(1)

    with pytest.raises(TypeError, match="'size' of UndocumentedSettings has no description"):
        describe_settings(UndocumentedSettings)


def test_parameters_section_precedes_attributes_and_starts_with_positional_setting():
    docstring = "Summary.\n\nAttributes\n----------\nweights_ : ndarray\n"
    assert insert_parameters_section(docstring, BaseSettings).splitlines() == [
        "Summary.",
        "",
        "Parameters",
        "----------",
        "size : int, default=1",
        "    The number of units.",
        "verbose : bool, default=False",
        "    Whether to print progress.",
        "",
        "Attributes",
        "----------",
        "weights_ : ndarray",
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("n_iter", "int or 'auto'"),
        ("layers", "tuple of int or 'auto'"),
        ("schedule", "{'constant', 'linear', 'cosine', 'exponential'}"),
        ("overlap", "int or float or None"),
        ("random_state", "object"),
    ],
)
def test_type_text_lists_alternatives(name, expected):
    assert find_setting(settings.DBNSettings, name).type_text == expected
