"""The options that dbnpipe reads from the environment and from Luigi's configuration."""

import configparser
import logging
import os
from pathlib import Path

import luigi
from luigi.configuration import get_config
from luigi.task_register import Register

from dbnpipe.errors import InputError

DEFAULT_STORE = "data/store"
DEFAULT_CHECKPOINT_SECONDS = 30
INTERRUPTED_EXIT_CODE = 130
INTERRUPTED_MESSAGE = "Stopped. Training progress is saved; run the same command to resume."

luigi_logger = logging.getLogger("luigi-interface")


def resolve_store_path(store: str | os.PathLike[str]) -> Path:
    """Return the absolute path of the store.

    It is the first non-empty one of `store`, the variable `DBNPIPE_STORE`, the option
    `[dbnpipe] store`, and `DEFAULT_STORE`.
    """
    configured = os.environ.get("DBNPIPE_STORE") or _get_option("store", "")
    return Path(store or configured or DEFAULT_STORE).expanduser().resolve()


def get_checkpoint_seconds() -> float:
    """Return the interval between training checkpoints, `[dbnpipe] checkpoint_seconds`."""
    value = _get_option("checkpoint_seconds", str(DEFAULT_CHECKPOINT_SECONDS))
    try:
        return float(value)
    except ValueError:
        raise InputError(
            f"[dbnpipe] checkpoint_seconds in luigi.cfg must be a number, got {value!r}"
        ) from None


def get_worker_count() -> int:
    """Return Luigi's `--workers`."""
    return max(1, luigi.interface.core().workers)


def check_task_options() -> None:
    """Raise `InputError` for a `%` in an option that Luigi would fail on with a traceback."""
    config = get_config()
    if not hasattr(config, "has_section"):  # TOML has no interpolation
        return
    for section in filter(config.has_section, Register.task_names()):
        for name, _ in Register.get_task_cls(section).get_params():
            try:
                config.get(section, name, "")
            except configparser.InterpolationError as error:
                raise _make_interpolation_error(error) from None


def _make_interpolation_error(error: configparser.InterpolationError) -> InputError:
    """Convert the error that Luigi raises for a `%` or a `${...}` in the value of an option."""
    return InputError(
        f"cannot read [{error.section}] {error.option} in luigi.cfg, where a literal % must be "
        f"written as %%: {error.message}"
    )


def _get_option(name: str, default: str) -> str:
    try:
        return get_config().get("dbnpipe", name, default)
    except configparser.InterpolationError as error:
        raise _make_interpolation_error(error) from None
