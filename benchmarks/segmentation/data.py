"""The datasets of the segmentation benchmarks, which are read from DBNPIPE_MIRROR."""

from pathlib import Path

from benchmarks.datasets import get_mirror_path

# The frames of CVC-ClinicDB in each split. No video has frames in two of them.
POLYP_FRAMES = {"train": range(1, 467), "validation": range(467, 529), "test": range(529, 613)}


def locate_dataset(recipe, scratch_directory):
    """Return the `--dataset` of a recipe. The polyps are linked into `scratch_directory`."""
    if recipe.endswith("unet"):
        return "isbi2012"
    if recipe.endswith("cnn1d"):
        return get_mirror_path("ludb/ludb.npz")
    root = Path(scratch_directory, "polyps")
    for split, frames in POLYP_FRAMES.items():
        for role in ("image", "label"):
            (root / split / role).mkdir(parents=True)
            for name in (f"{role}/{frame}.png" for frame in frames):
                (root / split / name).symlink_to(get_mirror_path("cvc-clinicdb", name))
    return root
