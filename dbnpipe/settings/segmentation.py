"""The settings of segmentation."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from dbnpipe.errors import InputError
from dbnpipe.settings.fields import (
    BatchSize,
    Count,
    EpochCount,
    Fraction,
    NonNegativeFloat,
    OptimizerName,
    ScheduleName,
    declare_setting,
)
from dbnpipe.settings.training import TrainingSettings

IntegerLabel = Annotated[int, Meta(ge=0, lt=2**31)]
Color = Annotated[str, Meta(pattern="^#[0-9a-fA-F]{6}$")]
ColorOrAuto = Annotated[str, Meta(pattern="^(#[0-9a-fA-F]{6}|auto)$")]


@dataclass(repr=False, eq=False)
class SegmenterSettings(TrainingSettings):
    """The parameters of `Segmenter`, and the `[segmenter]` section."""

    architecture: Literal["unet", "fcn8", "cnn1d"] = declare_setting(
        "unet",
        'The network. "unet" and "fcn8" have one dimension for signals, and two for images. '
        '"cnn1d" always has one, and reads each line of an image as a signal.',
        kw_only=False,
    )
    width: Annotated[int, Meta(ge=1, le=512)] = declare_setting(
        16,
        "The number of filters of the first layer, to which those of the others are proportional. "
        "The tutorial has 64. The fast convolutions need a multiple of 16.",
    )
    depth: Annotated[int, Meta(ge=1, le=32)] | Literal["auto"] = declare_setting(
        "auto",
        'The number of poolings of "unet", at most 8, or of convolutions of "cnn1d". "auto" is 4 '
        "and 8.",
    )
    filter_size: Annotated[int, Meta(ge=1, le=255)] = declare_setting(
        25, 'The odd length of the filters of "cnn1d".'
    )
    stride: Literal[1, 2, 4, 8, 16] = declare_setting(
        1,
        'The factor by which the first layer of "cnn1d" downsamples, and the last one upsamples. '
        "It widens the receptive field, and divides the time.",
    )
    variant: Literal["default", "tutorial"] = declare_setting(
        "default",
        'With "tutorial", the details follow its script. Its FCN-8 pads the input by 100, '
        "has a 7 x 7 layer and no batch normalization, and its 1D network normalizes and rectifies "
        "before each convolution.",
    )
    dropout: Fraction = declare_setting(
        0.5, 'The probability of dropping each output of the two deepest layers of "fcn8".'
    )
    dice_weight: NonNegativeFloat = declare_setting(
        1.0,
        "The factor of the soft Dice loss of a minibatch, which is added to the cross-entropy. It "
        "weights all classes equally, so that a class with few pixels is learned too.",
    )
    labels: tuple[IntegerLabel | Color, ...] | None = declare_setting(
        None,
        'The values of the classes in a mask, as integers or as colors such as "#ff0000". None '
        "selects those of the training masks. Any other value is an error.",
    )
    ignore_label: IntegerLabel | ColorOrAuto | None = declare_setting(
        "auto",
        'The value of pixels that count in neither the loss nor the metrics. "auto" is 255 if the '
        "other values are at least two small indices. Negative values and NaN are always ignored.",
    )
    crop_size: Annotated[int, Meta(ge=1, le=2**20)] | Literal["auto"] = declare_setting(
        "auto",
        "The side of the random crops on which the network trains, rounded up to its total stride. "
        '"auto" is 128 for images and 2,048 for signals. It is at most the size of the largest.',
    )
    crops_per_image: Count | Literal["auto"] = declare_setting(
        "auto",
        'The number of crops of each image or signal in an epoch. "auto" covers its area once, or '
        "as often as 20 steps need.",
    )
    flips: Literal["none", "horizontal", "vertical", "both", "auto"] = declare_setting(
        "none",
        'The directions in which a crop is mirrored at random. "auto" selects those on which no '
        "class of the training images depends, as left and right do, and none for signals.",
    )
    rotation: Annotated[float, Meta(ge=0, le=180)] | Literal["auto"] = declare_setting(
        0.0,
        'The maximum random rotation of a crop of an image, in degrees. "auto" is 180, or 15 if a '
        "class of the training images depends on a direction.",
    )
    shear: Annotated[float, Meta(ge=0, le=1)] = declare_setting(
        0.0, "The maximum random shear of a crop of an image, as a slope."
    )
    zoom: Annotated[float, Meta(ge=0, le=2)] = declare_setting(
        0.0, "A crop is magnified or reduced at random, by a factor of at most `1 + zoom`."
    )
    elastic: Annotated[float, Meta(ge=0, le=1000)] = declare_setting(
        0.0,
        "The standard deviation, in pixels, of the random displacements of a grid of 4 x 4 points "
        "on a crop, between which a cubic spline interpolates.",
    )
    intensity: Annotated[float, Meta(ge=0, le=2)] = declare_setting(
        0.0,
        "The standard deviation of a random offset and of a random log gain of each standardized "
        "channel of a crop.",
    )
    n_iter: EpochCount = declare_setting(
        "auto",
        'The number of epochs. "auto" gives about 1,400 steps for "unet", 3,000 for "fcn8" and '
        '2,500 for "cnn1d", in at least 3 epochs.',
    )
    batch_size: BatchSize = declare_setting(
        4,
        'The number of crops in a minibatch. "auto" is 1/250 of those of an epoch, clipped to '
        "[16, 200].",
    )
    optimizer: OptimizerName = declare_setting("adamw")
    schedule: ScheduleName = declare_setting("linear")
    l2_penalty: NonNegativeFloat = declare_setting(
        0.0, 'The factor of the sum of the squared filter weights in the loss, also with "adamw".'
    )

    @property
    def auto_step_count(self) -> int:
        return {"unet": 1400, "fcn8": 3000, "cnn1d": 2500}[self.architecture]

    def check_consistency(self, prefix: str = "") -> None:
        super().check_consistency(prefix)
        if self.data:
            raise InputError("data does not apply to images and signals")
        if self.filter_size % 2 == 0:
            raise InputError(f"{prefix}filter_size must be odd, got {self.filter_size}")
        if self.architecture == "unet" and self.depth != "auto" and self.depth > 8:
            raise InputError(f"{prefix}depth must be at most 8 for a U-Net, got {self.depth}")
        if self.architecture != "cnn1d" and self.stride != 1:
            raise InputError(f"{prefix}stride={self.stride} needs {prefix}architecture='cnn1d'")
        if self.architecture == "fcn8" and self.depth != "auto":
            raise InputError(f"{prefix}depth={self.depth} does not apply to 'fcn8'")
