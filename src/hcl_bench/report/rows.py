"""Grouping of results into rows and cells. Different study conditions never share a row."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Literal, NamedTuple

from hcl_bench.files import compute_digest
from hcl_bench.heads.head import OUTPUT
from hcl_bench.report import row_labels
from hcl_bench.report.names import get_dataset_name, get_model_name, get_variant_name
from hcl_bench.report.paper_results import TABLE1, get_paper_accuracy
from hcl_bench.search.model_selection import (
    select_best_point,
    select_replicate_results,
    select_reported_point,
)
from hcl_bench.settings.points import Point, format_value, get_sort_key
from hcl_bench.statistics.verdicts import HypothesisTestResult, compare_to_reference
from hcl_bench.storage.results import Result
from hcl_bench.storage.study_record import Conditions, Study

VARIANT_ORDER = ("baseline", "final_only", "hcl", "simultaneous", "hidden_only", "coarse_to_fine")

# per_seed: a log-scale search of lr in every seed; grid: a search of listed values in every seed;
# shared: one search for all seeds; without_lr: a search of other settings only; none: no search.
Tuning = Literal["per_seed", "grid", "shared", "without_lr", "none"]


class SearchRuns(NamedTuple):
    """The runs of one search, and the point that it chose if it has finished."""

    results: list[Result]
    choice: Point | None

    @property
    def trial_count(self) -> int:
        return len({result.trial.point for result in self.results if not result.is_final})


@dataclass(frozen=True)
class Cell:
    """One variant in one row, with all of its runs."""

    variant: str
    label: str
    results: list[Result]
    shared_choice: Point | None  # None under search_scope=per_seed
    paired_seeds: frozenset[int] | None = None  # if set, the only seeds that are reported

    @property
    def name(self) -> str:
        return get_variant_name(self.label)

    @property
    def is_control(self) -> bool:
        return self.results[-1].variant_record.is_control

    @property
    def trains_output(self) -> bool:
        return all(result.record.monitored_output == OUTPUT for result in self.reported)

    @property
    def class_names(self) -> list[str]:
        """The class names, or an empty list if no run stored its predictions."""
        return next((r.study.class_names for r in self.reported if r.has_predictions), [])

    @property
    def is_per_seed(self) -> bool:
        return self.results[0].study.conditions.search_scope == "per_seed"

    @cached_property
    def searches(self) -> list[SearchRuns]:
        """The search of each reported seed, or the one search that all seeds share."""
        if not self.is_per_seed:
            return [SearchRuns(self.results, self.shared_choice)]
        choices = {result.trial.seed: result.trial.point for result in self.final_results}
        searches = []
        for results in _group_by(self.results, lambda result: result.trial.seed):
            if not choices:  # search_only, or no seed has finished in every variant
                scores = {
                    r.trial.point: [r.record.validation_score] for r in results if r.is_selected
                }
                searches.append(SearchRuns(results, select_best_point(scores)))
            elif (seed := results[0].trial.seed) in choices:
                searches.append(SearchRuns(results, choices[seed]))
        return sorted(searches, key=lambda search: search.results[0].trial.seed)

    @cached_property
    def chosen_values(self) -> dict[str, list[Any]]:
        """The sorted values that the searches chose on each axis, one per search."""
        points = [search.choice for search in self.searches if search.choice is not None]
        return _collect_values(points)

    @property
    def point(self) -> Point:
        """The median chosen value on each axis: the lower one, for an even number of searches."""
        return Point({name: v[(len(v) - 1) // 2] for name, v in self.chosen_values.items()})

    @property
    def trial_count(self) -> int:
        """The mean number of distinct points that one search evaluated."""
        return round(fmean(search.trial_count for search in self.searches))

    @cached_property
    def tuning(self) -> Tuning:
        names = [name for name, values in self.searched_values.items() if len(values) > 1]
        if "lr" not in names:
            return "without_lr" if names else "none"
        if not self.is_per_seed:
            return "shared"
        records = (result.variant_record for result in self.final_results or self.results)
        return "per_seed" if all("lr" in record.log_scale_axes for record in records) else "grid"

    @cached_property
    def all_final_results(self) -> list[Result]:
        """The final run of each seed, including the seeds outside `paired_seeds`."""
        if self.is_per_seed:
            return select_replicate_results(self.results)
        return [r for r in self.results if r.is_final and r.trial.point == self.shared_choice]

    @cached_property
    def final_results(self) -> list[Result]:
        seeds = self.paired_seeds
        return [r for r in self.all_final_results if seeds is None or r.trial.seed in seeds]

    @cached_property
    def reported(self) -> list[Result]:
        return [result for result in self.final_results if result.record.is_done]

    @property
    def status(self) -> str:
        if self.reported:
            return "done"
        has_usable_trial = not self.final_results and any(
            result.record.is_done for result in self.results
        )
        return "searched" if has_usable_trial else "no usable run"

    @cached_property
    def searched_values(self) -> dict[str, list[Any]]:
        """The sorted values of each search axis that have a run."""
        return list_axis_values(self.results)

    @property
    def branch_level(self) -> str | None:
        branch = self.results[0].run.branch
        return branch.target if branch else None

    def get_scores(self, split: str = "test", coarse: bool = False) -> list[float]:
        """Return each seed's score in the study's metric. The training split has only accuracy."""
        if split == "test":
            scores = [result.get_score(coarse) for result in self.reported]
        else:
            scores = [
                result.get_accuracy(split, coarse)
                for result in self.reported
                if result.study.conditions.metric == "accuracy"
            ]
        return [score for score in scores if score is not None]


@dataclass(frozen=True)
class Row:
    """Variants studied under equal conditions. The first cell is the reference."""

    conditions: Conditions
    setting: str  # the CSV key that distinguishes rows of the same data set and model
    qualifiers: dict[str, str]  # the display label's parts, by setting name
    cells: list[Cell]
    margin: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # `conditions` by setting name
    swept_keys: tuple[str, ...] = ()  # the settings that distinguish it from similar rows
    other_settings: dict[str, str] = field(default_factory=dict)  # differences beyond its label
    parent: "Row | None" = None  # the row with all variants and seeds, if this is a part of it

    @property
    def dataset(self) -> str:
        return self.conditions.dataset.name

    @property
    def model(self) -> str:
        return self.conditions.model.name

    @property
    def title(self) -> str:
        names = (
            get_dataset_name(self.dataset),
            get_model_name(self.model),
            *self.qualifiers.values(),
        )
        return ", ".join(names)

    @cached_property
    def test_results(self) -> list[HypothesisTestResult]:
        """The hypothesis test result of each cell against the reference."""
        return self.compare_cells(self.cells)

    def compare_cells(
        self, cells: Sequence[Cell], coarse: bool = False
    ) -> list[HypothesisTestResult]:
        """Test `cells` against the first one. A different coarse label level gets no verdict."""
        reference, level = cells[0], cells[0].branch_level
        comparable_cells = [cell for cell in cells[1:] if not coarse or cell.branch_level == level]
        test_results = iter(
            compare_to_reference(
                reference.final_results,
                [c.all_final_results for c in comparable_cells],  # it selects the common seeds
                self.margin,
                coarse,
            )
        )
        return [
            next(test_results) if any(c is r for r in comparable_cells) else HypothesisTestResult()
            for c in cells
        ]

    def get_paper_score(self, cell: Cell) -> float | None:
        is_comparable = self.conditions.metric == "accuracy"
        return (
            get_paper_accuracy(self.conditions.paper_row, cell.variant) if is_comparable else None
        )

    def get_paper_gain(self, cell: Cell) -> float | None:
        score, reference = self.get_paper_score(cell), self.get_paper_score(self.cells[0])
        return None if score is None or reference is None else score - reference

    @property
    def results(self) -> list[Result]:
        return [result for cell in self.cells for result in cell.results]

    @property
    def study(self) -> Study:
        return max((result.study for result in self.results), key=lambda study: study.started)

    @property
    def device(self) -> str:
        return " and ".join(sorted({result.record.provenance.device for result in self.results}))


def group_rows(
    results: Iterable[Result], reference: str | None = None, margin: float | None = None
) -> list[Row]:
    """Group `results` into rows. `reference` and `margin` default to the row's latest study's."""
    by_study = _group_by(results, lambda result: id(result.study))
    by_conditions = [
        [result for study in studies for result in study]
        for studies in _group_by(
            by_study, lambda study: compute_digest(asdict(study[0].study.conditions))
        )
    ]
    rows: list[Row] = []
    for family in _group_by(by_conditions, lambda row: _get_family(row[0].study.conditions)):
        rows += _build_family_rows(family, reference, margin)
    rows.sort(key=_get_row_sort_key)
    return [part for row in rows for part in _split_by_seeds(row)]


def get_unsplit_rows(rows: Iterable[Row]) -> list[Row]:
    """Return the rows before their division by seeds, in which each run occurs once."""
    return list({id(row.parent or row): row.parent or row for row in rows}.values())


def list_axis_values(results: Iterable[Result]) -> dict[str, list[Any]]:
    """Return the sorted distinct values of each search axis in `results`."""
    values = _collect_values([result.trial.point for result in results])
    return {name: list(dict.fromkeys(values[name])) for name in values}


def _collect_values(points: Sequence[Point]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for point in points for name in point)
    return {n: sorted((p[n] for p in points if n in p), key=get_sort_key) for n in names}


def _build_family_rows(
    family: list[list[Result]], reference: str | None, margin: float | None
) -> Iterator[Row]:
    """Yield a row for each list of results, labeled by what distinguishes it within `family`."""
    all_settings = [
        row_labels.flatten_conditions(results[0].study.conditions, _get_variant_settings(results))
        for results in family
    ]
    for results, settings, distinguishing, beyond_protocol in zip(
        family,
        all_settings,
        row_labels.find_distinguishing(all_settings),
        row_labels.find_beyond_protocol(all_settings),
        strict=True,
    ):
        study = max((result.study for result in results), key=lambda study: study.started)
        cells = _build_cells(results)
        cells.sort(key=lambda cell: cell.variant != (reference or study.reference))
        qualifiers = {tag: tag for tag in _get_family(study.conditions)[2:]}
        if any(get_paper_accuracy(study.conditions.paper_row, cell.variant) for cell in cells):
            qualifiers |= row_labels.find_paper_deviations(study, settings)
        qualifiers |= distinguishing
        setting = ", ".join(qualifiers.values())
        qualifiers |= beyond_protocol
        yield Row(
            study.conditions,
            setting,
            qualifiers,
            cells,
            margin or study.margin,
            settings,
            tuple(distinguishing),
            row_labels.find_unlabeled_differences(settings, all_settings, qualifiers),
        )


def _get_variant_settings(results: Iterable[Result]) -> set[str]:
    """Return the names of the settings that a variant searches or overrides."""
    return {name for r in results for name in (*r.trial.point, *r.variant_record.definition)}


def _split_by_seeds(row: Row) -> Iterator[Row]:
    """Yield a row for each set of seeds that a variant has in common with the reference.

    The means and the differences of each row then come from the same seeds. A variant without a
    common seed has no difference, and joins the row with the most seeds.
    """
    reference, *variants = row.cells
    reference_seeds = frozenset(result.trial.seed for result in reference.final_results)
    variants = [
        replace(cell, paired_seeds=seeds)
        if (seeds := reference_seeds & {result.trial.seed for result in cell.final_results})
        else cell
        for cell in variants
    ]
    seed_sets = dict.fromkeys(cell.paired_seeds for cell in variants if cell.paired_seeds)
    if not seed_sets:
        yield row
    for index, seeds in enumerate(sorted(seed_sets, key=len, reverse=True)):
        cells = [
            cell
            for cell in variants
            if cell.paired_seeds == seeds or not (index or cell.paired_seeds)
        ]
        label = {"seeds": f"seeds={format_value(tuple(sorted(seeds)))}"} if index else {}
        yield replace(
            row,
            setting=", ".join(filter(None, (row.setting, *label.values()))),
            qualifiers=row.qualifiers | label,
            cells=[replace(reference, paired_seeds=seeds), *cells],
            parent=row,
        )


def _build_cells(results: list[Result]) -> list[Cell]:
    cells = []
    for variant_results in _group_by(
        sorted(results, key=_get_run_sort_key), lambda result: result.variant
    ):
        versions = _group_by(variant_results, lambda result: result.variant_record.definition)
        labels = row_labels.find_distinguishing(
            [version[0].variant_record.definition for version in versions]
        )
        for version, qualifiers in zip(versions, labels, strict=True):
            name = version[0].variant
            unique_results = list(
                {(r.run.id, r.trial.stage, r.trial.point): r for r in version}.values()
            )
            label = " ".join([name, *qualifiers.values()])
            cells.append(Cell(name, label, unique_results, select_reported_point(version)))
    return sorted(cells, key=lambda cell: (_get_rank(cell.variant, VARIANT_ORDER), cell.label))


def _get_family(conditions: Conditions) -> tuple[str, ...]:
    tags = {"augmented": conditions.recipe.get("augment"), "fine-tuned": conditions.weights}
    return conditions.dataset.name, conditions.model.name, *filter(tags.get, tags)


def _get_row_sort_key(row: Row) -> tuple[Any, ...]:
    """Return a key for the order of the paper's table, and then of titles and their numbers."""
    parts = re.split(r"(?<==)(\d+\.?\d*(?:e-\d+)?)", row.title)  # text and numbers alternate
    title = [float(part) if index % 2 else part for index, part in enumerate(parts)]
    return _get_rank(row.conditions.paper_row, list(TABLE1)), title


def _get_run_sort_key(result: Result) -> tuple[Any, ...]:
    values = [get_sort_key(value) for value in result.trial.point.values()]
    # A run of several studies is attributed to the last: the one with the fewest seeds, whose
    # verdict no later extension makes partial or stricter.
    seed_count = len(result.study.planned_seeds)
    return result.is_final, values, result.run.seed, result.run.id, -seed_count


def _get_rank(item: Any, order: Sequence[Any]) -> int:
    return order.index(item) if item in order else len(order)


def _group_by[Item](items: Iterable[Item], key: Callable[[Item], Any]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
