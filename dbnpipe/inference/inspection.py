"""The command `inspect`: how each column of a dataset is read, without training."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float64Array
from dbnpipe.datasets.memmap_dataset import MAX_INTEGER_CLASSES, are_classes
from dbnpipe.datasets.readers import open_training_source, open_training_tables
from dbnpipe.datasets.sources import Source
from dbnpipe.datasets.stream import Stream
from dbnpipe.settings import DataSettings, SplitSettings
from dbnpipe.tables.codecs import decode_column
from dbnpipe.tables.encoding import TableEncoder
from dbnpipe.tables.formatting import format_cells
from dbnpipe.tables.schema import NUMERIC_KINDS, TEMPORAL_KINDS, Column
from dbnpipe.tables.schema_inference import InferredSchema
from dbnpipe.utils.blockwise import iterate_blocks, to_dense

TOP_CATEGORY_COUNT = 3


@dataclass
class ColumnSummary:
    """One column. The attribute names are the keys of `dbnpipe inspect --json`."""

    name: str
    type: str | None  # None if the column is not read
    role: str
    missing: dict[str, int] = field(default_factory=dict)  # by spelling
    range: list[str] | None = None
    category_count: int | None = None
    top_categories: dict[str, int] | None = None


@dataclass
class DatasetSummary:
    """The result of `inspect_dataset`."""

    row_count: int
    task: str | None  # such as "classification", if there is a label
    columns: list[ColumnSummary]


class ValueStatistics:
    """The range of a column's encoded values, and the count of each category."""

    def __init__(self, column: Column) -> None:
        self.column = column
        self.bounds = np.full(2, np.nan)
        self.counts = np.zeros(0, np.intp)
        self.distinct_values = np.zeros(0)  # of a label, until it has too many for classes

    def add_labels(self, labels: Float64Array) -> None:
        if len(self.distinct_values) <= MAX_INTEGER_CLASSES:
            self.distinct_values = np.union1d(self.distinct_values, labels[~np.isnan(labels)])

    def describe_task(self, settings: DataSettings) -> str:
        has_classes = are_classes(self.column, self.distinct_values, settings)
        return "classification" if has_classes else "regression"

    def add_values(self, values: NDArray[Any]) -> None:
        self.bounds[0] = np.fmin.reduce(values, axis=None, dtype=float, initial=self.bounds[0])
        self.bounds[1] = np.fmax.reduce(values, axis=None, dtype=float, initial=self.bounds[1])
        if self.column.categories:
            counts = np.bincount(values[values >= 0].astype(int), minlength=len(self.counts))
            counts[: len(self.counts)] += self.counts
            self.counts = counts

    def create_summary(self, role: str, missing_counts: dict[str, int]) -> ColumnSummary:
        column = self.column
        summary = ColumnSummary(column.name, column.kind, role, missing_counts)
        if column.categories:
            codes = np.argsort(-self.counts, kind="stable")[:TOP_CATEGORY_COUNT]
            summary.category_count = int(np.count_nonzero(self.counts))
            summary.top_categories = {
                column.categories[code]: int(self.counts[code])
                for code in codes
                if self.counts[code]
            }
        elif column.kind in (*NUMERIC_KINDS, *TEMPORAL_KINDS) and not np.isnan(self.bounds[0]):
            summary.range = format_cells(decode_column(column, self.bounds)).to_pylist()
        return summary


def inspect_dataset(source: Source, settings: DataSettings, split: SplitSettings) -> DatasetSummary:
    """Read all rows of `source` as training would, and summarize each column.

    The values of arrays or images are summarized together.
    """
    if not source.is_table:
        with open_training_source(source, settings, split) as stream:
            return _inspect_stream(stream, settings)
    with open_training_tables(source, settings, split) as (tables, inferred):
        schema = inferred.schema
        columns = list(inferred.columns.values())
        encoder = TableEncoder(schema, tables, columns, is_training=True)
        statistics = {column.name: ValueStatistics(column) for column in columns}
        labels = statistics[schema.label.name] if schema.label else None
        row_count = 0
        for batch in encoder:
            row_count += len(batch.rows)
            for name, values in batch.extra_values.items():
                statistics[name].add_values(values)
            if labels:
                labels.add_labels(batch.extra_values[labels.column.name])

    summaries = []
    for name in schema.header:
        role = _describe_role(name, inferred)
        if name in statistics:
            missing_counts = encoder.missing_counts.get(name, {})
            summaries.append(statistics[name].create_summary(role, missing_counts))
        else:
            summaries.append(ColumnSummary(name, None, role))
    return DatasetSummary(row_count, labels.describe_task(settings) if labels else None, summaries)


def _describe_role(name: str, inferred: InferredSchema) -> str:
    schema = inferred.schema
    names_by_role = {
        "label": schema.label.name if schema.label else None,
        "weight": schema.weight,
        "group": schema.group,
        "identifier": schema.identifier if schema.identifier != schema.group else None,
        "time": inferred.time.name if inferred.time else None,
    }
    roles = [role for role, role_name in names_by_role.items() if role_name == name]
    if name in inferred.columns and name not in schema.dropped_columns and "label" not in roles:
        roles.insert(0, "input")
    return ", ".join(roles) or f"dropped: {schema.dropped_columns.get(name, 'it has no values')}"


def _inspect_stream(stream: Stream, settings: DataSettings) -> DatasetSummary:
    values = ValueStatistics(Column("", "number"))
    labels = ValueStatistics(stream.label) if stream.label else None
    row_count = 0
    missing_value_count = 0
    missing_label_count = 0
    for block in stream.blocks:
        row_count += block.rows.shape[0]
        values.column.name = f"{block.rows.shape[1]:,} columns"
        for row_slice in iterate_blocks(*block.rows.shape):
            rows = to_dense(block.rows[row_slice])
            values.add_values(rows)
            missing_value_count += _count_nan(rows)
        if labels and block.labels is not None:
            labels.add_values(block.labels)
            labels.add_labels(block.labels)
            missing_label_count += _count_nan(block.labels)
    if stream.image_shape:
        values.column.name = f"{' x '.join(map(str, stream.image_shape))} pixels"
    summaries = [
        values.create_summary("input", {"NaN": missing_value_count} if missing_value_count else {})
    ]
    if labels:
        summaries.append(
            labels.create_summary("label", {"": missing_label_count} if missing_label_count else {})
        )
    return DatasetSummary(row_count, labels.describe_task(settings) if labels else None, summaries)


def _count_nan(values: Float64Array) -> int:
    return int(np.count_nonzero(np.isnan(values)))
