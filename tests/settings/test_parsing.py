import pytest
from support import make_setup

from hcl_bench.cli.config import load_settings
from hcl_bench.errors import UserError
from hcl_bench.study import validation


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+lrr=1", "unknown setting lrr: did you mean lr"),
        ("+grid.lamb=[1]", "unknown setting grid.lamb: did you mean grid.lam"),
        ("+dataset.word2vec.size=1", "unknown setting dataset.word2vec.size"),
        ("+budget.epochs=1", "unknown setting budget.epochs"),
        ("+model.depth=1", "unknown setting model.depth: lenet5 takes activation, pooling"),
        ("+grid.alpha=[0.5]", "unknown setting grid.alpha"),
        ("+grid.momentum=[0,1]", "grid.momentum is .* below 1"),
        ("+grid.model.activation=[tanh]", "grid.model cannot be searched.* -m"),
        ("+grid.alpha=[0.5,2] variants=[simultaneous]", "alpha is 2: .* less than or equal to 1"),
        ("+variant.hcl.lamb=1", "unknown setting variant.hcl.lamb: did you mean variant.hcl.lam"),
        ("+variant.hcl.momentum=2", "variant hcl: momentum is 2"),
        ("+variant.hcl._target_=torch.nn.ReLU", "must be a Method that defines loss"),
        ("+variant.hcl._target_=hcl_bench.Method", "must be a Method that defines loss"),
        ("+recipe.lr=1", "unknown setting recipe"),
        ("lr=-1", "lr is -1, but must be a number above 0"),
        ("lr=nan", "lr is NaN"),
        ("lr=true", "lr is true"),
        ("grid.lr=[0.1,inf]", "grid.lr is"),
        ("grid.lr=[]", "grid.lr is"),
        ("lam=nan", "lam is NaN"),
        ("lam=[1,-1,1]", "lam is"),
        ("lam=[1,1]", "lam is a list of 2, .* 3 heads: conv1, conv2, conv3"),
        ("heads.layers=[conv9]", "heads.layers of hcl: layer conv9 is not in .* conv1, conv2"),
        ("heads.layers=[output]", "name of its own"),
        ("heads.kind=wide", "must be auto or plain or slow or scaled or pooled"),
        ("branches.alpha=2", "branches.alpha is 2, but must be a number from 0 to 1"),
        ("variants=[hlc]", "variants has hlc, but allows only baseline, hcl"),
        ("seeds=[0,0]", "seeds is .* without repeats"),
        ("search_scope=shared seeds=[1000]", "search_seed"),
        ("epochs=0", "epochs is 0"),
        ("train_size=12", "at least 20"),
        ("dataset.image_size=4000", "from 4 to 2048"),
        ("device=gpu", "must be auto, cpu, cuda or cuda:N"),
        ("model.pooling=min", "model.pooling"),
        ("dataset=custom", "dataset.path needs a value"),
        ("dataset=custom dataset.path=nowhere", "does not exist"),
        ("model=custom model._target_=no.Such", "cannot be imported"),
        ("model=torchvision model.arch=nope", "model.arch is nope, but must be one of alexnet"),
        ("variants=[simultaneous] dataset.hierarchy=null", "needs coarse labels"),
    ],
)
def test_invalid_setting_raises_one_line_error(overrides, message):
    with pytest.raises(UserError, match=message) as error:
        make_setup(*overrides.split())
    assert "\n" not in str(error.value)


def test_precedence_is_override_then_model_budget_then_general_budget():
    settings = load_settings("+experiment=cifar10_resnet", "budget=quick", "grid.lam=[7]")
    assert (settings.grid["lam"], settings.recipe.epochs, settings.recipe.schedule) == (
        (7.0,),
        6,
        "cosine",
    )


def test_paper_budget_selects_paper_protocol():
    hcl = load_settings("+experiment=cifar10_resnet", "budget=paper")
    assert (hcl.protocol, hcl.recipe.epochs, hcl.recipe.patience) == ("paper", 1000, 200)
    assert (hcl.search_scope, hcl.log_scale_axes) == ("shared", ("lr",))
    assert load_settings("budget=paper", "search_scope=per_seed").search_scope == "per_seed"
    tushar = load_settings("+experiment=newsgroups_hierarchical", "budget=paper")
    assert (tushar.recipe.epochs, tushar.recipe.closing_epochs, len(tushar.seeds)) == (100, 20, 20)


@pytest.mark.parametrize(
    ("model", "expected"), [("resnet18", "step"), ("hinton", "step"), ("lenet5", "constant")]
)
def test_paper_protocol_uses_schedule_of_reference(model, expected):
    assert load_settings(f"model={model}", "protocol=paper").recipe.schedule == expected


def test_user_hierarchy_replaces_builtin_hierarchy():
    (level,) = make_setup(
        "dataset.hierarchy={low:[0,1,2,3,4],high:[5,6,7,8,9]}"
    ).workload.dataset.levels
    assert level.groups == ("low", "high")


def test_variant_can_be_defined_by_override():
    override = "+variant.early={layers:[conv1],targets:[shape]}"
    variants = make_setup(override, "variants=[early,coarse_to_fine]").variants
    assert [head.name for head in variants["early"].offered_heads] == ["conv1:shape"]
    assert [h.name for h in variants["coarse_to_fine"].offered_heads] == [
        "conv1:shape",
        "conv2:shape",
        "conv3",
    ]


def test_layer_too_wide_to_evaluate_is_rejected(monkeypatch):
    monkeypatch.setattr(validation, "MAX_LAYER_BYTES", 119 * 4 * 64 * 16 * 16)
    with pytest.raises(UserError, match=r"^layer conv1 .* gdv_samples to 119 .*$"):
        make_setup("model=hinton", "train_size=20", "test_size=120")
