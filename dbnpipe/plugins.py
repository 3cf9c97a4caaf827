"""Importing the modules that add units, methods, model families or event handlers."""

import sys
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points

from dbnpipe.errors import InputError

ENTRY_POINT_GROUP = "dbnpipe.plugins"


@cache
def import_installed_plugins() -> None:
    """Import the module of each entry point in `ENTRY_POINT_GROUP`."""
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        _import_plugin(entry_point.module)


def import_user_modules(names: Iterable[str]) -> None:
    """Import modules by name. The working directory is searched last."""
    for name in names:
        if "" not in sys.path:
            sys.path.append("")
        _import_plugin(name.removesuffix(".py"))


def _import_plugin(name: str) -> None:
    try:
        import_module(name)
    except (ImportError, TypeError) as error:  # TypeError: a relative name
        raise InputError(f"cannot import the module {name!r}: {error}") from None
