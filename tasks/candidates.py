"""Collecting from the stages of a run what the retraining gate needs."""

from dbnpipe.recipes import Recipe
from dbnpipe.store.artifacts import compute_cache_key
from dbnpipe.store.model_registry import TrainingStart
lazy from dbnpipe.retraining.candidate import Candidate, Export

from .data import Download
from .evaluation import Report
from .upstream import UpstreamDataset


def load_export(stage: Download) -> Export:
    """Read the dataset in this process, so that the caller gets the error of a broken export."""
    if not stage.complete():
        stage.run()
    return Export(stage.load_dataset(), compute_cache_key(stage.settings() | {"content": None}))


def create_reference_stage(source: Download, reference: str | UpstreamDataset) -> Download:
    """Return the stage that reads `reference` with the column types of `source`."""
    values = source.recipe.to_dict()
    values["split"] = {}
    metadata = source.load_dataset().metadata
    if schema := metadata.schema:
        # A small table may be inferred differently, and may lack the columns that are not inputs.
        types = {column.name: column.kind for column in schema.columns}
        unused_keys = ("identifier", "drop", "weight", "categories", "numbers")
        values["data"] = {
            key: value for key, value in values["data"].items() if key not in unused_keys
        }
        values["data"]["types"] = types
    if metadata.label:
        values["data"]["target"] = "classes" if metadata.has_classes else "numbers"
    recipe = Recipe.from_dict(source.recipe.name, values)
    return source.clone(recipe=recipe, dataset=reference).resolved


def load_candidate(
    report: Report,
    export: Export,
    start: TrainingStart,
    architecture_hash: str,
    reference: Download | None,
) -> Candidate:
    """Describe the model of the complete `report`."""
    evaluation = report.evaluation
    return Candidate(
        model_path=evaluation.product("model"),
        report_path=report.product(),
        model_key=evaluation.output().key,
        section=next(reversed(report.get_model_stages().values())).part,
        architecture_hash=architecture_hash,
        metrics=evaluation.load_metrics(),
        start=start,
        export=export,
        train_indices=report.data.load_indices("train"),
        validation_indices=report.data.load_indices("validation"),
        reference=reference.load_dataset() if reference else None,
    )
