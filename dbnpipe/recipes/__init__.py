"""Recipes: the settings of a whole run, read from TOML and validated before any work starts."""

from dbnpipe.recipes.files import SHIPPED_RECIPES
from dbnpipe.recipes.overrides import apply_override
from dbnpipe.recipes.recipe import Recipe

__all__ = ["SHIPPED_RECIPES", "Recipe", "apply_override"]
