"""The results archive, and the consistency of docs/results/ and the docs with it."""

import re
import shlex
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
from support import PINNED, ROOT, run_interrupted_study, run_tiny_study, save_image_set

from hcl_bench.cli.config import load_settings
from hcl_bench.storage.store import Store

RESULTS_DIRECTORY = ROOT / "docs/results"
PAPER_ROW = (*PINNED, "dataset=cifar10", "train_size=null", "test_size=null", "epochs=1")
OUTPUTS = Path("outputs")


@pytest.fixture(scope="module")
def publish():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(ROOT / "scripts")
        return import_module("publish")


@pytest.fixture(scope="module")
def published_results(publish):
    return publish.Archive().read_results()


@pytest.fixture
def archive(publish):
    save_image_set("cifar10", per_class=10)
    return publish.Archive(Path("archive"))


def count_seeds_by_table(publish, archive):
    return {
        name: {cell.variant: len(cell.reported) for row in rows for cell in row.cells}
        for name, rows in publish.group_rows_by_table(archive.read_results()).items()
    }


def read_files(directory):
    return {path: (path.stat().st_ino, path.read_bytes()) for path in directory.iterdir()}


def test_docs_tables_match_published_csv_files(publish, published_results):
    tables = publish.group_rows_by_table(published_results)
    for page in publish.PAGES:
        assert publish.MARKED_TABLE.search(page.read_text("utf-8"))
        assert publish.render_page(page, tables) == page.read_text("utf-8")


def test_published_csv_files_match_archive(publish, published_results, tmp_path):
    tables = publish.group_rows_by_table(published_results)
    publish.write_csv_files(published_results, tables, tmp_path)
    expected_names = {path.name for path in RESULTS_DIRECTORY.glob("*.csv")}
    assert {path.name for path in tmp_path.glob("*.csv")} == expected_names
    for name in expected_names:
        pd.testing.assert_frame_equal(
            pd.read_csv(tmp_path / name), pd.read_csv(RESULTS_DIRECTORY / name), rtol=1e-4
        )


def test_published_commands_give_recipes_of_reported_runs(publish, published_results):
    script = (RESULTS_DIRECTORY / "commands.sh").read_text("utf-8")
    commands = dict(re.findall(r"studies/(\w+)\.json\.xz\npython -m hcl_bench.train (.+)", script))
    results = [r for r in published_results if r.is_final and not publish.is_format1(r.study)]
    assert commands.keys() == {result.study.id for result in results}
    all_settings = {key: load_settings(*shlex.split(line)) for key, line in commands.items()}
    for result in (r for r in results if r.study.conditions.search_scope == "shared"):
        settings, run = all_settings[result.study.id], result.run
        values = (
            vars(settings.recipe) | {"lam": settings.lam} | settings.variant[result.variant].values
        )
        expected = vars(run.recipe) | result.trial.point
        if not run.recipe.closing_epochs:  # only a method with a closing phase uses the setting
            del expected["closing_epochs"]
        assert {name: values[name] for name in expected} == expected
        if settings.protocol == "paper" and result.variant == "hcl":
            assert "lam_profile" in result.trial.point or settings.grid["lam_profile"] == (
                "constant",
            )
        assert set(settings.seeds) == result.study.planned_seeds
        assert settings.model.arguments == run.model.arguments


def test_command_of_sweep_job_selects_only_its_study(publish):
    command = "python -m hcl_bench.train -m budget=smoke model=lenet5,mlp epochs=1,3 lr=0.03"
    study = run_tiny_study(*PINNED, "model=mlp", "epochs=1")[0].study
    overrides = import_module("published_commands").list_overrides(replace(study, command=command))
    assert sorted(overrides) == [
        *("+variant.hcl.lam=0.3", "budget=smoke", "device=cpu", "epochs=1", "lr=0.03"),
        *("model=mlp", "precision=float32", "seeds=[0]"),
    ]


def test_readme_table_has_at_most_seven_columns(publish, published_results):
    tables = publish.group_rows_by_table(published_results)
    assert len(publish.build_docs_table("table1_brief", tables)[0]) <= 7


def test_per_seed_study_is_archived(publish, archive):
    options = [option for option in PAPER_ROW if not option.startswith("lr=")]
    run_tiny_study(*options, "variants=[baseline]", "grid.lr=[0.01,0.1]")
    archive.add_studies(OUTPUTS)
    assert count_seeds_by_table(publish, archive) == {
        "table1": {"baseline": 1},
        "per_seed": {"baseline": 1},
    }


def test_unpacked_study_trains_only_additional_seeds(publish, archive):
    run_tiny_study(*PAPER_ROW, "output_dir=first")
    archive.add_studies(Path("first"))
    archive.unpack(OUTPUTS)
    results = run_tiny_study(*PAPER_ROW, "seeds=[0,1]")
    # The archive has no weights, so only the newly trained runs have them.
    has_weights = [
        (r.run.seed, (Store(OUTPUTS).get_run_directory(r.run.id) / "weights.pt").exists())
        for r in results
    ]
    assert sorted(has_weights) == [(0, False), (0, False), (1, True), (1, True)]
    archive.add_studies(OUTPUTS)
    assert len(read_files(archive.directory)) == 1
    assert count_seeds_by_table(publish, archive) == {"table1": {"baseline": 2, "hcl": 2}}


def test_only_finished_study_supersedes_archived_study(archive, monkeypatch):
    run_tiny_study(*PAPER_ROW, "output_dir=first")
    archive.add_studies(Path("first"))
    original_files = read_files(archive.directory)
    run_interrupted_study(monkeypatch, 3, *PAPER_ROW, "seeds=[1,2]")
    archive.add_studies(OUTPUTS)
    assert read_files(archive.directory) == original_files
    assert {result.run.seed for result in archive.read_results()} == {0}
    study = run_tiny_study(*PAPER_ROW, "seeds=[1,2]")[0].study
    archive.add_studies(OUTPUTS)
    assert [path.name for path in archive.directory.iterdir()] == [f"{study.id}.json.xz"]
    ((_, records),) = archive.iterate_studies()
    assert {record.run.seed for record in records.values()} == {1, 2}


def test_search_only_study_is_archived_but_supersedes_no_reported_study(archive):
    run_tiny_study(*PAPER_ROW, "variants=[baseline]")
    options = [option for option in PAPER_ROW if not option.startswith("lr=")]
    run_tiny_study(*options, "variants=[baseline]", "grid.lr=[0.01,0.1]", "search_only=true")
    archive.add_studies(OUTPUTS)
    assert len(read_files(archive.directory)) == 2
    assert [result.is_final for result in archive.read_results()] == [True]


def test_second_study_of_row_adds_file_without_rewriting_first(publish, archive):
    run_tiny_study(*PAPER_ROW, "seeds=[0,1]")
    archive.add_studies(OUTPUTS)
    original_files = read_files(archive.directory)
    run_tiny_study(*PAPER_ROW, "seeds=[0,1]")
    run_tiny_study(*PAPER_ROW, "variants=[baseline,hcl,placebo]")
    archive.add_studies(OUTPUTS)
    assert original_files.items() < read_files(archive.directory).items()
    assert count_seeds_by_table(publish, archive) == {
        "table1": {"baseline": 2, "hcl": 2},
        "rivals": {"baseline": 1, "hcl": 1, "placebo": 1},
    }


def test_study_with_other_search_scope_or_train_size_supersedes_none(archive):
    options = [option for option in PAPER_ROW if not option.startswith("lr=")]
    for override in ("search_scope=shared", "search_scope=per_seed", "train_size=40"):
        run_tiny_study(*options, "variants=[baseline]", "grid.lr=[0.01,0.1]", override)
    archive.add_studies(OUTPUTS)
    assert len(read_files(archive.directory)) == 3


def test_archived_command_omits_local_overrides(archive):
    command = "train 'output_dir=/a/b' epochs=1 data_dir=/c max_minutes=5 workers=16"
    study = replace(run_tiny_study(*PAPER_ROW)[0].study, command=command)
    import_module("published_store").ArchiveFile([study], {}).write(archive.directory / "a.json.xz")
    assert [study.command for study, _ in archive.iterate_studies()] == ["train epochs=1"]


@pytest.mark.parametrize("name", ["table1", "per_seed", "table2", "image_hierarchy"])
def test_published_means_match_published_runs(name, publish, published_results):
    paths = (RESULTS_DIRECTORY / f"{file}.csv" for file in ("runs", name))
    runs, table = (pd.read_csv(path, dtype={"setting": str}) for path in paths)
    if "target" in table:
        table = table[(table["target"] == "final") & (table["split"] == "test")]
    keys = ["dataset", "model", "setting", "variant"]
    means = table.fillna({"setting": ""}).set_index(keys)["mean"].dropna()
    assert len(means)
    # `setting` distinguishes the rows of one file only, so runs.csv is joined by run id.
    accuracies = runs.groupby("run")["test_acc"].mean()
    run_ids = {
        (row.dataset, row.model, row.setting, cell.label): [r.run.id for r in cell.reported]
        for row in publish.group_rows_by_table(published_results)[name]
        for cell in row.cells
    }
    expected = [accuracies[run_ids[key]].mean(skipna=False) for key in means.index]
    assert means.tolist() == pytest.approx(expected, abs=1e-3)


def test_archived_accuracies_match_runs_csv(published_results):
    runs = pd.read_csv(RESULTS_DIRECTORY / "runs.csv").dropna(subset="test_acc")
    stored = {r.run.id: r.get_accuracy() for r in published_results if r.measurement}
    assert stored == pytest.approx(runs.set_index("run")["test_acc"].to_dict(), abs=1e-3)
