"""Reading recipe files."""

import tomllib
from pathlib import Path

from dbnpipe.errors import InputError, make_unknown_name_error
from dbnpipe.settings import SettingsDict

SHIPPED_RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
MAX_RECIPE_BYTES = 2**20


def read_recipe_file(source: str | Path) -> SettingsDict:
    """Parse a shipped recipe, given by name, or a TOML file, without validating its content."""
    path = SHIPPED_RECIPES.get(str(source), Path(source).expanduser())
    if not path.suffix and not path.is_file():
        raise make_unknown_name_error("recipe", str(source), SHIPPED_RECIPES)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_RECIPE_BYTES + 1)
        if len(content) > MAX_RECIPE_BYTES:
            raise ValueError(f"it is larger than {MAX_RECIPE_BYTES} bytes")
        return tomllib.loads(content.decode("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read the recipe {path} as UTF-8 TOML: {error}") from None
