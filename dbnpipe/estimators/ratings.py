"""The RBM for ratings."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

from dbnpipe.backend import Float32Array, Float64Array, IndexArray
from dbnpipe.base import LabelsLike, MatrixLike, create_constructor
from dbnpipe.errors import InputError
from dbnpipe.estimators.model import MODEL_FIELDS, OPTIONAL_MODEL_FIELDS, Model
from dbnpipe.estimators.ratings_fit import RatingFactors, choose_penalty, fit_factors
from dbnpipe.estimators.ratings_input import Ratings, collect_ratings, read_ratings
from dbnpipe.estimators.warm_starts import COLD_START_HINT, derive_seed
from dbnpipe.ratings.biases import RatingBiases
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import Count, validate_value
from dbnpipe.settings.ratings import RatingsSettings
from dbnpipe.training.context import FitContext
from dbnpipe.utils.blockwise import iterate_blocks, to_dense
lazy from dbnpipe.tables.codecs import decode_column


@serializable(
    "RatingsRBM",
    [
        *MODEL_FIELDS,
        *("biases_", "user_factors_", "item_factors_", "rating_range_"),
        *("rated_items_", "rated_offsets_", "history_"),
    ],
    OPTIONAL_MODEL_FIELDS,
)
class RatingsRBM(RegressorMixin, Model[RatingsSettings]):
    """A restricted Boltzmann machine for collaborative filtering.

    User and item biases explain what they can, and a conditional RBM (Salakhutdinov, Mnih and
    Hinton, 2007) models the rest. Only the known ratings have visible units, so the training time
    is proportional to their number.

    Attributes
    ----------
    users_, items_ : ndarray
        The keys, in the order of the rows of the factors and of the columns of `complete`.
    user_factors_ : ndarray of shape (n_users + 1, n_components)
        The weights, in the units of the ratings. The last row, of zeros, is for unknown users.
    item_factors_ : ndarray of shape (n_items + 1, n_components)
        The hidden means, likewise.
    history_ : list of dict
        The metrics of each epoch.
    chosen_ : dict
        The values chosen for settings that are "auto".
    n_features_in_ : int
        2, for the user and the item.

    Examples
    --------
    >>> from dbnpipe import RatingsRBM
    >>> triples = [("ann", "tea", 5), ("ann", "jam", 4), ("bob", "tea", 4), ("bob", "ham", 1)]
    >>> model = RatingsRBM(random_state=0).fit(triples)
    >>> model.predict([("ann", "ham")]).shape
    (1,)
    >>> model.recommend(["bob"], n=1).items.tolist()
    [['jam']]
    """

    settings_type = RatingsSettings
    __init__ = create_constructor(RatingsSettings)

    biases_: RatingBiases
    user_factors_: Float32Array
    item_factors_: Float32Array
    rating_range_: Float64Array
    rated_items_: NDArray[np.int32]  # of all users in turn
    rated_offsets_: IndexArray  # of each user's first one, followed by their number
    _mask_weights: Float32Array | None = None

    def fit(
        self, X: MatrixLike, y: LabelsLike = None, *, context: FitContext | None = None
    ) -> Self:
        """Fit the biases, and train the RBM.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix
            Rows of a user, an item and, without `y`, a rating. Or a sparse matrix of shape
            (n_users, n_items), whose absent entries are unknown. Repeated pairs are averaged.
        y : array-like of shape (n_ratings,), optional
            The ratings. Those that are NaN are ignored.
        context : FitContext, optional
            Checkpointing.

        Returns
        -------
        self
        """
        with self._manage_fit(X, y, context) as (settings, context, previous):
            self.preprocessor_, ratings = read_ratings(X, y, settings.data)
            if previous:
                ratings = self._reindex_ratings(ratings, previous)
                self.preprocessor_ = previous.preprocessor_
                settings.random_state = derive_seed(settings.random_state, previous)
            self.n_features_in_ = 2
            self.chosen_ = {}
            if settings.n_iter == "auto":
                settings.n_iter = self.chosen_["n_iter"] = RatingsSettings.n_iter
            if settings.penalty == "auto":
                penalty = previous.chosen_.get("penalty") if previous else None
                settings.penalty = penalty or choose_penalty(ratings, settings)
                self.chosen_["penalty"] = settings.penalty
            self.rating_range_ = np.array([ratings.values.min(), ratings.values.max()])
            self.rated_items_ = ratings.items.astype(np.int32)
            self.rated_offsets_ = ratings.users.searchsorted(np.arange(ratings.shape[0] + 1))
            start = previous._get_factors() if previous else None
            result = fit_factors(ratings, settings, context, self, start)
            self.__dict__.update(result.to_attributes())
        return self

    def _get_factors(self) -> RatingFactors:
        return RatingFactors(
            self.biases_, self.user_factors_, self.item_factors_, self.history_, self._mask_weights
        )

    def _reindex_ratings(self, ratings: Ratings, previous: RatingsRBM) -> Ratings:
        """Convert `ratings` from the indices of `preprocessor_` to those of `previous`."""
        user_keys = self._decode_keys(0, ratings.shape[0])[ratings.users]
        item_keys = self._decode_keys(1, ratings.shape[1])[ratings.items]
        users, items = previous._encode_pairs(np.column_stack([user_keys, item_keys]))
        for name, keys, indices in (("user", user_keys, users), ("item", item_keys, items)):
            if new_keys := keys[indices < 0][:1].tolist():
                raise InputError(
                    f"warm_start=True cannot add the {name} {new_keys[0]!r}; {COLD_START_HINT}"
                )
        shape = (len(previous.user_factors_) - 1, len(previous.item_factors_) - 1)
        return collect_ratings(users, items, ratings.values, shape)

    def predict(self, X: MatrixLike) -> Float64Array:
        """Compute expected ratings. An unknown user or item contributes no bias and no factors.

        Parameters
        ----------
        X : array-like or data frame of shape (n_pairs, 2)
            Rows of a user and an item.

        Returns
        -------
        ratings : ndarray of shape (n_pairs,)
        """
        users, items = self._encode_pairs(X)
        return self._get_factors().predict_pairs(users, items).clip(*self.rating_range_)

    def predict_biases(self, X: MatrixLike) -> Float64Array:
        """Like `predict`, from the user and item biases alone."""
        return self.biases_.predict(*self._encode_pairs(X)).clip(*self.rating_range_)

    def complete(self, users: ArrayLike | None = None) -> Float32Array:
        """Compute the expected rating of every item.

        Parameters
        ----------
        users : array-like of shape (n_users,), optional
            By default, `users_`.

        Returns
        -------
        ratings : ndarray of shape (n_users, len(items_))
        """
        blocks = [scores for _, scores in self._iterate_scores(self.find_user_indices(users))]
        return np.vstack(blocks).clip(*self.rating_range_.astype(np.float32))

    def recommend(self, users: ArrayLike | None = None, n: int = 10) -> Recommendations:
        """List the items with the highest expected ratings, among those that a user has not rated.

        Parameters
        ----------
        users : array-like of shape (n_users,), optional
            By default, `users_`. An unknown user gets the items with the highest biases.
        n : int
            The number of items per user.

        Returns
        -------
        recommendations : Recommendations
            The arrays `items` and `ratings`, of shape (n_users, min(n, n_items)), best first. If a
            user has too few unrated items, the rest are None and NaN.
        """
        indices, ratings = self.rank_items(self.find_user_indices(users), n)
        items = self.items_[indices].astype(object)
        items[np.isnan(ratings)] = None
        return Recommendations(items, ratings)

    def rank_items(self, user_indices: IndexArray, n: int) -> tuple[IndexArray, Float64Array]:
        """Do `recommend` with indices into `users_` and `items_`. -1 is an unknown user."""
        count = min(validate_value(n, Count, "n"), len(self.item_factors_) - 1)
        indices = np.empty((len(user_indices), count), np.intp)
        ratings = np.empty(indices.shape)
        for block, scores in self._iterate_scores(user_indices):
            for row, user in zip(scores, user_indices[block], strict=True):
                if user >= 0:
                    row[self.rated_items_[slice(*self.rated_offsets_[user : user + 2])]] = -np.inf
            best = np.argpartition(-scores, count - 1, axis=1)[:, :count]
            order = np.argsort(-np.take_along_axis(scores, best, 1), axis=1, kind="stable")
            indices[block] = np.take_along_axis(best, order, 1)
            ratings[block] = np.take_along_axis(scores, indices[block], 1)
        return indices, np.where(np.isinf(ratings), np.nan, ratings.clip(*self.rating_range_))

    def _iterate_scores(self, user_indices: IndexArray) -> Iterator[tuple[slice, Float32Array]]:
        item_terms = (self.biases_.mean + self.biases_.item_biases[:-1]).astype(np.float32)
        for block in iterate_blocks(len(user_indices), len(item_terms)):
            users = user_indices[block]
            scores = self.user_factors_[users] @ self.item_factors_[:-1].T + item_terms
            yield block, scores + self.biases_.user_biases[users, None].astype(np.float32)

    def _encode_pairs(self, X: MatrixLike) -> tuple[IndexArray, IndexArray]:
        check_is_fitted(self)
        rows = to_dense(self.check_input(X)[:])
        users, items = (
            np.where((keys >= 0) & (keys < len(factors) - 1) & (keys % 1 == 0), keys, -1)
            for keys, factors in zip(rows.T, (self.user_factors_, self.item_factors_), strict=True)
        )
        return users.astype(np.intp), items.astype(np.intp)

    def find_user_indices(self, users: ArrayLike | None) -> IndexArray:
        """Return the index of each of `users` in `users_`, or -1. None selects all users."""
        check_is_fitted(self)
        if users is None:
            return np.arange(len(self.user_factors_) - 1)
        keys = np.array(users, object).reshape(-1)
        if not len(keys):
            raise InputError("users is empty; pass None for all users")
        return self._encode_pairs(np.column_stack([keys, np.full(len(keys), self.items_[0])]))[0]

    def _decode_keys(self, column_index: int, count: int) -> NDArray[Any]:
        schema = self.preprocessor_.schema
        if schema is None:
            return np.arange(count)
        cells = decode_column(schema.columns[column_index], np.arange(count, dtype=float))
        return np.array(cells.to_pylist(), object)

    @property
    def users_(self) -> NDArray[Any]:
        """The keys of the users."""
        return self._decode_keys(0, len(self.user_factors_) - 1)

    @property
    def items_(self) -> NDArray[Any]:
        """The keys of the items."""
        return self._decode_keys(1, len(self.item_factors_) - 1)


class Recommendations(NamedTuple):
    """The result of `RatingsRBM.recommend`."""

    items: NDArray[Any]
    ratings: Float64Array
