"""Reading images and signals with their masks, as people save them."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from dbnpipe import read_masks
from dbnpipe.datasets.memmap_dataset import MemmapDataset, write_dataset
from dbnpipe.datasets.rasters import parse_label
from dbnpipe.datasets.sources import Source
from dbnpipe.datasets.splits import split_rows
from dbnpipe.errors import InputError
from dbnpipe.raster_readers.mask_images import read_mask, write_mask
from dbnpipe.raster_readers.sources import open_training_rasters
from dbnpipe.settings import DataSettings, SplitSettings
from tests.support.mask_examples import create_blocks, save_images

IMAGES, MASKS = create_blocks(4)


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_examples(X, y):
    assert_array_equal(np.stack(X)[..., 0], IMAGES)
    assert_array_equal(y, MASKS)


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("Original/{}.tif", "Ground Truth/{}.PNG"),
        ("slices/a{}.bmp", "labels/A{}_mask.png"),
        ("train_images/img_{}.png", "train_masks/mask_{}.gif"),
        ("cell {}.png", "cell {}_mask.png"),
        ("case{}/image.png", "case{}/mask.png"),
        ("images/label_{}.png", "annotations/label_{}.png"),
        ("train/{}.png", "trainannot/{}.png"),
        ("trainImages/{}.png", "trainMasks/{}.png"),
        ("images/{}_camera8bit.png", "gt/{}_fine_ids.png"),
    ],
)
def test_layouts_give_same_examples(image_pattern, mask_pattern):
    save_images(f"data/{image_pattern}", IMAGES)
    save_images(f"data/{mask_pattern}", MASKS)
    assert_examples(*read_masks("data"))


def test_label_selects_one_of_several_mask_directories():
    save_images("data/training/images/{}_training.tif", IMAGES)
    save_images("data/training/1st_manual/{}_manual1.gif", MASKS)
    save_images("data/training/2nd_manual/{}_manual2.gif", 0 * MASKS)
    save_images("data/training/mask/{}_training_mask.gif", 0 * MASKS)
    assert_examples(*read_masks("data", label="1st_manual"))
    with pytest.raises(InputError, match=r"0_manual1\.gif has no mask"):
        read_masks("data")


def test_joined_directory_names_define_splits():
    save_images("data/trainimages/{}.png", IMAGES[:1])
    save_images("data/trainmasks/{}.png", MASKS[:1])
    save_images("data/testimages/{}.png", IMAGES)
    save_images("data/testmasks/{}.png", MASKS)
    assert_examples(*read_masks("data", split="test"))


def convert_to_palette(mask):
    """The foreground has index 0, as an optimizer may leave it."""
    image = Image.fromarray(np.uint8(mask == 0))
    image.putpalette([255, 255, 255, 0, 0, 0])
    return image


@pytest.mark.parametrize(
    ("suffix", "convert"),
    [
        ("png", lambda mask: mask > 0),
        ("png", lambda mask: np.dstack([mask] * 3)),
        ("png", lambda mask: np.dstack([0 * mask] * 3 + [mask])),
        ("png", lambda mask: np.dstack([0 * mask + 255] * 3 + [mask])),
        ("png", convert_to_palette),
        ("png", np.uint16),
        ("tif", np.float32),
        ("jpg", np.uint8),
    ],
)
def test_mask_formats_give_same_labels(suffix, convert):
    save_images("data/images/{}.png", IMAGES)
    save_images(f"data/masks/{{}}.{suffix}", map(convert, MASKS))
    assert_examples(*read_masks("data"))


@pytest.mark.parametrize("classes", [[0, 9], [0, 300], [7, parse_label("#0000ff")]])
def test_written_mask_is_read_back(classes):
    labels = np.array(classes)[MASKS[0] // 255]
    write_mask(labels, np.array(classes), Path("mask.png"))
    assert_array_equal(read_mask(Path("mask.png"), None), labels)


def test_arrays_give_same_examples():
    np.savez("a.npz", signal=IMAGES, label=MASKS, gain=np.ones((4, 12)))
    assert_examples(*read_masks("a.npz"))
    np.savez("b.npz", x_train=IMAGES, y_train=MASKS, x_test=IMAGES[:1], y_test=MASKS[:1])
    assert_examples(*read_masks("b.npz", split="train"))
    np.savez("c.npz", scan=IMAGES[:, None], tissue=MASKS)
    assert_examples(*read_masks("c.npz", label="tissue"))
    Path("cases").mkdir()
    for index, (image, mask) in enumerate(zip(IMAGES, MASKS, strict=True)):
        np.savez(f"cases/{index}.npz", image=image, label=mask)
    assert_examples(*read_masks("cases"))


def read_groups(location, pattern=None):
    source = Source.from_location(location, "", "masks")
    with open_training_rasters(source, DataSettings(), SplitSettings(group=pattern)) as stream:
        return [group for block in stream.blocks for group in block.groups.to_pylist()]


def test_groups_come_from_directories_names_or_arrays(caplog):
    for video in "ab":
        save_images(f"data/images/{video}/p{{}}_1.png", IMAGES[:2])
        save_images(f"data/masks/{video}/p{{}}_1.png", MASKS[:2])
    assert read_groups("data") == ["a", "a", "b", "b"]
    assert "Each of the 2 subdirectories" in caplog.text
    assert len(set(read_groups("data", ".*"))) == 4
    assert read_groups("data", r"p\d") == ["p0", "p1", "p0", "p1"]
    np.savez("a.npz", x=IMAGES[:, 0], y=MASKS[:, 0], groups=[5, 5, 6, 5], site=list("uvvv"))
    assert read_groups("a.npz") == list("5565")
    assert read_groups("a.npz", "site") == list("uvvv")


def split_files(location, pattern=None):
    """Return the names of the rasters of each split."""
    source = Source.from_location(location, "", "masks")
    settings = SplitSettings(group=pattern)
    directory = Path("dataset")
    directory.mkdir()
    with open_training_rasters(source, DataSettings(), settings) as stream:
        write_dataset(stream, directory, DataSettings())
    dataset = MemmapDataset(directory)
    rows, groups = dataset.rows, dataset.load_optional_array("groups")
    indices = split_rows(rows, np.zeros(len(rows), bool), settings, groups=groups)
    return {split: rows.names[part].tolist() for split, part in indices.items()}


def save_directories(names, *, has_own_labels=False):
    for index, name in enumerate(names):
        images, masks = create_blocks(6, seed=index)
        save_images(f"data/images/{name}/{{}}.png", images)
        save_images(f"data/masks/{name}/{{}}.png", masks // 255 * (1 + index * has_own_labels))


@pytest.mark.parametrize(
    ("names", "has_own_labels"),
    [
        (["benign", "malignant", "normal"], False),
        (["covid19", "normal"], False),
        (["Class1", "Class2", "Class3"], False),
        ([str(index) for index in range(10)], True),
    ],
)
def test_every_category_directory_is_in_training_set(names, has_own_labels):
    save_directories(names, has_own_labels=has_own_labels)
    assert {Path(name).parent.name for name in split_files("data")["train"]} == set(names)


def test_every_category_file_is_in_training_set():
    names = ["bird", "cat", "dog", "horse"]
    Path("data").mkdir()
    for index, name in enumerate(names):
        images, masks = create_blocks(6, seed=index)
        np.savez(f"data/{name}.npz", images=images, masks=masks)
    assert {name.partition(".")[0] for name in split_files("data")["train"]} == set(names)


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["patient1", "patient2", "patient3"], None),
        (["benign/p1", "benign/p2", "normal/p3"], None),
        (["alice", "bob", "carol"], ".*/"),
    ],
)
def test_directory_of_individual_stays_in_one_split(names, pattern):
    save_directories(names)
    splits = split_files("data", pattern).values()
    assert sum(len({Path(name).parent for name in split}) for split in splits) == len(names)


def save_pages(path):
    Image.fromarray(MASKS[0]).save(path, "TIFF", append_images=[Image.fromarray(MASKS[1])])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("data/masks/2.png").unlink(), "images/2.png has no mask"),
        (lambda: Path("data/images/2.png").unlink(), "masks/2.png has no image"),
        (lambda: save_images("data/masks/1.png", [MASKS[0].T]), r"images/1.png .* \(16, 12\)"),
        (lambda: save_images("data/masks/1.bmp", MASKS[:1]), "1.png are masks of the same input"),
        (lambda: Path("data/masks/3.png").write_text("x"), "cannot read .*masks/3.png"),
        (lambda: save_pages("data/masks/3.png"), "3.png has 2 pages"),
        (lambda: Path("data/masks").rename("data/other"), "no directory or array named masks"),
    ],
)
def test_error_names_file(damage, message):
    save_images("data/images/{}.png", IMAGES)
    save_images("data/masks/{}.png", MASKS)
    damage()
    with pytest.raises(InputError, match=message):
        read_masks("data")
