"""Model selection. Every choice among points is made here, from validation scores only."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from hcl_bench.settings.points import Point
from hcl_bench.storage.results import Result
from hcl_bench.training.history import ValidationScore

Scores = Mapping[Point, Sequence[ValidationScore | None]]  # None for a diverged or failed run


def select_best_point(scores: Scores) -> Point | None:
    """Return the point with the highest mean score, counting None as 0, unless all are None.

    Ties go to the loss at two decimals and then to the order of `scores`, so that a search does
    not cross a plateau for a negligible decrease in loss.
    """

    def compute_mean(point: Point) -> tuple[float, float]:
        percent, loss = map(fmean, zip(*(s or (0.0, 0.0) for s in scores[point]), strict=True))
        return round(percent, 9), round(loss, 2)

    return max((point for point in scores if any(scores[point])), key=compute_mean, default=None)


def select_replicate_results(results: Sequence[Result]) -> list[Result]:
    """Return each seed's final run under search_scope=per_seed: in a sweep, the best of them."""
    finals: dict[int, dict[Point, Result]] = defaultdict(dict)
    for result in results:
        if result.is_final:
            finals[result.trial.seed][result.trial.point] = result
    selected = []
    for _, runs in sorted(finals.items()):
        point = select_best_point({p: [run.record.validation_score] for p, run in runs.items()})
        selected.append(runs[next(iter(runs)) if point is None else point])
    return selected


def select_reported_point(results: Sequence[Result]) -> Point | None:
    """Return the choice of a variant's study or, in a sweep, the best of the studies' choices.

    Only the choices with the most seeds compete. Search runs decide if every candidate has one.
    Otherwise the final runs' validation scores decide, on the seeds that the candidates share.
    """
    choices = {result.variant_record.choice for result in results} - {None}
    if len(choices) < 2:
        return next(iter(choices), None)
    scores: dict[str, dict[Point, dict[int, ValidationScore | None]]] = {
        stage: defaultdict(dict) for stage in ("search", "final")
    }
    for result in results:
        trial = result.trial
        scores[trial.stage][trial.point][trial.seed] = result.record.validation_score
    finals = {point: runs for point, runs in scores["final"].items() if any(runs.values())}
    max_seed_count = max(map(len, finals.values()), default=0)
    candidates = sorted((p for p, runs in finals.items() if len(runs) == max_seed_count), key=str)
    if not candidates:
        return None
    runs = scores["search"] if all(point in scores["search"] for point in candidates) else finals
    common_seeds = set.intersection(*(set(runs[point]) for point in candidates))
    return select_best_point(
        {p: [runs[p][seed] for seed in sorted(common_seeds or runs[p])] for p in candidates}
    )
