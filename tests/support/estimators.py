"""Small instances of the estimators, for tests that apply to all of them."""

import numpy as np

from dbnpipe import (
    DBM,
    DBN,
    RBM,
    RNNRBM,
    Autoencoder,
    ContrastiveEncoder,
    DBNClassifier,
    DBNRegressor,
    DeepAutoencoder,
    EnergyModel,
    RatingsRBM,
    Segmenter,
    SequenceClassifier,
    SequenceTagger,
    SpikingRBM,
    Whitener,
)

# Shared between tests: clone one before fitting it.
SMALL_ESTIMATORS = [
    Whitener(),
    RBM(5, n_iter=2, random_state=0),
    Autoencoder(5, n_iter=2, noise=0.1, random_state=0),
    DBN((5, 3), n_iter=2, random_state=0),
    DBM((5, 3), n_iter=2, pretrain={"n_iter": 1}, random_state=0),
    DeepAutoencoder((5, 2), n_iter=2, random_state=0),
    EnergyModel(layers=(4,), n_iter=2, random_state=0),
    ContrastiveEncoder((6,), head=(3,), n_iter=2, random_state=0),
    SpikingRBM(8, n_iter=2, random_state=0),
    DBNClassifier((16,), n_iter=30, random_state=0),
    DBNRegressor((16,), n_iter=30, random_state=0),
]


def compute_outputs(model, x):
    """Return the main numeric output of any fitted estimator, with one row per row of `x`."""
    if isinstance(model, EnergyModel):
        return model.score_samples(x)[:, None]
    if isinstance(model, DBNRegressor | RatingsRBM):
        return model.predict(x)[:, None]
    if isinstance(model, DBNClassifier | SequenceClassifier):
        return model.predict_proba(x)
    if isinstance(model, SequenceTagger):
        return np.vstack(model.predict_proba(x))
    if isinstance(model, Segmenter):
        return model.predict_proba(np.array(x)).reshape(len(x), -1)
    if isinstance(model, RNNRBM):
        return model.log_likelihood(x, n_temperatures=3)[:, None]
    return model.transform(x)
