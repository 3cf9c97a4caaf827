"""The points of a hyperparameter search, each as a list of KEY=VALUE overrides."""

import itertools
import json
import math
import random
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dbnpipe.errors import InputError
from dbnpipe.recipes.overrides import parse_value

MAX_POINT_COUNT = 10_000
MAX_DRAWS_PER_POINT = 20  # duplicates are drawn again
RANGE_PATTERN = re.compile(r"(.+?)\.\.(.+)")


class Range(NamedTuple):
    """An interval of numbers. It is discrete if both bounds are integers."""

    low: float
    high: float


type Axis = list[object] | Range


def generate_search_points(
    specifications: Sequence[str], sample_count: int, seed: int
) -> list[list[str]]:
    """Return the points of a grid search or a random search.

    Parameters
    ----------
    specifications : sequence of str
        One for each varied key: KEY=A,B,C or KEY=LOW..HIGH.
    sample_count : int
        The number of distinct random points. 0 returns the whole grid.
    seed : int
    """
    axes = dict(map(_parse_axis, specifications))
    if len(axes) < len(specifications):
        raise InputError(f"a key is varied twice in {list(specifications)}")
    range_keys = [key for key, axis in axes.items() if isinstance(axis, Range)]
    if range_keys and not sample_count:
        raise InputError(f"{range_keys[0]} is a range, which needs a number of samples")
    grid_size = math.inf if range_keys else math.prod(map(len, axes.values()))
    point_count = min(sample_count or grid_size, grid_size)
    if not 0 < point_count <= MAX_POINT_COUNT:
        raise InputError(f"a sweep has from 1 to {MAX_POINT_COUNT:,} points, got {point_count:,}")
    if 0 < sample_count < grid_size:
        return _sample_points(axes, sample_count, seed)
    overrides_by_key = [
        dict.fromkeys(_format_override(key, value) for value in axis) for key, axis in axes.items()
    ]
    return [list(point) for point in itertools.product(*overrides_by_key)]


def _parse_axis(specification: str) -> tuple[str, Axis]:
    key, separator, text = (part.strip() for part in specification.partition("="))
    if not (separator and text):
        raise InputError(
            f"a varied key must have the form KEY=A,B,C or KEY=LOW..HIGH, got {specification!r}"
        )
    if key.startswith("split."):
        raise InputError(f"varying {key} would evaluate the points on different rows; use folds")
    if match := RANGE_PATTERN.fullmatch(text):
        low, high = map(parse_value, match.groups())
        are_numbers = isinstance(low, int | float) and isinstance(high, int | float)
        if not (are_numbers and low < high < math.inf):
            raise InputError(f"{text} is not a range of numbers, from low to high")
        return key, Range(low, high)
    values = parse_value(f"[{text}]")
    if not isinstance(values, list):  # bare words are not TOML
        values = [parse_value(part.strip()) for part in text.split(",")]
    return key, values


def _sample_points(axes: Mapping[str, Axis], sample_count: int, seed: int) -> list[list[str]]:
    """A larger `sample_count` extends the same sequence, so earlier points stay cached."""
    rng = random.Random(seed)
    points: list[list[str]] = []
    seen = set()
    for _ in range(MAX_DRAWS_PER_POINT * sample_count):
        point = [_format_override(key, _sample_value(axis, rng)) for key, axis in axes.items()]
        if tuple(point) not in seen:
            seen.add(tuple(point))
            points.append(point)
        if len(points) == sample_count:
            break
    return points


def _sample_value(axis: Axis, rng: random.Random) -> object:
    quantile = rng.random()
    if not isinstance(axis, Range):
        return axis[int(quantile * len(axis))]
    low, high = axis
    is_log_uniform = 0 < 10 * low <= high
    value = low * (high / low) ** quantile if is_log_uniform else low + (high - low) * quantile
    if isinstance(low + high, int):
        return round(value)
    return min(max(float(f"{value:.3g}"), low), high)


def _format_override(key: str, value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return f"{key}={text}"
