from typing import Annotated

import pytest

from dbnpipe.errors import InputError
from dbnpipe.settings import validate_value
from dbnpipe.settings.choices import ChoiceRegistry, OneOf


@pytest.fixture
def registry():
    return ChoiceRegistry(["linear", "cubic"])


def test_register_appends_each_name_once(registry):
    registry.register_name("spline")
    registry.register_name("spline")
    assert registry.names == ["linear", "cubic", "spline"]


def test_registered_name_becomes_valid_in_existing_annotation(registry):
    annotation = Annotated[str, OneOf(registry)]
    with pytest.raises(InputError, match="unknown curve 'spline'"):
        validate_value("spline", annotation, "curve")
    registry.register_name("spline")
    assert validate_value("spline", annotation, "curve") == "spline"


@pytest.mark.parametrize("value", [None, "auto", "cubic", {"x": "linear", "y": "cubic"}])
def test_one_of_accepts_none_extra_names_and_dict_values(registry, value):
    annotation = Annotated[str | dict[str, str] | None, OneOf(registry, ("auto",))]
    assert validate_value(value, annotation, "curve") == value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("Cubik", "unknown curve 'Cubik'; did you mean 'cubic'"),
        ({"x": "linear", "y": "lineer"}, "unknown curve 'lineer'; did you mean 'linear'"),
        ("xyz", "choose from auto, cubic, linear"),
        ({"x": "auto"}, "unknown curve 'auto'; choose from cubic, linear"),
    ],
)
def test_one_of_error_suggests_valid_names(registry, value, message):
    with pytest.raises(InputError, match=message):
        OneOf(registry, ("auto",)).check_value(value, "curve")
