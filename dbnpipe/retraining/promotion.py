"""The retraining policy: when to skip training, when to refuse, and when to publish."""

import math
from dataclasses import dataclass

import msgspec

from dbnpipe.retraining.options import GateOptions
from dbnpipe.retraining.versions import is_version_intact, write_version
from dbnpipe.store.artifacts import compute_cache_key
from dbnpipe.store.model_registry import Checks, History, HistoryEntry, ModelRegistry
lazy from dbnpipe.evaluation.data_profile import read_profile
lazy from dbnpipe.retraining.candidate import Candidate, Export
lazy from dbnpipe.retraining.export_checks import check_row_count, compare_with_profile
lazy from dbnpipe.retraining.model_checks import Version, check_candidate

MAX_LISTED_PROBLEMS = 5  # in a reason
MAX_RECORDED_ITEMS = 50  # problems, or columns with their drift


@dataclass
class Gate:
    """Decides the outcome of one date. Each method takes the history as it is at that time.

    A retraining calls `find_skip_entry`, `check_export` and, after training, `decide_candidate`.
    It stops at the first refusal, and passes the entry to `record_entry`.

    Attributes
    ----------
    registry : ModelRegistry
    date : str
    input_hash : str
        The hash of the dataset's content and the recipe.
    options : GateOptions
    """

    registry: ModelRegistry
    date: str
    input_hash: str
    options: GateOptions

    def find_skip_entry(self, history: History) -> HistoryEntry | None:
        """Return the entry to record without reading the data, or None if there is none."""
        for date, entry in history.entries.items():
            if entry.input_hash != self.input_hash:
                continue
            reason = f"the dataset and the recipe are identical to those of {date}"
            if date == history.latest and is_version_intact(self.registry, history, date):
                return HistoryEntry("unchanged", reason, self.input_hash)
            if entry.outcome == "rolled back":
                return self.create_refusal(f"{reason}, which was rolled back")
        if history.latest > self.date:
            return self.create_refusal(f"a later date, {history.latest}, is already published")
        return None

    def create_refusal(self, problem: str) -> HistoryEntry:
        """Return a refusal that `force` cannot override."""
        checks = Checks(hash_options(self.options), problems=[problem])
        return HistoryEntry("refused", problem, self.input_hash, checks=checks)

    def check_export(self, history: History, export: Export) -> HistoryEntry | None:
        """Return a refusal if `export` is broken, so that nothing is trained on it."""
        checks = self._check_data(history, export)
        if self.options.force or not checks.problems:
            return None
        return HistoryEntry(
            "refused", _join_problems(checks.problems), self.input_hash, checks=checks
        )

    def decide_candidate(self, history: History, candidate: Candidate) -> HistoryEntry:
        """Run all checks, and add the version if it passes. The caller holds the series' lock."""
        start = candidate.start
        if history.is_rolled_back(start.version):
            return self.create_refusal(f"warm start from {start.version}, which was rolled back")
        checks = self._check_data(history, candidate.export)
        versions = self._list_versions(history)
        report = check_candidate(candidate, versions, self.options)
        checks.problems += report.problems + report.reference_problems
        checks.score = report.score
        checks.comparison = report.comparison
        checks.reference_loss = report.reference_loss

        is_accepted = not checks.problems or (self.options.force and not report.reference_problems)
        reason = report.summary or (
            "it replaces a damaged version" if history.latest else "first version"
        )
        if not is_accepted:
            reason = _join_problems(
                report.reference_problems if self.options.force else checks.problems
            )
        elif checks.problems:
            checks.forced = True
            reason = f"forced, although {_join_problems(checks.problems)}"
        if is_accepted:
            checks.files = write_version(self.registry, self.date, candidate)
        finite_metrics = {  # JSON has no NaN or infinity
            name: value for name, value in candidate.metrics.items() if math.isfinite(value)
        }
        return HistoryEntry(
            outcome="published" if is_accepted else "refused",
            reason=f"{reason}; {start.note}" if start.note else reason,
            input_hash=self.input_hash,
            model_key=candidate.model_key,
            architecture_hash=candidate.architecture_hash,
            started_from=start.version,
            started_from_key=history.entries[start.version].model_key if start.version else "",
            metrics=finite_metrics,
            checks=checks,
        )

    def record_entry(self, history: History, entry: HistoryEntry) -> None:
        """Add `entry` to `history`, inside `ModelRegistry.open_transaction`."""
        if replaced := history.entries.get(self.date):
            entry.checks = entry.checks or Checks()
            earlier_refusals = replaced.checks.earlier_refusals if replaced.checks else []
            entry.checks.earlier_refusals = [*earlier_refusals, replaced.reason]
        if entry.outcome == "published":
            history.latest = self.date
        elif history.latest and not is_version_intact(self.registry, history, history.latest):
            entry.reason += f"; {describe_damage(history)}"
        history.entries[self.date] = entry

    def _check_data(self, history: History, export: Export) -> Checks:
        checks = Checks(hash_options(self.options), row_count=export.dataset.metadata.row_count)
        if not history.latest or history.entries[history.latest].input_hash == self.input_hash:
            return checks
        versions = self._list_versions(history)
        if not versions:
            checks.problems.append("no published version is intact, so nothing can be compared")
            return checks
        # Include the versions before a forced one: small exports may recur, as on weekends.
        entries = [history.entries[date] for date in _list_published_dates(history)]
        counts = [entry.checks.row_count for entry in entries if entry.checks]
        checks.problems += check_row_count(checks.row_count, counts)
        if profile := read_profile(versions[-1].directory):
            problems, drift = compare_with_profile(export, profile, self.options.ignored_columns)
            checks.problems += problems[:MAX_RECORDED_ITEMS]
            names = sorted(drift, key=drift.__getitem__, reverse=True)[:MAX_RECORDED_ITEMS]
            checks.drift = {name: drift[name] for name in names}
        return checks

    def _list_versions(self, history: History) -> list[Version]:
        """Return the intact versions to compare with: the latest, and the best ones.

        The best are those with the lowest score and reference loss since the last forced version.
        """
        checks_by_date: dict[str, Checks | None] = {}
        for date in reversed(_list_published_dates(history)):
            checks = history.entries[date].checks or None
            checks_by_date[date] = checks
            if checks and checks.forced and is_version_intact(self.registry, history, date):
                break
        recorded = {date: checks for date, checks in checks_by_date.items() if checks}
        scores = {date: checks.score for date, checks in recorded.items() if checks.score}
        losses = {
            date: checks.reference_loss
            for date, checks in recorded.items()
            if checks.reference_loss is not None
        }
        rankings = [
            list(checks_by_date),
            sorted(scores, key=lambda date: scores[date].loss + scores[date].standard_error),
            sorted(losses, key=losses.__getitem__),
        ]
        dates = {
            next((date for date in ranking if is_version_intact(self.registry, history, date)), "")
            for ranking in rankings
        }
        return [
            Version(date, self.registry.get_version_path(date), checks_by_date[date])
            for date in sorted(dates - {""})
        ]


def hash_options(options: GateOptions) -> str:
    return compute_cache_key(msgspec.structs.asdict(options))


def is_open_to_retry(history: History, date: str, options: GateOptions) -> bool:
    """Return whether `date` was refused, and is now run with `force` or other options."""
    entry = history.entries[date]
    if entry.outcome != "refused":
        return False
    if not entry.checks:
        return options.force
    is_last = date == max(history.entries)
    return entry.checks.options_hash != hash_options(options) and (is_last or options.force)


def describe_damage(history: History) -> str:
    return (
        f"the published version {history.latest} is damaged, and the store cannot restore it: "
        "retrain for a new date with --force, or run `dbnpipe rollback`"
    )


def _list_published_dates(history: History) -> list[str]:
    return [date for date, entry in history.entries.items() if entry.outcome == "published"]


def _join_problems(problems: list[str]) -> str:
    other_count = len(problems) - MAX_LISTED_PROBLEMS
    suffix = f"; and {other_count} more problems" if other_count > 0 else ""
    return "; ".join(problems[:MAX_LISTED_PROBLEMS]) + suffix
