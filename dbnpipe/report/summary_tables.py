"""The report's tables of names and values."""

from typing import Any

from numpy.typing import NDArray
from sklearn.base import is_regressor

from dbnpipe.evaluation.columns import get_display_column
from dbnpipe.evaluation.run_result import RunResult
from dbnpipe.preprocessing.bins import Bins
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.protocols import FittedModel
from dbnpipe.report.charts import MAX_PLOTTED_COLUMNS
from dbnpipe.settings import SettingsDict
from dbnpipe.tables.codecs import decode_column
from dbnpipe.tables.missing_values import format_missing_counts


def list_trained_models(run: RunResult) -> dict[str, FittedModel]:
    """Return every model that has a `history_`, by display name. A DBN gives its layers."""
    models: dict[str, FittedModel] = {}
    for section, model in run.models.items():
        name = "regressor" if is_regressor(model) else section
        models |= model.get_submodels() or {name: model}
    return models


def describe_auto_settings(run: RunResult, settings: SettingsDict) -> dict[str, str]:
    """Return the value chosen for each setting that is "auto" in the recipe's `settings`."""
    values_by_section = {"preprocess": run.final_model.preprocessor_.describe_choices()}
    for section, model in run.models.items():
        values_by_section[section] = model.describe_auto_settings()
    return {
        f"{section}.{name}": str(value)
        for section, values in values_by_section.items()
        for name, value in values.items()
        if settings[section].get(name) == "auto"
    }


def describe_columns(run: RunResult) -> dict[str, str]:
    """Return how each column of a table was used. Empty for data without column names."""
    preprocessor = run.final_model.preprocessor_
    schema = preprocessor.schema
    encoder = preprocessor.column_encoder
    if not (schema and encoder):
        return {}
    encodings = {
        levels.column: f"{len(levels.frequencies) - levels.has_other} "
        + ("bins" if isinstance(levels, Bins) else "categories")
        for levels in encoder.levels
    }
    tail_columns = preprocessor.tails.columns if preprocessor.tails else ()
    fixed_columns = preprocessor.input_bounds.fixed_columns if preprocessor.input_bounds else ()
    uses = {schema.label.name: "the label"} if schema.label else {}
    uses |= {name: f"dropped: {reason}" for name, reason in schema.dropped_columns.items()}
    for index, column in enumerate(schema.columns):
        use = encodings.get(index, f"{column.kind}s")
        if index in fixed_columns:
            use = (
                "ignored: in the training rows, it is constant or empty, or all its values are rare"
            )
        uses[column.name] = (
            f"{use}, with extreme values compressed" if index in tail_columns else use
        )
    for name in uses.keys() & run.missing_counts.keys():
        uses[name] += f"; missing: {format_missing_counts(run.missing_counts[name])}"
    return uses


def describe_swap_rates(run: RunResult) -> dict[str, str]:
    """Return the swap rates of each machine that was trained by parallel tempering."""
    return {
        f"{name}, coldest first": ", ".join(f"{rate:.0%}" for rate in model.swap_rates_)
        for name, model in list_trained_models(run).items()
        if hasattr(model, "swap_rates_")
    }


def tabulate_rows(preprocessor: Preprocessor, rows: NDArray[Any]) -> dict[str, list[object]]:
    """Decode the first columns of encoded `rows`, by column name."""
    table = {}
    for index in range(min(preprocessor.column_count, MAX_PLOTTED_COLUMNS)):
        column = get_display_column(preprocessor, index)
        table[column.name] = decode_column(column, rows[:, index]).to_pylist()
    return table
