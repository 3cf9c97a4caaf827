"""Source digests, and the scratch directory of an opened source."""

import gzip
import os
from pathlib import Path

import pytest

from dbnpipe.datasets.readers import open_training_source
from dbnpipe.datasets.sources import Source
from dbnpipe.errors import InputError
from dbnpipe.settings import DataSettings
from tests.support.files import write_image
from tests.support.sample_arrays import IMAGES


def test_digest_depends_on_class_names_but_not_on_location():
    write_image("original/cat/1.png", IMAGES[0])
    write_image("original/dog/2.png", IMAGES[0])
    original_digest = Source.from_location("original").digest
    Path("original").rename("moved")
    assert Source.from_location("moved").digest == original_digest
    Path("moved/dog").rename("moved/emu")
    assert Source.from_location("moved").digest != original_digest


def test_check_unchanged_detects_edit_with_same_size_and_mtime():
    path = Path("table.csv")
    path.write_text("a\n1\n")
    source = Source.from_location(path)
    stat = path.stat()
    path.write_text("a\n2\n")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(InputError, match="changed while it was being read"):
        source.check_unchanged()


def test_decompressed_file_is_in_scratch_directory_until_exit():
    content = b"a\n1.5\n2\n"
    Path("table.csv.gz").write_bytes(gzip.compress(content))
    scratch_directory = Path("scratch")
    scratch_directory.mkdir()
    source = Source.from_location("table.csv.gz")
    with open_training_source(source, DataSettings(), scratch_directory=scratch_directory):
        assert [path.read_bytes() for path in scratch_directory.glob("*/*")] == [content]
    assert not list(scratch_directory.iterdir())
