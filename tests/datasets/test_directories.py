"""Directories and glob patterns: archives, skipped entries and Hive partitions."""

import gzip
import tempfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dbnpipe.datasets.discovery import find_files
from dbnpipe.datasets.readers import open_inference_source
from dbnpipe.datasets.sources import Source
from dbnpipe.errors import InputError
from dbnpipe.settings import DataSettings
from tests.support.files import write_image
from tests.support.sample_arrays import IMAGES, store_dataset
from tests.support.sample_table import read_columns


def write_text(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def write_zip(name, text_by_member):
    with zipfile.ZipFile(name, "w") as archive:
        for member, text in text_by_member.items():
            archive.writestr(member, text)


@pytest.mark.parametrize("location", ["parts", "parts/*", "parts/**"])
def test_zipped_table_is_read_once(location):
    write_text("parts/2.csv", "a\n2.5\n")
    write_zip("parts/1.csv.zip", {"1.csv": "a\n1.5\n"})
    write_zip("parts/2.zip", {"2.csv": "a\n2.5\n"})
    Path("parts/2.csv.gz").write_bytes(gzip.compress(b"a\n2.5\n"))
    write_zip("parts/3.zip", {"2.csv": "a\n3.75\n"})
    assert read_columns(location) == {"a": [1.5, 2.5, 3.75]}


def test_truncated_archive_in_directory_is_rejected():
    write_text("parts/1.csv", "a\n2.5\n")
    write_text("parts/2.csv.zip", "PK")
    with pytest.raises(InputError, match=r"2\.csv\.zip is truncated"):
        find_files("parts")


def test_every_skipped_entry_is_logged(caplog):
    write_text("parts/1.csv", "a\n1.5\n")
    write_text("parts/2.csv", "a\n2.5\n")
    for name in ("_temporary/0.csv", "_old.csv", ".cache/0.csv", "3.txt", "s/dbnpipe-store.json"):
        write_text(f"parts/{name}", "a\n9.5\n")
    write_zip("parts/both.zip", {"1.csv": "a\n1.5\n", "2.csv": "a\n2.5\n"})
    write_image("parts/plot.png", IMAGES[0])
    Path("parts/cycle").symlink_to(".")
    names = ["_temporary", "_old.csv", ".cache", "3.txt", "s", "both.zip", "plot.png", "cycle"]

    dataset = store_dataset("parts")
    assert dataset.rows.tolist() == [[1.5], [2.5]]
    assert [name for name in names if repr(name) not in caplog.text] == []
    caplog.clear()
    with open_inference_source("parts", 1, dataset.metadata.schema, None, DataSettings()) as stream:
        assert sum(len(block.rows) for block in stream.blocks) == 2
    assert [name for name in names if repr(name) not in caplog.text] == []


def test_underscore_name_is_read_only_if_pattern_selects_it():
    write_text("parts/_old.csv", "a\n1.5\n")
    assert read_columns("parts/_*.csv") == {"a": [1.5]}
    for location in ("parts", "parts/*.csv"):
        with pytest.raises(InputError, match=r"no tables.* Skipped '_old.csv'"):
            find_files(location)


def test_camera_file_name_with_underscore_is_read():
    write_image("photos/_DSC0001.PNG", IMAGES[0])
    assert [path.name for path in find_files("photos").paths] == ["_DSC0001.PNG"]


@settings(max_examples=15)
@given(st.lists(st.text("ab/=% é", max_size=4).map("x{}x".format), min_size=1, max_size=4))
def test_partitioned_parquet_matches_arrow_dataset(keys):
    directory = tempfile.mkdtemp(dir=Path.cwd())
    table = pa.table({"a": [index + 0.5 for index in range(len(keys))], "y": keys})
    pq.write_to_dataset(table, directory, partition_cols=["y"])
    expected = ds.dataset(directory, partitioning="hive").to_table().sort_by("a").to_pydict()
    actual = pa.table(read_columns(directory, "y")).sort_by("a").to_pydict()
    assert actual == {"a": expected["a"], "y": [" ".join(key.split()) for key in expected["y"]]}


def test_partition_keys_keep_their_text_beside_decimal_commas():
    write_text("parts/zip=00501/rate=0.125/1.csv", "a;b\n1,5;2\n")
    write_text("parts/zip=02116/rate=__HIVE_DEFAULT_PARTITION__/1.csv", "a;b\n2,5;7\n")
    write_text("parts/zip=02116/1.csv", "a;b\n3,5;7\n")
    assert read_columns("parts", "zip") == {
        "a": [1.5, 3.5, 2.5],
        "b": [2, 7, 7],
        "rate": [0.125, None, None],
        "zip": ["00501", "02116", "02116"],
    }


def test_column_in_file_overrides_partition_key():
    write_text("parts/year=2024/1.csv", "a,Year\n1.5,2023\n")
    assert read_columns("parts") == {"a": [1.5], "year": [2023]}


def test_digest_covers_partition_keys_but_not_other_directories():
    write_text("parts/batch/y=up/1.csv", "a\n1.5\n")
    digest = Source.from_location("parts").digest
    Path("parts/batch").rename("parts/moved")
    assert Source.from_location("parts").digest == digest
    Path("parts/moved/y=up").rename("parts/moved/y=down")
    assert Source.from_location("parts").digest != digest


def test_duplicate_columns_of_partition_can_be_dropped():
    write_text("parts/year=2024/1.csv", "a,note,note\n1.5,x,y\n")
    assert read_columns("parts", drop="note") == {"a": [1.5], "year": [2024]}


@pytest.mark.parametrize("location", ["parts", "parts/*", "parts/*/*.csv"])
def test_file_with_several_paths_is_read_once(location, caplog):
    write_text("parts/2024/1.csv", "a\n1.5\n")
    write_text("parts/2025/1.csv", "a\n2.5\n")
    Path("parts/0-latest").symlink_to("2025")
    Path("parts/2025/first.csv").symlink_to("../2024/1.csv")
    assert read_columns(location) == {"a": [1.5, 2.5]}
    assert "'0-latest/1.csv', '0-latest/first.csv', '2025/first.csv': a symbolic" in caplog.text


def test_directories_that_link_to_each_other_are_read_once():
    write_text("parts/a/1.csv", "a\n1.5\n")
    write_text("parts/b/1.csv", "a\n2.5\n")
    for link in ("a/next", "a/previous", "b/next", "b/previous"):
        Path("parts", link).symlink_to("../b" if link[0] == "a" else "../a")
    assert read_columns("parts") == {"a": [1.5, 2.5]}


def test_images_that_link_to_one_file_are_all_read():
    write_image("blobs/1.png", IMAGES[0])
    Path("photos").mkdir()
    for name in ("1.png", "2.png"):
        Path("photos", name).symlink_to("../blobs/1.png")
    assert len(find_files("photos").paths) == 2


def test_broken_link_is_not_skipped_silently():
    write_text("parts/1.csv", "a\n1.5\n")
    Path("parts/2.csv").symlink_to("unmounted/2.csv")
    with pytest.raises(FileNotFoundError, match=r"2\.csv"):
        read_columns("parts")


def test_glob_pattern_matches_under_directory_with_brackets(monkeypatch):
    write_text("run [1]/a.csv", "a\n1.5\n")
    write_text("run 1/b.csv", "a\n2.5\n")
    assert [path.name for path in find_files("run [1]/*.csv").paths] == ["a.csv"]
    monkeypatch.chdir("run [1]")
    assert [path.name for path in find_files("*.csv").paths] == ["a.csv"]
