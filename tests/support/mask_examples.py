"""Small images whose masks are easy to learn."""

from pathlib import Path

import numpy as np
from PIL import Image

SMALL_SEGMENTER = {"depth": 1, "width": 4, "n_iter": 4, "learning_rate": 0.02}


def create_blocks(count, shape=(12, 16), seed=0):
    """Return noisy uint8 images of dark and bright blocks, and masks of 0 and 255."""
    rng = np.random.default_rng(seed)
    is_bright = rng.random((count, shape[0] // 4, shape[1] // 4)) < 0.5
    masks = np.uint8(255) * is_bright.repeat(4, axis=1).repeat(4, axis=2)
    return np.uint8(masks // 2 + rng.integers(100, size=masks.shape)), masks


def save_images(pattern, images):
    """Save each image at `pattern`, with its index for {}."""
    for index, image in enumerate(images):
        path = Path(pattern.format(index))
        path.parent.mkdir(parents=True, exist_ok=True)
        (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path)
