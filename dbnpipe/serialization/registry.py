"""The types that a saved model may contain, with the names under which they are stored.

Type names and field names are part of the file format. To rename or add one, raise
`FORMAT_VERSION` and add a migration.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dbnpipe.errors import InputError


class StoredType(NamedTuple):
    """The schema of one class in `model.json`."""

    name: str
    cls: type[Any]
    fields: tuple[str, ...] | None  # None stands for the dataclass fields of an extension
    optional_fields: tuple[str, ...] = ()

    @property
    def required_fields(self) -> tuple[str, ...]:
        if self.fields is None:
            fields = dataclasses.fields(self.cls)
            return tuple(field.name for field in fields if field.metadata.get("stored", True))
        return self.fields


STORED_TYPES: dict[str, StoredType] = {}


def serializable[T: type](
    name: str, fields: Sequence[str] | None, optional_fields: Sequence[str] = ()
) -> Callable[[T], T]:
    """Return a class decorator that allows instances to be saved and loaded.

    Parameters
    ----------
    name : str
        The value of `type` in `model.json`.
    fields : sequence of str or None
        The attributes that are always stored: the constructor's arguments or, for an estimator,
        its fitted attributes. None stores every field of a dataclass, except those with
        ``metadata={"stored": False}``.
    optional_fields : sequence of str
        The fitted attributes of an estimator that exist only after some fits.
    """

    def register_class(cls: T) -> T:
        required_fields = None if fields is None else tuple(fields)
        STORED_TYPES[name] = StoredType(name, cls, required_fields, tuple(optional_fields))
        return cls

    return register_class


def find_stored_type(value: object) -> StoredType:
    """Return the schema of the nearest registered class in the MRO of `value`."""
    for cls in type(value).__mro__:
        for stored_type in STORED_TYPES.values():
            if stored_type.cls is cls:
                return stored_type
    raise InputError(
        f"a {type(value).__name__} cannot be saved: a saved model contains data only, no code"
    )
