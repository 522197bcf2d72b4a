"""The docs match the code, and the imports follow the architecture."""

import ast
import re
import shlex
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from fork_server import run_python
from support import ROOT

from hcl_bench.settings.parsing import iterate_settings

CODE_BLOCK = re.compile(r"^```(python|sh|yaml) ?(\S*)\n(.*?)^```", re.S | re.M)
SOURCE = ROOT / "src/hcl_bench"
LAYER_ORDER = (
    "errors entry_point console files code_hashing inputs settings data models heads methods "
    "training evaluation storage search statistics execution study inference report cli api train "
    "__main__"
)


@pytest.mark.slow
@pytest.mark.figures
@pytest.mark.parametrize("page", ["own-models.md", "own-method.md", "data.md", "api.md"])
def test_doc_examples_run(page, monkeypatch):
    """Save each block that has a file name, and run the other `python` and `sh` blocks."""
    monkeypatch.syspath_prepend(Path.cwd())
    blocks, namespace = CODE_BLOCK.findall((ROOT / "docs" / page).read_text("utf-8")), {}
    assert blocks
    for language, file, code in blocks:
        if file:
            Path(file).parent.mkdir(parents=True, exist_ok=True)
            Path(file).write_text(code, "utf-8")
        elif language == "python":
            exec(code, namespace)
        else:
            for line in code.splitlines():
                result = run_python(*shlex.split(line)[1:])
                assert result.returncode == 0, result.stdout + result.stderr


def test_every_setting_is_documented_with_its_help():
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    documented = dict(re.findall(r"^\| `(\S+)` \|.*\| (.*) \|$", page.partition("## All")[2], re.M))
    fields = {name: field for name, field in iterate_settings() if "NAME" not in name}
    assert documented == {name: field.metadata["help"] for name, field in fields.items()}


def test_doc_links_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                assert anchor in [h.lower().replace(" ", "-") for h in headings], (page, anchor)


def test_packages_import_only_from_lower_layers():
    order = LAYER_ORDER.split()
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}:
        package = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("hcl_bench."):
                assert order.index(node.module.split(".")[1]) <= order.index(package), path


def test_modules_have_no_import_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    paths = {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): path
        for path in SOURCE.rglob("*.py")
        if path != SOURCE / "__init__.py"  # it imports the public API lazily, from any layer
    }
    graph = {name.removesuffix(".__init__"): find_imports(path) for name, path in paths.items()}
    assert "hcl_bench.entry_point" in graph["hcl_bench.train"]
    TopologicalSorter(graph).prepare()  # raises a CycleError that lists the modules


def find_imports(path):
    """Return the dotted names that the file imports. `from a import b` gives `a` and `a.b`."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names
