"""Completion of Fashion-MNIST silhouettes by the RBM, the DBM and the ShapeBM."""

import itertools
from collections import defaultdict
from functools import partial

import numpy as np

from benchmarks.datasets import CLASS_COUNT, IMAGE_SHAPE, PIXEL_COUNT, SEEDS, load_images
from benchmarks.figures import save_figure
from benchmarks.results import ResultTable
lazy from dbnpipe import DBM, RBM, ShapeBM
lazy from dbnpipe.report.plot_utils import draw_image_comparison

TRAINING_SHAPE_COUNT = 300
TEST_SHAPE_INDICES = slice(100, 200)
FIGURE_SHAPE_COUNT = 16
GRID_LINES = (0, 9, 19, 28)  # the pixel boundaries of a 3 x 3 grid
CELL_COUNT = 9
CLASSES = {
    "T-shirts": [0],
    "sandals": [5],
    "bags": [8],
    "all": range(CLASS_COUNT),
    "ankle boots": [9],
}
FIGURE_CLASS_NAME = "ankle boots"


def load_silhouettes(class_indices, split):
    rows, labels = load_images("fashion-mnist", split)
    return (rows[np.isin(labels, class_indices)] > 0.1).astype(np.float32)


def create_models(seed):
    """Create each model with the size, weight decay and epochs that were best in validation."""
    settings = {"n_iter": 100, "batch_size": 20, "optimizer": "adamw", "weight_decay": 0.5}
    rbm_settings = settings | {"n_iter": 200}
    dbm_settings = settings | {"weight_decay": 1.5}
    return {
        "RBM": RBM(500, k=5, n_chains=None, random_state=seed, **rbm_settings),
        "DBM": DBM((1000, 100), pretrain=dbm_settings, random_state=seed, **dbm_settings),
        "ShapeBM, overlap 4": ShapeBM(overlap=4, pretrain=settings, random_state=seed, **settings),
        "ShapeBM": ShapeBM(pretrain=settings, random_state=seed, **settings),
    }


def mask_grid_cells(shapes):
    """Return copies of shape (CELL_COUNT, shape_count, PIXEL_COUNT), each with one cell NaN."""
    copies = np.repeat(shapes.reshape(1, -1, *IMAGE_SHAPE), CELL_COUNT, axis=0)
    cells = itertools.product(itertools.pairwise(GRID_LINES), repeat=2)
    for images, ((top, bottom), (left, right)) in zip(copies, cells, strict=True):
        images[:, top:bottom, left:right] = np.nan
    return copies.reshape(CELL_COUNT, -1, PIXEL_COUNT)


def compute_completion_error(model, shapes):
    """Compute the mean squared error per shape, summed over the separately completed cells."""
    completions = model.complete(mask_grid_cells(shapes).reshape(-1, PIXEL_COUNT), n_sweeps=200)
    return np.square(completions - np.tile(shapes, (CELL_COUNT, 1))).sum() / len(shapes)


def save_completion_figure(shapes, models_by_seed):
    """Draw the first seed's completions, and samples of the last seed's ShapeBM."""
    shape_indices = np.arange(len(shapes))
    masked_shapes = mask_grid_cells(shapes)[shape_indices % CELL_COUNT, shape_indices]
    rows_by_label = {"original": shapes, "input": masked_shapes}
    for name, model in models_by_seed[0].items():
        rows_by_label[name] = model.complete(masked_shapes)
    rows_by_label["ShapeBM samples"] = models_by_seed[-1]["ShapeBM"].sample(len(shapes))
    draw = partial(draw_image_comparison, rows_by_label=rows_by_label, image_shape=IMAGE_SHAPE)
    save_figure("shapes.png", draw, (9, 4))


def compare_completions(class_names):
    """Report the mean and the range of the completion error over `SEEDS`. Writes shapes.png."""
    for class_name in class_names:
        class_indices = CLASSES[class_name]
        training_shapes = load_silhouettes(class_indices, "train")[:TRAINING_SHAPE_COUNT]
        test_shapes = load_silhouettes(class_indices, "test")[TEST_SHAPE_INDICES]
        models_by_seed = [create_models(seed) for seed in SEEDS]
        errors_by_model = defaultdict(list)
        for models in models_by_seed:
            for name, model in models.items():
                model.fit(training_shapes)
                errors_by_model[name].append(compute_completion_error(model, test_shapes))
        if class_name == FIGURE_CLASS_NAME:
            save_completion_figure(test_shapes[:FIGURE_SHAPE_COUNT], models_by_seed)
        row = {"Class": class_name}
        for name, errors in errors_by_model.items():
            row[name] = f"{np.mean(errors):.1f} ({min(errors):.1f} to {max(errors):.1f})"
        yield row


RESULT_TABLES = [ResultTable("silhouettes", CLASSES, compare_completions)]
