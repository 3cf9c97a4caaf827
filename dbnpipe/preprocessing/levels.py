"""The levels of a categorical column: the values that have a one-hot column each.

With `has_other`, a last level stands for every other value. A generative model needs it to make
an unseen value improbable; without it, such a value is all zeros.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float64Array, IndexArray
from dbnpipe.serialization.registry import serializable
from dbnpipe.tables.schema import UNSEEN_CODE

NO_LEVEL = -1
MATCH_TOLERANCE = 2e-7  # relative; a value still matches after rounding to float32


class Levels(Protocol):
    """The one-hot encoding of one raw column.

    Attributes
    ----------
    column : int
        The index of the raw column.
    frequencies : ndarray of shape (level_count,)
        The relative frequency of each level among the observed training values.
    """

    column: int
    frequencies: Float64Array

    @property
    def has_other(self) -> bool:
        """Whether the last level stands for all values without a level of their own."""

    @property
    def intervals(self) -> Float64Array:
        """Each level's exclusive lower and inclusive upper bound, without the other level."""

    def find_indices(self, values: NDArray[Any]) -> IndexArray:
        """Return the level of each of `values`, or `NO_LEVEL`. That of NaN is arbitrary."""

    def estimate_values(self, probabilities: NDArray[Any]) -> Float64Array:
        """Return a point estimate for each row of shape (level_count,)."""

    def draw_values(self, indices: IndexArray, uniforms: NDArray[Any]) -> Float64Array:
        """Draw a value from each of the levels `indices`, given one number in [0, 1) for each."""


@serializable("CategoryLevels", ["column", "codes", "frequencies", "draws_other"])
@dataclass(eq=False)
class CategoryLevels:
    """The `Levels` of a column of category codes.

    Attributes
    ----------
    column : int
    codes : ndarray of shape (known_count,)
        Indices into the schema's categories of that column.
    frequencies : ndarray of shape (level_count,)
        With one more entry than `codes` if there is an other level.
    draws_other : bool
        Whether a sample of the other level is `UNSEEN_CODE`. If False, it is one of `codes`.
    """

    column: int
    codes: NDArray[Any]
    frequencies: Float64Array
    draws_other: bool = False

    @property
    def has_other(self) -> bool:
        return len(self.frequencies) > len(self.codes)

    @property
    def intervals(self) -> Float64Array:
        return np.array([self.codes - 0.5, self.codes + 0.5])

    @property
    def _unknown_index(self) -> int:
        return len(self.codes) if self.has_other else NO_LEVEL

    @cached_property
    def _index_by_code(self) -> IndexArray:
        """A lookup table, whose last entry is for every code without a level."""
        indices = np.full(self.codes.max(initial=0) + 2, self._unknown_index)
        indices[self.codes] = np.arange(len(self.codes))
        return indices

    def find_indices(self, values: NDArray[Any]) -> IndexArray:
        indices = self._index_by_code
        return indices[np.where(values < len(indices), values, -1).astype(int)]

    def estimate_values(self, probabilities: NDArray[Any]) -> Float64Array:
        """Return the most probable of `codes`, or -1 if there are none."""
        if not len(self.codes):
            return np.full(len(probabilities), -1.0)
        return self.codes[probabilities[:, : len(self.codes)].argmax(axis=1)].astype(float)

    def draw_values(self, indices: IndexArray, uniforms: NDArray[Any]) -> Float64Array:
        """Return the codes. The values of the other level are not stored; see `draws_other`."""
        if not len(self.codes):
            return np.full(len(indices), np.nan)
        if self.draws_other:
            return np.append(self.codes, UNSEEN_CODE)[indices].astype(float)
        cdf = np.cumsum(self.frequencies[: len(self.codes)])
        replacements = cdf[:-1].searchsorted(uniforms * cdf[-1], "right")
        return self.codes[np.where(indices < len(self.codes), indices, replacements)].astype(float)


@serializable("ValueLevels", ["column", "codes", "frequencies", "draws_other"])
class ValueLevels(CategoryLevels):
    """The `Levels` of a numeric column that is categorical. `codes` are its values, ascending."""

    @cached_property
    def intervals(self) -> Float64Array:
        margins = np.abs(self.codes) * MATCH_TOLERANCE + np.finfo(np.float32).tiny
        midpoints = (self.codes[:-1] + self.codes[1:]) / 2
        lower_bounds = np.maximum(self.codes - margins, np.append(-np.inf, midpoints))
        upper_bounds = np.minimum(self.codes + margins, np.append(midpoints, np.inf))
        return np.array([lower_bounds, upper_bounds])

    def find_indices(self, values: NDArray[Any]) -> IndexArray:
        lower_bounds, upper_bounds = self.intervals
        indices = upper_bounds.searchsorted(values)
        is_known = values > np.append(lower_bounds, np.inf)[indices]
        return np.where(is_known, indices, self._unknown_index)
