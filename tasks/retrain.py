"""Scheduled retraining. `dbnpipe.retraining` decides what is trained and published."""

import datetime
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import luigi

from dbnpipe.datasets.catalog import CATALOG
from dbnpipe.errors import InputError
from dbnpipe.retraining import warm_starts
from dbnpipe.retraining.options import DEFAULT_TOLERANCE, METRICS, GateOptions
from dbnpipe.retraining.promotion import Gate, describe_damage, is_open_to_retry
from dbnpipe.retraining.versions import is_version_intact, restore_latest_version
from dbnpipe.store.artifacts import check_store_format, compute_cache_key
from dbnpipe.store.model_registry import History, HistoryEntry, ModelRegistry, TrainingStart
lazy from dbnpipe.estimators import load

from .candidates import create_reference_stage, load_candidate, load_export
from .configuration import luigi_logger, resolve_store_path
from .evaluation import Report
from .parameters import (
    DATASET_DESCRIPTION,
    DEVICE_DESCRIPTION,
    LABEL_DESCRIPTION,
    RECIPE_DESCRIPTION,
    SET_DESCRIPTION,
    STORE_DESCRIPTION,
    ParameterDefinitions,
    ParameterValues,
    RecipeParameter,
    RepeatedParameter,
    SourceParameter,
    load_recipe,
)
from .stage import Stage
from .task_names import NamespacedTask
from .upstream import UpstreamDataset
lazy from .new_categories import describe_new_categories

FORCE_DESCRIPTION = "accept a change in the data or the loss that is real; the history records it"
IGNORE_DRIFT_DESCRIPTION = "a column whose distribution may change; repeatable"
METRIC_DESCRIPTION = (
    f"one of {', '.join(METRICS)} (default: log_loss for classes, rmse for numbers)"
)
REFERENCE_DESCRIPTION = "a fixed labeled dataset that every candidate must pass"
TOLERANCE_DESCRIPTION = (
    "allowed increase of the loss: absolute for error rates and auc, else relative"
)
# Histories store input hashes, so a stage whose version is raised keeps its released one here.
# Otherwise an upgrade would publish rolled-back inputs again.
INPUT_HASH_VERSIONS = {"Download": 3, "Preprocess": 3, "FinetuneClassifier": 2, "Evaluate": 5}
_DATE_PLACEHOLDER_PATTERN = re.compile(r"\{date(?::(?P<format>.*?))?\}")

type Decision = Callable[[History], HistoryEntry]


class Retrain(NamespacedTask):
    """Check the current dataset, train on it, and publish the model if it passes the gate.

    The task is complete once `date` has an outcome in the history, even if that is "refused".

    Attributes
    ----------
    REFUSED : str
        The Luigi event of a refusal. Its handlers receive the task and the `HistoryEntry`.
    """

    REFUSED = "event.dbnpipe.refused"

    date = luigi.DateParameter(description="date of the new version, as YYYY-MM-DD")
    recipe = RecipeParameter(default="default", description=RECIPE_DESCRIPTION)
    dataset = SourceParameter(
        description=f"{DATASET_DESCRIPTION}; {{date}} or {{date:FORMAT}} is replaced by the date"
    )
    label = luigi.Parameter(default="", description=LABEL_DESCRIPTION)
    store = luigi.Parameter(default="", description=STORE_DESCRIPTION)
    set = RepeatedParameter(default=(), significant=False, description=SET_DESCRIPTION)
    device = luigi.Parameter(
        default="", significant=False, positional=False, description=DEVICE_DESCRIPTION
    )
    name = luigi.Parameter(
        default="", description="name of the model series (default: from dataset and label)"
    )
    warm = luigi.BoolParameter(description="warm-start from the published model")
    tolerance = luigi.FloatParameter(default=DEFAULT_TOLERANCE, description=TOLERANCE_DESCRIPTION)
    metric = luigi.Parameter(default="", description=METRIC_DESCRIPTION)
    force = luigi.BoolParameter(description=FORCE_DESCRIPTION)
    reference = SourceParameter(default="", description=REFERENCE_DESCRIPTION)
    ignore_drift = RepeatedParameter(default=(), description=IGNORE_DRIFT_DESCRIPTION)

    retry_count = 3  # attempts under luigid

    @property
    def model_path(self) -> Path:
        """The link to the published model, which `dbnpipe.load` accepts."""
        return self.registry.latest_path

    def load_entry(self) -> HistoryEntry:
        """Return the outcome of this task's date, once the task is complete."""
        return self.registry.read_history().entries[str(self.date)]

    @cached_property
    def registry(self) -> ModelRegistry:
        """The series that this task publishes to."""
        name = self.name or _derive_series_name(str(self.dataset), self.label)
        return ModelRegistry(Path(self.store), name)

    @cached_property
    def options(self) -> GateOptions:
        return GateOptions(
            self.tolerance, self.metric, self.force, str(self.reference), tuple(self.ignore_drift)
        )

    @cached_property
    def cold_start_report(self) -> Report:
        """The pipeline without a warm start, on the dataset's content at the time of first use."""
        dataset = self.dataset
        return Report(
            recipe=self.recipe,
            dataset=_substitute_date(dataset, self.date) if isinstance(dataset, str) else dataset,
            label=_substitute_date(self.label, self.date),
            store=self.store,
            # Explicit, so that a [Report] section of luigi.cfg cannot override this task's recipe.
            set=(),
            device="",
            warm_from="",
        ).resolved

    @property
    def input_hash(self) -> str:
        """The hash of the dataset's content and the recipe, which no upgrade changes."""
        return _hash_inputs(self.cold_start_report.evaluation)

    @property
    def architecture_hash(self) -> str:
        """The hash of the settings that must be equal for a warm start."""
        model_names = list(self.cold_start_report.get_model_stages())
        return warm_starts.hash_architecture(self.recipe.to_key_dict(), model_names)

    # The rest implements Luigi's task interface.

    @classmethod
    def get_param_values(
        cls, params: ParameterDefinitions, args: Sequence[object], kwargs: dict[str, object]
    ) -> ParameterValues:
        values = dict(super().get_param_values(params, args, kwargs))
        store_path = resolve_store_path(values["store"])
        check_store_format(store_path)
        values.update(
            recipe=load_recipe(values),
            dataset=_make_absolute(values["dataset"]),
            reference=_make_absolute(values["reference"]) if values["reference"] else "",
            store=str(store_path),
            tolerance=float(values["tolerance"]),
        )
        GateOptions(values["tolerance"], values["metric"])  # validates them
        return list(values.items())

    def __repr__(self) -> str:
        return f"Retrain {self.registry.name} {self.date}"

    @property
    def priority(self) -> int:
        """Luigi's scheduling priority: earlier dates run first."""
        return (datetime.date.max - self.date).days

    @classmethod
    def bulk_complete(cls, parameter_tuples: Iterable[datetime.date]) -> list[datetime.date]:
        # `RangeDaily` would otherwise look for dates in output paths, which cache keys lack.
        return [date for date in parameter_tuples if cls(date=date).complete()]

    def output(self) -> luigi.LocalTarget:
        return luigi.LocalTarget(self.model_path)

    def complete(self) -> bool:
        # Luigi reuses task instances, and calls this when it schedules one: hash the dataset again.
        self.__dict__.pop("cold_start_report", None)
        history = self._read_history()
        if self._needs_outcome(history) or not self.registry.is_symlink_current(history):
            return False
        date = str(self.date)
        is_last_success = (
            date == max(history.entries) and history.entries[date].outcome != "refused"
        )
        return not (is_last_success and self._has_damage(history))

    def requires(self) -> list[luigi.Task]:
        # What is trained depends on the checks of the data, so `run` yields the stages.
        if not self._needs_outcome(self._read_history()):
            return []
        return [
            item.task
            for item in (self.dataset, self.reference)
            if isinstance(item, UpstreamDataset)
        ]

    def run(self) -> Generator[Stage]:
        history = self._read_history()
        if self._has_damage(history) and restore_latest_version(self.registry):
            luigi_logger.warning("Restored the damaged version %s from the store.", history.latest)
        if self._needs_outcome(history):
            gate = Gate(self.registry, str(self.date), self.input_hash, self.options)
            decide = yield from self._prepare_decision(gate, history)
            self._record_outcome(gate, decide, history.entries.get(gate.date))
        else:  # an earlier run was killed after it saved the history; the dataset may be gone
            self.registry.repair_symlink()
            if self._has_damage(history):
                raise InputError(describe_damage(history))
        entry = self.load_entry()
        luigi_logger.info("%s: %s (%s)", self, entry.outcome, entry.reason)

    def _prepare_decision(self, gate: Gate, history: History) -> Generator[Stage, object, Decision]:
        """Yield the stages that the outcome needs, and return the function that decides it."""
        if gate.find_skip_entry(history):
            return lambda _: gate.create_refusal("another process changed the history")
        data = self.cold_start_report.data
        try:
            export = load_export(data.source)
        except InputError as error:
            data.dataset.check_unchanged()
            if self.force or not history.latest:
                raise
            refusal = gate.create_refusal(f"the export cannot be used: {error}")
            return lambda _: refusal
        if entry := gate.check_export(history, export):
            return lambda _: entry

        reference = create_reference_stage(data.source, self.reference) if self.reference else None
        if reference:
            yield reference
            self.registry.restrict_history(reference.compute_dataset_mask())
        yield data
        start = self._choose_start(history)
        warm_from = str(self.registry.get_version_path(start.version)) if start.version else ""
        report = self.cold_start_report.clone(warm_from=warm_from)
        yield report
        candidate = load_candidate(report, export, start, self.architecture_hash, reference)
        return partial(gate.decide_candidate, candidate=candidate)

    def _record_outcome(self, gate: Gate, decide: Decision, old_entry: HistoryEntry | None) -> None:
        with self.registry.open_transaction() as history:
            # Another run or a rollback may have changed the history since training was planned.
            if history.entries.get(gate.date) != old_entry:
                return
            entry = gate.find_skip_entry(history) or decide(history)
            if entry.checks:
                self.registry.restrict_history(self.cold_start_report.data.compute_dataset_mask())
            gate.record_entry(history, entry)
            history.dataset = str(self.dataset)
        if entry.outcome == "refused":
            self.trigger_event(self.REFUSED, self, entry)

    def _read_history(self) -> History:
        history = self.registry.read_history()
        if not self.name and history.dataset not in ("", str(self.dataset)):
            raise InputError(
                f"the series {self.registry.name} is trained on dataset={history.dataset}, not "
                f"{self.dataset}; pass another --name, or --name {self.registry.name} if the "
                "dataset has moved"
            )
        return history

    def _needs_outcome(self, history: History) -> bool:
        date = str(self.date)
        entry = history.entries.get(date)
        if entry is None or is_open_to_retry(history, date, self.options):
            return True
        if entry.outcome == "refused" and not entry.model_key and date == max(history.entries):
            with suppress(InputError):  # the export may be gone
                return entry.input_hash != self.input_hash  # it has been corrected
        return False

    def _has_damage(self, history: History) -> bool:
        return bool(history.latest) and not is_version_intact(
            self.registry, history, history.latest
        )

    def _choose_start(self, history: History) -> TrainingStart:
        previous_start = warm_starts.find_previous_start(history, self.input_hash)
        if previous_start is not None:
            return previous_start
        if not (self.warm and history.latest):
            return TrainingStart()
        if self.recipe.sections.keys().isdisjoint(warm_starts.get_warm_start_sections()):
            return TrainingStart(note="cold start, because this model cannot be warm-started")
        data = self.cold_start_report.data
        start = warm_starts.choose_warm_start(
            self.registry,
            history,
            self.architecture_hash,
            data.source.load_dataset(),
            data.load_indices("train"),
        )
        if start.version:
            *_, final_stage = self.cold_start_report.get_model_stages().values()
            model = load(self.registry.get_version_path(start.version))
            if cause := describe_new_categories(model, final_stage):
                return TrainingStart(note=f"cold start, because {cause}")
        return start


def _make_absolute(dataset: object) -> str | UpstreamDataset:
    if isinstance(dataset, UpstreamDataset):
        return dataset
    location = str(dataset)
    return location if location.lower() in CATALOG else str(Path(location).expanduser().absolute())


def _hash_inputs(stage: Stage) -> str:
    """Compute the cache key that `stage` has with the versions in `INPUT_HASH_VERSIONS`."""
    identity = stage.output().identity | {
        "version": INPUT_HASH_VERSIONS.get(stage.stable_name, stage.version),
        "upstream": {role: _hash_inputs(parent) for role, parent in stage.upstream.items()},
    }
    return compute_cache_key(identity)


def _substitute_date(template: str, date: datetime.date) -> str:
    """Replace `{date}` and `{date:FORMAT}`. Unlike `str.format`, this leaves other braces."""
    return _DATE_PLACEHOLDER_PATTERN.sub(
        lambda match: format(date, match["format"] or ""), template
    )


def _derive_series_name(dataset: str, label: str) -> str:
    """Join the words of the last path component that has any, and those of `label`.

    For example, "exports/{date}.csv" and "churned" give "exports-churned".
    """
    dataset_words = ["model"]
    for component in Path(dataset).parts:
        dataset_words = _split_words(component) or dataset_words
    return "-".join(dataset_words + _split_words(Path(label).name))


def _split_words(file_name: str) -> list[str]:
    stem = re.sub(r"\{date.*?\}", "", file_name).partition(".")[0]
    return re.findall(r"[^\W_]+", stem)
