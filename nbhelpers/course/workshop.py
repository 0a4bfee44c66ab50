"""`nbhelpers fetch` and `init`: getting a room of machines ready."""

import argparse
import os
import shlex
import shutil
from pathlib import Path

from trtkit import hub
from trtkit.errors import Unavailable
from trtkit.paths import DOCS, NOTEBOOKS, atomic_write

MOVED_LINKS = {
    b"](../docs/": b"](docs/",  # in a notebook
    b"](../notebooks/": b"](../",  # in the manual
    b"](../../notebooks/": b"](../../",  # in a recipe
}


def fetch(args: argparse.Namespace) -> int:
    """Download every model of the course into `args.folder`, as plain files.

    Returns:
        The exit status: 1 if a notebook would lack a model, and otherwise 0.
    """
    from nbhelpers.vision import mnist

    missing = set()
    for name in hub.COURSE_MODELS:
        try:
            _fetch_model(name, args.folder / name)
        except Unavailable as error:
            missing.add(name)
            print(f"MISSING  {error}")
        else:
            print(f"have     {name}")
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


def _fetch_model(name: str, target: Path) -> None:
    try:
        hub.download(name, into=target)
    except Unavailable:  # this machine may have it already, in NBHELPERS_MODELS or the hub's cache
        source = hub.model_folder(name)
        shutil.copytree(source, target, copy_function=_copy_whole, dirs_exist_ok=True)


def _copy_whole(source: str, target: str) -> None:
    atomic_write(target, Path(source).read_bytes())


def init(args: argparse.Namespace) -> int:
    """Copy the notebooks to `args.folder`, and the manual below them. No file is ever replaced.

    Returns:
        The exit status, 0.
    """
    sources = {args.folder / path.name: path for path in sorted(NOTEBOOKS.glob("*.ipynb"))}
    for path in sorted([*DOCS.glob("*.*"), *DOCS.glob("recipes/*.md")]):
        sources[args.folder / "docs" / path.relative_to(DOCS)] = path
    for target, source in sources.items():
        if os.path.lexists(target):
            print(f"kept    {target}")
        else:
            atomic_write(target, _with_moved_links(source.read_bytes()))
            print(f"copied  {target}")
    print(f"Open them with: cd {shlex.quote(str(args.folder))} && jupyter lab index.ipynb")
    return 0


def _with_moved_links(page: bytes) -> bytes:
    """Correct a page's links: the manual was beside the notebooks' folder, and is now inside it."""
    for old, new in MOVED_LINKS.items():
        page = page.replace(old, new)
    return page
