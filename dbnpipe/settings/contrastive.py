"""The settings of contrastive learning from two augmented views of each row."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from dbnpipe.settings.fields import (
    BatchSize,
    EpochCount,
    Fraction,
    NonEmptySizes,
    NonNegativeFloat,
    OptimizerName,
    ScheduleName,
    Size,
    declare_setting,
)
from dbnpipe.settings.finetuning import ConvolutionalLayerSettings
from dbnpipe.settings.training import TrainingSettings


@dataclass(repr=False, eq=False)
class ContrastiveSettings(ConvolutionalLayerSettings, TrainingSettings):
    """The parameters of `ContrastiveEncoder`, and the `[contrastive]` section."""

    cpu_only_name = "ContrastiveEncoder"

    epochs_on_mnist = 30

    layers: NonEmptySizes = declare_setting(
        (512, 512),
        "The number of ReLU units in each dense layer of the encoder. The last layer is the "
        "embedding.",
        kw_only=False,
    )
    head: NonEmptySizes = declare_setting(
        (256, 64),
        "The layer sizes of the projection head on top of the embedding. The loss compares the "
        "head's outputs by cosine similarity.",
    )
    temperature: Annotated[float, Meta(ge=0.001, le=1000)] = declare_setting(
        0.5, "The temperature of the InfoNCE loss, by which the cosine similarities are divided."
    )
    negatives: Literal["batch", "bank"] = declare_setting(
        "batch",
        'The source of negative examples: "batch" uses the views of the other rows in the '
        'minibatch, as in SimCLR. "bank" uses a memory bank with a running mean of each row\'s '
        "projection, as in PIRL.",
    )
    n_negatives: Size = declare_setting(
        1024, 'The number of negative examples drawn in each step with `negatives="bank"`.'
    )
    views: Literal["auto", "image", "table"] = declare_setting(
        "auto",
        'The data augmentation: "image" applies `shift`, `crop` and `bend`, and "table" applies '
        '`swap`. "auto" selects "image" if the data source or `preprocess.image` gives an image '
        "shape and all pixels are on one scale.",
    )
    shift: Fraction = declare_setting(
        0.06, "The maximum translation of an image view, as a fraction of each side."
    )
    crop: Fraction = declare_setting(
        0.12, "The maximum zoom of an image view, in or out, as a fraction of each side."
    )
    bend: Fraction = declare_setting(
        0.06,
        "The root mean square elastic displacement in an image view, as a fraction of the image's "
        "side.",
    )
    swap: Fraction = declare_setting(
        0.3,
        "The probability that a cell of a table view is replaced by the value from a random row "
        "of the minibatch.",
    )
    noise: NonNegativeFloat = declare_setting(
        0.0, "The standard deviation of the Gaussian noise that is added to every view."
    )
    n_iter: EpochCount = declare_setting("auto")
    batch_size: BatchSize = declare_setting(200)
    optimizer: OptimizerName = declare_setting("adamw")
    schedule: ScheduleName = declare_setting("cosine")
    warmup: Fraction = declare_setting(0.03)
