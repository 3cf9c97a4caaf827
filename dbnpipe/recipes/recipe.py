"""The validated settings of a run."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dbnpipe.datasets.formats import StructuredTask
from dbnpipe.errors import InputError, make_cpu_only_error, make_unknown_name_error
from dbnpipe.families import FAMILIES, SectionContext
from dbnpipe.families.family import HiddenSizes
from dbnpipe.recipes.files import read_recipe_file
from dbnpipe.recipes.overrides import apply_override
from dbnpipe.settings import (
    DataSettings,
    DeviceName,
    PreprocessSettings,
    Seed,
    SettingsDict,
    SplitSettings,
    TrainingSettings,
    parse_settings,
    settings_to_dict,
    validate_value,
)
from dbnpipe.settings.dbn import AUTO_DEPTH

DATA_SECTIONS = {"data": DataSettings, "split": SplitSettings, "preprocess": PreprocessSettings}


@dataclass(frozen=True, eq=False)
class Recipe:
    """The settings of every stage of a run.

    Attributes
    ----------
    name : str
    seed : int
    device : {"cpu", "cuda"}
    data, split, preprocess : dataclass
        The sections that every recipe has.
    sections : mapping of str to dataclass
        The settings of each model section that is present, in the order of training.
    """

    name: str
    seed: int
    device: str
    data: DataSettings
    split: SplitSettings
    preprocess: PreprocessSettings
    sections: Mapping[str, Any]

    @classmethod
    def load(cls, source: str | Path | Recipe, overrides: Sequence[str] = ()) -> Self:
        """Load and validate a recipe.

        Parameters
        ----------
        source : str, Path or Recipe
            The name of a shipped recipe, the path of a TOML file, or another recipe.
        overrides : sequence of str
            Changes of the form KEY=VALUE.
        """
        if isinstance(source, cls) and not overrides:  # as each task passes it to the next
            return source
        if isinstance(source, Recipe):
            name = source.name
            values = json.loads(source.to_json())["settings"]
        else:
            name = Path(source).stem
            values = read_recipe_file(source)
        for override in overrides:
            apply_override(values, override)
        return cls.from_dict(name, values)

    @classmethod
    def from_dict(cls, name: str, values: SettingsDict) -> Self:
        """Validate a recipe that is given as one dict per section, with `seed` and `device`."""
        values = {section: {} for section in DATA_SECTIONS} | values
        seed = validate_value(values.pop("seed", 0), Seed, "seed")
        device = validate_value(values.pop("device", "cpu"), DeviceName, "device")
        parsed = _parse_sections(values)
        recipe = cls(
            name,
            seed,
            device,
            data=parsed["data"],
            split=parsed["split"],
            preprocess=parsed["preprocess"],
            sections={section: parsed[section] for section in FAMILIES if section in parsed},
        )
        recipe._check_consistency()
        return recipe

    def get_effective_settings(self, section: str) -> Any:
        """Return a section's settings, adapted to the models that start from it."""
        settings = self.sections[section]
        for other_section, other_settings in self.sections.items():
            family = FAMILIES[other_section]
            if family.get_start_section(other_settings) == section:
                settings = family.adapt_start_settings(other_settings, settings)
        return settings

    @property
    def structured_task(self) -> StructuredTask | None:
        """How the data are read, if the rows vary in size."""
        return FAMILIES[next(iter(self.sections))].structured_task

    @property
    def allows_embeddings(self) -> bool:
        """Whether `[classifier]` may be an ensemble of embedding networks, given the data."""
        classifier = self.sections.get("classifier")
        if not (classifier and classifier.allows_embeddings):
            return False
        uses_stack = classifier.init == "stack" and not classifier.requires_embeddings
        if not uses_stack:
            return True
        stack = self.sections["pretrain"]
        return stack.layers == "auto" and stack.depth == AUTO_DEPTH

    def to_dict(self) -> SettingsDict:
        """Return the settings by section, as `from_dict` accepts them."""
        sections = {name: getattr(self, name) for name in DATA_SECTIONS} | dict(self.sections)
        values = {name: settings_to_dict(settings) for name, settings in sections.items()}
        return {"seed": self.seed, **self.device_settings, **values}

    def to_key_dict(self) -> SettingsDict:
        """Return `to_dict` in the form that cache keys and histories hash."""
        return self.to_dict() | {"data": self.data.to_key_dict()}

    @property
    def device_settings(self) -> SettingsDict:
        """The `device` as a setting. The CPU is omitted, so that it is not part of cache keys."""
        return {} if self.device == "cpu" else {"device": self.device}

    def to_json(self) -> str:
        """Return a canonical form, which is equal for equal recipes."""
        return json.dumps({"name": self.name, "settings": self.to_dict()}, sort_keys=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(self.to_json())

    def __str__(self) -> str:
        return self.name

    def check_column_count(self, column_count: int) -> None:
        """Raise `InputError` if the recipe keeps more principal components than there are."""
        component_count = self.preprocess.n_components
        if isinstance(component_count, int) and component_count > column_count:
            raise InputError(
                f"preprocess.n_components is {component_count}, "
                f"but there are {column_count} columns"
            )

    def _check_consistency(self) -> None:
        """Raise `InputError` for settings that are each valid, but not together."""
        if not self.sections:
            raise InputError(f"a recipe needs one of the sections {', '.join(FAMILIES)}")
        if self.split.fold > (self.split.folds or 1):
            raise InputError(
                f"split.fold is {self.split.fold}, but split.folds is {self.split.folds}"
            )
        if self.data.ratings and list(self.sections) != ["ratings"]:
            raise InputError("ratings need a recipe whose only model section is [ratings]")
        for section in self.sections:
            if FAMILIES[section].structured_task and len(self.sections) > 1:
                raise InputError(f"[{section}] must be the only model section of its recipe")
        if self.structured_task in (None, "masks") and (self.data.text or self.data.time):
            raise InputError("data.text and data.time need a recipe for sequences, such as lstm")
        hidden_sizes: dict[str, HiddenSizes] = {}
        for section, declared_settings in self.sections.items():
            declared_settings.check_consistency(f"{section}.")
            settings = self.get_effective_settings(section)
            if settings is not declared_settings:
                settings.check_consistency(f"{section}.")
            if self.device_settings:
                _check_device(settings, self.device, section)
            context = self._create_context(section, hidden_sizes)
            hidden_sizes[section] = FAMILIES[section].validate_section(settings, context)

    def _create_context(
        self, section: str, hidden_sizes: Mapping[str, HiddenSizes]
    ) -> SectionContext:
        family = FAMILIES[section]
        settings = self.sections[section]
        start_section = family.get_start_section(settings)
        if start_section is None:
            return SectionContext(self.preprocess)
        if start_section not in hidden_sizes:
            value = getattr(settings, family.start_setting)
            raise InputError(
                f"{section}.{family.start_setting} is {value!r}, which needs [{start_section}]"
            )
        start_settings = self.get_effective_settings(start_section)
        return SectionContext(self.preprocess, start_settings, hidden_sizes[start_section])


def _check_device(settings: object, device: str, section: str) -> None:
    if not isinstance(settings, TrainingSettings):
        raise make_cpu_only_error(f"[{section}]")
    settings.check_device(device, f"{section}.")


def _parse_sections(values: SettingsDict) -> dict[str, Any]:
    settings_types: dict[str, type] = dict(DATA_SECTIONS)
    settings_types |= {section: family.settings_type for section, family in FAMILIES.items()}
    for section in values:
        if section not in settings_types:
            raise make_unknown_name_error("section", section, ["seed", "device", *settings_types])
    values = {section: validate_value(values[section], SettingsDict, section) for section in values}

    for section in values.keys() & FAMILIES.keys():
        defaults = FAMILIES[section].get_defaults_for_other_sections(values[section])
        for other_section in defaults.keys() & values.keys():
            values[other_section] = defaults[other_section] | values[other_section]
    return {
        section: _parse_section(settings_types[section], section_values, section)
        for section, section_values in values.items()
    }


def _parse_section(settings_type: type, values: SettingsDict, section: str) -> Any:
    if issubclass(settings_type, TrainingSettings):
        # A recipe's cache keys and stored history include this default.
        values = {"precision": "float32"} | values
    return parse_settings(settings_type, values, f"{section}.")
