"""The settings whose valid values can be extended from outside the package.

The built-in names are listed here, apart from their classes, so that validating a recipe imports
no numerical code. A test keeps each list equal to the registered classes.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from dbnpipe.errors import make_unknown_name_error


@dataclass(eq=False)
class ChoiceRegistry:
    """A list of valid names."""

    names: list[str]

    def register_name(self, name: str) -> None:
        """Make `name` valid in every setting that is annotated with this registry."""
        if name not in self.names:
            self.names.append(name)


@dataclass(frozen=True)
class OneOf:
    """An `Annotated` constraint: a string, or each value of a dict, is a registered name."""

    registry: ChoiceRegistry
    extra_names: tuple[str, ...] = ()  # valid as the whole value, but not within a dict

    @property
    def names(self) -> list[str]:
        return [*self.extra_names, *self.registry.names]

    def check_value(self, value: str | Mapping[object, str] | None, setting_name: str) -> None:
        """Raise `InputError`, with the nearest valid name, if `value` is not valid."""
        if value is None:
            return
        if isinstance(value, Mapping):
            names = list(value.values())
            valid_names = self.registry.names
        else:
            names = [value]
            valid_names = self.names
        for name in names:
            if name not in valid_names:
                raise make_unknown_name_error(setting_name, name, valid_names)


UNIT_KINDS = ChoiceRegistry(
    ["bernoulli", "spin", "gaussian", "rectified", "categorical", "drelu", "replicated_softmax"]
)
SAMPLING_METHODS = ChoiceRegistry(
    ["cd", "pcd", "fpcd", "tempering", "particle", "trajectory", "exact", "pseudo"]
)
CLASSIFIER_INITIALIZERS = ChoiceRegistry(
    ["stack", "autoencoder", "dbm", "contrastive", "spiking", "random"]
)
