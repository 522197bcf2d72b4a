import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from fork_server import run_python
from PIL import Image
from support import (
    PINNED,
    ROOT,
    TINY,
    get_run_directory,
    make_setup,
    read_report_csv,
    run_tiny_study,
)

from hcl_bench import load_run
from hcl_bench.__main__ import main
from hcl_bench.data.readers.builtin_images import read_digits
from hcl_bench.execution import executor
from hcl_bench.files import write_json
from hcl_bench.inference import files as inference_files
from hcl_bench.report.building import Report
from hcl_bench.storage.cleaning import delete_checkpoints, list_checkpoints
from hcl_bench.storage.serialization import serialize_with_checksum
from hcl_bench.storage.store import Store
from hcl_bench.storage.study_store import get_study_path, read_results, read_studies
from hcl_bench.storage.weight_references import list_references
from hcl_bench.training.train_step import TrainStep

SMALL = ("model=mlp", "model.widths=[64,64]", "probe_samples=0", "epochs=3", "batch_size=20")
PAIR = (*SMALL, "lr=0.05", "lam=0.3", "seeds=[0,1]", "study_name=pair")
SEARCH = (
    *SMALL,
    "budget=quick",
    "seeds=[0,1]",
    "max_trials=3",
    "study_name=search",
)
FINE_TUNING = (*SMALL, *PINNED, "variants=[baseline]")
LIST_WITHOUT_TORCH = """
import sys
from hcl_bench.__main__ import main
sys.exit(main(["list", "outputs"]) or "torch" in sys.modules)
"""


@pytest.fixture(scope="module")
def template_store(tmp_path_factory):
    output_dir = tmp_path_factory.mktemp("template")
    run_tiny_study(*SEARCH, f"output_dir={output_dir}")
    return output_dir, run_tiny_study(*PAIR, f"output_dir={output_dir}")


@pytest.fixture
def pair_results(template_store):
    """Copy the studies `search` and `pair` to outputs/, and return the results of `pair`."""
    shutil.copytree(template_store[0], "outputs")
    return template_store[1]


@pytest.fixture
def run_command(capsys, monkeypatch):
    """Return a function that checks a command's exit code, and returns its output or its error."""
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run_in_process(*arguments, exit_code=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == exit_code
        output, error = capsys.readouterr()
        assert exit_code != 2 or (error.startswith("Error: ") and error.count("\n") == 1)
        return error if exit_code == 2 else output

    return run_in_process


def parse_list(output):
    return pd.read_csv(io.StringIO(output), sep=r"\s{2,}", engine="python", dtype=str)


def get_study_id(name):
    return next(study.id for study in read_studies(Path("outputs")) if study.name == name)


def get_report_verdict(study_id):
    (entry,) = Report(list(read_results(Path("outputs"), study_id))).tables["table"]
    return f"HCL: {entry['Verdict']}"


def read_files(pattern):
    return {path: path.read_bytes() for path in Path("outputs").glob(pattern)}


def test_list_shows_verdicts_of_report_and_best_run(pair_results, run_command):
    studies = parse_list(run_command("list", "outputs")).set_index("Name")
    assert list(studies.index) == ["search", "pair"]
    assert list(studies.Verdict) == list(map(get_report_verdict, studies.Id))
    assert [v.endswith("at these settings") for v in studies.Verdict] == [False, True]
    pair = studies.loc["pair"]
    assert list(pair[["Data", "Model", "Runs", "Seeds"]]) == ["digits", "mlp", "4/4", "2/2"]
    assert pair["Best run"] == max(pair_results, key=lambda r: r.record.validation_score).run.id
    size = sum(f.stat().st_size for r in pair_results for f in get_run_directory(r).iterdir())
    assert pair.Disk == f"{size / 1e6:.1f} MB"


def test_list_reuses_outcomes_only_while_records_are_unchanged(
    pair_results, run_command, monkeypatch
):
    first_output = run_command("list", "outputs")
    with monkeypatch.context() as patch:
        patch.setattr(Store, "read", lambda *_, **__: pytest.fail("a record was read"))
        assert run_command("list", "outputs") == first_output
    (get_run_directory(pair_results[-1]) / "record.json").write_text("{}")
    pair = parse_list(run_command("list", "outputs")).iloc[1]
    assert (pair.Seeds, pair.Verdict) == ("1/2", "HCL: waits for seeds")
    assert pair.Verdict == get_report_verdict(pair.Id)


def test_list_does_not_import_torch(pair_results):
    process = subprocess.run([sys.executable, "-c", LIST_WITHOUT_TORCH], capture_output=True)
    assert process.returncode == 0, process.stderr
    assert b"HCL: " in process.stdout


def test_format1_runs_are_listed_and_cleaned_as_studies(run_command):
    shutil.copytree(ROOT / "tests/stored/format1", "outputs")
    studies, records = parse_list(run_command("list", "outputs")), read_files("runs/*/record.json")
    assert len(studies) == len(Report(list(read_results(Path("outputs")))).rows)
    assert sum(int(runs.split("/")[0]) for runs in studies.Runs) == len(records)
    run_command("clean", "outputs", "--yes", *(f"--study={study_id}" for study_id in studies.Id))
    assert not read_files("runs/*/weights.pt")
    assert read_files("runs/*/record.json") == records


def test_report_selects_studies_by_name_or_id(pair_results, run_command):
    run_command("report", "outputs", "--study", "pair")
    assert set(read_report_csv("runs").run) == {result.run.id for result in pair_results}
    assert (read_report_csv("early_exit")[["latency_ms", "backbone_latency_ms"]] > 0).all(axis=None)
    run_command("report", "outputs", "--study", "pair", "--study", get_study_id("search"))
    assert set(read_report_csv("runs").run) == {r.run.id for r in read_results(Path("outputs"))}
    assert "pair (" in run_command("report", "outputs", "--study", "other", exit_code=2)


def save_digits(directory, count):
    Path(directory).mkdir()
    paths = [Path(directory, f"{index:02}.png") for index in range(count)]
    for path, image in zip(paths, read_digits().inputs, strict=False):
        Image.fromarray(image[..., 0]).save(path)
    return paths


def test_predict_writes_class_and_probability_of_each_file(pair_results, run_command):
    directory, paths = get_run_directory(pair_results[-1]), save_digits("=images", 9)
    model = load_run(directory)
    for options, tolerance in (((), None), (("--early-exit", 10), 10)):
        output = run_command("predict", directory, "=images", paths[0], *options)
        table = pd.read_csv(io.StringIO(output), dtype={"class": str})
        inputs = [*paths, paths[0]]
        assert list(table.input) == [f"'{path}" for path in inputs]
        assert list(table["class"]) == model.predict(inputs, tolerance)
        expected = model.logits(inputs, tolerance).softmax(dim=1).amax(dim=1)
        np.testing.assert_allclose(table.probability, expected, atol=1e-5)


def test_predict_reads_one_chunk_ahead_of_its_output(pair_results, run_command, monkeypatch):
    monkeypatch.setattr(inference_files, "SAMPLE_CHUNK_SIZE", 4)
    directory, paths = get_run_directory(pair_results[0]), save_digits("images", 6)
    paths[4].write_text("no image")
    predictions = inference_files.predict_files(load_run(directory), [Path("images")])
    assert [next(predictions).input for _ in range(4)] == list(map(str, paths[:4]))
    error = run_command("predict", directory, "images", "--output", "out.csv", exit_code=2)
    assert str(paths[4]) in error
    assert not list(Path().glob("out.csv*"))


def test_predict_names_table_rows_by_line(run_command):
    sizes = np.arange(60)
    table = pd.DataFrame({"size": np.sin(sizes), "label": np.where(sizes % 2, "=a", "b")})
    table.to_csv("table.csv", index=False)
    data = ("dataset=custom", "dataset.path=table.csv", "train_size=null", "test_size=null")
    (result,) = run_tiny_study(
        *SMALL, *PINNED, *data, "dataset.label_column=label", "variants=[baseline]"
    )
    directory = get_run_directory(result)
    run_command("predict", directory, "table.csv", "--output", "out.csv")
    predictions = pd.read_csv("out.csv")
    assert list(predictions.input) == [f"table.csv:{line}" for line in range(2, 62)]
    expected = load_run(directory).predict(table)
    assert list(predictions["class"]) == [name.replace("=", "'=") for name in expected]
    error = run_command("predict", directory, "table.csv", "--output", "table.csv", exit_code=2)
    assert "also an input" in error


def test_export_writes_backbone(pair_results, run_command):
    run_command("export", get_run_directory(pair_results[0]), "exported")
    assert json.loads(Path("exported/preprocessing.json").read_text())["class_names"][0] == "0"


def test_clean_deletes_checkpoints_only_when_confirmed(pair_results, run_command, monkeypatch):
    weights, arguments = read_files("runs/*/*.pt"), ("clean", "outputs", "--study", "pair")
    assert "--yes" in run_command(*arguments, exit_code=2)
    monkeypatch.setattr(sys, "stdin", terminal := io.StringIO("\ny\n"))
    terminal.isatty = lambda: True
    output = run_command(*arguments, exit_code=1)
    assert read_files("runs/*/*.pt") == weights
    run_command(*arguments)
    expected = {get_run_directory(result) / "weights.pt" for result in pair_results}
    assert weights.keys() - read_files("runs/*/*.pt").keys() == expected
    assert all(str(path) in output for path in expected)
    error = run_command("export", get_run_directory(pair_results[0]), "exported", exit_code=2)
    assert "hcl-bench clean" in error


def test_cleaned_studies_repeat_without_training(pair_results, run_command, monkeypatch):
    records = read_files("runs/*/record.json")
    run_command("clean", "outputs", "--study", "pair", "--study", "search", "--yes")
    assert not read_files("runs/*/*.pt")
    monkeypatch.setattr(TrainStep, "__init__", lambda *_, **__: pytest.fail("training started"))
    assert Report(run_tiny_study(*PAIR)).tables == Report(pair_results).tables
    assert sum(bool(result.measurement) for result in run_tiny_study(*SEARCH)) == 4
    assert read_files("runs/*/record.json") == records


def test_clean_keeps_locked_and_shared_runs(pair_results, run_command):
    shared, _, locked, unused = pair_results
    confirmed = list_checkpoints(Path("outputs"), ["pair"])
    run_tiny_study(*PAIR, "seeds=[0]", "variants=[baseline]", "study_name=later")
    with Store(Path("outputs")).get_run_lock(locked.run.id):
        deleted = delete_checkpoints(Path("outputs"), ["pair"], confirmed)
        output = run_command("clean", "outputs", "--study", "pair", "--yes")
    assert "in training" in output and "used by study later" in output
    assert get_run_directory(unused) / "weights.pt" in [file.path for file in deleted]
    assert all((get_run_directory(result) / "weights.pt").exists() for result in (shared, locked))


def clean_pair(pair_results, run_command):
    """Clean the study `pair`, and return the results that still have a checkpoint."""
    run_command("clean", "outputs", "--study", "pair", "--yes")
    return [result for result in pair_results if any(get_run_directory(result).glob("*.pt"))]


def test_clean_keeps_initial_weights_of_fine_tuning(pair_results, run_command):
    directory = get_run_directory(pair_results[0])
    overrides = (*TINY, *FINE_TUNING, f"weights={directory}")
    assert run_python("-m", "hcl_bench", "train", *overrides).returncode == 0
    assert clean_pair(pair_results, run_command) == pair_results[:1]


@pytest.mark.parametrize(("source", "output_dir"), [("best", "outputs"), ("best/weights.pt", "b")])
def test_clean_keeps_initial_weights_that_no_command_names(
    pair_results, run_command, source, output_dir
):
    Path("best").symlink_to(get_run_directory(pair_results[0]))
    (result,) = run_tiny_study(*FINE_TUNING, f"weights={source}", f"output_dir={output_dir}")
    assert not result.study.command
    make_setup(*FINE_TUNING, f"weights={get_run_directory(pair_results[1])}", "dry_run=true")
    assert clean_pair(pair_results, run_command) == pair_results[:1]


@pytest.mark.parametrize("is_named", [False, True])
def test_clean_keeps_possible_initial_weights_of_format2_study(pair_results, run_command, is_named):
    directory = get_run_directory(pair_results[0])
    (result,) = run_tiny_study(*FINE_TUNING, f"weights={directory}")
    variants = [replace(result.variant_record, sample_flops=None)]
    study = replace(result.study, variants=variants, command=f"weights={directory}" * is_named)
    write_json(get_study_path(Path("outputs"), study.id), serialize_with_checksum(study))
    list_references(directory)[0].unlink()
    assert clean_pair(pair_results, run_command) == (pair_results[:1] if is_named else pair_results)
    run_tiny_study(*FINE_TUNING, f"weights={directory}")
    assert clean_pair(pair_results, run_command) == pair_results[:1]


def test_clean_rejects_store_with_unreadable_study(pair_results, run_command):
    weights = read_files("runs/*/*.pt")
    (path := Path("outputs/studies", f"{get_study_id('search')}.json")).write_text("{")
    assert str(path) in run_command("clean", "outputs", "--study", "pair", "--yes", exit_code=2)
    assert read_files("runs/*/*.pt") == weights


def test_clean_keeps_what_an_unfinished_search_needs(run_command, monkeypatch):
    monkeypatch.setattr(executor, "evaluate_run", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        run_tiny_study(*SEARCH)
    assert parse_list(run_command("list", "outputs")).Verdict[0] == "-"
    weights = read_files("runs/*/weights.pt")  # of each search's best trial
    first, second, *_ = (path.parent for path in Path("outputs").glob("runs/*/record.json"))
    (resume_path := first / "resume.pt").touch()
    with Store(Path("outputs")).get_run_lock(second.name):
        run_command("clean", "outputs", "--study", "search", "--yes")
    assert resume_path.exists()
    run_command("clean", "outputs", "--study", "search", "--yes")
    assert not resume_path.exists()
    assert weights and read_files("runs/*/weights.pt") == weights


def test_usage_error_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["clean", "outputs"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "--study" in line
