from dataclasses import replace

import pytest
import torch

from hcl_bench.cli.config import load_settings
from hcl_bench.settings.schema import Recipe
from hcl_bench.training.schedules import compute_epoch_schedule

RECIPE = Recipe(lr=0.03, epochs=2, batch_size=64, weight_decay=1e-3)


def test_cosine_schedule_warms_up_and_anneals():
    recipe = replace(RECIPE, lr=1.0, epochs=10)
    rates, progress = torch.cat(
        [compute_epoch_schedule(recipe, epoch, 100) for epoch in range(10)]
    ).T
    assert progress.tolist() == pytest.approx([(step + 0.5) / 1000 for step in range(1000)])
    assert rates.argmax() == 50
    assert rates[[0, 50, 500, 999]].tolist() == pytest.approx([0.01, 0.994, 0.5, 0], abs=1e-3)


def test_step_schedule_divides_rate_by_ten_twice():
    recipe = replace(RECIPE, lr=1.0, epochs=4, schedule="step")
    rates = torch.cat([compute_epoch_schedule(recipe, epoch, 5)[:, 0] for epoch in range(4)])
    assert rates.tolist() == pytest.approx([1] * 10 + [0.1] * 5 + [0.01] * 5)


@pytest.mark.parametrize(("steps", "expected_warm_up_steps"), [(1000, 500), (50, 100), (10, 50)])
def test_warm_up_has_minimum_step_count_capped_at_half_of_run(steps, expected_warm_up_steps):
    recipe = replace(RECIPE, lr=1.0, epochs=10, warm_up_steps=100)
    rates, progress = torch.cat(
        [compute_epoch_schedule(recipe, epoch, steps) for epoch in range(10)]
    ).T
    warm_up_factors = rates / ((1 + torch.cos(torch.pi * progress)) / 2)
    assert (warm_up_factors[: 9 * steps] < 0.9999).sum() == expected_warm_up_steps


@pytest.mark.parametrize(("epochs", "steps"), [(1, 4), (3, 5), (3, 40), (30, 350)])
def test_default_schedule_reaches_the_typed_rate_on_runs_of_any_length(epochs, steps):
    recipe = load_settings("lr=0.1", f"epochs={epochs}").recipe
    schedule = torch.cat([compute_epoch_schedule(recipe, epoch, steps) for epoch in range(epochs)])
    assert 0.085 < schedule[:, 0].max() <= 0.1
