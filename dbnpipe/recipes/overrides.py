"""Overrides of recipe values, written KEY=VALUE as in `--set`."""

import tomllib
from typing import Any

from dbnpipe.errors import InputError, make_unknown_name_error
from dbnpipe.settings import SettingsDict


def apply_override(values: SettingsDict, override: str) -> None:
    """Apply one override to the nested dict `values`, in place.

    Parameters
    ----------
    values : dict
    override : str
        KEY=VALUE, where KEY is a dotted path, and VALUE is TOML or a bare word. The value `null`
        removes the key.
    """
    key, separator, text = (part.strip() for part in override.partition("="))
    if not separator:
        raise InputError(f"an override must have the form KEY=VALUE, got {override!r}")
    *sections, name = key.split(".")
    for section in sections:
        if values.get(section) is None:
            values[section] = {}
        values = values[section]
        if not isinstance(values, dict):
            raise InputError(f"cannot set {key}: {section} is not a section")
    if text != "null":
        values[name] = parse_value(text)
    elif name in values:
        del values[name]
    else:
        known_keys = [".".join([*sections, known_name]) for known_name in values]
        raise make_unknown_name_error("key to remove", key, known_keys)


def parse_value(text: str) -> Any:
    """Parse a TOML value, or a number such as ".5". Any other text is returned as it is."""
    try:
        return float(text) if text.startswith(".") else tomllib.loads(f"v = {text}")["v"]
    except ValueError, RecursionError:
        return text
