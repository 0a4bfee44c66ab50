"""The packages' layers, the notebooks' imports, and what the releases stored."""

import ast
import json
import pkgutil
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from nbhelpers import Results
from trtkit.deploy.standalone import standalone_modules
from trtkit.paths import DATA, NOTEBOOKS, PACKAGE
from trtkit.runtime.plan_metadata import read_metadata

ROOT = PACKAGE.parent
STORED = Path(__file__).parent / "stored"
SHORT = {"nbhelpers", "nbhelpers.vision", "nbhelpers.speech", "nbhelpers.display"}
JUPYTER = {"IPython", "ipykernel", "ipywidgets", "anywidget", "nbformat", "nbclient"}
# A folder of trtkit never imports one on a later line.
LAYERS = [
    {"measure"},
    {"export", "runtime"},
    {"rewrites"},
    {"models", "deploy"},
    {"bench"},
    {"cli"},
]


def imports(code, package=None):
    """Yield each (module, name) that is imported when the code runs."""
    tree = ast.parse(code)
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)


def dotted(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture(scope="module")
def graph():
    """Map each module of both packages to the modules that it imports, inside functions too."""
    files = [*ROOT.glob("nbhelpers/**/*.py"), *ROOT.glob("trtkit/**/*.py")]
    paths = {dotted(path): path for path in files}
    return {
        importer: {
            f"{module}.{name}" if f"{module}.{name}" in paths else module
            for module, name in imports(path.read_bytes(), dotted(path.parent))
        }
        for importer, path in paths.items()
    }


def libraries_of(modules):
    return {module.partition(".")[0] for module in modules}


def layer_of(module):
    """Return a trtkit module's layer. The loose modules lie under all the folders."""
    folder = [*module.split("."), ""][1]
    return next((number for number, layer in enumerate(LAYERS) if folder in layer), -1)


def test_the_toolkit_never_imports_the_course_or_jupyter(graph):
    for importer, modules in graph.items():
        if importer.startswith("trtkit"):
            assert not libraries_of(modules) & {"nbhelpers", *JUPYTER}, importer


def test_the_toolkits_imports_point_one_way(graph):
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set().union(*LAYERS)
    upward = [
        (importer, module)
        for importer, modules in graph.items()
        for module in modules
        if libraries_of([importer, module]) == {"trtkit"} and layer_of(module) > layer_of(importer)
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle(graph):
    assert set(TopologicalSorter(graph).static_order()) >= graph.keys()


def test_only_commands_see_argparse(graph):
    commands = ("trtkit.cli.", "trtkit.deploy.server.", "nbhelpers.course.")
    users = {importer for importer, modules in graph.items() if "argparse" in modules}
    users.discard("trtkit.models.tensor_files")  # a training script's checkpoint holds a Namespace
    assert [importer for importer in users if not importer.startswith(commands)] == []


@pytest.mark.parametrize("path", standalone_modules(), ids=dotted)
def test_a_module_that_folders_carry_needs_neither_package(path):
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    absolute = [
        node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level
    ]
    absolute += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    assert not libraries_of(absolute) & {"trtkit", "nbhelpers"}


def test_two_modules_import_tensorrt_and_none_a_mock(graph):
    """One does it for the toolkit, and one for a saved folder."""
    libraries = libraries_of(set().union(*graph.values()))
    assert libraries.isdisjoint({"unittest", "tensorrt", "tensorrt_rtx", "torch_tensorrt"})
    importers = set()
    for path in PACKAGE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        called = {ast.unparse(n.func).rpartition(".")[2] for n in nodes if isinstance(n, ast.Call)}
        texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
        if called & {"import_module", "__import__"} and texts & {"tensorrt", "tensorrt_rtx"}:
            importers.add(dotted(path))
    assert importers == {"trtkit.runtime.libraries", "trtkit.deploy.loaders"}


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("[0-9]*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_use_short_imports_and_check_what_they_time(path):
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    code = "\n".join("".join(cell["source"]) for cell in cells)
    for module, name in imports(code):
        if module.startswith("nbhelpers"):
            assert module in SHORT
            assert f"{module}.{name}" in SHORT or name in pkgutil.resolve_name(module).__all__
    calls = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)]
    assert {"Trial", "benchmark"} & {ast.unparse(call.func) for call in calls}
    for call in calls:  # a row that comes from no trial may only report a failure
        if ast.unparse(call.func).endswith(("results.add", "results.rows.append")):
            assert ast.unparse(call.args[0]).startswith(("failed_row(", "trial.row("))


@pytest.mark.parametrize(
    "path", sorted(DATA.glob("recorded/**/*.json")), ids=lambda path: path.stem
)
def test_every_recorded_time_has_its_check_and_its_proof(path):
    timed = [row for row in Results.load(path).rows if row["median_ms"]]
    assert timed and all(row["checks"] >= 1 and row["ran"] for row in timed)


def test_stored_results_and_plan_metadata_open_whole(tmp_path):
    Results.load(STORED / "results.json").save(tmp_path / "again.json")
    for stored, now in [
        ("results.json", json.loads((tmp_path / "again.json").read_bytes())),
        ("m.plan.json", read_metadata(STORED / "m.plan")),
    ]:
        assert now == json.loads((STORED / stored).read_bytes())
