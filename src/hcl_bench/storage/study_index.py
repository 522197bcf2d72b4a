"""The studies of a store, including those of format 1, and their selection by name or id."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path

from hcl_bench.errors import UserError, format_list
from hcl_bench.files import compute_digest
from hcl_bench.storage.results import Result, collect_results
from hcl_bench.storage.store import Store
from hcl_bench.storage.study_record import Study, Trial
from hcl_bench.storage.study_store import read_format1_results, read_studies


@dataclass(frozen=True)
class StudyEntry:
    """A stored study, or the format 1 runs with equal conditions, which have no study file."""

    id: str
    study: Study  # for format 1, that of the earliest run
    format1_results: Sequence[Result] = ()

    @cached_property
    def trials(self) -> list[Trial]:
        stored_trials = [trial for variant in self.study.variants for trial in variant.trials]
        return [result.trial for result in self.format1_results] or stored_trials

    @cached_property
    def run_ids(self) -> list[str]:
        return sorted({trial.run_id for trial in self.trials})

    @property
    def label(self) -> str:
        return f"{self.study.name} ({self.id})" if self.study.name else self.id

    def read_results(self, store: Store) -> Iterator[Result]:
        if self.format1_results:
            return iter(self.format1_results)
        return collect_results(self.study, partial(store.read, warn=True))


def read_study_index(output_dir: Path) -> list[StudyEntry]:
    """Return the readable studies in `output_dir`, oldest first."""
    if not any((output_dir / name).is_dir() for name in ("studies", "runs")):
        raise UserError(f"{output_dir} has no studies: pass the output_dir of a training command")
    entries = [StudyEntry(study.id, study) for study in read_studies(output_dir)]
    format1_results = defaultdict(list)
    for result in sorted(read_format1_results(output_dir), key=lambda r: r.study.started):
        format1_results[compute_digest(asdict(result.study.conditions), 8)].append(result)
    for digest, results in format1_results.items():
        entries.append(StudyEntry(f"format1-{digest}", results[0].study, results))
    return sorted(entries, key=lambda entry: entry.study.started)


def select_studies(entries: Sequence[StudyEntry], selectors: Sequence[str]) -> list[StudyEntry]:
    """Return the `entries` whose name or id is among `selectors`, each of which must match."""
    for selector in selectors:
        if not selector or not any(selector in (e.study.name, e.id) for e in entries):
            raise UserError(
                f"--study is {selector!r}, but must be the name or id of a study: "
                f"{format_list((entry.label for entry in entries), 8) or 'there is none'}"
            )
    return [entry for entry in entries if {entry.study.name, entry.id} & set(selectors)]
