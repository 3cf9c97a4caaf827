"""The choice of the saved model that serves each inference command."""

import numpy as np
from numpy.testing import assert_allclose

from dbnpipe import DBN, ContrastiveEncoder, DBNClassifier, DeepAutoencoder
from dbnpipe.estimators.bundle import ModelBundle
from dbnpipe.evaluation.run_result import RunResult
from dbnpipe.families.dispatch import create_bundle
from tests.support.cli import run_inference


def test_bundle_prefers_autoencoder_to_contrastive_encoder(rng):
    x = rng.random((30, 6))
    settings = {"n_iter": 1, "random_state": 0}
    models = {
        "pretrain": DBN((4,), **settings).fit(x),
        "contrastive": ContrastiveEncoder((5,), head=(3,), **settings).fit(x),
        "autoencoder": DeepAutoencoder((2,), init="random", **settings).fit(x),
        "classifier": DBNClassifier((4,), init="random", **settings).fit(x, x[:, 0] > 0.5),
    }
    create_bundle(RunResult(models, splits={})).save("model")
    assert not hasattr(models["classifier"], "companions_")

    np.save("x.npy", x)
    latent_vectors = run_inference("transform", "model", "x.npy")
    assert_allclose(latent_vectors, models["autoencoder"].transform(x))
    assert_allclose(
        ModelBundle.load("model").generator.transform(x), models["pretrain"].transform(x)
    )
