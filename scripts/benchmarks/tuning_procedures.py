"""Candidate tuning procedures. They read the validation scores of a table, never test scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from hcl_bench.search.local_search import TrialState, run_local_search
from hcl_bench.search.model_selection import select_best_point
from hcl_bench.settings.points import Point
from hcl_bench.training.history import ValidationScore
from hcl_bench.training.trainer import MAX_LOSS

VARIANTS = ("baseline", "hcl")
CANDIDATES_PER_ROUND = 3  # of the confirmation stage
MAX_CANDIDATES = 6


@dataclass(frozen=True)
class Tuning:
    """The result of one search for each variant."""

    points: dict[str, Point]  # by variant
    run_count: int
    boundary_count: int  # searches whose best point has a neighbor outside of the table


def score_by_accuracy(accuracy, loss):
    return ValidationScore(accuracy, -loss)


def score_by_loss(accuracy, loss):
    return ValidationScore(-loss, 0.0)


@dataclass(frozen=True)
class Procedure:
    """The defaults are those of a study with search_scope=per_seed."""

    is_shared: bool = False  # whether one search serves all seeds
    has_confirmation: bool = False
    has_warm_start: bool = False  # whether hcl starts at the baseline's best point
    make_score: Callable[[float, float], ValidationScore] = score_by_accuracy

    def tune_variants(self, setup, replicates):
        """Search on the first of `replicates`, and confirm on the second if there is one."""
        get_score, *confirmation = (partial(self._get_score, r) for r in replicates)
        max_trials = setup.workload.settings.max_trials
        points, run_count, boundary_count = {}, 0, 0
        for name in VARIANTS:
            unbounded_space = setup.variants[name].space
            space = replace(unbounded_space, is_valid=replicates[0].rows.__contains__)
            warm_start = points.get("baseline", {}) if self.has_warm_start else {}
            search = run_local_search(
                space, Point(space.center | warm_start), max_trials, get_score
            )
            point = search.best_point
            if confirmation:
                point, candidates = confirm_search(
                    space, search.trials, max_trials, get_score, *confirmation
                )
                run_count += len(candidates)
            points[name] = point
            run_count += len(search.trials)
            boundary_count += not all(map(space.is_valid, unbounded_space.get_neighbors(point)))
        return Tuning(points, run_count, boundary_count)

    def _get_score(self, replicate, point):
        row = replicate.rows[point]
        accuracy, loss = replicate.validation_accuracy[row], replicate.validation_loss[row]
        has_diverged = not loss < MAX_LOSS  # true for NaN
        return TrialState.FAILED if has_diverged else self.make_score(float(accuracy), float(loss))


def confirm_search(space, trials, max_trials, get_score, get_second_score):
    """Run the former confirmation stage. Return its winner and its candidates, and extend `trials`.

    The best trials are repeated with a second seed, and the mean of both scores selects the
    winner. If the winner has the lowest or highest value tried on an axis, the search resumes.
    """
    candidates = []

    def add_trials(points):
        new_points = [point for point in points if point not in trials][: max_trials - len(trials)]
        trials.extend(new_points)
        return bool(new_points)

    def is_outside_tried_range(point):
        tried_values = {name: [trial[name] for trial in trials] for name in point}
        return any(not min(v) <= point[name] <= max(v) for name, v in tried_values.items())

    while True:
        top_points = _select_top_points(_collect_scores(trials, get_score), CANDIDATES_PER_ROUND)
        best_point = top_points[0]
        if add_trials(space.get_neighbors(best_point)) or add_trials(
            space.get_diagonal_neighbors(best_point)
        ):
            continue
        candidates = list(dict.fromkeys(candidates + top_points))[:MAX_CANDIDATES]
        winner = select_best_point(_collect_scores(candidates, get_score, get_second_score))
        if not add_trials(filter(is_outside_tried_range, space.get_neighbors(winner))):
            return winner, candidates


def _collect_scores(points, *score_getters):
    outcomes = {point: [get_score(point) for get_score in score_getters] for point in points}
    return {p: [None if s is TrialState.FAILED else s for s in outcomes[p]] for p in points}


def _select_top_points(scores, count):
    top_points = []
    while len(top_points) < count and (point := select_best_point(scores)) is not None:
        top_points.append(point)
        scores = {other: scores[other] for other in scores if other != point}
    return top_points


PROCEDURES = {
    "shared, with confirmation": Procedure(
        is_shared=True, has_confirmation=True, has_warm_start=True
    ),
    "shared": Procedure(is_shared=True),
    "per seed (default)": Procedure(),
    "per seed, warm start": Procedure(has_warm_start=True),
    "per seed, by loss": Procedure(make_score=score_by_loss),
}
