import pytest

from dbnpipe.errors import InputError
from dbnpipe.recipes import SHIPPED_RECIPES, Recipe


@pytest.mark.parametrize("name", SHIPPED_RECIPES)
def test_shipped_recipe_survives_json_round_trip(name):
    recipe = Recipe.load(name)
    assert (
        Recipe.load(recipe, [f"seed={recipe.seed}"]) == recipe == Recipe.load(SHIPPED_RECIPES[name])
    )


def test_overrides_apply_to_sections_and_layers():
    overrides = ["seed=3", "pretrain.layer.2.k = 4", "pretrain.method=pcd", "classifier.dropout=.5"]
    recipe = Recipe.load("default", [*overrides, "autoencoder=null", "classifier.init=stack"])
    assert recipe.seed == 3
    assert list(recipe.sections) == ["pretrain", "classifier"]
    assert recipe.sections["classifier"].dropout == 0.5
    pretrain = recipe.sections["pretrain"]
    assert [pretrain.get_layer_values(n)["k"] for n in (1, 2, 3)] == [1, 4, 1]
    assert pretrain.get_layer_values(4)["method"] == "pcd"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("classifier.learning_rat=1", "did you mean 'classifier.learning_rate'"),
        ("clasifier.n_iter=1", "did you mean 'classifier'"),
        ("pretrain.layer.2.hiden=gaussian", "did you mean 'pretrain.layer.2.hidden'"),
        ("pretrain.hidden=Gaussian", "did you mean 'gaussian'"),
        ("pretrain.random_state=1", "unknown setting"),
        ("pretrain.layer.9.k=1", "pretrain.layer.9 is set, but there are 4 layers"),
        ("pretrain.layer.0.k=1", "pretrain.layer cannot be"),
        ("pretrain.layer.2.visible=gaussian", "follows from"),
        ("pretrain.layers=[]", "pretrain.layers cannot be"),
        ("pretrain.n_iter=1.5", "pretrain.n_iter cannot be 1.5"),
        ("pretrain.n_iter=true", "pretrain.n_iter cannot be True"),
        ("pretrain.learning_rate=inf", "pretrain.learning_rate cannot be inf"),
        ("pretrain.learning_rate=0,1", "pretrain.learning_rate cannot be '0,1'"),
        ("classifier.dropout=1", "classifier.dropout cannot be 1"),
        ("data.separator=;;", "data.separator cannot be"),
        ("preprocess.n_components=1.5", "preprocess.n_components cannot be 1.5"),
        ("pretrain=null", r"needs \[pretrain\]"),
        ("pretrain=3", "pretrain cannot be 3"),
        ("seed=-1", "seed cannot be -1"),
        ("seed.x=1", "not a section"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_invalid_override_error_names_the_key(override, message):
    with pytest.raises(InputError, match=message):
        Recipe.load("default", [override])


def test_network_layers_must_be_prefix_of_pretrained_layers():
    with pytest.raises(InputError, match="must be the first of the pretrained"):
        Recipe.load("whitened", ["classifier.layers=[7]"])


@pytest.mark.parametrize(
    "override", ["pretrain.visible=bernoulli", "autoencoder.loss=cross_entropy"]
)
def test_whitened_recipe_rejects_settings_that_need_probabilities(override):
    with pytest.raises(InputError, match=r"(?i)bernoulli"):
        Recipe.load("whitened", [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "a recipe needs"),
        (b"[pretrain\n", "line 1"),
        (b"seed = " + b"[" * 10**5, "cannot read"),
        (b"#" * 2**21, "larger than"),
        ("[pretrain]".encode("utf-16"), "UTF-8"),
    ],
    ids=["empty", "syntax", "nested", "large", "encoding"],
)
def test_unreadable_recipe_error_names_the_cause(tmp_path, content, message):
    (tmp_path / "custom.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        Recipe.load(tmp_path / "custom.toml")


def test_bom_and_crlf_do_not_change_recipe(tmp_path):
    text = SHIPPED_RECIPES["default"].read_text().replace("\n", "\r\n")
    (tmp_path / "default.toml").write_bytes(text.encode("utf-8-sig"))
    assert Recipe.load(tmp_path / "default.toml") == Recipe.load("default")
