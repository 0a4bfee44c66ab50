"""NeMo-style manifests: a JSON object a line, with `audio_filepath` and `text`."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path

from nbhelpers.speech.audio import duration
from trtkit.errors import BadInput
from trtkit.paths import DATA, StrPath, existing_file

SHIPPED_MANIFEST = DATA / "speech" / "manifest.jsonl"
"""The path of a manifest of five clips of read English, which come with the course."""
MAX_BYTES = 500_000_000
ROUNDING_SECONDS = 0.5  # how far a stated duration may be from the true one


@dataclass(frozen=True, slots=True)
class Utterance:
    """One audio file.

    Attributes:
        path: The file.
        seconds: Its length.
        text: What is said in it, if that is known.

    Example:
        ```python
        clip = Utterance.from_file("talk.wav")
        ```
    """

    path: Path
    seconds: float
    text: str | None = None

    @classmethod
    def from_file(cls, path: StrPath, text: str | None = None) -> "Utterance":
        """Describe an audio file, whose header gives its length.

        Args:
            path: The file.
            text: What is said in it.

        Returns:
            The utterance.

        Raises:
            BadInput: If the file is missing, or is not audio.
        """
        return cls(Path(path).expanduser(), duration(path), text)


def read_manifest(path: StrPath) -> list[Utterance]:
    """Read a manifest: a UTF-8 file of up to 500 MB, with a JSON object on each line.

    Args:
        path: The manifest. Each line has an "audio_filepath", absolute or from the manifest's
            folder, and may have a "text".

    Returns:
        Its utterances, in order.

    Raises:
        BadInput: If it is too large, empty or not UTF-8, or if a line is wrong, which it names.

    Example:
        ```python
        clips = read_manifest(SHIPPED_MANIFEST)
        print(clips[0].seconds, clips[0].text)
        ```
    """
    path = existing_file(path, "manifest")
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path} is over {MAX_BYTES // 10**6} MB, the limit. Split it first.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8, at byte {error.start}. Save it as UTF-8.") from None

    folder = path.resolve().parent
    utterances = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            utterances.append(_parse(line, folder))
        except BadInput as error:
            raise BadInput(f"{path}, line {number}: {error}") from None
    if not utterances:
        raise BadInput(f"The manifest {path} lists no audio.")
    return utterances


def _parse(line: str, folder: Path) -> Utterance:
    try:
        entry = json.loads(line)
    except ValueError as error:
        raise BadInput(f"each line must be one JSON object ({error}).") from None
    if not isinstance(entry, dict) or not isinstance(entry.get("audio_filepath"), str):
        raise BadInput('each line must be a JSON object with an "audio_filepath".')
    if not isinstance(entry.get("text"), str | None):
        raise BadInput(f'"text" must be a string, not {entry["text"]!r}.')
    utterance = Utterance.from_file(_audio_path(entry["audio_filepath"], folder), entry.get("text"))

    stated = entry.get("duration")
    differs = isinstance(stated, int | float) and abs(stated - utterance.seconds) > ROUNDING_SECONDS
    starts_late = bool(entry.get("offset"))
    ends_early = "offset" in entry and differs
    if starts_late or ends_early:
        raise BadInput('"offset" picks a part of a file, which is not supported. Cut the clip out.')
    if differs:
        warnings.warn(
            f"{utterance.path} lasts {utterance.seconds:.2f} s, but the manifest says "
            f"{stated:g} s. If the file was cut or replaced, its text no longer matches it.",
            stacklevel=3,
        )
    return utterance


def _audio_path(name: str, folder: Path) -> Path:
    path = folder / Path(name).expanduser()
    if path.exists():
        return path
    return folder / name.replace("\\", "/")  # a relative path written on Windows
