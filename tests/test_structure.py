"""The package's layers, the notebooks' imports, and what the first release promised."""

import ast
import inspect
import json
import pkgutil
from pathlib import Path

import pytest

import nbhelpers
from nbhelpers import Results
from nbhelpers.cli.main import main
from nbhelpers.paths import NOTEBOOKS
from nbhelpers.runtimes.plan import read_metadata

PACKAGE, STORED = Path(nbhelpers.__file__).parent, Path(__file__).parent / "stored"
LAYERS = ["measuring", "runtimes", "display vision speech", "benchmarking", "cli lesson __main__"]
SHORT = {"nbhelpers", "nbhelpers.vision", "nbhelpers.speech", "nbhelpers.display"}


def imports(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)


def layer(part):
    return next((n for n, names in enumerate(LAYERS, 1) if part in names.split()), 0)


def test_imports_point_one_way():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = layer(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for module, name in imports(path.read_text()):
            top, part, *_ = f"{module}.{name}".split(".")
            if top == "nbhelpers" and layer(part) > own:
                upward.append((path.name, module))
            assert top not in ("unittest", "tensorrt", "tensorrt_rtx"), path
    assert upward == []


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_use_short_imports_and_the_one_trial(path):
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    code = "\n".join("".join(cell["source"]) for cell in cells)
    for module, name in imports(code):
        if module.startswith("nbhelpers"):
            assert module in SHORT
            assert f"{module}.{name}" in SHORT or name in pkgutil.resolve_name(module).__all__
    assert "def attempt" not in code
    assert "results.run(" not in code


def test_released_names_keep_their_arguments():
    for name, arguments in json.loads((STORED / "names.json").read_bytes()).items():
        if " --" in name:
            continue
        owner, _, member = name.partition(":")[2].partition(".")
        value = pkgutil.resolve_name(f"{name.partition(':')[0]}:{owner}")
        if member not in ("", *getattr(value, "__dataclass_fields__", ())):
            value = getattr(value, member)
        if arguments:
            now = list(inspect.signature(value).parameters)
            ordered = [key for key, positional, _ in arguments if positional and key[0] != "_"]
            assert now[: len(ordered)] == ordered, name
            assert {key for key, *_ in arguments if key[0] != "_"} <= set(now), name


def test_released_flags_remain(capsys):
    flags = [n.split() for n in json.loads((STORED / "names.json").read_bytes()) if " --" in n]
    assert len(flags) > 30
    for command, flag in flags:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        assert flag in capsys.readouterr().out


def test_stored_results_and_plan_metadata_open_whole(tmp_path):
    Results.load(STORED / "results.json").save(tmp_path / "again.json")
    for stored, now in [
        ("results.json", json.loads((tmp_path / "again.json").read_bytes())),
        ("m.plan.json", read_metadata(STORED / "m.plan")),
    ]:
        assert now == json.loads((STORED / stored).read_bytes())
