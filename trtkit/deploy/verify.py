"""Does a saved folder still give its stored answers, on this machine?"""

from pathlib import Path

import torch

from trtkit import machine
from trtkit.deploy.folder import recover
from trtkit.deploy.manifest import MANIFEST, PROBES, SCHEMA, Manifest, read_manifest, require_intact
from trtkit.deploy.opening import Example, OpenFolder, open_folder
from trtkit.deploy.tasks.probes import Probes
from trtkit.errors import BadInput, WrongAnswer, brief
from trtkit.measure.agreement import compare
from trtkit.measure.compare import Comparison
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import copied
from trtkit.progress import quietly

GPU_CALLS = 3  # of each example, since kernels that overlap spoil only some
OWN_REFERENCE = (
    "UNCHECKED: the ONNX file is its own reference. To check it against its model or its outputs, "
    "give --reference, or reference= in Python"
)


def verify_folder(folder: Path, device: str | None = None) -> bool:
    """Run every stored example and probe of a saved folder, and print how each did.

    Args:
        folder: The saved folder.
        device: "cpu" runs the ONNX file of a folder that was saved for a GPU.

    Returns:
        Whether it gives its stored answers.

    Raises:
        BadInput: If it is not a whole saved folder, or does not run here.
    """
    recover(folder)
    manifest = _read_whole(folder)
    for name, version in manifest.get("versions", {}).items():
        if machine.version(name) != version:
            print(f"Saved with {name} {version}; this machine has {machine.version(name)}.")
    if "unchecked" not in manifest:
        manifest |= _caveats_of_an_older_save(manifest)
    for caveat in manifest["caveats"]:
        print(caveat)

    try:
        with quietly(), torch.no_grad():
            opened = open_folder(folder, device)
            if opened.notice:
                print(opened.notice)
            is_right = _replay_examples(opened, manifest["unchecked"])
            is_right &= _replay_probes(opened, folder)
            if is_right and not opened.notice:
                opened.check()  # `python run.py` must pass too
    except Exception as error:  # run.py is the user's to edit
        raise BadInput(f"{folder} does not run here. {brief(error, 700)}") from error
    subject = f"The ONNX file of {folder}" if opened.notice else folder
    print(f"{subject} {'gives' if is_right else 'DOES NOT give'} its stored answers here.")
    return is_right


def _read_whole(folder: Path) -> Manifest:
    """Return saved.json, once the folder is known to hold its files as they were saved."""
    manifest = read_manifest(folder)
    if not manifest:
        raise BadInput(f"{folder} is not a saved folder: it has no {MANIFEST} that can be read.")
    if manifest.get("schema") != SCHEMA:
        raise BadInput(f"{folder} was saved by a newer nbhelpers. Upgrade it.")
    needed = [name for name in manifest["files"] if _is_needed(name)]
    missing = [name for name in ("run.py", *needed) if not (folder / name).exists()]
    if missing:
        names = ", ".join(list(dict.fromkeys(missing))[:5])
        raise BadInput(f"{folder} lacks {names}. Copy the whole folder again.")
    require_intact(folder, manifest)
    return manifest


def _is_needed(name: str) -> bool:
    return name != "server.py" and (name.startswith("model") or name.endswith((".pt", ".py")))


def _replay_examples(opened: OpenFolder, unchecked: bool) -> bool:
    is_right = True
    for example in opened.examples:
        worst = _worst_call(opened, example)
        # An answer that was never checked cannot be said to agree with anything.
        outcome = "unchanged" if worst and unchecked else worst
        print(f"{example.get('name', 'the example')}: {outcome}", flush=True)
        is_right &= bool(worst)
    return is_right


def _worst_call(opened: OpenFolder, example: Example) -> Comparison:
    device = opened.manifest["run"]["device"]
    inputs = [x.to(device) for x in example["inputs"]]
    comparisons = []
    for _ in range(GPU_CALLS if device == "cuda" else 1):
        outputs = tensors_in(opened.model(*copied(inputs)))
        comparisons.append(compare(outputs, example["outputs"], **opened.manifest["limits"]))
    return max(comparisons, key=lambda comparison: comparison.severity)


def _replay_probes(opened: OpenFolder, folder: Path) -> bool:
    if opened.pipeline is None:
        return True
    probes = Probes.load(folder / PROBES)
    try:
        print(probes.describe(probes.check(opened.pipeline)))
    except WrongAnswer as error:
        print(error)
        return False
    return True


def _caveats_of_an_older_save(manifest: Manifest) -> Manifest:
    """Earlier releases said only in words, if at all, that a folder's answers prove nothing."""
    row = manifest.get("row", {})
    checked = row.get("checked", "")
    is_from_a_file = not checked and str(row.get("model")).endswith(".onnx")
    stated = []
    if checked.startswith("UNCHECKED"):
        stated.append(checked)
    elif is_from_a_file or checked.endswith("against ONNX Runtime on the CPU"):
        stated.append(OWN_REFERENCE)
    caveats = manifest.get("caveats", stated)
    return {"caveats": caveats, "unchecked": any(text.startswith("UNCHECKED") for text in caveats)}
