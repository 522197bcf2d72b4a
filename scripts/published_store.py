"""The archive of studies and run records behind docs/results/, without weights.

    python scripts/published_store.py OUTPUT_DIR

unpacks the archive into OUTPUT_DIR. A published command then trains only the missing runs.

Each finished study is one file, docs/results/studies/<id>.json.xz, which is never rewritten: Git
cannot store deltas of compressed files. The one-run studies of format 1 share a file.
"""

import json
import lzma
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from hcl_bench.files import atomic_write, write_json
from hcl_bench.report.paper_results import TABLE1, TABLE2_ROW
from hcl_bench.storage.record import Record
from hcl_bench.storage.results import Result, collect_results
from hcl_bench.storage.serialization import deserialize_verified, serialize_with_checksum
from hcl_bench.storage.store import Store
from hcl_bench.storage.study_record import Study
from hcl_bench.storage.study_store import get_study_path, read_studies

ARCHIVE_DIRECTORY = Path(__file__).parents[1] / "docs/results/studies"
LOCAL_OVERRIDE = re.compile(r" '?(output_dir|data_dir|max_minutes|workers|checkpoint_seconds)=\S+")


@dataclass(frozen=True)
class ArchiveFile:
    """The studies in one archive file, and their run records by run id."""

    studies: list[Study]
    records: dict[str, Record]

    @classmethod
    def read(cls, path: Path) -> Self:
        content = json.loads(lzma.decompress(path.read_bytes()))
        studies = [deserialize_verified(Study, document) for document in content["studies"]]
        records = [deserialize_verified(Record, document) for document in content["records"]]
        return cls(studies, {record.run.id: record for record in records})

    def write(self, path: Path) -> None:
        """Write the file, omitting the overrides that change no result from the stored commands."""

        def strip_command(item):
            return replace(item, command=LOCAL_OVERRIDE.sub("", item.command))

        records = [
            replace(r, provenance=strip_command(r.provenance)) for r in self.records.values()
        ]
        content = {
            "studies": [serialize_with_checksum(strip_command(study)) for study in self.studies],
            "records": [serialize_with_checksum(record) for record in records],
        }
        with atomic_write(path) as file:
            file.write(lzma.compress(json.dumps(content).encode()))


@dataclass(frozen=True)
class Archive:
    """A directory of immutable archive files."""

    directory: Path = ARCHIVE_DIRECTORY

    def iterate_studies(self) -> Iterator[tuple[Study, dict[str, Record]]]:
        """Yield each study with the records in its file."""
        for file in map(ArchiveFile.read, sorted(self.directory.glob("*.json.xz"))):
            for study in file.studies:
                yield study, file.records

    def read_results(self) -> list[Result]:
        """Return the results to report. A search_only study is archived but not reported."""
        return [
            result
            for study, records in self.iterate_studies()
            if is_format1(study) or _has_final_runs(study)
            for result in collect_results(study, records.get)
        ]

    def add_studies(self, output_dir: Path) -> None:
        """Add the finished studies of the papers' rows, and delete the ones they supersede."""
        store, new_files = Store(output_dir), {}
        for study in read_studies(output_dir):
            if study.conditions.paper_row in {*TABLE1, TABLE2_ROW}:
                run_ids = [trial.run_id for variant in study.variants for trial in variant.trials]
                records = {record.run.id: record for record in map(store.read, run_ids) if record}
                if _is_finished(study, records):
                    new_files[study.id] = ArchiveFile([study], records)

        archived = [study for study, _ in self.iterate_studies() if not is_format1(study)]
        candidates = [*archived, *(file.studies[0] for file in new_files.values())]
        candidates.sort(key=lambda study: study.started)
        latest_ids = set({_get_subject(study): study.id for study in candidates}.values())
        archived_ids = {study.id for study in archived}
        for study_id in latest_ids - archived_ids:
            new_files[study_id].write(self.directory / f"{study_id}.json.xz")
        for study_id in archived_ids - latest_ids:
            (self.directory / f"{study_id}.json.xz").unlink()

    def unpack(self, output_dir: Path) -> None:
        """Copy all but the format 1 studies into `output_dir`, without overwriting any file."""
        store = Store(output_dir)
        for study, records in self.iterate_studies():
            if is_format1(study):
                continue
            for run_id, record in records.items():
                if not store.read(run_id):
                    store.write(record)
            if not (path := get_study_path(output_dir, study.id)).exists():
                write_json(path, serialize_with_checksum(study))


def is_format1(study: Study) -> bool:
    """Return True for a study that was converted from a single format 1 run."""
    return study.conditions.protocol == "fixed"


def is_subset(study: Study) -> bool:
    return bool(study.sample_counts and study.sample_counts.is_subset("train"))


def _has_final_runs(study: Study) -> bool:
    return all(any(t.stage == "final" for t in variant.trials) for variant in study.variants)


def _is_finished(study: Study, records: dict[str, Record]) -> bool:
    """Return True if every search has chosen a point and every planned run has ended."""
    planned_count = sum(len(variant.trials) for variant in study.variants)
    ended_count = len(list(collect_results(study, records.get)))
    has_choices = all(v.choice is not None or v.choices_by_seed for v in study.variants)
    return ended_count == planned_count and has_choices


def _get_subject(study: Study) -> str:
    """Return the key under which a later study supersedes an earlier one."""
    conditions, variants = study.conditions, sorted(variant.name for variant in study.variants)
    data = (
        conditions.paper_row,
        conditions.dataset.split,
        is_subset(study) and conditions.dataset.train_size,
    )
    setup = conditions.model.arguments, conditions.protocol, conditions.search_scope
    return repr((data, setup, variants, _has_final_runs(study)))


if __name__ == "__main__":
    Archive().unpack(Path(sys.argv[1]))
