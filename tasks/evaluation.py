"""The stages that evaluate the finished models and report on them."""

import json
from functools import cached_property
from pathlib import Path

lazy import numpy as np
lazy from sklearn.base import clone
lazy from threadpoolctl import threadpool_limits

import dbnpipe
from dbnpipe.datasets.catalog import CATALOG
from dbnpipe.datasets.sources import Source
from dbnpipe.errors import logger
from dbnpipe.families import FAMILIES
from dbnpipe.settings import SettingsDict
lazy from dbnpipe.backend import IndexArray
lazy from dbnpipe.estimators.initialization.pca_init import fit_baseline_pca
lazy from dbnpipe.estimators.model import share_on_device
lazy from dbnpipe.evaluation.importance import compute_permutation_importance
lazy from dbnpipe.evaluation.later_rows import evaluate_later_rows
lazy from dbnpipe.evaluation.predictions import Predictions
lazy from dbnpipe.evaluation.run_result import Evaluation, RunResult, Split
lazy from dbnpipe.families.dispatch import collect_report_content, create_bundle, evaluate_run
lazy from dbnpipe.protocols import Predictor, is_reconstructor
lazy from dbnpipe.report.page import RunDescription, StageSummary, render_report

from .data import Preprocess
from .stage import Stage
from .training import MODEL_STAGES, FinetuneClassifier, ModelStage

WARNINGS_FILENAME = "doubt.txt"  # fixed by store format 1
PCA_DIRECTORY_NAME = "pca"
PREDICTIONS_FILENAME = "test_predictions.safetensors"
SAMPLES_FILENAME = "samples.npy"
IMPORTANCE_FILENAME = "importance.json"


class ResultStage(Stage):
    """A stage that reads all the finished models of a run."""

    uses_device = True

    @property
    def data(self) -> Preprocess:
        return self.clone(Preprocess)

    def get_model_stages(self) -> dict[str, ModelStage]:
        """Return the stage of each finished model by its role. The last is the final model."""
        families = [FAMILIES[section] for section in self.recipe.sections]
        # If a filter leaves nothing, the unfiltered stages raise an error that names the cause.
        if self.warm_from:
            families = [family for family in families if family.supports_warm_start] or families
        if not self.dataset.has_labels:
            families = [family for family in families if not family.requires_labels] or families
        stages = [MODEL_STAGES[family.section].create_for_run(self) for family in families]
        return {stage.role: stage for stage in stages}

    def load_run(self) -> RunResult:
        """Load the models, and map the rows of each non-empty split."""
        data = self.data
        dataset = data.source.load_dataset()
        weights = dataset.load_optional_array("weights")
        splits = {}
        for name in ("test", "validation", "train"):
            if data.count_rows(name):
                labels = data.load_labels(name) if self.dataset.has_labels else ()
                splits[name] = Split(data.load_raw_rows(name), *labels)
                if weights is not None:
                    splits[name].sample_weight = weights[data.load_indices(name)]
        models = {
            stage.part: share_on_device(stage.load_model(), self.recipe.device)
            for stage in self.get_model_stages().values()
        }
        return RunResult(models, splits, missing_counts=dataset.metadata.missing_counts)


class Evaluate(ResultStage):
    """Computes the metrics, and writes the final model with its companions."""

    version = 8
    products = ("metrics.json", "model")

    def requires(self) -> dict[str, Stage]:
        return {"data": self.data, **self.get_model_stages()}

    def build(self, directory: Path) -> None:
        run = self.load_run()
        if autoencoder := next(filter(is_reconstructor, run.models.values()), None):
            scaled_rows = self.data.load_split("train").scaled_rows
            run.pca = fit_baseline_pca(scaled_rows, autoencoder.latent_size)
            run.pca.save(directory / PCA_DIRECTORY_NAME)
        evaluation = evaluate_run(run) | self._evaluate_later_rows(run)
        for warning in evaluation.warnings:
            logger.warning(warning)
        if evaluation.warnings:
            (directory / WARNINGS_FILENAME).write_text("\n".join(evaluation.warnings))
        if predictions := run.predict_split("test"):
            predictions.save(directory / PREDICTIONS_FILENAME)
        if run.samples is not None:
            np.save(directory / SAMPLES_FILENAME, run.samples)
        create_bundle(run).save(directory / "model")
        (directory / "metrics.json").write_text(json.dumps(evaluation.metrics, indent=1))

    def _evaluate_later_rows(self, run: RunResult) -> Evaluation:
        stage = next(reversed(self.get_model_stages().values()))
        # A warm start has already seen the labels of the later rows.
        if not isinstance(stage, FinetuneClassifier) or self.recipe.split.time or self.warm_from:
            return Evaluation({})
        train = run.splits["train"]

        def fit_model(indices: IndexArray) -> Predictor:
            data = self.data.load_split("train").select_rows(train.labeled_indices[indices])
            model = clone(run.final_model)
            if stage.uses_embeddings:  # the whole ensemble would double the time of the run
                model.set_params(ensemble_size=1, init="random")
            return model.fit(data, train.labels[indices], start=stage.load_start_model())

        return evaluate_later_rows(run, fit_model)

    def load_metrics(self) -> dict[str, float]:
        """Return the metrics that this stage has written."""
        return json.loads(self.product().read_text())

    def load_evaluation(self) -> Evaluation:
        """Return the metrics with their warnings."""
        path = self.product(WARNINGS_FILENAME)
        warnings = path.read_text().splitlines() if path.exists() else []
        return Evaluation(self.load_metrics(), warnings)


class Report(ResultStage):
    """Runs the whole pipeline, and writes one self-contained HTML page.

    For a predictor of a table, it also writes the permutation importance as `importance.json`.
    """

    version = 6
    products = ("report.html",)

    @cached_property
    def cached_stages(self) -> list[Stage]:
        """The stages that were in the store when Luigi first checked this task."""
        return [stage for stage in self.lineage if stage.output().path.exists()]

    def complete(self) -> bool:
        if isinstance(self.dataset, Source):
            _ = self.cached_stages  # evaluated now, before any stage runs
        return super().complete()

    @property
    def evaluation(self) -> Evaluate:
        return self.clone(Evaluate)

    def requires(self) -> dict[str, Stage]:
        return {**self.get_model_stages(), "evaluation": self.evaluation}

    def settings(self) -> SettingsDict:
        names = {"recipe": self.recipe.name, "dataset": self.dataset.name}
        return names | self.recipe.to_key_dict()

    def build(self, directory: Path) -> None:
        run = self.load_run()
        pca_directory = self.evaluation.product(PCA_DIRECTORY_NAME)
        if pca_directory.exists():
            run.pca = dbnpipe.load(pca_directory)
        predictions_path = self.evaluation.product(PREDICTIONS_FILENAME)
        if run.predictor and predictions_path.exists():
            labels = run.splits["test"].labels
            run.predictions["test"] = Predictions.load(predictions_path, run.predictor, labels)
        if (samples_path := self.evaluation.product(SAMPLES_FILENAME)).exists():
            run.samples = np.load(samples_path)
        evaluation = self.evaluation.load_evaluation()
        # A table's report is many short computations, between which further threads busy-wait.
        with threadpool_limits(1 if run.final_model.preprocessor_.schema else None):
            family_content = collect_report_content(run, evaluation.metrics)
            importance = compute_permutation_importance(run)
            page = render_report(run, evaluation, family_content, self._describe_run(), importance)
        if importance:
            (directory / IMPORTANCE_FILENAME).write_text(importance.to_json())
        (directory / "report.html").write_text(page, encoding="utf-8")

    def _describe_run(self) -> RunDescription:
        catalog_entry = CATALOG.get(self.dataset.location)
        return RunDescription(
            recipe_name=self.recipe.name,
            dataset_name=self.dataset.name,
            credit=catalog_entry.credit if catalog_entry else "",
            settings=self.recipe.to_dict(),
            stages=[
                StageSummary(
                    title=stage.title,
                    key=stage.output().key,
                    seconds=stage.output().seconds,
                    is_cached=stage in self.cached_stages,
                )
                for stage in self.lineage[:-1]
            ],
        )
