import pytest

from hcl_bench.cli.arguments import format_help
from hcl_bench.cli.config import load_settings
from hcl_bench.errors import UserError
from hcl_bench.settings.constraints import validate_value
from hcl_bench.settings.parsing import iterate_settings, validate_recipe_setting
from hcl_bench.settings.schema import Recipe
from hcl_bench.storage.serialization import deserialize, serialize

FIELDS = dict(iterate_settings())


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("epochs", 2.0, "an integer of at least 1"),
        ("epochs", True, "an integer of at least 1"),
        ("lr", "0.1", "a number above 0"),
        ("augment", 1, "true or false"),
        ("patience", 0, "an integer of at least 1, or null"),
        ("workers", "all", "auto, or an integer of at least 1"),
        ("dataset.val_fraction", 1, "a number above 0 and below 1"),
        ("dataset.channels", 2, "1 or 3, or null"),
        ("dataset.channels", True, "1 or 3, or null"),
        ("dataset.mirror", "ftp://mirror", "an http(s) URL, or null"),
        ("output_dir", "", "a path, quoted if it looks like a number"),
        ("seeds", [0, -1], "a non-empty list without repeats (each an integer of at least 0)"),
        ("heads.layers", [1, "1"], "auto, or a non-empty list without repeats (each a name)"),
        ("variant.NAME.targets", "fine", "a list without repeats (each a name)"),
        (
            "class_weights",
            [],
            "balanced, or a non-empty list (each a number of at least 0), or null",
        ),
        (
            "dataset.hierarchy",
            {"low": []},
            "{group: [class, ...]}, or {level: {group: [class, ...]}}, or null",
        ),
    ],
)
def test_error_describes_allowed_values(key, value, expected):
    with pytest.raises(UserError) as error:
        validate_value(key, value, FIELDS[key].type)
    assert str(error.value).partition(", but must be ")[2] == expected


@pytest.mark.parametrize("key", sorted(FIELDS.keys() - {"grid.SETTING"}))
def test_every_setting_rejects_nested_list(key):
    with pytest.raises(UserError, match=r" is \[\[null\]\], but must be \S.*$"):
        validate_value(key, [[None]], FIELDS[key].type)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataset.word2vec.window=0", "dataset.word2vec.window is 0, but must be an integer"),
        ("++dataset.word2vec=1", "dataset.word2vec is 1, but must be a group of settings"),
        ("~max_trials", r"max_trials needs a value: add \+max_trials="),
        ("model._target_=[1]", r"model._target_ is \[1\], but must be an import path"),
        ("+variant.hcl.control=3", "variant.hcl.control is 3, but must be true or false"),
        ("+grid.gamma=[{a:1}]", r"grid.gamma is .* \(each null, a boolean, a number"),
    ],
)
def test_error_names_dotted_key(override, message):
    with pytest.raises(UserError, match=f"^{message}"):
        load_settings(override)


def test_integers_become_floats_so_that_run_ids_match():
    settings = load_settings("lr=1", "lam=1", "class_weights=[1,2]", "grid.weight_decay=[0]")
    assert repr(settings.grid) == "{'weight_decay': (0.0,), 'lr': (1.0,), 'lam': (1.0,)}"
    assert repr((settings.recipe.lr, settings.recipe.class_weights)) == "(1.0, (1.0, 2.0))"
    assert repr(validate_recipe_setting("clip_norm", 1)) == "1.0"


def test_recipe_round_trips_without_default_fields():
    recipe = Recipe(lr=1.0, class_weights=(1.0, 2.0))
    assert serialize(recipe) == {"lr": 1.0, "class_weights": (1.0, 2.0)}
    assert deserialize(Recipe, {"lr": 1.0, "class_weights": [1.0, 2.0]}) == recipe


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("max_trials", "24"),
        ("variants", "[baseline,hcl]"),
        ("threads", "null"),
        ("budget", "standard"),
        ("dataset.test_fraction", "0.2"),
        ("epochs", "from the budget"),
        ("epoch_tolerance", "from the protocol"),
        ("schedule", "from the protocol or the model"),
        ("batch_size", "128, or from the model"),
    ],
)
def test_help_shows_default(key, expected):
    (line,) = (line for line in format_help().splitlines() if line.startswith(f"  {key} "))
    assert line.endswith(f"(default: {expected})")


def test_help_separates_longest_key_from_its_description():
    assert "  train_size_includes_validation take " in format_help()
