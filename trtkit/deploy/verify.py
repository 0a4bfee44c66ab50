"""Does a saved folder still give its stored answers, on this machine?"""

import io
import runpy
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

import torch

from trtkit import machine
from trtkit.deploy.folder import MANIFEST, checksum, read_manifest, recover
from trtkit.errors import BadInput, brief
from trtkit.measure.agreement import compare
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import copied
from trtkit.progress import quietly

CALLS = 3  # of each example, since kernels that overlap spoil only some
OWN_REFERENCE = (
    "UNCHECKED: the ONNX file is its own reference. To check it against its model or its outputs, "
    "give --reference, or reference= in Python"
)


def verify(args: Namespace) -> int:
    """Run every stored example of `args.folder`, and print how each did. Return an exit status."""
    recover(folder := args.folder)
    if not (facts := read_manifest(folder)):
        raise BadInput(f"{folder} is not a saved folder: it has no {MANIFEST} that can be read.")
    if facts.get("schema") != 1:
        raise BadInput(f"{folder} was saved by a newer nbhelpers. Upgrade it.")
    needed = [
        name for name in facts["files"] if name.startswith("model") or name.endswith((".pt", ".py"))
    ]
    if missing := [name for name in ("run.py", *needed) if not (folder / name).exists()]:
        raise BadInput(f"{folder} lacks {', '.join(missing)}. Copy the whole folder again.")
    for name, saved in facts.get("checksums", {}).items():
        if not (folder / name).exists() or checksum(folder / name) != saved:
            raise BadInput(f"{folder / name} is damaged, or has changed since it was saved.")
    for name, version in facts.get("versions", {}).items():
        if machine.version(name) != version:
            print(f"Saved with {name} {version}; this machine has {machine.version(name)}.")
    facts = facts if "unchecked" in facts else facts | _caveats_of_an_older_save(facts)
    for caveat in facts["caveats"]:
        print(caveat)
    limits = facts.get("limits", {"tolerance": facts.get("row", {}).get("tolerance")})
    right = True
    try:
        with quietly(), torch.no_grad():
            model = (script := runpy.run_path(str(folder / "run.py")))["model"]
            example = torch.load(folder / "example.pt", weights_only=True)
            for case in (example, *example.get("others", ())):
                outputs = (tensors_in(model(*copied(case["inputs"]))) for _ in range(CALLS))
                found = (compare(output, case["outputs"], **limits) for output in outputs)
                worst = max(found, key=lambda agreement: agreement.severity)
                # An answer that was never checked cannot be said to agree with anything.
                verdict = "unchanged" if worst and facts["unchecked"] else worst
                print(f"{case.get('name', 'the example')}: {verdict}")
                right &= bool(worst)
            if right and "check" in script:  # `python run.py` must pass too
                with redirect_stdout(io.StringIO()):
                    script["check"](model)
    except Exception as error:  # run.py is the user's to edit
        raise BadInput(f"{folder} does not run here. {brief(error, 600)}") from error
    print(f"{folder} {'gives' if right else 'DOES NOT give'} its stored answers here.")
    return 0 if right else 1


def _caveats_of_an_older_save(facts: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases said only in words, if at all, that a folder's answers prove nothing."""
    row = facts.get("row", {})
    checked = row.get("checked", "")
    from_a_file = not checked and str(row.get("model")).endswith(".onnx")
    own_reference = from_a_file or checked.endswith("against ONNX Runtime on the CPU")
    stated = [checked] if checked.startswith("UNCHECKED") else [OWN_REFERENCE] * own_reference
    caveats = facts.get("caveats", stated)
    return {"caveats": caveats, "unchecked": any(c.startswith("UNCHECKED") for c in caveats)}
