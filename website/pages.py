"""MkDocs' hooks: make the site's pages from the files of the repository.

A page keeps its file's path, so a link that works on GitHub works here, and MkDocs checks it.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import api_pages
import downloads
import navigation
import notebook_page
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ["README.md", "CHANGELOG.md", "data/README.md", "docs/**/*.*", "notebooks/*.ipynb"]
# JupyterLab needs these above a heading. Here the heading has that id itself.
ANCHOR = re.compile(r'^<a id=".+"></a>\n\n(?=#)', re.MULTILINE)
IMAGE_FILE = re.compile(r'<img [^>]*src="(?!data:)(?P<source>[^"]+)"[^>]*>(?!</a>)')
THEME_SEARCH_WORKER = re.compile(r"assets/javascripts/workers/(?P<name>search\.\w+\.min\.js)")

Content = str | bytes


class GeneratedFile(File):
    """A file that exists only in memory. Text is a page of Markdown, and bytes are copied."""

    def __init__(self, name: str, content: Content, config: MkDocsConfig) -> None:
        self._is_page = isinstance(content, str)
        super().__init__(name, None, config.site_dir, config.use_directory_urls)
        if isinstance(content, str):
            content = ANCHOR.sub("", content).encode()
        self.content_bytes = content

    def is_documentation_page(self) -> bool:
        return self._is_page


def on_config(config: MkDocsConfig) -> None:
    """Set the menu."""
    config.nav = navigation.menu(ROOT)


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add every page, figure and download."""
    for name, content in _contents():
        files.append(GeneratedFile(name, content, config))


def on_page_content(html: str, **_: object) -> str:
    """Link each image to its file, which a phone can enlarge."""
    return IMAGE_FILE.sub(r'<a class="enlarge" href="\g<source>">\g<0></a>', html)


def on_post_page(html: str, **_: object) -> str:
    """Have the page search with static/search_worker.js, which wraps the theme's worker."""
    return THEME_SEARCH_WORKER.sub(r"search_worker.js?\g<name>", html)


def _contents() -> Iterator[tuple[str, Content]]:
    for pattern in SOURCES:
        for path in sorted(ROOT.glob(pattern)):
            yield from _made_from(path)
    yield from api_pages.pages(ROOT).items()
    yield downloads.ARCHIVE, downloads.archive(ROOT)


def _made_from(path: Path) -> Iterator[tuple[str, Content]]:
    name = path.relative_to(ROOT).as_posix()
    if name == "README.md":
        yield name, downloads.with_archive_button(path.read_text(encoding="utf-8"))
    elif path.suffix == ".md":
        yield name, path.read_text(encoding="utf-8")
    elif path.suffix == ".ipynb":
        page = notebook_page.NotebookPage(path)
        yield name, page.markdown
        yield downloads.notebook_copy(path), path.read_bytes()
        for figure, image in page.figures.items():
            yield f"notebooks/{figure}", image
    else:
        yield name, path.read_bytes()
