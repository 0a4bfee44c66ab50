"""The files of a saved folder, and what they take over from an earlier save."""

import hashlib
import io
import shlex
import shutil
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from trtkit import machine
from trtkit.export.onnx_file import OnnxFile
from trtkit.paths import PACKAGE
from trtkit.runtime import libraries
from trtkit.runtime.plan import Plan

Facts = dict[str, Any]  # saved.json, or a part of it
_TENSORRT = ("tensorrt", "tensorrt-rtx")
PACKAGES = {
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
    "tensorrt": _TENSORRT,
    "torch_tensorrt": (*_TENSORRT, "torch-tensorrt", "torch-tensorrt-rtx"),
}


def copy_code(kind: str, folder: Path) -> None:
    """Copy run.py and the files that it loads, each whole."""
    files = {
        "run.py": "deploy/run.py",
        "check.py": "measure/compare.py",
        "runtime.py": "runtime/engine.py",
    }
    if kind == "onnxruntime":
        files["ort_session.py"] = "runtime/ort_session.py"
    for name, source in files.items():
        shutil.copyfile(PACKAGE / source, folder / name)


def write_archive(save: Callable[..., Any], value: Any, path: Path) -> None:
    """Call a PyTorch `save` on memory: writing to a disk that fills, it aborts the process."""
    save(value, content := io.BytesIO())
    path.write_bytes(content.getbuffer())


def write_onnx(path: Path, folder: Path) -> None:
    shutil.copyfile(path, folder / "model.onnx")
    for file in OnnxFile(path).weight_files:
        target = folder / file.relative_to(path.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def write_plan(plan: Plan, onnx_path: Path, folder: Path, lanes: int = 1) -> Facts:
    """Store a plan with the ONNX file that can rebuild it. Return how run.py is to load it."""
    plan.save(folder / "model.plan")
    write_onnx(onnx_path, folder)
    command = ["nbhelpers", "build", "model.onnx", "--out", "model.plan"]
    for name, shapes in plan.metadata["shapes"].items():
        command += ["--range", f"{name}=" + ",".join("x".join(map(str, s)) for s in shapes)]
    how = {"kind": "tensorrt", "library": libraries.import_tensorrt().__name__, "lanes": lanes}
    how["precision"] = plan.precision
    return how | {"runs_on": plan.metadata.get("runs_on"), "rebuild": shlex.join(command)}


def write_requirements(kind: str, staging: Path, folder: Path, earlier: Facts) -> dict[str, str]:
    """Pin what run.py imports, and keep the lines that the user added. Return the versions."""
    names = ("torch", "numpy", *PACKAGES.get(kind, ()))
    names += ("tokenizers",) if (staging / "tokenizer.json").exists() else ()  # for the server
    installed = filter(None, map(machine.installed_as, names))
    versions = {name: metadata.version(name) for name in installed}
    lines = [f"{name}=={version.partition('+')[0]}" for name, version in versions.items()]
    if earlier and (folder / "requirements.txt").exists():
        pinned = {*versions, *earlier.get("versions", ())}
        before = (folder / "requirements.txt").read_text("utf-8-sig", "replace").splitlines()
        lines += [line for line in before if canonicalize_name(line.split("==")[0]) not in pinned]
    (staging / "requirements.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return versions


def describe_source(model: str, file: Path | None, command: str | None = None) -> Facts:
    """Say where a model came from. `file` is the checkpoint or the model file that was given."""
    checksum = None
    if file:
        with file.open("rb") as content:
            checksum = hashlib.file_digest(content, "sha256").hexdigest()
    return {"model": model, "command": command, "file": file and str(file), "sha256": checksum}


def source_in_words(source: Facts) -> str:
    words = {"model": "Model", "command": "Command", "file": "From", "sha256": "Its SHA-256"}
    return " ".join(f"{word}: {source[key]}." for key, word in words.items() if source[key])


def keep_the_way_of_calling(facts: Facts, earlier: Facts) -> None:
    """Give a new save the earlier one's positions, form of result and lone output's name."""
    backend = earlier.get("row", {}).get("backend", facts["run"]["kind"])
    as_list = backend in ("tensorrt", "onnxruntime")
    facts["run"]["returns_list"] = earlier.get("run", {}).get("returns_list", as_list)
    before = {side: [s["name"] for s in earlier.get(side, ())] for side in ("inputs", "outputs")}
    if sorted(before["inputs"]) == sorted(facts["run"]["inputs"]):
        facts["inputs"].sort(key=lambda spec: before["inputs"].index(spec["name"]))
        if len(facts["outputs"]) == len(before["outputs"]) == 1:
            facts["outputs"][0]["name"] = facts["run"]["outputs"][0] = before["outputs"][0]
    if set(before["outputs"]) <= set(facts["run"]["outputs"]):  # new ones come last
        places = [*before["outputs"], *facts["run"]["outputs"]]
        facts["outputs"].sort(key=lambda spec: places.index(spec["name"]))
