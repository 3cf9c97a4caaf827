"""The parameter `warm_start`."""

from copy import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from dbnpipe import DBN, RBM, Autoencoder, DBNClassifier, DeepAutoencoder, RatingsRBM, load
from dbnpipe.errors import InputError
from tests.support.epoch_models import create_case, for_each_model
from tests.support.estimators import compute_outputs


@for_each_model
def test_second_fit_continues_from_copy_of_fitted_state(name, digits):
    model, x, y = create_case(name, digits)
    cold = compute_outputs(clone(model).fit(x, y), x)
    first = copy(model.set_params(warm_start=True).fit(x, y))
    assert_array_equal(compute_outputs(first, x), cold)

    other_rows = (x[::-1], y[::-1]) if name == "ratings" else (x[:25], y[:25])
    outputs = compute_outputs(copy(first).set_params(n_iter=0).fit(*other_rows), x)
    if name == "energy":  # NCE estimates log Z anew
        outputs += cold[0] - outputs[0]
    assert_allclose(outputs, cold, rtol=1e-4, atol=1e-5)

    assert (compute_outputs(model.fit(x, y), x) != cold).any()
    assert_array_equal(compute_outputs(first, x), cold)


@pytest.mark.parametrize("model", [RBM(5), DBN((5, 3)), Autoencoder(5, noise=0.2)], ids=repr)
def test_loaded_model_continues_like_original(model, digits, tmp_path):
    x = digits[0][:40]
    model = clone(model).set_params(n_iter=1, warm_start=True, random_state=0).fit(x)
    model.save(tmp_path)
    assert_array_equal(load(tmp_path).fit(x).transform(x), model.fit(x).transform(x))
    with pytest.raises(InputError, match="cannot change preprocess"):
        load(tmp_path).set_params(preprocess={"whiten": "pca"}).fit(x)


def test_model_of_first_format_continues():
    rbm = load(Path(__file__).parents[1] / "saved/format-1/RBM")
    weights = rbm.components_
    rbm.set_params(warm_start=True, n_iter=1, learning_rate=1e-4)
    rbm.fit(rbm.sample(20, n_sweeps=5, random_state=0))
    assert 0 < abs(rbm.components_ - weights).max() < 1e-2


def test_chains_continue_unless_their_settings_change(digits):
    x = digits[0][:40]
    rbm = RBM(5, n_iter=1, n_chains=7, warm_start=True, random_state=0).fit(x)
    samples = rbm.h_samples_.copy()
    assert samples.any()
    assert_array_equal(rbm.set_params(n_iter=0).fit(x).h_samples_, samples)
    assert len(rbm.set_params(n_iter=1, n_chains=9, method="tempering").fit(x).h_samples_) == 9


def test_each_warm_start_draws_new_random_numbers(digits):
    x = digits[0][:40]
    model = Autoencoder(5, noise=0.5, n_iter=1, learning_rate=1e-4, warm_start=True, random_state=0)
    first, second = np.diff([model.fit(x).components_ for _ in range(3)], axis=0)
    assert abs(first - second).max() > 0.02 * abs(first).max()


def test_autoencoder_keeps_its_choice_of_pca(digits):
    x = digits[0][:40]
    model = DeepAutoencoder((8, 2), n_iter=1, pretrain={"n_iter": 0}, warm_start=True)
    score = model.fit(x).score_samples(x).mean()
    assert model.fit(x).score_samples(x).mean() >= score
    assert model.chosen_["init"] == "pca"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("rbm", {"n_components": 6}, "cannot change n_components from 5 to 6"),
        ("rbm", {"method": "trajectory"}, "needs the checkpoints"),
        ("dbn", {"layer": {2: {"hidden": "spin"}}}, "cannot change layer.2.hidden"),
        ("classifier", {"layers": (7,)}, r"cannot change layers from \(6,\) to \(7,\)"),
    ],
)
def test_incompatible_setting_is_rejected(name, changes, message, digits):
    model, x, y = create_case(name, digits)
    expected = compute_outputs(model.fit(x, y), x)
    with pytest.raises(InputError, match=message):
        model.set_params(warm_start=True, **changes).fit(x, y)
    assert_array_equal(compute_outputs(model, x), expected)


def test_incompatible_data_is_rejected(digits, rng):
    x = digits[0][:40]
    model = DBNClassifier((4,), init="random", n_iter=1, warm_start=True).fit(x, np.arange(40) % 2)
    with pytest.raises(ValueError, match="X has 63 features"):
        model.fit(x[:, 1:], np.arange(40) % 2)
    with pytest.raises(InputError, match="lacks the class 2"):
        model.fit(x, np.arange(40) % 3)

    rbm = RBM(3, n_iter=1, visible="replicated_softmax", warm_start=True).fit(x)
    with pytest.raises(InputError, match="nonnegative integers"):
        rbm.fit(x / 3)

    table = pd.DataFrame({"color": rng.choice(["red", "blue"], 40), "size": rng.random(40)})
    rbm = RBM(3, n_iter=1, warm_start=True).fit(table)
    assert list(rbm.fit(table[["size", "color"]]).sample(1)) == ["color", "size"]
    with pytest.raises(InputError, match=r"cannot add the columns \['age'\]"):
        rbm.fit(table.assign(age=1))
    with pytest.raises(InputError, match="size"):
        rbm.fit(table[["color"]])

    triples = [("ann", "tea", 5), ("ann", "jam", 4), ("bob", "tea", 4)]
    with pytest.raises(InputError, match="cannot add the user 'eve'"):
        RatingsRBM(warm_start=True).fit(triples).fit([*triples, ("eve", "tea", 1)])
