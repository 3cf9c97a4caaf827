"""The command `inspect` for sequences, and for images or signals with masks."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbnpipe.datasets.rasters import Rasters, format_label
from dbnpipe.datasets.sequences import Sequences, Symbols
from dbnpipe.datasets.sources import Source
from dbnpipe.inference.inspection import (
    TOP_CATEGORY_COUNT,
    ColumnSummary,
    DatasetSummary,
    ValueStatistics,
)
from dbnpipe.settings import DataSettings, SplitSettings
from dbnpipe.tables.schema import Column
from dbnpipe.training_streams import open_training_stream

TASK_NAMES = {"masks": "segmentation", "tags": "tagging", "frames": None}


@dataclass
class _StructuredStatistics:
    """The statistics of each part of the rows, such as their lengths or their tokens, by name."""

    numbers: dict[str, ValueStatistics] = field(default_factory=dict)
    categories: dict[str, Counter[str]] = field(default_factory=dict)

    def add_numbers(self, name: str, values: NDArray[Any]) -> None:
        self.numbers.setdefault(name, ValueStatistics(Column(name, "number"))).add_values(values)

    def add_symbols(self, name: str, symbols: Symbols) -> None:
        counts = np.bincount(symbols.codes[symbols.codes >= 0]).tolist()
        totals = self.categories.setdefault(name, Counter())
        totals += Counter(dict(zip(map(str, symbols.names), counts, strict=False)))

    def add_rasters(self, rasters: Rasters) -> None:
        if not rasters.is_1d:
            self.add_numbers("height", rasters.sizes[:, 0])
        self.add_numbers("length" if rasters.is_1d else "width", rasters.sizes[:, 1])
        for index in range(rasters.channel_count):
            self.add_numbers(f"channel {index}", rasters.pixels[:, index])
        assert rasters.labels is not None
        labels, counts = np.unique_counts(rasters.labels[rasters.labels >= 0])
        totals = self.categories.setdefault("masks", Counter())
        totals.update(dict(zip(map(format_label, labels.tolist()), counts.tolist(), strict=True)))

    def add_sequences(self, sequences: Sequences) -> None:
        self.add_numbers("length", sequences.lengths)
        if sequences.features is not None:
            self.add_numbers(f"{sequences.features.shape[1]:,} features", sequences.features)
        for name, symbols in {"tokens": sequences.tokens, "tags": sequences.tags}.items():
            if symbols:
                self.add_symbols(name, symbols)

    def list_summaries(self) -> list[ColumnSummary]:
        summaries = [values.create_summary("input", {}) for values in self.numbers.values()]
        for name, counts in self.categories.items():
            summary = ColumnSummary(name, "category", "input" if name == "tokens" else "label")
            summary.category_count = len(counts)
            summary.top_categories = dict(counts.most_common(TOP_CATEGORY_COUNT))
            summaries.append(summary)
        return summaries


def inspect_structured_dataset(
    source: Source, settings: DataSettings, split: SplitSettings
) -> DatasetSummary:
    """Read all sequences or rasters as training would, and summarize their sizes and values."""
    statistics = _StructuredStatistics()
    has_masks = source.structured_task == "masks"
    add_rows = statistics.add_rasters if has_masks else statistics.add_sequences
    row_count = 0
    with open_training_stream(source, settings, split) as stream:
        labels = ValueStatistics(stream.label) if stream.label else None
        for block in stream.blocks:
            row_count += block.rows.shape[0]
            add_rows(block.rows)
            if labels and block.labels is not None:
                labels.add_values(block.labels)
    summaries = statistics.list_summaries()
    if labels:
        summaries.append(labels.create_summary("label", {}))
    task = TASK_NAMES.get(str(source.structured_task), "classification")
    return DatasetSummary(row_count, task, summaries)
