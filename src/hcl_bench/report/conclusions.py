"""Verdicts as sentences, each with its evidence and the recommended next step."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hcl_bench.console import format_count
from hcl_bench.report.names import (
    METRIC_NAMES,
    SETTINGS_QUALIFIER,
    format_qualifier,
    get_variant_phrase,
)
from hcl_bench.report.rows import Cell, Row
from hcl_bench.settings.points import format_value
from hcl_bench.statistics.paired_difference import (
    MAX_SEEDS,
    SIGNIFICANCE,
    Difference,
    apply_holm_correction,
    get_significance,
)
from hcl_bench.statistics.verdicts import (
    HypothesisTestResult,
    compute_difference,
    find_unstable_runs,
)
from hcl_bench.training.metrics import compute_majority_class_score

CLAIM_TEMPLATES = {
    "better": "{} is better than {}",
    "worse": "{} is worse than {}",
    "equivalent": "{} and {} are equivalent",
    "undecided": "No clear difference between {} and {}",
    "unstable": "No verdict on {} against {}: training was unstable",
    "": "No verdict on {} against {}: at least two seeds are required",
}
PARTIAL_CLAIM_TEMPLATE = "The verdict on {} against {} waits for the remaining seeds"


@dataclass(frozen=True)
class Conclusion:
    """The comparison of one variant with its row's reference."""

    row: Row
    cell: Cell
    test_result: HypothesisTestResult

    @property
    def claim(self) -> str:
        names = (get_variant_phrase(cell.label) for cell in self._pair)
        template = CLAIM_TEMPLATES[self.test_result.verdict]
        claim = (PARTIAL_CLAIM_TEMPLATE if self.test_result.is_partial else template).format(*names)
        if claim.startswith("the "):
            claim = f"The {claim[4:]}"
        return f"{claim}{self.qualifier if self.test_result.interval else ''}."

    @property
    def tunings(self) -> tuple[str, str]:
        return self.row.cells[0].tuning, self.cell.tuning

    @property
    def qualifier(self) -> str:
        return format_qualifier(*self.tunings)

    @property
    def evidence(self) -> str:
        difference, interval = self.test_result.difference, self.test_result.interval
        if not difference:
            return " ".join(self._describe_instabilities())
        text = f"{difference.mean:+z.2f} points of {METRIC_NAMES[self.row.conditions.metric]}"
        if self.test_result.is_partial:
            text += f" after {format_count(difference.pairs, 'seed')}"
        if interval:
            text += f", 95% interval {interval[0]:+.2f} to {interval[1]:+.2f}"
            if self.test_result.verdict == "equivalent":
                text += f", against a margin of ±{self.test_result.margin:.2g}"
            elif self.test_result.verdict == "undecided" and interval[0] * interval[1] > 0:
                text += f", which is not significant {self._explain_significance(difference)}"
        return f"{text}."

    @property
    def advice(self) -> str:
        verdict, seeds = self.test_result.verdict, self.test_result.seeds_needed
        if self.test_result.is_partial:
            return "Repeat the command to train the remaining seeds."
        if self.row.conditions.budget == "smoke":
            return "budget=smoke only shows that everything runs: use budget=quick for a verdict."
        if verdict == "unstable":
            results = [result for cell in self._pair for result in cell.all_final_results]
            if any(not result.record.is_done for result in results):
                return "Lower lr or λ, or search them with protocol=tuned."
            if self.row.conditions.metric == "accuracy":
                return "Train for longer or, for imbalanced classes, use metric=balanced_accuracy."
            return "Train for longer, or with another lr."
        if not verdict:
            return "Add seeds, as in 'seeds=[0,1,2,3,4]'."
        if verdict == "undecided" and seeds:
            return (
                f"If the difference holds, {seeds} seeds would decide. That verdict is tested at "
                f"the stricter level of {format_level(self.test_result.look + 1)}, because looks "
                "are counted automatically from the studies in output_dir."
            )
        if verdict == "undecided":
            return f"Not even {MAX_SEEDS} seeds would decide: only more test data can."
        records = (cell.results[-1].variant_record for cell in self._pair)
        if "shared" in self.tunings and all("lr" in record.log_scale_axes for record in records):
            return "To check if this holds when each seed is tuned, use search_scope=per_seed."
        if self.qualifier:
            return "To check if this holds after tuning, use protocol=tuned and leave lr unset."
        if verdict == "better":
            advice = "Both variants were tuned by the same procedure, in every seed."
            if not any(cell.is_control for cell in self.row.cells):
                advice += " To test simpler causes, add label_smoothing and placebo to variants."
            return advice
        return f"Keep {get_variant_phrase(self.row.cells[0].label)}."

    @property
    def command(self) -> str:
        """The command that adds enough seeds for a verdict, or "" if that does not apply."""
        if not self.test_result.seeds_needed or self.row.conditions.budget == "smoke":
            return ""
        seeds = [result.run.seed for result in self.cell.final_results]
        used_seeds = {*seeds, *(r.run.seed for r in self.row.results if not r.is_final)}
        seeds += [seed for seed in range(2 * MAX_SEEDS) if seed not in used_seeds]
        override = f"seeds={format_value(tuple(sorted(seeds[: self.test_result.seeds_needed])))}"
        arguments = shlex.split(self.cell.final_results[-1].study.command)
        return shlex.join([*(arg for arg in arguments if not arg.startswith("seeds=")), override])

    @property
    def _pair(self) -> tuple[Cell, Cell]:
        return self.cell, self.row.cells[0]

    def _explain_significance(self, difference: Difference) -> str:
        """Return why an undecided `difference` is not significant although its interval omits 0."""
        look = self.test_result.look
        if difference.p_value < get_significance(look):
            return "after Holm's correction for the other variants"
        if difference.p_value < SIGNIFICANCE:
            return f"at {format_level(look)}, the level of look {look} after seeds were added"
        return "by the sign test, which applies when all seeds give the same difference"

    def _describe_instabilities(self) -> Iterator[str]:
        for cell in self._pair:
            causes = Counter(
                "failed" if result.record.status == "failed" else "diverged"
                for result in cell.all_final_results
                if not result.record.is_done
            )
            for result in find_unstable_runs(
                [r for r in cell.all_final_results if r.record.is_done]
            ):
                labels = result.get_classes()[0]
                score = compute_majority_class_score(self.row.conditions.metric, labels)
                causes[f"did no better than predicting the largest class ({score:.1f}%)"] += 1
            for cause, count in causes.items():
                yield f"{cell.name} {cause} in {count} of {len(cell.all_final_results)} seeds."


def format_level(look: int) -> str:
    return f"{100 * get_significance(look):.2g}%"


def build_conclusions(rows: Sequence[Row]) -> list[Conclusion]:
    return [
        Conclusion(row, cell, test_result)
        for row in rows
        for cell, test_result in zip(row.cells, row.test_results, strict=True)
        if test_result.verdict or test_result.difference
    ]


def format_headline(conclusions: Sequence[Conclusion]) -> str:
    if not conclusions:
        return "No verdict: two variants with results on the same seeds are required."
    is_untuned = all(set(conclusion.tunings) == {"none"} for conclusion in conclusions)
    suffix = " Nothing was tuned." * is_untuned
    if len(conclusions) == 1:
        return conclusions[0].claim + suffix
    verdict_counts = Counter(
        "waiting for seeds"
        if c.test_result.is_partial
        else c.test_result.verdict or "without a verdict"
        for c in conclusions
    )
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdict_counts.most_common())
    references = {get_variant_phrase(conclusion.row.cells[0].label) for conclusion in conclusions}
    reference = references.pop() if len(references) == 1 else "their references"
    qualifiers = [c.qualifier for c in conclusions if c.test_result.interval]
    if count := qualifiers.count(SETTINGS_QUALIFIER):
        counts += f"; {'all' if count == len(qualifiers) else count}{SETTINGS_QUALIFIER}"
    return f"Of {len(conclusions)} comparisons with {reference}: {counts}.{suffix}"


def correct_across_table(conclusions: Sequence[Conclusion]) -> dict[int, bool]:
    """Map `id(cell)` of each better or worse verdict to its Holm-corrected significance."""
    tested = [(c, c.test_result.difference) for c in conclusions if c.test_result.interval]
    # Scaling a p-value by its look's fraction of the 5% level keeps that look's stricter threshold.
    significance = apply_holm_correction(
        [d.p_value * SIGNIFICANCE / get_significance(c.test_result.look) for c, d in tested if d]
    )
    return {
        id(conclusion.cell): bool(is_significant)
        for (conclusion, _), is_significant in zip(tested, significance, strict=True)
        if conclusion.test_result.verdict in ("better", "worse")
    }


def describe_control_matches(row: Row, conclusions: Sequence[Conclusion]) -> Iterator[str]:
    """Yield a sentence for each control whose gain is not measurably less than a method's.

    Such a gain can be explained without supervision of hidden layers. `row` is unsplit, so
    that a control is also compared with the methods that have other seeds.
    """
    gains = [
        (c.cell, difference.mean, c.test_result.verdict)
        for c in conclusions
        if c.row.parent is row and c.test_result.verdict
        if (difference := c.test_result.difference) and difference.mean > 0
    ]
    for control, control_gain, control_verdict in (gain for gain in gains if gain[0].is_control):
        matched = []
        for cell, gain, verdict in (gain for gain in gains if not gain[0].is_control):
            difference = compute_difference(cell.final_results, control.final_results)
            is_inconclusive = (
                difference and difference.pairs > 1 and difference.compute_interval()[0] <= 0
            )
            if gain <= control_gain or ("better" in (verdict, control_verdict) and is_inconclusive):
                matched.append(f"{cell.name} ({gain:+.2f})")
        if matched:
            yield (
                f"{row.title}: the control {control.name} gains {control_gain:+.2f}, which is not "
                f"measurably less than {' or '.join(matched)}."
            )
