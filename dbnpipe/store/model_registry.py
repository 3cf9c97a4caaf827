"""A named series of published models: its history, its versions and the symlink `latest`."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

import msgspec

from dbnpipe.errors import InputError, make_unknown_name_error
from dbnpipe.store.artifacts import write_json
from dbnpipe.store.locks import acquire_lock
from dbnpipe.utils.atomic_io import replace_atomically
lazy from dbnpipe.estimators import load

HISTORY_FORMAT = 1
HISTORY_NAME = "history.json"
PUBLISHED_DIRECTORY_NAME = "published"
MAX_LISTED_VERSIONS = 20  # in an error message

Outcome = Literal["published", "unchanged", "refused", "rolled back"]


class TrainingStart(NamedTuple):
    """The version to warm-start from (empty for a cold start), and a note for the history."""

    version: str = ""
    note: str = ""


class Score(msgspec.Struct):
    """A model's loss on held-out rows, in a unit that is comparable between exports.

    `scale` is the increase at which the model would be useless.
    """

    loss: float
    standard_error: float
    scale: float


class Comparison(msgspec.Struct):
    """Two models on the same rows. `standard_error` is that of their difference."""

    metric: str
    candidate_loss: float
    published_loss: float
    standard_error: float
    row_count: int


class Checks(msgspec.Struct):
    """What the gate found on one date.

    Attributes
    ----------
    options_hash : str
        The hash of the gate's options.
    problems : list of str
        The reasons for a refusal.
    forced : bool
        Whether the version was published despite `problems`.
    row_count : int
        Of the export, or 0 if it was not read.
    drift : dict of str to float
        Each column's distance from the profile of the version before.
    score : Score or None
    comparison : Comparison or None
        With the version before.
    reference_loss : float or None
    files : dict of str to str
        The SHA-256 of each file of a published version.
    earlier_refusals : list of str
        The reasons of the refusals on the same date that this outcome replaced.
    """

    options_hash: str = ""
    problems: list[str] = []
    forced: bool = False
    row_count: int = 0
    drift: dict[str, float] = {}
    score: Score | None = None
    comparison: Comparison | None = None
    reference_loss: float | None = None
    files: dict[str, str] = {}
    earlier_refusals: list[str] = []


class HistoryEntry(msgspec.Struct):
    """The result of retraining on one date. Its JSON keys are fixed by history format 1.

    Attributes
    ----------
    outcome : {"published", "unchanged", "refused", "rolled back"}
    reason : str
        The explanation of `outcome` shown to the user.
    input_hash : str
        The hash of the dataset's content and the recipe.
    model_key : str
        The cache key of the model's artifact; empty if training was skipped.
    architecture_hash : str
        The hash of the settings that a warm start requires to be equal.
    started_from, started_from_key : str
        The version and the `model_key` of the warm start's source; empty for a cold start.
    metrics : dict of str to float
    checks : Checks or UNSET
        Absent if the inputs were recognized without reading them, and in version 0.1.0.
    """

    outcome: Outcome
    reason: str
    input_hash: str = msgspec.field(name="inputs")
    model_key: str = msgspec.field(name="key", default="")
    architecture_hash: str = msgspec.field(name="form", default="")
    started_from: str = ""
    started_from_key: str = ""
    metrics: dict[str, float] = {}
    checks: Checks | msgspec.UnsetType = msgspec.UNSET


class History(msgspec.Struct):
    """The content of `history.json`. A version is named by its ISO date."""

    format: int = HISTORY_FORMAT
    dataset: str = ""
    latest: str = ""  # the version in use; empty until one is published
    entries: dict[str, HistoryEntry] = msgspec.field(name="dates", default_factory=dict)

    def is_rolled_back(self, version: str) -> bool:
        return version in self.entries and self.entries[version].outcome == "rolled back"


@dataclass
class ModelRegistry:
    """The series of models at `root/published/name`.

    Attributes
    ----------
    directory : Path
        Holds `history.json`, `versions/DATE/` and `latest`.
    latest_path : Path
        The symlink to the version in use.
    """

    root: Path
    name: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,150}", self.name):
            raise InputError(
                "name must have at most 151 letters, digits, underscores, dots and dashes, and "
                f"must not start with a dot or a dash, got {self.name!r}"
            )
        self.directory = self.root / PUBLISHED_DIRECTORY_NAME / self.name
        self.latest_path = self.directory / "latest"
        self._history_mask = 0

    @classmethod
    def find_all(cls, root: Path) -> list[Self]:
        """Return every series in the store at `root`, sorted by name."""
        history_paths = sorted(root.glob(f"{PUBLISHED_DIRECTORY_NAME}/*/{HISTORY_NAME}"))
        return [cls(root, path.parent.name) for path in history_paths]

    @classmethod
    def find_by_name(cls, root: Path, name: str) -> Self:
        """Return the series `name`, or the store's only series if `name` is empty."""
        registries = {registry.name: registry for registry in cls.find_all(root)}
        if not registries:
            raise InputError(f"the store {root} has no published models; run `dbnpipe retrain`")
        if not name:
            if len(registries) > 1:
                raise InputError(f"--name is required; choose from {', '.join(registries)}")
            return next(iter(registries.values()))
        if name not in registries:
            raise make_unknown_name_error("name", name, registries)
        return registries[name]

    def get_version_path(self, version: str) -> Path:
        """Return the directory of `version`, an ISO date."""
        return self.directory / "versions" / version

    def read_history(self) -> History:
        """Read `history.json`. A new series has an empty history."""
        path = self.directory / HISTORY_NAME
        try:
            history = msgspec.json.decode(path.read_bytes(), type=History)
        except FileNotFoundError:
            if self.latest_path.is_symlink():
                raise InputError(f"{path} is missing; restore it or pass another --name") from None
            return History()
        except msgspec.DecodeError as error:
            raise InputError(f"{path} is corrupt or from a newer dbnpipe: {error}") from None
        if history.format > HISTORY_FORMAT:
            raise InputError(
                f"{path} has format {history.format}, but this version supports up to format "
                f"{HISTORY_FORMAT}; upgrade dbnpipe to use it"
            )
        return history

    def is_symlink_current(self, history: History) -> bool:
        """Return whether `latest` points to `history.latest`. After a crash it may not."""
        target = self.latest_path.readlink().name if self.latest_path.is_symlink() else ""
        return target == history.latest

    @contextmanager
    def open_transaction(self) -> Iterator[History]:
        """Yield the history under the series' lock, and save it unless the block raises.

        The history is the source of truth: it is written first, and `latest` is updated from it.
        """
        with acquire_lock(self.root, f"series-{self.name}"):
            history = self.read_history()
            yield history
            self.directory.mkdir(parents=True, exist_ok=True)
            history.entries = dict(sorted(history.entries.items()))
            write_json(self.directory / HISTORY_NAME, history, self._history_mask)
            if history.latest and not self.is_symlink_current(history):
                self._update_symlink(history.latest)

    def restrict_history(self, mask: int) -> None:
        """Save the history, whose reasons quote the data, without the permission bits `mask`."""
        self._history_mask |= mask

    def repair_symlink(self) -> None:
        """Point `latest` to the version that the history names."""
        with self.open_transaction():
            pass

    def add_version(self, version: str, write_files: Callable[[Path], None]) -> None:
        """Create the directory of a new `version` atomically, inside `open_transaction`.

        `write_files` fills the empty directory that it is given. A directory left by a run that
        was killed before it saved the history is replaced.
        """
        path = self.get_version_path(version)
        temporary_path = self.directory / ".version.draft"
        with replace_atomically(path, temporary_path=temporary_path) as directory:
            directory.mkdir(parents=True)
            write_files(directory)
            path.parent.mkdir(exist_ok=True)

    def roll_back(self, version: str = "") -> str:
        """Point `latest` to `version`, mark later versions as rolled back, and return `version`.

        By default, `version` is the last published one before `latest`.
        """
        with self.open_transaction() as history:
            entries = history.entries
            versions = [
                date
                for date, entry in entries.items()
                if entry.outcome in ("published", "rolled back")
            ]
            version = version or self._find_previous_version(history)
            if version not in versions:
                choices = ", ".join(versions[-MAX_LISTED_VERSIONS:])
                raise InputError(f"{self.name} has no version {version!r}; choose from {choices}")
            load(self.get_version_path(version))  # raises if the saved model is corrupt
            for later_version in versions[versions.index(version) + 1 :]:
                entries[later_version].outcome = "rolled back"
            entries[version].outcome = "published"
            history.latest = version
        return version

    def _find_previous_version(self, history: History) -> str:
        for date, entry in reversed(history.entries.items()):
            if date < history.latest and entry.outcome == "published":
                return date
        raise InputError(f"{self.name} has no version before {history.latest}")

    def _update_symlink(self, version: str) -> None:
        target = os.path.relpath(self.get_version_path(version), self.directory)
        temporary_path = self.directory / ".latest.draft"
        with replace_atomically(self.latest_path, temporary_path=temporary_path) as symlink:
            symlink.symlink_to(target)
