"""Footnotes on the limitations of each table row."""

from collections import Counter
from collections.abc import Iterator

from hcl_bench.report.conclusions import format_level
from hcl_bench.report.rows import Cell, Row, SearchRuns, list_axis_values
from hcl_bench.settings.points import SYMBOLS, Point, format_value


def format_notes(row: Row) -> Iterator[str]:
    limitations = [*_describe_tuning(row), *_describe_protocol(row), *_describe_tests(row)]
    for cell in row.cells:
        limitations += [f"{cell.name} {note}" for note in _describe_cell(cell)]
    if limitations:
        yield f"{row.title}: {'; '.join(limitations)}."
    if spreads := [f"{cell.name} {text}" for cell in row.cells if (text := _format_spread(cell))]:
        yield f"{row.title}: tables show the median choice over seeds. {'; '.join(spreads)}."


def _describe_tuning(row: Row) -> Iterator[str]:
    tunings = {cell.tuning for cell in row.cells}
    if not any(cell.final_results for cell in row.cells):
        return
    if tunings == {"none"}:
        yield "nothing was tuned"
        return
    for tuning, text in (("none", "nothing was tuned"), ("without_lr", "lr was not tuned")):
        if names := [cell.name for cell in row.cells if cell.tuning == tuning]:
            yield f"{text} for {', '.join(names)}"


def _describe_tests(row: Row) -> Iterator[str]:
    if (look := max(test_result.look for test_result in row.test_results)) > 1:
        yield f"seeds were added after a verdict, so look {look} is tested at {format_level(look)}"
    has_interval = any(test_result.interval for test_result in row.test_results)
    if has_interval and (groups := row.results[-1].test_groups) is not None:
        yield f"the intervals count {groups.max() + 1:,} test groups, not {len(groups):,} samples"


def _format_spread(cell: Cell) -> str:
    """Return the range of the values that per-seed searches chose, or "" for a single search."""
    ranges = []
    for name, values in cell.chosen_values.items():
        if len(values) > 1 and len(cell.searched_values[name]) > 1:
            is_numeric = all(type(value) in (int, float) for value in values)
            shown = dict.fromkeys((values[0], values[-1]) if is_numeric else values)
            text = (" to " if is_numeric else " or ").join(map(format_value, shown))
            ranges.append(f"{SYMBOLS.get(name, name)}={text}")
    return f"chose {', '.join(ranges)}" if ranges else ""


def _describe_protocol(row: Row) -> Iterator[str]:
    dataset = row.conditions.dataset
    if dataset.split == "paper":
        yield "uses the paper's split, which moves 3,000 of the by-date test posts to training"
    elif dataset.split:
        yield "uses the by-date split, which is harder than the paper's"
    if dataset.word2vec and dataset.word2vec.fit_on == "all":
        yield "Word2Vec was fitted on all text, test text included, as in the paper's protocol"
    elif dataset.word2vec:
        yield "Word2Vec was fitted on the training text alone"
    if dataset.strip:
        yield f"{' and '.join(dataset.strip)} were stripped from the posts"
    if any(not result.has_predictions for cell in row.cells for result in cell.reported):
        yield "its runs stored no predictions, so its intervals cover only seed variance"
    for cell in row.cells:  # variants may differ in their epochs
        min_epochs, max_epochs = (f(r.run.recipe.epochs for r in cell.results) for f in (min, max))
        if row.conditions.search_epochs == min_epochs < max_epochs:
            yield f"the search's trials ran {min_epochs} of the {max_epochs} epochs"
            break


def _describe_cell(cell: Cell) -> Iterator[str]:
    # Under search_scope=per_seed, a reported run is also a trial.
    records = {result.run.id: result.record for result in cell.results}.values()
    if count := sum(record.status == "diverged" for record in records):
        yield f"diverged in {count} of {len(records)} runs"
    if count := sum(record.has_reached_max_epochs for record in records):
        yield f"ran out of epochs before early stopping in {count} of {len(records)} runs"
    if all(search.choice is None for search in cell.searches):
        return
    seed_count = len(cell.all_final_results)
    planned_seeds = {
        s for r in cell.all_final_results or cell.results for s in r.study.planned_seeds
    }
    if seed_count < len(planned_seeds):
        yield f"has {seed_count} of its {len(planned_seeds)} seeds so far"
    if len(cell.final_results) < seed_count:
        yield f"is reported on the {len(cell.final_results)} paired seeds of its {seed_count}"
    if count := len(cell.final_results) - len(cell.reported):
        yield f"has no score for {count} of {len(cell.final_results)} seeds, so its mean omits them"
    points = {result.trial.point for result in cell.results}
    searched_points = {result.trial.point for result in cell.results if not result.is_final}
    if len(points) > 1 and points - searched_points:
        yield "was chosen on its reported seeds' validation accuracy, with no separate search"
    if any(result.variant_record.is_capped for result in cell.final_results):
        yield "reached max_trials before its search converged"
    for values, count in Counter(filter(None, map(_find_boundary_values, cell.searches))).items():
        frequency = f" in {count} of {len(cell.searches)} seeds" * cell.is_per_seed
        yield f"has {str(values).replace(' ', ' and ')} on the edge of its grid{frequency}"


def _find_boundary_values(search: SearchRuns) -> Point:
    """Return the chosen values that are the lowest or the highest that `search` tried."""
    boundary_values, axis_values = Point(), list_axis_values(search.results)
    for name, chosen in (search.choice or {}).items():
        values = [value for value in axis_values[name] if isinstance(value, float)]
        if len(values) > 1 and chosen in (values[0], values[-1]) and chosen != 0:
            boundary_values[name] = chosen
    return boundary_values
