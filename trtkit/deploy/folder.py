"""A saved folder on disk: replacing one save with the next, and leaving the user's files alone.

A file system changes one name at a time, and a save has several files. So for a moment each file
becomes a link through `.saving/current`, which leads to the old save and then, in one step, to the
new. Whenever the process is killed, every name in the folder belongs to the same save.
"""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trtkit.deploy.manifest import (
    EXAMPLES,
    MANIFEST,
    Manifest,
    checksum,
    fingerprint,
    read_manifest,
)
from trtkit.errors import BadInput
from trtkit.paths import atomic_write

WORK = ".saving"
SERVER = "server.py"
MODEL_FILES = ("model.onnx", "model.plan", "model.plan.json", "model.pt2", EXAMPLES)
# Only earlier releases wrote runtime.py and ort_session.py.
EDITABLE = ("run.py", "check.py", "runtime.py", "ort_session.py", "report.md")
RESERVED = (MANIFEST, "requirements.txt", "run.py", "check.py", "report.md", *MODEL_FILES)
# The compiled kernels that run.py adds, under their name of today and that of earlier releases.
KERNELS = re.compile(r"[0-9a-f]{32}\.kernels|kernels(-[\dx]*)*\.bin")


def is_rebuild(source: Path, plan: Path) -> bool:
    """Say whether `plan` is a saved folder's, and `source` is the ONNX file beside it."""
    if plan.name != "model.plan" or "model.plan" not in read_manifest(plan.parent).get("files", ()):
        return False
    return source.resolve() == (plan.parent / "model.onnx").resolve()


def rehash_plan(folder: Path) -> None:
    """Make a plan that has been rebuilt for this machine a part of the folder's save."""
    manifest = read_manifest(folder)
    if "checksums" in manifest:
        for name in ("model.plan", "model.plan.json"):
            manifest["checksums"][name] = checksum(folder / name)
        atomic_write(folder / MANIFEST, json.dumps(manifest, indent=1).encode())


def has_own_server(folder: Path) -> bool:
    """Say whether the folder has a server.py that its owner put there, or has edited."""
    path = folder / SERVER
    saved = fingerprints_in(read_manifest(folder)).get(SERVER)
    return os.path.lexists(path) and not (path.is_file() and fingerprint(path) == saved)


def files_in(root: Path) -> set[str]:
    """Return the relative path of each file under `root`."""
    return {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}


def require_replaceable(folder: Path, names: Iterable[str] = RESERVED) -> None:
    """Refuse a folder in which writing these files would destroy some of the user's work."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file. Give a folder to save to.")
    recover(folder)
    for name in sorted(set(names) - _saved_files(folder)):
        if os.path.lexists(folder / name):
            raise BadInput(
                f"{folder} already holds {name}, which is not from an earlier save. "
                "Move it away, or save to another folder."
            )
    for name, recorded in fingerprints_in(read_manifest(folder)).items():
        path = folder / name
        if name != SERVER and path.exists() and fingerprint(path) != recorded:
            raise BadInput(f"{path} has been edited. Move it away, or save to another folder.")
    for name, recorded in read_manifest(folder).get("checksums", {}).items():
        path = folder / name
        if path.exists() and checksum(path) != recorded:
            raise BadInput(f"{path} has changed. Move it away, or save to another folder.")


def require_unread(folder: Path, read: Iterable[Path]) -> None:
    """Refuse to save over a file that the save is made from."""
    replaced = {(folder / name).resolve() for name in _saved_files(folder)}
    for path in read:
        if path.resolve() in replaced:
            raise BadInput(f"{path} is what this command reads. Save to another folder.")


def fingerprints_in(manifest: Manifest) -> dict[str, str]:
    """Return the hash of each file that a user may edit. Earlier releases kept run.py's at most."""
    script = {"run.py": manifest["run_sha256"]} if "run_sha256" in manifest else {}
    return manifest.get("fingerprints", script)


def recover(folder: Path) -> None:
    """Clear up after a save that was killed, unless the folder is read-only or being saved."""
    if (folder / WORK).is_dir():
        with suppress(OSError, BadInput), _work_folder(folder):
            pass


def replace_with(folder: Path, staging: Path) -> None:
    """Make the files of `staging` the folder's save."""
    new = files_in(staging)
    require_replaceable(folder, new)
    if (folder / WORK).exists():
        raise BadInput(f"Another save to {folder} is under way, or {WORK} there cannot be removed.")
    with _work_folder(folder) as work:
        old = _saved_files(folder)
        shutil.move(staging, work / "new")
        try:
            for name in old:
                _with_parent(work / "old" / name).hardlink_to((folder / name).resolve())
            _link(work / "current", work / "old", work)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            # This file system has no links, so the best that it offers is one file at a time.
            for name in old - new:
                (folder / name).unlink()
            for name in new:
                (work / "new" / name).replace(_with_parent(folder / name))
            return
        for name in old | new:
            _link(folder / name, work / "current" / name, work)
        _link(work / "current", work / "new", work)


def _saved_files(folder: Path) -> set[str]:
    """Return the files that are there of an earlier save, with the kernels that run.py added."""
    manifest = read_manifest(folder)
    if not manifest:
        return set()
    names = {MANIFEST, "requirements.txt", *manifest["files"]}
    if has_own_server(folder):
        names.discard(SERVER)
    names = {name for name in names if not Path(name).anchor and ".." not in Path(name).parts}
    paths = [folder / name for name in names]
    paths += [inner for path in paths for inner in path.rglob("*")]
    paths += [path for path in folder.iterdir() if KERNELS.fullmatch(path.name)]
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}


@contextmanager
def _work_folder(folder: Path) -> Iterator[Path]:
    """Lock the work folder. Afterwards, put each file in place of its link and clear up."""
    work = folder / WORK
    try:
        lock = FileLock(_with_parent(work / "lock"), timeout=0).acquire()
    except Timeout:
        raise BadInput(f"Another save to {folder} is under way.") from None
    with lock:
        try:
            yield work
        finally:
            names = files_in(work / "old") | files_in(work / "new")
            # run.py goes first, since it looks for the rest beside its real self.
            for name in sorted(names, key=lambda name: name != "run.py"):
                link = folder / name
                file = work / "current" / name
                if link.is_symlink() and WORK in link.readlink().parts:
                    if file.exists():
                        file.replace(link)
                    else:
                        link.unlink()
            shutil.rmtree(work, ignore_errors=True)


def _link(path: Path, target: Path, work: Path) -> None:
    """Turn `path` into a link to `target`, in one step."""
    (work / "link").symlink_to(os.path.relpath(target, path.parent), target.parent == work)
    (work / "link").replace(_with_parent(path))


def _with_parent(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
