import re
import subprocess
import sys

import numpy as np
import pytest

from dbnpipe.errors import InputError
from dbnpipe.settings import (
    AutoencoderSettings,
    ClassifierSettings,
    ConvolutionalRBMSettings,
    DBMSettings,
    DBNSettings,
    DeepAutoencoderSettings,
    EnergySettings,
    RBMSettings,
    ShapeBMSettings,
    parse_settings,
    settings_to_dict,
)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"n_itr": 1}, "unknown setting 'model.n_itr'; did you mean 'model.n_iter'?"),
        ({"verbose": 1}, "unknown setting 'model.verbose'"),
        ({"k": 0}, "model.k cannot be 0: expected int >= 1"),
        ({"k": True}, "model.k cannot be True: expected int, got bool"),
        ({"k": print}, "the type builtin_function_or_method is not supported"),
        ({"n_iter": "10"}, "model.n_iter cannot be '10': the only valid string is 'auto'"),
        ({"optimizer": "adam"}, "unknown model.optimizer 'adam'; did you mean 'adamw'?"),
        ({"visible": {0: "gauss"}}, "unknown model.visible 'gauss'; did you mean 'gaussian'?"),
    ],
)
def test_invalid_value_error_names_setting_and_value(values, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_settings(DBNSettings, values, "model.")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (RBMSettings(optimizer="cg"), "model.optimizer 'cg' is for fine-tuning"),
        (RBMSettings(method="exact", dropout=0.5), "a machine with dropout"),
        (RBMSettings(method="exact", hidden="rectified"), "a machine with rectified units"),
        (DBMSettings(method="exact", visible={0: "rectified"}), "a machine with rectified units"),
        (RBMSettings(method="pseudo", overlap=2), "model.method 'pseudo' is for an RBM with dense"),
        (ConvolutionalRBMSettings(method="pseudo"), "model.method 'pseudo' is for an RBM"),
        (RBMSettings(sparsity=0.1, hidden="gaussian"), "model.sparsity does not apply to gaussian"),
        (RBMSettings(doubled="both", method="exact"), "got dropout=0 and method='exact'"),
        (RBMSettings(10, overlap=2), "model.overlap creates four tiles, which cannot share 10"),
        (RBMSettings(overlap=2, labels=True), "model.labels cannot be used with model.overlap"),
        (AutoencoderSettings(noise=2), "model.noise is 2, but must be below 1"),
        (DBNSettings(layer={3: {"k": 2}}), "model.layer.3 is set, but there are 2 layers"),
        (DBNSettings(layer={1: {"labels": True}}), "model.layer.1.labels cannot be set"),
        (DBNSettings(model="autoencoder", labels=True), "model.labels requires a dense RBM"),
        (DBNSettings(layer={2: {"overlap": 2}}), "model.layer 2 needs images"),
        (DBNSettings(model="convolutional", top="spin"), "layer 2 is a convolutional RBM, which"),
        (DBNSettings(pool=3), "model.pool is set, but does not apply to the model 'rbm'"),
        (DBMSettings((8,), links=(2,)), "model.links names layer 2, but the top is 1"),
        (DeepAutoencoderSettings(optimizer="cg", max_norm=1), "model.max_norm cannot be used"),
        (ClassifierSettings(optimizer="cg", adversarial=1), "model.adversarial cannot be used"),
        (ClassifierSettings(()), "model.layers=[] cannot be used with pretraining"),
        (EnergySettings(precision="auto"), "model.precision is 'auto', but must be float32"),
    ],
)
def test_conflicting_settings_error_names_them(settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        settings.check_consistency("model.")


def test_parsing_converts_numpy_values_lists_and_string_keys():
    values = {"layers": np.array([8, 4]), "k": np.int64(3), "layer": {"2": {"k": 5}}}
    settings = parse_settings(DBNSettings, values)
    assert settings.layers == (8, 4)
    assert type(settings.k) is int
    assert settings.layer == {2: {"k": 5}}
    section = settings_to_dict(settings)
    assert vars(parse_settings(DBNSettings, section)) == vars(settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (RBMSettings(), True),
        (RBMSettings(variance="fixed"), False),
        (RBMSettings(hidden="gaussian"), False),
        (RBMSettings(hidden="rectified", variance="learned"), True),
        (ConvolutionalRBMSettings(), True),
        (DBMSettings(variance="fixed"), False),
    ],
)
def test_auto_variance_is_learned_only_under_discrete_hidden_units(settings, expected):
    assert settings.learns_variance is expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (RBMSettings(), 30),
        (RBMSettings(overlap=0), 8),
        (DBNSettings(), 10),
        (DBNSettings(overlap=2), 8),
        (DBMSettings(), 30),
        (ShapeBMSettings(), 8),
    ],
)
def test_reference_epoch_count_depends_on_method_and_tiling(settings, expected):
    assert settings.epochs_on_mnist == expected


def test_validating_settings_does_not_import_numpy():
    program = (
        "import sys; from dbnpipe import settings; "
        "settings.parse_settings(settings.DBNSettings, {'k': 2}).check_consistency(); "
        "print('numpy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
