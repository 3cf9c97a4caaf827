"""The reader of the training data for each `Source.structured_task`."""

from contextlib import AbstractContextManager
from pathlib import Path

from dbnpipe.datasets.readers import open_training_source
from dbnpipe.datasets.sources import Source
from dbnpipe.datasets.stream import Stream
from dbnpipe.settings import DataSettings, SplitSettings
lazy from dbnpipe.raster_readers.sources import open_training_rasters
lazy from dbnpipe.sequence_readers.sources import open_training_sequences


def open_training_stream(
    source: Source,
    settings: DataSettings,
    split: SplitSettings,
    scratch_directory: Path | None = None,
) -> AbstractContextManager[Stream]:
    """Open `source` as rasters, sequences or rows. See `open_training_source`."""
    if source.structured_task == "masks":
        return open_training_rasters(source, settings, split, scratch_directory)
    if source.structured_task:
        return open_training_sequences(source, settings, split, scratch_directory)
    return open_training_source(source, settings, split, scratch_directory)
