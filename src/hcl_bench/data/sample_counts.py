"""Sample counts of a data set: every sample is either used in one split or excluded."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from hcl_bench.errors import format_list

SUBSET_REASON = "beyond {}_size"  # the exclusion reason for train_size and test_size; it is stored


@dataclass(frozen=True)
class SampleCounts:
    """The counts shown in the plan and the report. The aliases are the stored keys."""

    total_count: Annotated[int, Field(alias="found")]
    used: dict[str, list[int]]  # by split, and then by class
    excluded: Annotated[dict[str, int], Field(alias="left_out")]  # by reason
    notes: Annotated[tuple[str, ...], Field(alias="remarks")] = ()

    def __post_init__(self) -> None:
        assert self.total_count == self.used_count + sum(self.excluded.values()), self

    @property
    def used_count(self) -> int:
        return sum(map(sum, self.used.values()))

    def is_subset(self, split: str) -> bool:
        return SUBSET_REASON.format(split) in self.excluded

    def format_summary(self) -> list[str]:
        reasons = [f"{count:,} {reason}" for reason, count in self.excluded.items()]
        excluded = f"; left out: {'; '.join(reasons)}" if reasons else ""
        summary = f"{self.total_count:,} samples found, {self.used_count:,} used{excluded}"
        return [summary, *self.notes]

    def format_class_counts(self, names: list[str]) -> str:
        counts = ("/".join(map(str, column)) for column in zip(*self.used.values(), strict=True))
        entries = (f"{name} ({count})" for name, count in zip(names, counts, strict=True))
        return f"{len(names)} classes: {format_list(entries, 10)}"
