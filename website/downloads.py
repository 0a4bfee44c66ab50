"""What a reader can download: each notebook, and the whole course as an archive."""

import io
import os
import subprocess
import zipfile
from pathlib import Path

from mkdocs.exceptions import PluginError

FOLDER = "tensorrt-course"  # what the archive unpacks to
ARCHIVE = f"downloads/{FOLDER}.zip"
ARCHIVE_BUTTON = (
    f"[Download the course]({ARCHIVE}){{ .md-button .md-button--primary download }}\n\n"
    f"The archive unpacks to `{FOLDER}`, which is a copy of the repository."
)


def notebook_copy(notebook: Path) -> str:
    """Return where the site keeps a notebook's own file."""
    return f"downloads/{notebook.name}"


def notebook_buttons(notebook: Path) -> str:
    """Return the Markdown of the buttons at the top of a notebook's page."""
    return (
        f"[Download this notebook](../{notebook_copy(notebook)}){{ .md-button download }}\n"
        f"[Download the course](../{ARCHIVE}){{ .md-button download }}"
    )


def with_archive_button(readme: str) -> str:
    """Return the README with the archive's button under its title and first paragraph."""
    blocks = readme.split("\n\n")
    return "\n\n".join([*blocks[:2], ARCHIVE_BUTTON, *blocks[2:]])


def archive(root: Path) -> bytes:
    """Zip the files that git tracks, so that nothing which a notebook left behind is published.

    Args:
        root: The top of a git checkout.

    Returns:
        The archive, which holds the files as they are on disk.

    Raises:
        PluginError: If git tracks nothing there.
    """
    listing = subprocess.run(["git", "ls-files", "-z"], cwd=root, capture_output=True)
    names = [os.fsdecode(name) for name in listing.stdout.split(b"\0") if name]
    if not names:
        raise PluginError(
            f"The site's archive holds the files that git tracks, and it tracks none in {root}. "
            "Build the site in a clone, or run `git init && git add .` first."
        )
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
        for name in names:
            if (root / name).is_file():  # a deletion may not be committed yet
                zipped.write(root / name, f"{FOLDER}/{name}")
    return content.getvalue()
