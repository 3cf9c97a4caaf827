"""The initial network of a classifier or a regressor.

`pretrain_model` fits the model that `init` names. `create_initializer` then selects the
`Initializer` that turns that model, or the user's `start`, into hidden layers.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from dbnpipe.backend.rng import CounterRNG
from dbnpipe.errors import InputError
from dbnpipe.estimators import auto_defaults
from dbnpipe.estimators.contrastive import ContrastiveEncoder
from dbnpipe.estimators.dbm import DBM
from dbnpipe.estimators.dbn import DBN, pretrain_stack, select_pretrained_layers
from dbnpipe.estimators.deep_autoencoder import DeepAutoencoder
from dbnpipe.estimators.encoder_base import EncoderBase
from dbnpipe.estimators.feature_extractor import FrozenExtractor
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.estimators.initialization.unrolling import unroll_encoder
from dbnpipe.estimators.spiking import SpikingRBM
from dbnpipe.layers.dense import Dense
from dbnpipe.layers.network import Layer, Network
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.protocols import FeatureExtractor
from dbnpipe.settings import (
    ClassifierSettings,
    count_reused_layers,
    parse_settings,
    settings_to_dict,
)
from dbnpipe.utils.blockwise import Rows

# By the value of `init`, which is also the name of the setting that holds the model's settings.
PRETRAINED_TYPES: dict[str, type[DeepAutoencoder | DBM | ContrastiveEncoder | SpikingRBM]] = {
    "autoencoder": DeepAutoencoder,
    "dbm": DBM,
    "contrastive": ContrastiveEncoder,
    "spiking": SpikingRBM,
}


def pretrain_model(session: FitSession[ClassifierSettings]) -> FeatureExtractor | None:
    """Fit the unsupervised model that `init` names, or return None for "random"."""
    settings = session.settings
    layer_sizes = settings.pretrained_layers
    if settings.init == "random":
        return None
    if settings.init == "stack":
        return pretrain_stack(session, {"layers": layer_sizes or settings.default_layers})
    if settings.init not in PRETRAINED_TYPES:
        raise InputError(
            f"init={settings.init!r} is not a built-in model, so fit cannot pretrain it; "
            "pass a fitted one as start"
        )

    model_type = PRETRAINED_TYPES[settings.init]
    values = getattr(settings, settings.init) or {}
    is_supported = layer_sizes != "auto" or model_type is DeepAutoencoder
    if layer_sizes and is_supported and "layers" not in (settings.pretrain or {}):
        values = {"layers": layer_sizes} | values
    model_settings = parse_settings(model_type.settings_type, values, f"{settings.init}.")
    parameters = settings_to_dict(model_settings)
    if model_type in (DeepAutoencoder, DBM):
        parameters["pretrain"] = settings.pretrain
    if model_type is SpikingRBM:
        parameters["labels"] = False
    return session.fit_submodel(model_type, parameters)


@dataclass
class Initializer:
    """Creates untrained networks: one for each trial of the epoch search, and the final one.

    Attributes
    ----------
    settings : ClassifierSettings
    extractor : FrozenExtractor or None
        Maps preprocessed rows to the network's inputs. If None, the network reads the rows.
    """

    settings: ClassifierSettings
    extractor: FrozenExtractor | None

    def choose_layer_sizes(self, row_count: int, column_count: int) -> tuple[int, ...]:
        """Return the value of ``layers="auto"`` for training rows of the given shape."""
        raise NotImplementedError

    def create_hidden_layers(self, input_count: int, rng: CounterRNG) -> Network:
        """Create all layers but the output layer. There may be none."""
        raise NotImplementedError

    def create_network(self, input_count: int, output_count: int, rng: CounterRNG) -> Network:
        """Create the hidden layers, followed by a linear output layer with zero weights."""
        hidden = self.create_hidden_layers(input_count, rng)
        feature_count = hidden.sizes[-1] if hidden.layers else input_count
        return hidden + Network([Layer.create_zeroed(feature_count, output_count)])


@dataclass
class RandomInitializer(Initializer):
    """Random hidden layers, on the rows or on the features of a frozen model."""

    preprocessor: Preprocessor

    def choose_layer_sizes(self, row_count: int, column_count: int) -> tuple[int, ...]:
        if self.extractor:
            return ()
        stack_sizes = auto_defaults.choose_layer_sizes(row_count, column_count)
        return auto_defaults.choose_supervised_layers(stack_sizes, row_count)

    def create_hidden_layers(self, input_count: int, rng: CounterRNG) -> Network:
        settings = self.settings
        sizes = settings.layers
        assert sizes != "auto"
        if sizes is None:
            sizes = () if self.extractor else settings.default_layers
        input_shape = [input_count]
        if settings.filters:
            input_shape = self.preprocessor.require_image_shape("a convolution")
        return Network.create_hidden_layers(input_shape, settings, sizes, settings.activation, rng)


@dataclass
class StackInitializer(Initializer):
    """The first layers of a DBN, unrolled."""

    stack: DBN

    def choose_layer_sizes(self, row_count: int, column_count: int) -> tuple[int, ...]:
        return auto_defaults.choose_supervised_layers(self.stack.sizes, row_count)

    def create_hidden_layers(self, input_count: int, rng: CounterRNG) -> Network:
        return unroll_encoder(select_pretrained_layers(self.stack, self.settings))


@dataclass
class EncoderInitializer(Initializer):
    """The first layers of an encoder. `layers` counts dense ones; convolutions are always kept."""

    encoder: Network

    @property
    def dense_sizes(self) -> Sequence[int]:
        """The output count of each dense layer of `encoder`."""
        couplings = [layer.coupling for layer in self.encoder.layers]
        return [coupling.shape[1] for coupling in couplings if isinstance(coupling, Dense)]

    def choose_layer_sizes(self, row_count: int, column_count: int) -> tuple[int, ...]:
        return auto_defaults.choose_supervised_layers(self.dense_sizes, row_count)

    def create_hidden_layers(self, input_count: int, rng: CounterRNG) -> Network:
        sizes = self.dense_sizes
        unused_count = len(sizes) - count_reused_layers(sizes, self.settings.layers)
        layers = self.encoder.layers
        return Network(deepcopy(layers[: len(layers) - unused_count]))


@dataclass
class WarmStartInitializer(Initializer):
    """The whole network of an earlier classifier or regressor, including its output layer."""

    network: Network

    def create_network(self, input_count: int, output_count: int, rng: CounterRNG) -> Network:
        return deepcopy(self.network)


def create_initializer(
    model: FeatureExtractor | None,
    settings: ClassifierSettings,
    preprocessor: Preprocessor,
    rows: Rows,
) -> Initializer:
    """Select the initializer for a pretrained model.

    Parameters
    ----------
    model : FeatureExtractor or None
        The fitted unsupervised model, which is not modified. None selects random weights.
    settings : ClassifierSettings
    preprocessor : Preprocessor
    rows : ndarray of shape (row_count, column_count)
        The preprocessed training rows, on which a DBM's features are centered.
    """
    if model is None:
        return RandomInitializer(settings, None, preprocessor)
    if settings.frozen and hasattr(model, "compute_features"):
        return RandomInitializer(settings, FrozenExtractor(deepcopy(model)), preprocessor)
    if isinstance(model, DBN):
        return StackInitializer(settings, None, model)
    if isinstance(model, EncoderBase):
        return EncoderInitializer(settings, None, model.encoder_)
    if isinstance(model, DBM):
        # `init` may have any value if `start` is given.
        replace(settings, init="dbm").check_consistency()
        extractor = FrozenExtractor.from_dbm(deepcopy(model), rows)
        return EncoderInitializer(settings, extractor, extractor.create_network())
    model_name = type(model).__name__
    if hasattr(model, "compute_features"):
        raise InputError(f"start is a {model_name}, which cannot be fine-tuned; set frozen")
    raise InputError(
        "start must be a DBN, a DBM, an encoder or, with frozen=True, any model with a "
        f"compute_features method; got a {model_name}"
    )
