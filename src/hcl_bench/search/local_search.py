"""Grid search and local search, as pure functions of validation scores.

A search is replayed from its start and stops at the first pending trial. It needs no state to
resume or to be shared between processes, and the order in which trials finish has no effect.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

from hcl_bench.search.model_selection import select_best_point
from hcl_bench.search.space import Space
from hcl_bench.settings.points import Point
from hcl_bench.training.history import ValidationScore


class TrialState(Enum):
    PENDING = "pending"
    FAILED = "diverged or failed"


GetScore = Callable[[Point], ValidationScore | TrialState]


@dataclass
class Search:
    """The trials that a search has requested so far, and the best of those that have finished."""

    rounds: list[list[Point]] = field(default_factory=list)  # the trials requested together
    best_point: Point | None = None
    is_finished: bool = False
    is_capped: bool = False  # whether max_trials ended it

    @property
    def trials(self) -> list[Point]:
        return [point for points in self.rounds for point in points]


def run_grid_search(space: Space, get_score: GetScore) -> Search:
    search = Search([space.grid])
    search.is_finished = _update_best_point(search, get_score)
    return search


def run_local_search(space: Space, start: Point, max_trials: int, get_score: GetScore) -> Search:
    """Hill-climb from `start` until all neighbors of the best point have been tried."""
    search = Search()

    def request_trials(points: list[Point]) -> bool:
        new_points = [point for point in points if point not in search.trials]
        remaining_count = max_trials - len(search.trials)
        search.is_capped |= len(new_points) > remaining_count
        search.rounds.append(new_points[:remaining_count])
        return bool(new_points[:remaining_count])

    request_trials([start, *space.get_neighbors(start)])
    while not search.is_finished and _update_best_point(search, get_score):
        if (best_point := search.best_point) is None:  # every trial diverged
            search.is_finished = not request_trials(space.propose_lower_lr(start, search.trials))
        else:
            search.is_finished = not (
                request_trials(space.get_neighbors(best_point))
                or request_trials(space.get_diagonal_neighbors(best_point))
            )
    return search


def _update_best_point(search: Search, get_score: GetScore) -> bool:
    """Set `search.best_point` from the finished trials. Return True if no trial is pending."""
    outcomes = {point: get_score(point) for point in search.trials}
    search.best_point = select_best_point(
        {point: [score] for point, score in outcomes.items() if isinstance(score, ValidationScore)}
    )
    return TrialState.PENDING not in outcomes.values()
