"""The settings of Boltzmann machines whose layers are trained jointly."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from dbnpipe.errors import InputError
from dbnpipe.settings.dbn import DBNSettings
from dbnpipe.settings.fields import (
    BatchSize,
    Count,
    EpochCount,
    Fraction,
    Gain,
    NonEmptySizes,
    NonNegativeFloat,
    OptimizerName,
    Overlap,
    ScheduleName,
    SettingsDict,
    declare_setting,
)
from dbnpipe.settings.rbm import (
    CENTERING_DOC,
    OVERLAP_DOC,
    TILED_EPOCHS_ON_MNIST,
    BoltzmannSettings,
    check_tiled_size,
)

LayerNumbers = tuple[Annotated[int, Meta(ge=0, le=100)], ...]

LAYERS_DOC = (
    "The number of units in each hidden layer. None uses the sizes of the pretrained stack if they "
    "are specified, and otherwise {}."
)


@dataclass(repr=False, eq=False)
class DBMSettings(BoltzmannSettings):
    """The parameters of `DBM`, and the `[dbm]` section."""

    default_layers: ClassVar[tuple[int, ...]] = (256, 256)
    # The defaults of `pretrain`. A stack that is trained by CD has spurious modes far from the
    # data, into which joint training collapses.
    stack_defaults: ClassVar[frozendict[str, object]] = frozendict(
        method="pcd",
        k=3,
        centering=True,
        reconstruct="samples",
        optimizer="adamw",
        schedule="linear",
        n_iter="auto",
        batch_size="auto",
    )

    layers: NonEmptySizes | None = declare_setting(
        None, LAYERS_DOC.format(default_layers), kw_only=False
    )
    init: Literal["stack", "random"] = declare_setting(
        "stack",
        'The initialization: "stack" pretrains one RBM per hidden layer, with doubled inputs, and '
        'combines their weights. "random" starts from random weights.',
    )
    pretrain: SettingsDict | None = declare_setting(
        None,
        'The settings of the stack that `init="stack"` pretrains, with the keys of a recipe\'s '
        "`[pretrain]` section. Here they default to PCD-3 with centering and AdamW.",
        in_recipe=False,
    )
    links: LayerNumbers = declare_setting(
        (),
        "The layers that have lateral connections between their own units. The visible layer is "
        "number 0, and must have binary units to be included.",
    )
    overlap: Overlap = declare_setting(None, OVERLAP_DOC)
    mean_field: Count = declare_setting(
        10, "The number of mean-field sweeps that infer the hidden units for each minibatch."
    )
    data_phase: Literal["mean_field", "adiabatic"] = declare_setting(
        "mean_field",
        'The inference of the hidden units for each minibatch: "mean_field", or "adiabatic" PCD, '
        "which advances one persistent Gibbs chain per training row by `k` sweeps.",
        omit_default=True,
    )
    centering: bool = declare_setting(True, CENTERING_DOC)
    gain: Gain = declare_setting(
        0.1,
        'The scale of the initial weights of `init="random"`; at 1, a Gibbs sweep neither '
        'amplifies nor damps a perturbation. "auto" is 2 for up to 1,000 training steps, and '
        "decreases to 0.1 for longer training.",
    )
    k: Count = declare_setting(5)
    n_iter: EpochCount = declare_setting(
        "auto",
        'The number of epochs of joint training, which excludes pretraining. "auto" derives it '
        "from the size of the data, with more epochs for fewer rows.",
    )
    batch_size: BatchSize = declare_setting("auto")
    optimizer: OptimizerName = declare_setting("adamw")
    schedule: ScheduleName = declare_setting("linear")
    warmup: Fraction = declare_setting(0.03)

    @property
    def epochs_on_mnist(self) -> int:
        return super().epochs_on_mnist if self.overlap is None else TILED_EPOCHS_ON_MNIST

    def check_consistency(self, prefix: str = "") -> None:
        super().check_consistency(prefix)
        if self.layers or self.init == "random":  # otherwise the stack determines the sizes
            self.check_sizes(self.layers or self.default_layers, prefix)

    def _find_cpu_only_feature(self, prefix: str) -> str:
        if self.data_phase == "adiabatic":
            return f"{prefix}data_phase={self.data_phase!r}"
        return super()._find_cpu_only_feature(prefix)

    def check_sizes(self, sizes: Sequence[int], prefix: str = "") -> None:
        """Raise `InputError` if `links` or `overlap` does not fit the hidden layer `sizes`."""
        highest_linked_layer = max(self.links, default=0)
        if highest_linked_layer > len(sizes):
            raise InputError(
                f"{prefix}links names layer {highest_linked_layer}, but the top is {len(sizes)}"
            )
        if self.overlap is not None:
            check_tiled_size(sizes[0], prefix)

    def adapt_pretraining(self, stack: DBNSettings, prefix: str = "") -> DBNSettings:
        """Return a copy of `stack` with the per-layer overrides that pretraining this DBM needs."""
        overrides = {number: dict(values) for number, values in (stack.layer or {}).items()}
        for layer_number in range(1, stack.depth + 1):
            values = stack.get_layer_values(layer_number)
            if values["model"] != "rbm" or values["hidden"] != "bernoulli" or values["labels"]:
                raise InputError(
                    "a DBM starts from dense RBMs with Bernoulli hidden units and no labels, but "
                    f"{prefix}layer {layer_number} has model={values['model']!r}, "
                    f"hidden={values['hidden']!r} and labels={values['labels']}"
                )
            doubled = get_doubled_side(layer_number, stack.depth)
            overrides.setdefault(layer_number, {})["doubled"] = doubled

        first_layer = overrides[1]
        first_layer.setdefault("variance", self.variance)
        if self.visible != "auto":
            first_layer["visible"] = self.visible
        if self.overlap is not None:
            first_layer["overlap"] = self.overlap
        return replace(stack, layer=overrides)


@dataclass(repr=False, eq=False)
class ShapeBMSettings(DBMSettings):
    """The parameters of `ShapeBM`."""

    default_layers = (1000, 100)
    stack_defaults = DBMSettings.stack_defaults | {"weight_decay": 0.5}

    layers: NonEmptySizes | None = declare_setting(
        None, LAYERS_DOC.format(default_layers), kw_only=False
    )
    overlap: Overlap = declare_setting(0.85)
    weight_decay: NonNegativeFloat = declare_setting(0.5)


@dataclass(repr=False, eq=False)
class BoltzmannMachineSettings(DBMSettings):
    """The parameters of `BoltzmannMachine`."""

    default_layers = (256,)

    layers: NonEmptySizes | None = declare_setting(
        None, LAYERS_DOC.format(default_layers), kw_only=False
    )
    init: Literal["stack", "random"] = declare_setting("random")
    links: LayerNumbers = declare_setting((0, 1))


def get_doubled_side(layer_number: int, depth: int) -> str:
    """Return the `doubled` setting of RBM `layer_number`, counted from 1, in a DBM's stack.

    A layer that has two neighbors in the DBM has only one in an RBM, so its input is doubled.
    """
    has_layer_below = layer_number > 1
    has_layer_above = layer_number < depth
    if has_layer_below:
        return "both" if has_layer_above else "visible"
    return "hidden" if has_layer_above else "none"
