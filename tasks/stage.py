"""The base class of the pipeline's tasks: shared parameters, cache key and atomic output."""

from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Self

import luigi
lazy from threadpoolctl import threadpool_limits

from dbnpipe.datasets.catalog import CATALOG
from dbnpipe.datasets.sources import Source, list_source_paths
from dbnpipe.settings import SettingsDict
from dbnpipe.store.artifacts import Artifact, check_store_format, compute_cache_key
from dbnpipe.store.locks import process_leases
from dbnpipe.store.permissions import apply_mask, compute_artifact_mask, get_directory_mask
lazy from dbnpipe.backend.cpu import get_thread_count
lazy from dbnpipe.training.checkpoints import CheckpointManager
lazy from dbnpipe.training.context import FitContext
lazy from dbnpipe.utils.cpu_quota import count_usable_cores

from .configuration import (
    get_checkpoint_seconds,
    get_worker_count,
    luigi_logger,
    resolve_store_path,
)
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
from .progress import forward_progress
from .task_names import NamespacedTask, is_builtin_task
from .upstream import UpstreamDataset
lazy from .gpus import claim_gpu
lazy from .signals import exit_on_interrupt, handle_signals


class ArtifactTarget(Artifact, luigi.Target):
    """An `Artifact` as the output of a Luigi task."""


class Stage(NamespacedTask):
    """A task whose output is a cached artifact in the store.

    A subclass sets `products` and overrides `requires`, `settings` and `build`. Its cache key is a
    hash of its name, `version`, `settings()`, any significant parameters that the subclass adds,
    and the keys of the stages that it requires. Create another stage of the same run with
    `self.clone(OtherStage)`.

    If `dataset` is a task or a target, the key is unknown until that exists. The instance then
    requires only the dataset, and delegates to the same stage on the dataset's content.

    Attributes
    ----------
    version : int
        Increment it whenever the same inputs start to give a different result.
    products : tuple of str
        The files or directories that `build` must write. The first is the main one.
    uses_device : bool
        Whether `build` runs on the recipe's `device`, which is then part of the cache key.
    """

    recipe = RecipeParameter(default="default", description=RECIPE_DESCRIPTION)
    dataset = SourceParameter(description=DATASET_DESCRIPTION)
    label = luigi.Parameter(default="", description=LABEL_DESCRIPTION)
    store = luigi.Parameter(default="", description=STORE_DESCRIPTION)
    set = RepeatedParameter(default=(), significant=False, description=SET_DESCRIPTION)
    device = luigi.Parameter(
        default="", significant=False, positional=False, description=DEVICE_DESCRIPTION
    )
    warm_from = luigi.Parameter(default="", description="directory of a model to warm-start from")

    version: ClassVar[int] = 1
    products: ClassVar[tuple[str, ...]] = ("model",)
    uses_device: ClassVar[bool] = False
    retry_count = 3  # attempts under luigid

    _fit_context: FitContext | None = None  # set only while `run` calls `build`
    _resolved: Self | None = None
    _pickled_worker_count: int | None = None

    def requires(self) -> dict[str, Stage]:
        """Return the upstream stages by role. The roles are part of the cache key."""
        return {}

    def settings(self) -> SettingsDict:
        """Return everything that affects the result, apart from the upstream stages."""
        return {}

    def build(self, directory: Path) -> None:
        """Write the `products` into the empty temporary `directory`."""
        raise NotImplementedError

    def product(self, name: str | None = None) -> Path:
        """Return the path of the product `name`, by default the first of `products`."""
        return self.output().path / (name or self.products[0])

    def compute_dataset_mask(self) -> int:
        """Return the permission bits that anything derived from the dataset must not have."""
        source = self.resolved.dataset
        if source.location in CATALOG:
            return 0
        paths = list_source_paths(source.find_files(), source.label)
        return compute_artifact_mask(paths, Path(self.store))

    @property
    def title(self) -> str:
        """The name shown in logs, `dbnpipe status` and the report."""
        return self.stable_name

    @property
    def upstream(self) -> dict[str, Stage]:
        """The result of `requires`, computed once."""
        return self.resolved._upstream

    @property
    def resolved(self) -> Self:
        """This stage, with an upstream task or target replaced by its current content."""
        if not isinstance(self.dataset, UpstreamDataset):
            return self
        if self._resolved is None:
            self._resolved = self.clone(dataset=self.dataset.fetch_location(Path(self.store)))
        return self._resolved

    @property
    def lineage(self) -> list[Stage]:
        """This stage and all that it depends on, in topological order."""
        return self.resolved._lineage

    @cached_property
    def _upstream(self) -> dict[str, Stage]:
        return self.requires()

    @cached_property
    def _lineage(self) -> list[Stage]:
        ancestors = (stage for parent in self.upstream.values() for stage in parent.lineage)
        return [*dict.fromkeys(ancestors), self]

    @property
    def fit_context(self) -> FitContext:
        """The checkpoints and the scratch directory for `fit`. Empty except during `run`."""
        return self._fit_context or FitContext()

    @property
    def workers(self) -> int:
        """The number of stages that Luigi may run concurrently."""
        return self._pickled_worker_count or get_worker_count()

    @property
    def verbose(self) -> int:
        """The estimators' `verbose`: a progress bar, or log lines if several bars would overlap."""
        return 1 if self.workers == 1 else 2

    # The rest implements Luigi's task interface.

    @classmethod
    def get_param_values(
        cls, params: ParameterDefinitions, args: Sequence[object], kwargs: dict[str, object]
    ) -> ParameterValues:
        # Luigi reuses the instance with equal values, so resolve file names to their content.
        values = dict(super().get_param_values(params, args, kwargs))
        recipe = load_recipe(values)
        source = values["dataset"]
        if not isinstance(source, Source | UpstreamDataset):
            source = Source.from_location(source, values["label"], recipe.structured_task)
        if isinstance(source, Source):
            values["label"] = source.label
            if source.location in CATALOG:
                recipe.check_column_count(CATALOG[source.location].column_count)
        store_path = resolve_store_path(values["store"])
        check_store_format(store_path)
        values.update(recipe=recipe, dataset=source, store=str(store_path))
        if values["warm_from"]:
            values["warm_from"] = str(Path(values["warm_from"]).resolve())
        return list(values.items())

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self.dataset, UpstreamDataset):
            # On the instance, because every subclass overrides the method.
            self.__dict__.update(requires=partial(dict, dataset=self.dataset.task))
            return
        # With the cache key as its ID, recipes that share a stage share its task, under luigid too.
        store_hash = compute_cache_key({"store": self.store})
        self.task_id = f"{self.task_family}_{self.output().key[:24]}_{store_hash[:8]}"

    def __hash__(self) -> int:
        return hash(self.task_id)

    def __repr__(self) -> str:
        if isinstance(self.dataset, UpstreamDataset):
            return f"{self.title} on {self.dataset}"
        return f"{self.title} {self.output().key[:12]}"

    def __getstate__(self) -> dict[str, Any]:
        # A worker process that is not forked cannot read Luigi's command-line flags.
        return vars(self) | {"_pickled_worker_count": self.workers, "_fit_context": None}

    def output(self) -> ArtifactTarget:
        return self.resolved._target

    def complete(self) -> bool:
        if isinstance(self.dataset, UpstreamDataset):
            self._resolved = None  # Luigi reuses task instances, and the content may have changed
            return self.dataset.task.complete() and self.resolved.complete()
        process_leases.acquire_keys(
            Path(self.store), (stage.output().key for stage in self.lineage)
        )
        # Luigi does not check the dependencies of a complete task, but a report needs its model.
        return all(stage.output().exists() for stage in self.lineage)

    def run(self) -> Generator[Stage] | None:
        if isinstance(self.dataset, UpstreamDataset):
            return self._run_resolved()
        thread_count = max(1, min(get_thread_count(), count_usable_cores() // self.workers))
        with exit_on_interrupt(), threadpool_limits(thread_count):
            try:
                self.output().write(self._build_with_context, self.products)
            except OSError as error:
                raise OSError(f"{self.title} failed (store={self.store}): {error}") from None
        return None

    def _run_resolved(self) -> Generator[Stage]:
        yield self.resolved

    @cached_property
    def _target(self) -> ArtifactTarget:
        identity = {
            "stage": self.stable_name,
            "version": self.version,
            "settings": self.settings(),
            "upstream": {role: stage.output().key for role, stage in self.upstream.items()},
        }
        if self.uses_device:
            identity |= self.recipe.device_settings
        if parameters := self._serialize_subclass_parameters():
            identity["parameters"] = parameters
        return ArtifactTarget(Path(self.store), identity)

    def _serialize_subclass_parameters(self) -> dict[str, str]:
        """Return the significant parameters that a user's subclass adds."""
        builtin_type = next(filter(is_builtin_task, type(self).__mro__))
        return {
            name: parameter.serialize(getattr(self, name))
            for name, parameter in self.get_params()
            if parameter.significant
            and not isinstance(getattr(builtin_type, name, None), luigi.Parameter)
        }

    def _build_with_context(self, directory: Path) -> None:
        """Call `build`. The artifact's lock is held, so the checkpoint is safe to load here."""
        if not self.upstream:  # any other stage has inherited its mask
            apply_mask(directory, self.compute_dataset_mask())
        with forward_progress(self) as report_progress:
            checkpoints = CheckpointManager(
                self.output().checkpoint_path,
                get_checkpoint_seconds(),
                report_progress,
                get_directory_mask(directory),
            )
            # The system's temporary directory may be in RAM, so large arrays go to the store.
            self._fit_context = FitContext(checkpoints=checkpoints, scratch_directory=directory)
            try:
                with handle_signals(checkpoints), self._claim_device():
                    self.build(directory)
            finally:
                self._fit_context = None

    def _claim_device(self) -> AbstractContextManager[None]:
        if self.uses_device and self.recipe.device == "cuda":
            return claim_gpu(Path(self.store))
        return nullcontext()


@Stage.event_handler(luigi.Event.SUCCESS)
@Stage.event_handler(luigi.Event.DEPENDENCY_PRESENT)
def _log_output_path(stage: Stage) -> None:
    luigi_logger.info("%s: %s", stage.title, stage.product())


@Stage.event_handler(luigi.Event.DEPENDENCY_DISCOVERED)
def _preload_estimators(stage: Stage, dependency: Stage) -> None:
    """A stage has to run: import once here, or each forked worker spends a second on it."""
    import_module("dbnpipe.estimators")
    if stage.recipe.device == "cuda":
        with suppress(ModuleNotFoundError):  # the first stage that needs it names the extra
            import_module("dbnpipe.backend.cuda.backend")  # this does not initialize CUDA
