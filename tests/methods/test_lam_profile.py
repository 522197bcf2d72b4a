"""HCL's λ by layer: its values, its search, and the ids that it must not change."""

import pytest
import torch
from support import PINNED, get_run_ids, make_setup

from hcl_bench.code_hashing import hash_code
from hcl_bench.errors import UserError
from hcl_bench.heads.head import Head
from hcl_bench.methods.hcl import HCL
from hcl_bench.methods.hcl_decay import DecayingHCL
from hcl_bench.methods.method import HeadOutput, Output
from hcl_bench.study.planner import Planner
from hcl_bench.study.variants import hash_method

MLP = ("model=mlp", "model.widths=[8,8,8]", "variants=[hcl]")
RISING = [0.6 * factor / (11 + 10**0.5) for factor in (1, 10**0.5, 10)]


@pytest.mark.parametrize("method", [HCL, DecayingHCL])
@pytest.mark.parametrize(
    ("profile", "expected"),
    [("constant", [0.2] * 3), ("rising", RISING), ("falling", RISING[::-1]), ("rising", [0.2])],
)
def test_profile_weights_head_losses_with_mean_lam(method, profile, expected):
    losses = torch.ones(len(expected), requires_grad=True)
    batch = {"logits": torch.zeros(1, 2), "labels": torch.zeros(1)}
    final = Output(cross_entropy=torch.zeros(()), **batch)
    hidden = [HeadOutput(cross_entropy=x, head=Head("a"), layer=None, **batch) for x in losses]
    method(lam=0.2, lam_profile=profile).loss(final, hidden, torch.zeros(())).backward()
    assert losses.grad.tolist() == pytest.approx(expected)


def test_profile_rejects_per_head_lam():
    with pytest.raises(UserError, match="lam_profile is rising, but must be constant when lam is"):
        make_setup(*MLP, "lam=[1,2]", "lam_profile=rising")


def test_paper_protocol_searches_profiles_of_variants_that_use_them():
    overrides = ("protocol=paper", "+experiment=layer_ablation", "model.widths=[8,8,8,8]")
    setup = make_setup(*MLP, *overrides, "variants=[hcl,hcl_decay,auxiliary,placebo]")
    searched = {name for name, variant in setup.variants.items() if "lam_profile" in variant.axes}
    assert searched == {"hcl", "hcl_decay", *(f"hcl without dense{n}" for n in (1, 2, 3))}
    assert setup.variants["hcl"].space.center["lam_profile"] == "constant"


def test_constant_profile_preserves_run_and_study_ids():
    typed = (*MLP, "lam_profile=constant")
    assert get_run_ids(*typed) == get_run_ids(*MLP)
    assert len({Planner(make_setup(*PINNED, *o)).study_id for o in (MLP, typed)}) == 1


def test_subclass_hash_omits_default_profile():
    class Subclass(HCL):
        pass

    assert hash_method(Subclass).exact == hash_code([(Subclass, HCL), {"lam": 1.0}])
