"""Reading a directory of images."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from dbnpipe.datasets.readers import open_inference_source
from dbnpipe.errors import InputError
from dbnpipe.settings import DataSettings
from tests.support.files import write_image
from tests.support.sample_arrays import FLAT_IMAGES, IMAGES, get_all_labels, store_dataset


@pytest.fixture(autouse=True)
def _write_image_directory(_use_temporary_working_directory):
    rotated_exif = Image.Exif()
    rotated_exif[ExifTags.Base.Orientation] = 3  # 180 degrees
    black_with_alpha = np.dstack([np.zeros_like(IMAGES[3]), IMAGES[3]])
    write_image("images/train/cat/1.png", IMAGES[0])
    write_image("images/train/cat/2.PNG", IMAGES[1, ::-1, ::-1], exif=rotated_exif)
    write_image("images/train/dog/nested/3.png", IMAGES[2].astype(np.uint16) * 257)
    write_image("images/test/dog/4.bmp", np.full((80, 90), 77, np.uint8))
    write_image("images/no-class.png", black_with_alpha)
    Path("images/train/cat/._1.png").write_text("macOS metadata")


def test_directory_yields_pixels_classes_and_test_split():
    dataset = store_dataset("images")
    assert_array_equal(dataset.rows, [255 - FLAT_IMAGES[3], [77] * 12, *FLAT_IMAGES[:3]])
    assert get_all_labels(dataset).tolist() == ["dog", "cat", "cat", "dog"]
    assert dataset.load_array("official_test").tolist() == [False, True, False, False, False]


def test_image_shape_follows_size_setting_and_any_color_image():
    write_image("images/train/dog/5.jpg", np.zeros((9, 9, 3), np.uint8))
    assert store_dataset("images", image_size=2).metadata.image_shape == [2, 2, 3]


def test_truncated_image_is_rejected():
    Path("images/train/dog/6.png").write_bytes(Path("images/no-class.png").read_bytes()[:50])
    with pytest.raises(InputError, match=r"cannot read the image .*6\.png"):
        store_dataset("images")


def test_image_over_pixel_limit_is_rejected():
    Image.new("1", (10_000, 10_000)).save("images/train/dog/6.png")
    with pytest.raises(InputError, match=r"6\.png .* limit"):
        store_dataset("images")


def read_inference_rows(location, shape, **options):
    with open_inference_source(location, 0, None, shape, DataSettings(), **options) as stream:
        return np.vstack([block.rows for block in stream.blocks])


def write_16_bit_color_png(path, samples):
    """Write RGB or RGBA samples, which Pillow cannot."""
    height, width, channel_count = samples.shape
    color_type = 2 if channel_count == 3 else 6
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", width, height, 16, color_type),
        b"IDAT" + zlib.compress(scanlines),
        b"IEND",
    ]
    content = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + content)


@pytest.mark.parametrize(
    ("suffix", "dtype", "low", "high"),
    [
        ("png", np.uint16, 0, 120),
        ("pgm", np.uint16, 0, 2**12),
        ("tif", np.uint16, 40_000, 40_200),
        ("tif", np.int32, -(2**31), 2**31),
        ("tif", np.int32, 10**9, 10**9 + 50),
    ],
)
def test_high_bit_depth_keeps_levels_on_one_scale(suffix, dtype, low, high):
    @settings(max_examples=5)
    @given(st.integers(0, 2**32))
    def check_levels(seed):
        images = np.random.default_rng(seed).integers(low, high, (3, 4, 5)).astype(dtype)
        for index, pixels in enumerate(images):
            write_image(f"scans/{index}.{suffix}", pixels)
        rows = store_dataset("scans").rows
        assert_array_equal((rows.astype(float) * 257).round(), images.reshape(3, 20))
        assert_array_equal(read_inference_rows(f"scans/1.{suffix}", [4, 5]), rows[1:2])

    check_levels()


def test_resized_dark_image_with_saturated_pixel_keeps_levels():
    pixels = np.full((16, 16), 100, np.uint16)
    pixels[0, 0] = 65535
    write_image("dark.png", pixels)
    assert_allclose(read_inference_rows("dark.png", [4, 4, 3])[0, -3:], 100 / 257, rtol=1e-6)


def test_full_range_16_bit_image_equals_its_8_bit_version():
    pixels = np.random.default_rng(0).integers(2**16, size=(9, 9), dtype=np.uint16)
    write_image("pair/16.png", pixels)
    write_image("pair/8.png", (pixels / 257).round().astype(np.uint8))
    assert_array_equal(*read_inference_rows("pair", [4, 4]))


def test_12_bit_color_image_keeps_levels():
    samples = np.random.default_rng(0).integers(2**12, size=(2, 3, 4))
    samples[..., 3] = 65535
    samples[0, 0, 3] = 0
    write_16_bit_color_png("rgb.png", samples[..., :3])
    write_16_bit_color_png("rgba.png", samples)
    expected = samples[..., :3].ravel() / 257
    assert_allclose(read_inference_rows("rgb.png", [2, 3, 3])[0], expected, rtol=1e-6)
    expected[:3] = 255
    assert_allclose(read_inference_rows("rgba.png", [2, 3, 3])[0], expected, rtol=1e-6)
    expected[:3] = np.nan
    rows = read_inference_rows("rgba.png", [2, 3, 3], for_imputation=True)
    assert_allclose(rows[0], expected, rtol=1e-6)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_shape_follows_exif_orientation(suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for index in range(2):
        write_image(f"photos/{index}.{suffix}", np.zeros((8, 16, 3), np.uint8), exif=exif)
    expected_shape = [8, 16, 3] if orientation == 3 else [16, 8, 3]
    assert store_dataset("photos").metadata.image_shape == expected_shape


def test_class_names_that_are_not_utf8_stay_distinct():
    write_image("latin/caf\udce8/1.png", IMAGES[0])
    write_image("latin/caf\udce9/1.png", IMAGES[1])
    assert store_dataset("latin").metadata.label.categories == [r"caf\xe8", r"caf\xe9"]
