"""The files of a saved folder, and what they take over from an earlier save."""

import io
import json
import shlex
import shutil
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from trtkit import machine
from trtkit.deploy.manifest import TOKENIZER, Manifest, checksum
from trtkit.errors import BadInput
from trtkit.export.onnx_file import OnnxFile
from trtkit.runtime import libraries
from trtkit.runtime.ort_runner import OrtRunner
from trtkit.runtime.plan import Plan

_TENSORRT = ("tensorrt", "tensorrt-rtx")
PACKAGES = {
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
    "tensorrt": _TENSORRT,
    "torch_tensorrt": (*_TENSORRT, "torch-tensorrt", "torch-tensorrt-rtx"),
}
IMAGE_PACKAGES = ("pillow", "pillow-heif", "torchvision")


def write_archive(save: Callable[..., object], value: object, path: Path) -> None:
    """Call a PyTorch `save` on memory: writing to a disk that fills, it aborts the process."""
    content = io.BytesIO()
    save(value, content)
    path.write_bytes(content.getbuffer())


def write_onnx(path: Path, folder: Path) -> None:
    """Copy an ONNX file to `folder` as model.onnx, with its external weights."""
    shutil.copyfile(path, folder / "model.onnx")
    for file in OnnxFile(path).weight_files:
        target = folder / file.relative_to(path.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def write_onnx_runtime(onnx_path: Path, folder: Path) -> Manifest:
    """Store an ONNX file for ONNX Runtime on the CPU. Return how run.py is to load it."""
    write_onnx(onnx_path, folder)
    return {"kind": "onnxruntime", **OrtRunner(onnx_path).settings}


def write_plan(plan: Plan, onnx_path: Path, folder: Path, num_streams: int = 1) -> Manifest:
    """Store a plan with the ONNX file that can rebuild it. Return how run.py is to load it."""
    plan.save(folder / "model.plan")
    write_onnx(onnx_path, folder)
    command = ["nbhelpers", "build", "model.onnx", "--out", "model.plan"]
    for name, shapes in plan.metadata["shapes"].items():
        sizes = ",".join("x".join(map(str, shape)) for shape in shapes)
        command += ["--range", f"{name}={sizes}"]
    return {
        "kind": "tensorrt",
        "library": libraries.import_tensorrt().__name__,
        "lanes": num_streams,
        "precision": plan.precision,
        "runs_on": plan.metadata.get("runs_on"),
        "check_on_load": not plan.metadata.get("gpu"),  # built with none, so it has never run
        "rebuild": shlex.join(command),
    }


def keep_users_tokenizer(staging: Path, folder: Path, earlier: Manifest) -> None:
    """Unstage the model's tokenizer.json, if the user has put the same tokenizer in `folder`.

    Raises:
        BadInput: If the user has put another there, which would give the model wrong tokens.
    """
    present = folder / TOKENIZER
    staged = staging / TOKENIZER
    if not (present.exists() and staged.exists()) or TOKENIZER in earlier.get("files", ()):
        return
    if _tokenizing_steps(present) != _tokenizing_steps(staged):
        raise BadInput(
            f"{present} is not this model's tokenizer. Move it away, or save to another folder."
        )
    staged.unlink()


def _tokenizing_steps(path: Path) -> Manifest:
    """Return what decides a text's tokens. Whoever runs it sets its padding and truncation."""
    with suppress(ValueError, TypeError, KeyError):
        content = json.loads(path.read_bytes())
        steps = ("normalizer", "pre_tokenizer", "model", "post_processor", "added_tokens")
        return {step: content[step] for step in steps}
    return {}


def write_requirements(
    manifest: Manifest, staging: Path, folder: Path, earlier: Manifest
) -> dict[str, str]:
    """Pin what run.py imports, and keep the lines that the user added. Return the versions."""
    packages = ["torch", "numpy", *PACKAGES.get(manifest["run"]["kind"], ())]
    if manifest["source"].get("tokenizer") or "max_length" in manifest.get("task", ()):
        packages.append("tokenizers")
    if "transform" in manifest.get("task", ()):
        packages += [*IMAGE_PACKAGES, manifest["task"]["transform"]["library"]]
    installed = filter(None, map(machine.installed_as, packages))
    versions = {name: metadata.version(name) for name in installed}

    lines = [f"{name}=={version.partition('+')[0]}" for name, version in versions.items()]
    if earlier and (folder / "requirements.txt").exists():
        pinned = {*versions, *earlier.get("versions", ())}
        before = (folder / "requirements.txt").read_text("utf-8-sig", "replace").splitlines()
        lines += [line for line in before if canonicalize_name(line.split("==")[0]) not in pinned]
    (staging / "requirements.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return versions


def describe_source(model: str, file: Path | None, command: str | None = None) -> Manifest:
    """Say where a model came from. `file` is the checkpoint or the model file that was given."""
    return {
        "model": model,
        "command": command,
        "file": str(file) if file else None,
        "sha256": checksum(file) if file else None,
    }


def source_in_words(source: Manifest) -> str:
    """Return what `describe_source` found as sentences."""
    words = {"model": "Model", "command": "Command", "file": "From", "sha256": "Its SHA-256"}
    return " ".join(f"{word}: {source[key]}." for key, word in words.items() if source[key])


def keep_calling_convention(manifest: Manifest, earlier: Manifest) -> None:
    """Give a new save the earlier one's positions, form of result and lone output's name."""
    how = manifest["run"]
    backend = earlier.get("row", {}).get("backend", how["kind"])
    returns_list = backend in ("tensorrt", "onnxruntime")
    how["returns_list"] = earlier.get("run", {}).get("returns_list", returns_list)

    old_inputs = [spec["name"] for spec in earlier.get("inputs", ())]
    old_outputs = [spec["name"] for spec in earlier.get("outputs", ())]
    if sorted(old_inputs) == sorted(how["inputs"]):
        manifest["inputs"].sort(key=lambda spec: old_inputs.index(spec["name"]))
        if len(manifest["outputs"]) == len(old_outputs) == 1:
            manifest["outputs"][0]["name"] = old_outputs[0]
            how["outputs"][0] = old_outputs[0]
    if set(old_outputs) <= set(how["outputs"]):  # new ones come last
        places = [*old_outputs, *how["outputs"]]
        manifest["outputs"].sort(key=lambda spec: places.index(spec["name"]))
