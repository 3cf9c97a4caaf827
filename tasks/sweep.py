"""A hyperparameter sweep over recipe settings."""

import json
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import luigi

from dbnpipe.errors import InputError
from dbnpipe.evaluation.ranking import (
    RANKING_CSV_NAME,
    RANKING_JSON_NAME,
    PointResult,
    RankingRow,
    rank_points,
    write_ranking,
)
from dbnpipe.families import find_selection_metric
from dbnpipe.recipes import Recipe
from dbnpipe.recipes.search import generate_search_points
from dbnpipe.settings import SettingsDict

from .evaluation import Evaluate
from .parameters import RepeatedParameter
from .stage import Stage

MAX_FOLD_COUNT = 100


class SweepPoint(NamedTuple):
    """One combination of settings."""

    overrides: list[str]  # each is KEY=VALUE
    evaluations: list[Evaluate]  # one per fold


class Sweep(Stage):
    """Evaluate every point, and rank them. Points with equal settings for a stage share it."""

    vary = RepeatedParameter(
        default=(), description="values of one setting, as KEY=A,B,C or KEY=LOW..HIGH; repeatable"
    )
    samples = luigi.IntParameter(
        default=0, description="number of random points; 0 evaluates the full grid"
    )
    folds = luigi.IntParameter(
        default=1, description="number of cross-validation folds; 1 uses the recipe's split"
    )

    products = (RANKING_JSON_NAME, RANKING_CSV_NAME)

    @cached_property
    def points(self) -> list[SweepPoint]:
        """The points to evaluate."""
        if not 1 <= self.folds <= MAX_FOLD_COUNT:
            raise InputError(f"folds must be from 1 to {MAX_FOLD_COUNT}, got {self.folds}")
        return [
            SweepPoint(overrides, self._create_evaluations(overrides))
            for overrides in generate_search_points(self.vary, self.samples, self.recipe.seed)
        ]

    def requires(self) -> dict[str, Stage]:
        return {
            f"point {point_index} fold {fold_index}": evaluation
            for point_index, point in enumerate(self.points)
            for fold_index, evaluation in enumerate(point.evaluations)
        }

    def settings(self) -> SettingsDict:
        return {"points": [point.overrides for point in self.points]}

    def build(self, directory: Path) -> None:
        results = [
            PointResult(
                overrides=point.overrides,
                fold_metrics=[evaluation.load_metrics() for evaluation in point.evaluations],
                model_path=point.evaluations[0].product("model"),
            )
            for point in self.points
        ]
        write_ranking(directory, rank_points(results, find_selection_metric))

    def load_ranking(self) -> list[RankingRow]:
        """Return the rows of `comparison.json`, best first."""
        return json.loads(self.product(RANKING_JSON_NAME).read_text())

    def _create_evaluations(self, overrides: list[str]) -> list[Evaluate]:
        overrides_by_fold = [overrides]
        if self.folds > 1:
            overrides_by_fold = [
                [*overrides, f"split.folds={self.folds}", f"split.fold={fold}"]
                for fold in range(1, self.folds + 1)
            ]
        return [
            self.clone(Evaluate, recipe=Recipe.load(self.recipe, fold_overrides))
            for fold_overrides in overrides_by_fold
        ]
