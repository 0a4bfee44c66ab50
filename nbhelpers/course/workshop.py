"""`nbhelpers fetch` and `init`: getting a room of machines ready."""

import argparse
import json
import os
import shlex
import tarfile
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from trtkit import hub
from trtkit.errors import Unavailable
from trtkit.paths import DOCS, NOTEBOOKS, atomic_write


def fetch(args: argparse.Namespace) -> int:
    """Copy every model into a folder of plain files. Exit 1 if a notebook would lack one."""
    from nbhelpers.vision import mnist

    missing = []
    for name, (_, files) in hub.COURSE_MODELS.items():
        target = args.folder / name
        try:
            for file in files:
                if _is_whole(target / file):
                    continue
                source = hub.local_copy(name)
                if source is None or not _is_whole(source / file):
                    source = hub.download(name)
                atomic_write(target / file, (source / file).read_bytes())
            print(f"have     {name}")
        except Unavailable as error:
            missing.append(name)
            print(f"MISSING  {error}")
    if mnist.download(args.folder):
        print("have     MNIST")
    else:
        print("MISSING  MNIST could not be downloaded; the notebooks will use the shipped digits.")
    if hub.CITRINET in missing:
        missing.remove(hub.CITRINET)
        print("Without CitriNet, the speech notebook will use a labelled stand-in.")
    where = shlex.quote(str(args.folder.resolve()))
    print(f"\nOn each machine: export NBHELPERS_MODELS={where} HF_HUB_OFFLINE=1")
    return 1 if missing else 0


def _is_whole(path: Path) -> bool:
    """Say whether a model's file is there to its end."""
    if path.suffix == ".safetensors":
        with suppress(SafetensorError, OSError), safe_open(path, "numpy"):
            return True
    if path.suffix == ".nemo":
        with suppress(tarfile.TarError, OSError, EOFError), tarfile.open(path) as archive:
            return bool(archive.getmembers())
    if path.suffix == ".json":
        with suppress(ValueError, OSError):
            return bool(json.loads(path.read_bytes()))
    return path.suffix == ".txt" and path.is_file() and path.read_bytes().endswith(b"\n")


def init(args: argparse.Namespace) -> int:
    """Copy the notebooks, and the manual below them, with the links between them corrected."""
    lessons = sorted([*NOTEBOOKS.glob("*.ipynb"), *NOTEBOOKS.glob("*.py")])
    pages = {Path(path.name): path for path in lessons}
    pages |= {Path("docs", path.name): path for path in sorted(DOCS.glob("*.*"))}
    for name, source in pages.items():
        target, whole = args.folder / name, source.read_bytes()
        content = whole.replace(b"](../docs/", b"](docs/").replace(b"](../notebooks/", b"](../")
        if os.path.lexists(target):
            print(f"kept    {target}")
        else:
            print(f"copied  {atomic_write(target, content)}")
    print(f"Open them with: cd {shlex.quote(str(args.folder))} && jupyter lab index.ipynb")
    return 0
