"""Choosing the published version from which a retraining starts, if any."""

from collections.abc import Sequence

from dbnpipe.families import FAMILIES
from dbnpipe.retraining.versions import is_version_intact
from dbnpipe.settings import SettingsDict
from dbnpipe.store.artifacts import compute_cache_key
from dbnpipe.store.model_registry import History, ModelRegistry, TrainingStart
lazy from dbnpipe.backend import IndexArray
lazy from dbnpipe.datasets.memmap_dataset import MemmapDataset
lazy from dbnpipe.estimators import load
lazy from dbnpipe.estimators.warm_starts import ARCHITECTURE_SETTINGS
lazy from dbnpipe.retraining.compatibility import get_warm_start_blocker


def get_warm_start_sections() -> list[str]:
    """Return the recipe sections whose models can be warm-started."""
    return [section for section, family in FAMILIES.items() if family.supports_warm_start]


def hash_architecture(recipe_settings: SettingsDict, model_names: Sequence[str]) -> str:
    """Hash the settings that must be equal for a warm start.

    These are all of `recipe_settings` except the seed, the device, and the training settings of
    the sections that support warm starts. Histories store the hash, so its definition must not
    change.
    """
    identity = recipe_settings | {"seed": None, "models": list(model_names)}
    identity.pop("device", None)
    for section in recipe_settings.keys() & get_warm_start_sections():
        settings = recipe_settings[section]
        keys = ["layers", "init", "activation", "embedding", "ensemble_size", "regularization"]
        if FAMILIES[section].structured_task:
            keys = sorted(ARCHITECTURE_SETTINGS)
        if settings.get("filters"):
            keys += ["filters", "filter_size", "pool"]
        if settings.get("frozen"):
            keys += ["frozen"]
        identity[section] = {key: settings[key] for key in keys if key in settings}
    return compute_cache_key(identity)


def find_previous_start(history: History, input_hash: str) -> TrainingStart | None:
    """Return the start of an earlier training on the same inputs, so that its model is reused."""
    for date, entry in history.entries.items():
        is_trained = entry.input_hash == input_hash and bool(entry.model_key)
        if is_trained and not history.is_rolled_back(entry.started_from):
            return TrainingStart(entry.started_from, f"same model as on {date}")
    return None


def choose_warm_start(
    registry: ModelRegistry,
    history: History,
    architecture_hash: str,
    dataset: MemmapDataset,
    train_indices: IndexArray,
) -> TrainingStart:
    """Start from `history.latest` if it is compatible, or else cold, with the cause as the note."""
    if not is_version_intact(registry, history, history.latest):
        return TrainingStart(note="cold start, because the published model is damaged")
    if history.entries[history.latest].architecture_hash != architecture_hash:
        return TrainingStart(note="cold start, because the recipe has changed")
    model = load(registry.get_version_path(history.latest))
    blocker = get_warm_start_blocker(model, dataset, train_indices)
    if blocker:
        return TrainingStart(note=f"cold start, because {blocker}")
    return TrainingStart(history.latest)
