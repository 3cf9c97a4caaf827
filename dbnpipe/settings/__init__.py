"""The declaration of every setting: its type, default, description and validation.

Estimator constructors, recipe sections and docs/settings.md are all derived from these classes.
Keys, defaults and their order are hashed into cache keys. This package must not import NumPy, so
that commands can validate a recipe quickly.
"""

from dbnpipe.settings.anomalies import AnomalySettings
from dbnpipe.settings.classifier import ClassifierSettings
from dbnpipe.settings.contrastive import ContrastiveSettings
from dbnpipe.settings.data import (
    COLUMN_SETTING_KEYS,
    ColumnKind,
    DataSettings,
    PreprocessSettings,
    SplitSettings,
    WhitenerSettings,
)
from dbnpipe.settings.dbm import (
    BoltzmannMachineSettings,
    DBMSettings,
    ShapeBMSettings,
    get_doubled_side,
)
from dbnpipe.settings.dbn import DBNSettings
from dbnpipe.settings.energies import EnergySettings
from dbnpipe.settings.fields import (
    Count,
    DeviceName,
    IntAtLeastTwo,
    Seed,
    SettingsDict,
    parse_settings,
    settings_to_dict,
    to_tuple,
    validate_settings,
    validate_value,
)
from dbnpipe.settings.finetuning import (
    DeepAutoencoderSettings,
    NetworkSettings,
    count_reused_layers,
)
from dbnpipe.settings.pretraining import AutoencoderSettings, RegularizationSettings
from dbnpipe.settings.ratings import RatingsSettings
from dbnpipe.settings.rbm import BoltzmannSettings, ConvolutionalRBMSettings, RBMSettings
from dbnpipe.settings.segmentation import SegmenterSettings
from dbnpipe.settings.sequences import RNNRBMSettings, SequenceClassifierSettings, TaggerSettings
from dbnpipe.settings.spiking import SpikingSettings
from dbnpipe.settings.training import TrainingSettings

__all__ = [
    "COLUMN_SETTING_KEYS",
    "AnomalySettings",
    "AutoencoderSettings",
    "BoltzmannMachineSettings",
    "BoltzmannSettings",
    "ClassifierSettings",
    "ColumnKind",
    "ContrastiveSettings",
    "ConvolutionalRBMSettings",
    "Count",
    "DBMSettings",
    "DBNSettings",
    "DataSettings",
    "DeepAutoencoderSettings",
    "DeviceName",
    "EnergySettings",
    "IntAtLeastTwo",
    "NetworkSettings",
    "PreprocessSettings",
    "RBMSettings",
    "RNNRBMSettings",
    "RatingsSettings",
    "RegularizationSettings",
    "Seed",
    "SegmenterSettings",
    "SequenceClassifierSettings",
    "SettingsDict",
    "ShapeBMSettings",
    "SpikingSettings",
    "SplitSettings",
    "TaggerSettings",
    "TrainingSettings",
    "WhitenerSettings",
    "count_reused_layers",
    "get_doubled_side",
    "parse_settings",
    "settings_to_dict",
    "to_tuple",
    "validate_settings",
    "validate_value",
]
