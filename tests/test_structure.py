"""The package's layers, the notebooks' imports, and what the releases promised."""

import ast
import inspect
import json
import pkgutil
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import nbhelpers
from nbhelpers import Results
from nbhelpers.course.cli import parser
from trtkit.paths import DATA, NOTEBOOKS
from trtkit.runtime.plan import read_metadata

PACKAGE, STORED = Path(nbhelpers.__file__).parent, Path(__file__).parent / "stored"
# A folder may import those on earlier lines, and the package's loose modules.
CORE = ["measuring", "runtimes", "display vision speech", "lesson"]
TOOLS = ["tuning shipping", "benchmarking", "cli", "__main__"]
LEVELS = {part: level for level, parts in enumerate(CORE + TOOLS, 1) for part in parts.split()}
SHORT = {"nbhelpers", "nbhelpers.vision", "nbhelpers.speech", "nbhelpers.display"}
RELEASED = [
    item for path in STORED.glob("names*.json") for item in json.loads(path.read_bytes()).items()
]


def imports(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape these tests"
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)


@pytest.fixture(scope="module")
def graph():
    """Map each module of the package to the modules that it imports, inside functions too."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in PACKAGE.rglob("*.py")
    }
    return {
        importer: {
            f"{module}.{name}" if f"{module}.{name}" in paths else module
            for module, name in imports(path.read_text(encoding="utf-8"))
        }
        for importer, path in paths.items()
    }


def folder_of(module):
    return [*module.split("."), ""][1]


def test_imports_point_one_way_so_the_core_never_imports_a_tool(graph):
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= LEVELS.keys()
    wrong = []
    for importer, modules in graph.items():
        own = folder_of(importer)
        for module in modules & graph.keys():
            other = folder_of(module)
            upward = other in LEVELS and other != own and LEVELS[other] >= LEVELS.get(own, 0)
            # The short names reach the tools, so only users may import them.
            if upward or module == "nbhelpers":
                wrong.append((importer, module))
    assert wrong == []


def test_no_modules_import_each_other_in_a_circle(graph):
    assert set(TopologicalSorter(graph).static_order()) >= graph.keys()


def test_one_module_imports_tensorrt_and_none_a_mock(graph):
    """A saved folder's run.py has to import it too, and nothing in the package imports that."""
    libraries = {module.partition(".")[0] for modules in graph.values() for module in modules}
    assert libraries.isdisjoint({"unittest", "tensorrt", "tensorrt_rtx", "torch_tensorrt"})
    assert not any("trtkit.deploy.run" in modules for modules in graph.values())
    importers = set()
    for path in PACKAGE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        called = {ast.unparse(n.func).rpartition(".")[2] for n in nodes if isinstance(n, ast.Call)}
        texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
        if called & {"import_module", "__import__"} and texts & {"tensorrt", "tensorrt_rtx"}:
            importers.add(path.relative_to(PACKAGE).as_posix())
    assert importers == {"runtimes/libraries.py", "shipping/run.py"}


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
        if ast.unparse(call.func).endswith(("results.add", "results.run", "results.rows.append")):
            assert ast.unparse(call.args[0]).startswith(("failed_row(", "trial.row("))


@pytest.mark.parametrize(
    "path", sorted(DATA.glob("recorded/**/*.json")), ids=lambda path: path.stem
)
def test_every_recorded_time_has_its_check_and_its_proof(path):
    timed = [row for row in Results.load(path).rows if row["median_ms"]]
    assert timed and all(row["checks"] >= 1 and row["ran"] for row in timed)


def test_released_names_keep_their_arguments():
    for name, arguments in RELEASED:
        if " --" in name:
            continue
        owner, _, member = name.partition(":")[2].partition(".")
        value = pkgutil.resolve_name(f"{name.partition(':')[0]}:{owner}")
        if member not in ("", *getattr(value, "__dataclass_fields__", ())):
            value = getattr(value, member)
        if arguments:
            parameters = inspect.signature(value).parameters
            now = list(parameters)
            ordered = [key for key, positional, _ in arguments if positional and key[0] != "_"]
            assert now[: len(ordered)] == ordered, name
            assert {key for key, *_ in arguments if key[0] != "_"} <= set(now), name
            named = [p for p in parameters.values() if not p.kind.name.startswith("VAR")]
            required = {p.name for p in named if p.default is p.empty}
            assert required <= {key for key, _, needed in arguments if needed}, name


def test_released_flags_remain():
    flags = [name.split() for name, _ in RELEASED if " --" in name]
    assert len(flags) > 30
    (commands,) = (action.choices for action in parser()._actions if action.dest == "command")
    # Not the text of --help, in which --onnx-model would pass for --onnx.
    gone = [pair for pair in flags if pair[1] not in commands[pair[0]]._option_string_actions]
    assert gone == []


def test_stored_results_and_plan_metadata_open_whole(tmp_path):
    Results.load(STORED / "results.json").save(tmp_path / "again.json")
    for stored, now in [
        ("results.json", json.loads((tmp_path / "again.json").read_bytes())),
        ("m.plan.json", read_metadata(STORED / "m.plan")),
    ]:
        assert now == json.loads((STORED / stored).read_bytes())
