"""The declaration, validation and parsing of settings, and the types that they share.

A settings class is a dataclass. Each field is created by `declare_setting`, and its annotation is
the constraint that `validate_value` enforces. Constraints between several settings belong in the
class's `check_consistency` method.
"""

from collections.abc import Mapping
from dataclasses import field, fields
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from dbnpipe.errors import InputError, make_unknown_name_error
from dbnpipe.settings.choices import SAMPLING_METHODS, UNIT_KINDS, OneOf

# These are assignments, because `get_args` does not see through a `type` statement.
SettingsDict = dict[str, Any]

Count = Annotated[int, Meta(ge=1, le=10**9)]
Size = Annotated[int, Meta(ge=1, le=10**6)]
IntAtLeastTwo = Annotated[int, Meta(ge=2, le=10**6)]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
PositiveFraction = Annotated[float, Meta(gt=0, lt=1)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e6)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1e6)]

EpochCount = Annotated[int, Meta(ge=0, le=10**6)] | Literal["auto"]
BatchSize = Count | Literal["auto"]
LearningRate = PositiveFloat | Literal["auto"]
OptimizerName = Literal["sgd", "momentum", "adamw", "cg"]
ScheduleName = Literal["constant", "linear", "cosine", "exponential"]
PrecisionName = Literal["auto", "float32", "bfloat16", "int16"]
DeviceName = Literal["cpu", "cuda"]
ReconstructionLossName = Literal["auto", "squared", "cross_entropy"]

Sizes = Annotated[tuple[Size, ...], Meta(max_length=100)]
NonEmptySizes = Annotated[tuple[Size, ...], Meta(min_length=1, max_length=100)]
PoolSize = Annotated[int, Meta(ge=1, le=14)]
Overlap = Annotated[int, Meta(ge=0, le=10**6)] | PositiveFraction | None

Gain = NonNegativeFloat | Literal["auto"]
VarianceMode = Literal["auto", "learned", "fixed"]
UnitKind = Annotated[str, OneOf(UNIT_KINDS)]
OptionalUnitKind = Annotated[str | None, OneOf(UNIT_KINDS)]
VisibleUnitKinds = Annotated[str | dict[Any, str], OneOf(UNIT_KINDS, ("auto",))]
SamplingMethod = Annotated[str, OneOf(SAMPLING_METHODS)]


def declare_setting(
    default: object,
    doc: str = "",
    *,
    in_recipe: bool = True,
    kw_only: bool = True,
    omit_default: bool = False,
) -> Any:
    """Create the dataclass field of a setting.

    Parameters
    ----------
    default : object
        An immutable value.
    doc : str
        The description, in full sentences, for docstrings and the settings reference. A subclass
        that omits it inherits the description.
    in_recipe : bool
        If False, the setting is an estimator parameter that recipes do not accept.
    kw_only : bool
        If False, the setting is the constructor's positional parameter.
    omit_default : bool
        If True, `settings_to_dict` omits the default value. A new setting of a released section
        needs this, so that existing cache keys do not change.
    """
    metadata = {"doc": doc, "in_recipe": in_recipe, "omit_default": omit_default}
    return field(default=default, kw_only=kw_only, metadata=metadata)


@cache
def get_setting_types(settings_type: type) -> dict[str, Any]:
    """Return the annotation of each setting, with its constraints."""
    annotations = get_type_hints(settings_type, include_extras=True)
    return {setting.name: annotations[setting.name] for setting in fields(settings_type)}


def get_recipe_keys(settings_type: type) -> list[str]:
    """Return the names of the settings that a recipe accepts, in declaration order."""
    return [setting.name for setting in fields(settings_type) if setting.metadata["in_recipe"]]


def validate_value(value: Any, annotation: Any, name: str) -> Any:
    """Convert `value` to the type `annotation`, or raise an `InputError` that mentions `name`.

    NumPy scalars and arrays are accepted, and are converted to built-in types.
    """
    if annotation is Any:
        return value
    try:
        builtin_value = msgspec.to_builtins(value, enc_hook=_convert_numpy_value)
        converted = msgspec.convert(builtin_value, annotation, str_keys=True)
    except (msgspec.ValidationError, TypeError) as error:
        raise _make_invalid_value_error(value, annotation, name, error) from None
    for constraint in get_args(annotation):
        if isinstance(constraint, OneOf):
            constraint.check_value(converted, name)
    return converted


def validate_settings[S](settings_type: type[S], source: object, prefix: str = "") -> S:
    """Create settings from the attributes of `source`, passing each through `validate_value`.

    `prefix`, such as "pretrain.", precedes the name of a setting in error messages.
    """
    annotations = get_setting_types(settings_type)  # type: ignore[arg-type]
    values = {
        name: validate_value(getattr(source, name), annotation, prefix + name)
        for name, annotation in annotations.items()
    }
    return settings_type(**values)


def parse_settings[S](
    settings_type: type[S], values: Mapping[str, Any] | None, prefix: str = ""
) -> S:
    """Create settings from the `values` of a recipe section, as `validate_settings` does.

    A missing key takes its default, and an unknown key raises `InputError`.
    """
    values = values or {}
    valid_keys = [prefix + key for key in get_recipe_keys(settings_type)]
    for key in values:
        if prefix + key not in valid_keys:
            raise make_unknown_name_error("setting", prefix + key, valid_keys)
    return validate_settings(settings_type, settings_type(**values), prefix)


def settings_to_dict(settings: Any) -> SettingsDict:
    """Return the recipe section of `settings`. This is the inverse of `parse_settings`."""
    values = {key: getattr(settings, key) for key in get_recipe_keys(type(settings))}
    return omit_defaults(type(settings), values)


def omit_defaults(settings_type: type, values: SettingsDict) -> SettingsDict:
    """Return `values` without the defaults of the settings that declare `omit_default`."""
    defaults = {
        setting.name: setting.default
        for setting in fields(settings_type)
        if setting.metadata["omit_default"]
    }
    return {
        name: value
        for name, value in values.items()
        if name not in defaults or value != defaults[name]
    }


def to_tuple(value: object) -> tuple[Any, ...]:
    """Normalize a setting that may be None, a single value, or a sequence of values."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _convert_numpy_value(value: Any) -> object:
    # Duck typing keeps NumPy out of the imports, so that commands start quickly.
    if not hasattr(value, "tolist"):
        raise TypeError(f"the type {type(value).__name__} is not supported")
    return value.tolist()


def _make_invalid_value_error(
    value: object, annotation: Any, name: str, cause: Exception
) -> InputError:
    choices = [
        choice
        for member in (annotation, *get_args(annotation))
        if get_origin(member) is Literal
        for choice in get_args(member)
    ]
    if isinstance(value, str) and len(choices) > 1:
        return make_unknown_name_error(name, value, choices)
    if isinstance(value, str) and choices:
        reason = f"the only valid string is {choices[0]!r}"
    else:
        reason = str(cause).replace("`", "").replace("Expected", "expected")
    return InputError(f"{name} cannot be {value!r}: {reason}")
