"""NeMo-style manifests: a JSON object a line, with `audio_filepath` and `text`."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nbhelpers.speech.audio import duration
from trtkit.errors import BadInput
from trtkit.paths import DATA, StrPath, atomic_write, existing_file

SHIPPED_MANIFEST = DATA / "speech" / "manifest.jsonl"
"""The path of a manifest of five clips of read English, which come with the course."""
MAX_BYTES = 500_000_000
ROUNDING_SECONDS = 0.5  # how far a stated duration may be from the true one


@dataclass(frozen=True, slots=True)
class Utterance:
    """An audio file's `path`, its length in `seconds`, and the `text` said in it, if known."""

    path: Path
    seconds: float
    text: str | None = None

    @classmethod
    def from_file(cls, path: StrPath, text: str | None = None) -> "Utterance":
        """Return the utterance in the audio file `path`, whose length is read from the file."""
        return cls(Path(path).expanduser(), duration(path), text)


def read_manifest(path: StrPath) -> list[Utterance]:
    """Return the utterances of a manifest, a file of up to 500 MB with a JSON object on each line.

    Each has an "audio_filepath", absolute or from the manifest's folder, and may have a "text".
    """
    path = existing_file(path, "manifest")
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path} is over {MAX_BYTES // 10**6} MB, the limit. Split it first.")
    raw = path.read_bytes()
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        number = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {number}: not UTF-8. Save the file as UTF-8.") from None
    utterances = []
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line := line.strip().lstrip("\ufeff"):
            try:
                utterances.append(_parse(line, path.resolve().parent))
            except BadInput as error:
                raise BadInput(f"{path}, line {number}: {error}") from None
    if not utterances:
        raise BadInput(f"The manifest {path} lists no audio.")
    return utterances


def write_manifest(utterances: Iterable[Utterance], path: StrPath) -> Path:
    """Write a manifest in the plain form that NeMo's own reader takes."""
    entries = (
        {"audio_filepath": str(u.path.resolve()), "duration": u.seconds, "text": u.text or ""}
        for u in utterances
    )
    return atomic_write(path, "".join(f"{json.dumps(entry)}\n" for entry in entries).encode())


def _parse(line: str, folder: Path) -> Utterance:
    try:
        entry = json.loads(line)
    except ValueError as error:
        raise BadInput(f"each line must be one JSON object ({error}).") from None
    if not isinstance(entry, dict) or not isinstance(entry.get("audio_filepath"), str):
        raise BadInput('each line must be a JSON object with an "audio_filepath".')
    if not isinstance(entry.get("text"), str | None):
        raise BadInput(f'"text" must be a string, not {entry["text"]!r}.')
    audio = folder / Path(entry["audio_filepath"]).expanduser()
    if not audio.exists():  # a relative path written on Windows
        audio = folder / entry["audio_filepath"].replace("\\", "/")
    utterance = Utterance.from_file(audio, entry.get("text"))
    stated = entry.get("duration")
    differs = isinstance(stated, int | float) and abs(stated - utterance.seconds) > ROUNDING_SECONDS
    if entry.get("offset") or ("offset" in entry and differs):
        raise BadInput('"offset" picks a part of a file, which is not supported. Cut the clip out.')
    if differs:
        warnings.warn(
            f"{audio} lasts {utterance.seconds:.2f} s, but the manifest says {stated:g} s. "
            "If the file was cut or replaced, its text no longer matches it.",
            stacklevel=3,
        )
    return utterance
