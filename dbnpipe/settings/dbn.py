"""The settings of greedy layer-wise pretraining. Layer numbers count from 1."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from dbnpipe.errors import InputError
from dbnpipe.settings.fields import (
    Count,
    EpochCount,
    Gain,
    NonEmptySizes,
    OptionalUnitKind,
    SamplingMethod,
    SettingsDict,
    UnitKind,
    VarianceMode,
    VisibleUnitKinds,
    declare_setting,
    get_recipe_keys,
    parse_settings,
)
from dbnpipe.settings.pretraining import AutoencoderSettings, RegularizationSettings
from dbnpipe.settings.rbm import (
    ConvolutionalRBMSettings,
    DenseRBMSettings,
    FilterSettings,
    RBMSettings,
)

type LayerModelSettings = RBMSettings | ConvolutionalRBMSettings | AutoencoderSettings

AUTO_DEPTH = 4
SETTINGS_TYPE_BY_MODEL: dict[str, type[LayerModelSettings]] = {
    "rbm": RBMSettings,
    "convolutional": ConvolutionalRBMSettings,
    "autoencoder": AutoencoderSettings,
}
ACTIVATION_BY_UNIT_KIND = {
    "bernoulli": "sigmoid",
    "spin": "tanh",
    "rectified": "relu",
    "gaussian": "identity",
}


@dataclass(repr=False, eq=False)
class LayerSettings(RegularizationSettings, DenseRBMSettings, FilterSettings):
    """The settings that may differ between layers: those of all three layer models."""

    model: Literal["rbm", "convolutional", "autoencoder"] = declare_setting(
        "rbm",
        'The model of each layer: a dense "rbm", a "convolutional" RBM, or an "autoencoder" with '
        "one hidden layer. Changing a setting that no layer's model uses is an error.",
    )


@dataclass(repr=False, eq=False)
class DBNSettings(LayerSettings):
    """The parameters of `DBN`, and the `[pretrain]` section."""

    layers: NonEmptySizes | Literal["auto"] = declare_setting(
        (256, 256),
        "The number of hidden units, or of filters for a convolutional layer, in each layer from "
        'the bottom up. "auto" creates `n_layers` layers whose sizes follow from the data.',
        kw_only=False,
    )
    n_layers: Annotated[int, Meta(ge=1, le=AUTO_DEPTH)] = declare_setting(
        AUTO_DEPTH,
        'The number of layers that `layers="auto"` creates. A single one is sized as a generative '
        "model: 500 units, or up to 100 for discretized columns.",
        omit_default=True,
    )
    top: OptionalUnitKind = declare_setting(
        None,
        'The type of the hidden units of the top layer, such as "gaussian" for a real-valued '
        "latent vector. None uses `hidden`.",
    )
    layer: dict[Count, SettingsDict] | None = declare_setting(
        None,
        "Overrides for individual layers, keyed by the layer number from 1. For example, "
        '`{2: {"k": 5}}` changes `k` for the second layer only.',
    )
    n_iter: EpochCount = declare_setting(
        10,
        'The number of epochs for which each layer is trained. "auto" derives it from the size of '
        "the data, with more epochs for fewer rows.",
    )
    visible: VisibleUnitKinds = declare_setting(
        "auto",
        "The type of the first layer's visible units, or a dict of types by column name or index. "
        '"auto" selects "categorical" for a categorical column, "bernoulli" for a two-valued '
        'column or if all preprocessed values lie in [0, 1], and "gaussian" otherwise.',
    )
    hidden: UnitKind = declare_setting(
        "bernoulli",
        'The type of the hidden units: "bernoulli" (0 or 1), "spin" (-1 or 1), "gaussian" (real), '
        '"rectified" (noisy ReLU), "drelu" (top layer only), or "categorical" (one-hot groups of '
        "`levels` units). For an "
        "autoencoder layer, the first four select the sigmoid, tanh, identity and ReLU "
        'activations; a convolutional layer requires "bernoulli".',
    )
    labels: bool = declare_setting(
        False,
        "Whether the top RBM's visible layer includes one-hot class units, which lets the DBN "
        "classify rows and sample by class. If True, training requires labels.",
    )
    method: SamplingMethod = declare_setting("cd")
    variance: VarianceMode = declare_setting("fixed")
    centering: bool = declare_setting(False)
    reconstruct: Literal["samples", "means"] = declare_setting("means")
    gain: Gain = declare_setting(
        "auto",
        "The scale of each RBM's random initial weights; at 1, a Gibbs sweep neither amplifies nor "
        'damps a perturbation. "auto" is 2 for preprocessed data outside [0, 1] or for up to 1,000 '
        "training steps, and otherwise decreases to 0.1 for longer training.",
    )

    @property
    def depth(self) -> int:
        """The number of layers."""
        return self.n_layers if self.layers == "auto" else len(self.layers)

    @property
    def visible_kinds(self) -> VisibleUnitKinds:
        return self.get_layer_values(1)["visible"]

    def _find_cpu_only_feature(self, prefix: str) -> str:
        layers = map(self.get_layer_settings, range(1, self.depth + 1))
        return next(filter(None, (layer._find_cpu_only_feature(prefix) for layer in layers)), "")

    def get_layer_values(self, layer_number: int) -> SettingsDict:
        """Return the `LayerSettings` values of one layer, with its overrides and `n_components`."""
        is_top = layer_number == self.depth
        values = {name: getattr(self, name) for name in get_recipe_keys(LayerSettings)}
        if layer_number > 1:
            values["visible"] = self.get_layer_values(layer_number - 1)["hidden"]
        if is_top and self.top:
            values["hidden"] = self.top
        values["labels"] = self.labels and is_top

        overrides = (self.layer or {}).get(layer_number, {})
        validated = parse_settings(LayerSettings, overrides, f"layer.{layer_number}.")
        values |= {name: getattr(validated, name) for name in overrides}
        values["n_components"] = "auto" if self.layers == "auto" else self.layers[layer_number - 1]
        return values

    def get_layer_settings(self, layer_number: int) -> LayerModelSettings:
        """Return the settings of the estimator that trains one layer."""
        values = self.get_layer_values(layer_number)
        model = values["model"]
        hidden = values["hidden"]
        if model == "convolutional" and hidden != "bernoulli":
            raise InputError(
                f"layer {layer_number} is a convolutional RBM, which cannot have {hidden} hidden "
                "units; use 'bernoulli'"
            )
        if model == "autoencoder":
            if hidden not in ACTIVATION_BY_UNIT_KIND:
                raise InputError(
                    f"layer {layer_number} is an autoencoder, which cannot have {hidden} hidden "
                    "units"
                )
            values["activation"] = ACTIVATION_BY_UNIT_KIND[hidden]
        settings_type = SETTINGS_TYPE_BY_MODEL[model]
        return settings_type(**{name: values[name] for name in get_recipe_keys(settings_type)})

    def check_consistency(self, prefix: str = "") -> None:
        # The inherited checks apply to each layer's final values, so `super` is not called.
        self._validate_overrides(prefix)
        layer_values = [self.get_layer_values(index + 1) for index in range(self.depth)]
        self._validate_layers(layer_values, prefix)
        self._reject_unused_settings(layer_values, prefix)

    def _validate_overrides(self, prefix: str) -> None:
        for layer_number, overrides in (self.layer or {}).items():
            key = f"{prefix}layer.{layer_number}"
            if layer_number > self.depth:
                raise InputError(f"{key} is set, but there are {self.depth} layers")
            if layer_number > 1 and "visible" in overrides:
                raise InputError(
                    f"{key}.visible cannot be set: it follows from the hidden units of layer "
                    f"{layer_number - 1}"
                )
            if "labels" in overrides:
                raise InputError(
                    f"{key}.labels cannot be set: {prefix}labels applies to the top layer"
                )
            parse_settings(LayerSettings, overrides, f"{key}.")

    def _validate_layers(self, layer_values: list[SettingsDict], prefix: str) -> None:
        lower_models: set[str] = set()
        for layer_number, values in enumerate(layer_values, start=1):
            self.get_layer_settings(layer_number).check_consistency(prefix)
            model = values["model"]
            if values["labels"] and (model != "rbm" or "autoencoder" in lower_models):
                raise InputError(
                    f"{prefix}labels requires a dense RBM as the top layer, and no autoencoders"
                )
            is_tiled = model == "rbm" and values["overlap"] is not None
            if (model == "convolutional" or is_tiled) and lower_models - {"convolutional"}:
                raise InputError(
                    f"{prefix}layer {layer_number} needs images as its input, so all layers below "
                    "it must be convolutional"
                )
            lower_models.add(model)

    def _reject_unused_settings(self, layer_values: list[SettingsDict], prefix: str) -> None:
        """Raise `InputError` for a non-default setting that no layer's model reads."""
        unused_names = set(get_recipe_keys(LayerSettings)) - {"model", "hidden"}
        for values in layer_values:
            unused_names -= set(get_recipe_keys(SETTINGS_TYPE_BY_MODEL[values["model"]]))
        for name in sorted(unused_names):
            # Above the first layer, `visible` is derived and not set by the user.
            configured_layers = layer_values[:1] if name == "visible" else layer_values
            if any(values[name] != getattr(DBNSettings, name) for values in configured_layers):
                model = layer_values[0]["model"]
                raise InputError(
                    f"{prefix}{name} is set, but does not apply to the model {model!r}"
                )


def get_stack_preprocessing(values: SettingsDict) -> SettingsDict:
    """Return the `preprocess` defaults for the unvalidated `DBNSettings` in `values`."""
    overrides = values.get("layer")
    if isinstance(overrides, dict) and isinstance(
        first := overrides.get(1, overrides.get("1")), dict
    ):
        values = values | first
    is_convolutional = values.get("model") == "convolutional"
    if is_convolutional and values.get("visible", "auto") in ("auto", "gaussian"):
        return {"whiten": "photographs"}  # otherwise the filters learn only uniform colors
    return {}
