"""One tiny instance of each kind of model that trains by epochs, with data for it."""

import numpy as np
import pytest
from sklearn.base import clone

import dbnpipe

ONE_EPOCH = {"n_iter": 1}
MODELS = {
    "rbm": dbnpipe.RBM(5),
    "convolutional": dbnpipe.ConvolutionalRBM(2, filter_size=3),
    "dbn": dbnpipe.DBN((5, 3)),
    "dbm": dbnpipe.DBM((5, 3), pretrain=ONE_EPOCH),
    "autoencoder": dbnpipe.Autoencoder(5, noise=0.1),
    "deep_autoencoder": dbnpipe.DeepAutoencoder((5, 2), init="stack", pretrain=ONE_EPOCH),
    "energy": dbnpipe.EnergyModel(layers=(4,), method="nce"),
    "contrastive": dbnpipe.ContrastiveEncoder((6,), head=(3,)),
    "spiking": dbnpipe.SpikingRBM(8, labels=True),
    "classifier": dbnpipe.DBNClassifier((6,), pretrain=ONE_EPOCH),
    "regressor": dbnpipe.DBNRegressor((6,), init="random"),
    "ensemble": dbnpipe.DBNRegressor((6,), embedding=2, ensemble_size=2, pretrain=ONE_EPOCH),
    "ratings": dbnpipe.RatingsRBM(3),
}
for_each_model = pytest.mark.parametrize("name", MODELS)


def create_case(name, digits):
    """Return an unfitted model that trains for two epochs, its rows and its labels."""
    x, y = digits[0][:40], digits[1][:40]
    if name == "ratings":
        x = np.column_stack(np.divmod(np.arange(40), 5))
    return clone(MODELS[name]).set_params(n_iter=2, random_state=0), x, y
