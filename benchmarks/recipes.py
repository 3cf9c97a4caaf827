"""The settings and the estimators of shipped recipes."""

lazy from dbnpipe import DBN
lazy from dbnpipe.recipes import Recipe
lazy from dbnpipe.settings import settings_to_dict


def load_settings(recipe_name, **changes):
    """Return the settings of a recipe's only model, with `changes`."""
    [settings] = Recipe.load(recipe_name).sections.values()
    vars(settings).update(changes)
    return settings


def load_parameters(recipe_name, section, *overrides):
    """Return a recipe's `section` as the keyword arguments of its estimator."""
    return settings_to_dict(Recipe.load(recipe_name, overrides).sections[section])


def create_dbn_from_recipe(recipe_name, *overrides):
    """Create an unfitted `DBN` with a recipe's preprocessing and pretraining settings."""
    recipe = Recipe.load(recipe_name, overrides)
    return DBN(
        **settings_to_dict(recipe.sections["pretrain"]),
        preprocess=settings_to_dict(recipe.preprocess),
        random_state=recipe.seed,
    )
