"""The time and the memory of a training step, and the first losses of the tutorial's networks."""

import ctypes
import math
import re
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks.comparison import (
    TENSOR_LIBRARIES,
    create_comparison_row,
)
from benchmarks.harness import Case, Implementation, measure_implementations, time_call
from benchmarks.results import ResultTable
from benchmarks.segmentation.workloads import Workload

# By recipe, the number of timed rounds
ROUND_COUNTS = {"unet": 5, "fcn": 5, "cnn1d": 5, "tutorial-unet": 1}
# By recipe: the batch size of the comparison of losses, and the unit of its training set
TUTORIAL_RECIPES = {
    "tutorial-unet": (1, "slices"),
    "tutorial-fcn": (1, "frames"),
    "tutorial-cnn1d": (64, "people"),
}
PARITY_STEP_COUNT = 5


def import_trainer(library):
    module = "workloads" if library == "dbnpipe" else f"{library}_models"
    return import_module(f"benchmarks.segmentation.{module}").Trainer


def read_megabytes(field):
    """Return a value of this process's status in Linux, such as "VmRSS"."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def prepare_case(library, recipe):
    """The quality is the peak memory of the timed steps, above that of the imports."""
    trainer_type = import_trainer(library)
    workload = Workload(recipe)
    batch = workload.sample_batch()
    del workload.rasters
    ctypes.CDLL(None).malloc_trim(0)  # a step would otherwise reuse resident memory
    weight_count = sum(math.prod(value.shape) for value in workload.network.graph.parameters)
    baseline = read_megabytes("VmRSS") - 4e-6 * weight_count
    trainer = trainer_type(workload)
    if library != "dbnpipe":
        del workload  # its copy of the weights

    def take_step():
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        trainer.take_step(*batch)

    return Case(take_step, lambda: read_megabytes("VmHWM") - baseline)


def compare_steps(recipes):
    """Time one step of each of `recipes`, on a batch that is already cropped."""
    for recipe in recipes:
        implementations = {
            # A distinct environment selects a new process, whose memory is that of this recipe.
            library: Implementation(partial(prepare_case, library, recipe), {"RECIPE": recipe})
            for library in ("dbnpipe", *TENSOR_LIBRARIES)
        }
        measurements = measure_implementations(implementations, ROUND_COUNTS[recipe])
        row = create_comparison_row(recipe, measurements)
        megabytes = [f"{measurement.quality:,.0f}" for measurement in measurements.values()]
        yield {
            "Recipe": f"`{recipe}`, timed once" if ROUND_COUNTS[recipe] == 1 else f"`{recipe}`",
            **{column: row[column] for column in ("dbnpipe", "Speedup", "Baselines")},
            "MB: dbnpipe, JAX, PyTorch": ", ".join(megabytes),
        }


def compare_first_losses(recipe, batch_size):
    """Train both libraries from the same weights on the same crops, without dropout."""
    workload = Workload(recipe, batch_size=batch_size, dropout=0)
    batches = [workload.sample_batch() for _ in range(PARITY_STEP_COUNT)]
    # Both exist before the first step, because dbnpipe's updates the weights that PyTorch's copies.
    trainers = {
        "Loss at steps 1, 3 and 5": import_trainer("dbnpipe")(workload),
        "The same in PyTorch": import_trainer("torch")(workload, is_compiled=False),
    }
    return {
        column: ", ".join([f"{trainer.take_step(*batch):.4f}" for batch in batches][::2])
        for column, trainer in trainers.items()
    }


def estimate_epoch_time(recipe, unit):
    """Time the second step, multiply by the steps of an epoch, and return the table's cell."""
    workload = Workload(recipe)
    trainer = import_trainer("dbnpipe")(workload)
    trainer.take_step(*workload.sample_batch())
    _, step_seconds = time_call(lambda: trainer.take_step(*workload.sample_batch()))
    crop_count = len(workload.sampler.list_epoch_indices(workload.rasters))
    seconds = step_seconds * math.ceil(crop_count / workload.settings.batch_size)
    duration = f"{seconds:.0f} s" if seconds < 60 else f"{seconds / 60:.1f} min"
    return f"{duration} for {len(workload.rasters)} {unit}"


def measure_tutorial_recipes(recipes):
    for recipe in recipes:
        batch_size, unit = TUTORIAL_RECIPES[recipe]
        losses = compare_first_losses(recipe, batch_size)
        yield {"Recipe": f"`{recipe}`", **losses, "Epoch": estimate_epoch_time(recipe, unit)}


RESULT_TABLES = [
    ResultTable("steps", ROUND_COUNTS, compare_steps),
    ResultTable("tutorial", TUTORIAL_RECIPES, measure_tutorial_recipes),
]
