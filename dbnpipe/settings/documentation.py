"""Documentation that is generated from the settings' declarations."""

import textwrap
from dataclasses import fields
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from dbnpipe.settings.choices import OneOf
from dbnpipe.settings.fields import get_setting_types

DOCSTRING_WIDTH = 92


class SettingDescription(NamedTuple):
    """The documentation of one setting."""

    name: str
    type_text: str
    default: Any
    text: str
    in_recipe: bool


def describe_settings(settings_type: type) -> list[SettingDescription]:
    """Describe each setting of `settings_type`, the positional one first."""
    setting_types = get_setting_types(settings_type)
    return [
        SettingDescription(
            field.name,
            " or ".join(dict.fromkeys(_list_alternatives(setting_types[field.name]))),
            field.default,
            _find_description(settings_type, field.name),
            field.metadata["in_recipe"],
        )
        for field in sorted(fields(settings_type), key=lambda field: bool(field.kw_only))
    ]


def insert_parameters_section(docstring: str, settings_type: type) -> str:
    """Return a NumPy-style `docstring` with a Parameters section ahead of its Attributes."""
    lines = ["Parameters", "----------"]
    for setting in describe_settings(settings_type):
        lines.append(f"{setting.name} : {setting.type_text}, default={setting.default!r}")
        lines += textwrap.wrap(
            setting.text, DOCSTRING_WIDTH, initial_indent="    ", subsequent_indent="    "
        )
    summary, heading, remainder = docstring.partition("Attributes\n----------")
    return "\n\n".join([summary.rstrip(), "\n".join(lines), heading + remainder])


def _find_description(settings_type: type, name: str) -> str:
    """A declaration that only changes the default inherits its description."""
    for base in settings_type.__mro__:
        field = vars(base).get("__dataclass_fields__", {}).get(name)
        if field and field.metadata["doc"]:
            return field.metadata["doc"]
    raise TypeError(f"setting {name!r} of {settings_type.__name__} has no description")


def _list_alternatives(annotation: Any) -> list[str]:
    """Name the types that `annotation` accepts, as a NumPy-style docstring does."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        alternatives = _list_alternatives(arguments[0])
        for constraint in arguments[1:]:
            if isinstance(constraint, OneOf):
                alternatives[alternatives.index("str")] = _format_choices(constraint.names)
        return alternatives
    if origin is Union:
        return [name for argument in arguments for name in _list_alternatives(argument)]
    if origin is Literal:
        return [_format_choices(list(arguments))]
    if origin is tuple:
        return [f"tuple of {' or '.join(_list_alternatives(arguments[0]))}"]
    if annotation is Any:
        return ["object"]
    return ["None" if annotation is NoneType else (origin or annotation).__name__]


def _format_choices(names: list[str]) -> str:
    text = ", ".join(map(repr, names))
    return f"{{{text}}}" if len(names) > 1 else text
