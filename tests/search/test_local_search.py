"""Local search on synthetic objectives of x = log2(lr / 0.1) and y = log2(weight_decay)."""

import math
import random

import pytest

from hcl_bench.search.local_search import TrialState, run_local_search
from hcl_bench.search.space import Space
from hcl_bench.training.history import ValidationScore

AXES = {"lr": (0.05, 0.1, 0.2), "weight_decay": (0.5, 1.0, 2.0)}
SPACE = Space(AXES, log_scale_axes=tuple(AXES), coupled_axes=tuple(AXES))


def make_score_function(objective):
    def get_score(point):
        percent = objective(math.log2(point["lr"] / 0.1), math.log2(point["weight_decay"]))
        return TrialState.FAILED if percent is None else ValidationScore(percent, 0.0)

    return get_score


def run_search(objective, max_trials=40, space=SPACE):
    return run_local_search(space, space.center, max_trials, make_score_function(objective))


def evaluate_quadratic(x, y):
    return 90 - (x - 4) ** 2 - (y + 3) ** 2


def test_search_finds_optimum_outside_initial_grid():
    search = run_search(evaluate_quadratic)
    assert (search.best_point, search.is_capped) == ({"lr": 1.6, "weight_decay": 0.125}, False)
    assert set(SPACE.get_neighbors(search.best_point)) <= set(search.trials)


def test_search_follows_ridge_through_diagonal_neighbors():
    search = run_search(lambda x, y: 90 - 10 * (x + y) ** 2 - 0.1 * (x + 3) ** 2)
    assert search.best_point == {"lr": 0.0125, "weight_decay": 8}


@pytest.mark.parametrize("max_stable_x", [2, 0, -1, -6])
def test_search_stops_next_to_divergence_from_either_side(max_stable_x):
    search = run_search(lambda x, y: None if x > max_stable_x + 0.1 else 90 + x - y**2)
    assert search.best_point == {"lr": pytest.approx(0.1 * 2**max_stable_x), "weight_decay": 1}


def test_search_selects_nothing_if_all_trials_diverge():
    search = run_search(lambda *_: None, max_trials=9)
    assert (search.is_finished, search.best_point, len(search.trials)) == (True, None, 9)


@pytest.mark.parametrize("max_trials", [1, 3, 12])
def test_max_trials_stops_search_on_unbounded_objective(max_trials):
    search = run_search(lambda x, y: 50 + x, max_trials)
    assert (len(search.trials), search.is_capped) == (max_trials, True)
    assert search.best_point["lr"] == max(point["lr"] for point in search.trials)


def test_search_ignores_negligible_loss_decrease():
    def get_score(point):
        return ValidationScore(
            90 - abs(math.log(point["lr"] / 0.1)), -0.3 - point["weight_decay"] / 1e4
        )

    assert run_local_search(SPACE, SPACE.center, 24, get_score).best_point == SPACE.center


def test_explicit_list_is_searched_exhaustively_and_not_extended():
    space = Space(AXES | {"weight_decay": (1.0, 2.0, 4.0, 8.0, 16.0)}, log_scale_axes=("lr",))
    search = run_search(lambda x, y: 50 + y - x**2, space=space)
    assert {point["weight_decay"] for point in search.trials} == {1, 2, 4, 8, 16}
    assert search.best_point == {"lr": 0.1, "weight_decay": 16}


@pytest.mark.parametrize("seed", range(10))
def test_search_is_independent_of_run_completion_order(seed):
    def evaluate_with_noise(*arguments):
        return evaluate_quadratic(*arguments) + random.Random(f"{seed}{arguments}").gauss(0, 3)

    def replay_search():
        return run_local_search(
            SPACE, SPACE.center, 24, lambda p: scores.get(p, TrialState.PENDING)
        )

    scores, rng = {}, random.Random(seed)
    while not (search := replay_search()).is_finished:
        point = rng.choice([point for point in search.trials if point not in scores])
        scores[point] = make_score_function(evaluate_with_noise)(point)
    assert search == run_search(evaluate_with_noise, max_trials=24)
    assert len(scores) == len(search.trials)


def test_key_error_in_a_score_lookup_is_not_treated_as_pending():
    with pytest.raises(KeyError):
        run_local_search(SPACE, SPACE.center, 24, {}.__getitem__)
