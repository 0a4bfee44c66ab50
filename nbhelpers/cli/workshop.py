"""`nbhelpers fetch` and `init`: getting a room of machines ready."""

import argparse
import shutil

from nbhelpers import hub
from nbhelpers.errors import Unavailable
from nbhelpers.paths import NOTEBOOKS


def fetch(args: argparse.Namespace) -> int:
    """Copy every model into a folder of plain files. Exit 1 if a notebook would lack one."""
    from nbhelpers.vision import mnist

    missing = []
    for name, (_, files) in hub.COURSE_MODELS.items():
        target = args.folder / name
        try:
            for file in files:
                if not (target / file).is_file():
                    source = hub.model_folder(name) / file
                    target.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source, target / ".partial").replace(target / file)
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
    print(f"\nOn each machine: export NBHELPERS_MODELS={args.folder.resolve()} HF_HUB_OFFLINE=1")
    return 1 if missing else 0


def init(args: argparse.Namespace) -> int:
    args.folder.mkdir(parents=True, exist_ok=True)
    for notebook in sorted(NOTEBOOKS.glob("*.ipynb")):
        target = args.folder / notebook.name
        if target.exists() or target.is_symlink():
            print(f"kept    {target}")
        else:
            print(f"copied  {shutil.copyfile(notebook, target)}")
    print(f"Open them with: jupyter lab {args.folder}")
    return 0
