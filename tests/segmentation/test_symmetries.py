"""The flips and the rotations that "auto" selects."""

import tomllib
from importlib.resources import files

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dbnpipe import Segmenter
from tests.support.mask_examples import SMALL_SEGMENTER, create_blocks

SQUARE = np.ones((5, 5), int)
TRIANGLE = (np.abs(np.arange(-4, 5))[:, None] <= np.arange(9) // 2).astype(int)
BAR = np.ones((2, 9), int)
DIAGONAL = np.tri(9, k=1, dtype=int) - np.tri(9, k=-2, dtype=int)
PAIR = np.hstack([SQUARE, 0 * SQUARE[:, :3], 2 * SQUARE])


def draw_objects(patterns, *, side=32, grid_size=1, count=24, seed=0):
    """Return images and masks with one of `patterns` at a random position in each grid cell.

    All objects have the same intensity.
    """
    rng = np.random.default_rng(seed)
    masks = np.zeros((count, grid_size, side, grid_size, side), int)
    for index, line, column in np.ndindex(count, grid_size, grid_size):
        pattern = patterns[(index + line + column) % len(patterns)]
        top, left = rng.integers(side - np.array(pattern.shape), endpoint=True)
        cell = masks[index, line, :, column]
        cell[top : top + len(pattern), left : left + pattern.shape[1]] = pattern
    masks = masks.reshape(count, grid_size * side, -1)
    return (masks > 0) + rng.normal(0, 0.1, masks.shape), masks


def load_recipe_settings(recipe):
    return tomllib.loads((files("dbnpipe") / f"recipes/{recipe}.toml").read_text())["segmenter"]


def resolve_augmentation(X, y):
    model = Segmenter(depth=1, width=1, n_iter=0, flips="auto", rotation="auto").fit(X, y)
    return model.chosen_["flips"], model.chosen_["rotation"]


@pytest.mark.parametrize(
    ("patterns", "options", "expected"),
    [
        pytest.param([SQUARE, 2 * SQUARE], {}, ("both", 180), id="symmetric"),
        pytest.param(
            [PAIR, PAIR[:, ::-1], PAIR.T, PAIR.T[::-1]], {}, ("both", 180), id="any-order"
        ),
        pytest.param([PAIR], {}, ("vertical", 15), id="left-and-right"),
        pytest.param([PAIR], {"side": 300}, ("vertical", 15), id="subsampled"),
        pytest.param([PAIR.T], {}, ("horizontal", 15), id="upper-and-lower"),
        pytest.param([PAIR], {"grid_size": 6}, ("vertical", 15), id="many-pairs"),
        pytest.param([TRIANGLE, 2 * TRIANGLE[:, ::-1]], {}, ("vertical", 15), id="mirror-images"),
        pytest.param([BAR, 2 * BAR.T], {}, ("both", 15), id="horizontal-and-vertical"),
        pytest.param([DIAGONAL, 2 * DIAGONAL[::-1]], {}, ("none", 15), id="diagonals"),
    ],
)
def test_auto_keeps_directions_of_classes(patterns, options, expected):
    assert resolve_augmentation(*draw_objects(patterns, **options)) == expected


def test_auto_keeps_direction_of_one_labeled_object_of_two():
    X, y = draw_objects([PAIR], side=64)
    assert resolve_augmentation(X, y == 1) == ("vertical", 15)


def test_two_images_suffice_to_keep_left_and_right():
    flips, rotation = resolve_augmentation(*draw_objects([PAIR], count=2))
    assert flips in ("none", "vertical")
    assert rotation == 15


def test_auto_omits_ignored_pixels_and_empty_masks():
    X, y = draw_objects([PAIR])
    y[:4] = 0
    y[4] = y[:, :2] = -1
    assert resolve_augmentation(X, y) == ("vertical", 15)


def test_auto_does_not_reverse_signals():
    X, y = create_blocks(8)
    assert resolve_augmentation(X[:, 0], y[:, 0]) == ("none", 0)


def test_auto_equals_full_augmentation_for_symmetric_classes():
    X, y = create_blocks(20)
    auto, full = (
        Segmenter(**SMALL_SEGMENTER | {"n_iter": 1}, flips=flips, rotation=rotation, random_state=0)
        .fit(X, y)
        .predict_proba(X)
        for flips, rotation in [("auto", "auto"), ("both", 180)]
    )
    assert_array_equal(auto, full)


def test_unet_recipe_distinguishes_left_from_right():
    settings = load_recipe_settings("unet") | {"depth": 2, "width": 8, "elastic": 1, "n_iter": 8}
    model = Segmenter(**settings, random_state=0).fit(*draw_objects([PAIR], side=16))
    assert model.score(*draw_objects([PAIR], side=16, seed=1)) > 0.9


@pytest.mark.parametrize(("recipe", "rotation"), [("unet", None), ("fcn", 15)])
def test_recipe_keeps_left_and_right(recipe, rotation):
    model = Segmenter(**load_recipe_settings(recipe), width=1, n_iter=0)
    choices = model.fit(*draw_objects([PAIR])).chosen_
    assert (choices["flips"], choices.get("rotation")) == ("vertical", rotation)
