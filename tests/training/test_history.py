import pytest

from hcl_bench.cli.config import load_settings
from hcl_bench.training.history import Epoch, should_select_last_epoch


@pytest.mark.parametrize(
    ("tolerance", "samples", "is_selected"), [(1, 46, True), (1, 5000, False), (0, 46, False)]
)
def test_last_epoch_is_selected_unless_significantly_worse(tolerance, samples, is_selected):
    history = [Epoch({}, {"output": 0.1}, {"output": percent}) for percent in (100, 97.8)]
    assert should_select_last_epoch(history, "output", tolerance, samples) == is_selected


@pytest.mark.parametrize(("last_percent", "is_selected"), [(88.3, True), (60.0, False)])
def test_default_recipe_ignores_a_lucky_first_epoch_but_not_a_collapse(last_percent, is_selected):
    history = [Epoch({}, {"output": 0.1}, {"output": p}) for p in (95.0, 90.0, last_percent)]
    tolerance = load_settings().recipe.epoch_tolerance
    assert should_select_last_epoch(history, "output", tolerance, 60) == is_selected
