"""The training of `RatingsRBM`, and the choice of its `penalty`."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from dbnpipe.backend import CPU, Float32Array, Float64Array, IndexArray
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.estimators.callbacks import create_stage_callbacks
from dbnpipe.estimators.model import Model
from dbnpipe.estimators.ratings_input import Ratings
from dbnpipe.ratings.biases import RatingBiases
from dbnpipe.ratings.objective import RatingsObjective
from dbnpipe.settings.ratings import RatingsSettings
from dbnpipe.training.context import FitContext
from dbnpipe.training.loop import fit
from dbnpipe.training.state import History

PENALTIES = (30.0, 100.0, 300.0, 1000.0, 10_000.0)  # tried until the validation error rises
VALIDATION_FRACTION = 0.1
MIN_VALIDATION_COUNT = 100


class RatingFactors(NamedTuple):
    """Expected ratings are the biases plus the products of a user's and an item's factors."""

    biases: RatingBiases
    user_factors: Float32Array
    item_factors: Float32Array
    history: History
    mask_weights: Float32Array | None = None  # for a warm start; not saved

    def to_attributes(self) -> dict[str, Any]:
        """Return the fields by the names of the estimator's attributes."""
        names = ("biases_", "user_factors_", "item_factors_", "history_", "_mask_weights")
        return dict(zip(names, self, strict=True))

    def predict_pairs(self, users: IndexArray, items: IndexArray) -> Float64Array:
        """Return the unclipped expected rating of each pair of indices, of which -1 is unknown."""
        products = CPU.compute_product_entries(
            self.user_factors,
            self.item_factors,
            users % len(self.user_factors),
            items % len(self.item_factors),
        )
        return self.biases.predict(users, items) + products


def fit_factors(
    ratings: Ratings,
    settings: RatingsSettings,
    context: FitContext,
    estimator: Model[RatingsSettings] | None = None,
    start: RatingFactors | None = None,
) -> RatingFactors:
    """Train from `start` or from random weights. Callbacks receive copies of `estimator`."""
    users, items, values, shape = ratings
    biases = RatingBiases.fit(users, items, values, shape)
    residuals = values - biases.predict(users, items)
    std = float(residuals.std()) or 1
    standardized = (residuals / std).astype(np.float32)
    rows = scipy.sparse.csr_array((standardized, (items, users)), shape[::-1])
    rng = CounterRNG(settings.random_state)
    objective = RatingsObjective(rows, settings.n_components, float(settings.penalty), rng)
    if start:
        objective.weights[:] = start.user_factors[:-1] / std
        if start.mask_weights is not None:
            objective.mask_weights[:] = start.mask_weights
    has_ratings = np.bincount(users, minlength=shape[0]) > 0  # the others have random weights

    def create_factors(history: History) -> RatingFactors:
        user_factors, item_factors = (
            np.pad(factors, [(0, 1), (0, 0)])
            for factors in (
                np.where(has_ratings[:, None], std * objective.weights, 0),
                objective.compute_hidden_means(rows),
            )
        )
        return RatingFactors(biases, user_factors, item_factors, history, objective.mask_weights)

    callbacks = None
    if estimator:
        callbacks = create_stage_callbacks(
            estimator, context, lambda: create_factors(estimator.history_).to_attributes()
        )
    return create_factors(
        fit(
            objective,
            [rows],
            None,
            settings,
            rng,
            checkpoints=context.checkpoints,
            callbacks=callbacks,
        )
    )


def choose_penalty(ratings: Ratings, settings: RatingsSettings) -> float:
    """Return the last of `PENALTIES` that lowers the error on ratings that are held out."""
    generator = np.random.default_rng(settings.random_state)
    is_held_out = generator.random(len(ratings.values)) < VALIDATION_FRACTION
    if is_held_out.sum() < MIN_VALIDATION_COUNT:
        return PENALTIES[-1]
    train = ratings.select_entries(~is_held_out)
    users, items, values, _ = ratings.select_entries(is_held_out)
    best_penalty = PENALTIES[0]
    best_error = math.inf
    for penalty in PENALTIES:
        fitted = fit_factors(train, replace(settings, penalty=penalty, verbose=0), FitContext())
        error = np.square(fitted.predict_pairs(users, items) - values).mean()
        if error >= best_error:
            break
        best_penalty = penalty
        best_error = error
    return best_penalty
