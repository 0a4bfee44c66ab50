"""Loading CitriNet through NeMo."""

import contextlib
import io
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import ModuleType

from nbhelpers.speech.aliases import NemoModel
from nbhelpers.speech.ctc import join_apostrophes
from trtkit import hub
from trtkit.errors import BadInput, Unavailable, brief
from trtkit.hub import CITRINET
from trtkit.machine import install_command
from trtkit.paths import StrPath, existing_file
from trtkit.progress import quietly


@cache
def import_nemo() -> ModuleType:
    """Return `nemo.collections.asr`, with its start-up notices hidden. It takes up to a minute."""
    try:
        with quietly():
            import nemo.collections.asr as asr
            from nemo.utils import logging
    except ImportError as error:
        install = install_command("speech")
        raise Unavailable(f"NeMo does not import ({brief(error)}). Run: {install}") from error
    logging.set_verbosity(logging.ERROR)
    return asr


def load_citrinet(source: StrPath = CITRINET, device: str = "cpu") -> NemoModel:
    """Load a CitriNet through NeMo, for inference.

    Args:
        source: A `.nemo` file, or a model's name on Hugging Face or NGC.
        device: Where to put it.

    Returns:
        NeMo's model.

    Raises:
        Unavailable: If NeMo is not installed, or the model cannot be downloaded.
        BadInput: If NeMo cannot load the file.

    Example:
        ```python
        nemo = load_citrinet("stt_en_citrinet_256", device="cuda")
        ```
    """
    import_nemo()  # its absence is the first thing to report
    if source in hub.COURSE_MODELS:
        source = next(hub.model_folder(str(source)).glob("*.nemo"))
    if isinstance(source, os.PathLike) or source.endswith(".nemo") or Path(source).is_file():
        model = _from_file(existing_file(source, "checkpoint").absolute(), device)
    else:
        model = _from_name(source, device)
    return model.to(device).eval().requires_grad_(False)


def _from_file(path: Path, device: str) -> NemoModel:
    tokenizer = hub.local_copy(hub.WORDPIECE)
    try:
        # NeMo asks for "bert-base-cased", and a folder of that name is tried before the hub.
        with quietly(), contextlib.chdir(tokenizer.parent if tokenizer else "."):
            return import_nemo().models.ASRModel.restore_from(str(path), map_location=device)
    except Exception as error:  # tar, YAML, Hydra and state-dict errors
        if not tokenizer and _uses_wordpiece(str(path)):  # NeMo's own error hides that cause
            raise Unavailable(
                f"{path} uses WordPiece, for which NeMo downloads {hub.WORDPIECE}. Offline, "
                "run nbhelpers fetch again, and set NBHELPERS_MODELS to its folder."
            ) from error
        raise BadInput(f"NeMo cannot load {path}. {brief(error)}") from error


def _from_name(name: str, device: str) -> NemoModel:
    try:
        with quietly(), contextlib.redirect_stdout(io.StringIO()):
            return import_nemo().models.ASRModel.from_pretrained(name, map_location=device)
    except Exception as error:  # NGC's and Hugging Face's errors share no base class
        raise Unavailable(
            f"{name} could not be downloaded. To use a local copy, give the path of its "
            f".nemo file instead of the name. ({brief(error, 120)})"
        ) from error


def _uses_wordpiece(path: str) -> bool:
    with contextlib.suppress(Exception), quietly():  # a damaged file has no settings to read
        settings = import_nemo().models.ASRModel.restore_from(path, return_config=True)
        return bool(settings.tokenizer.type == "wpe")
    return False


def nemo_transcribe(
    model: NemoModel, audio: StrPath | Sequence[StrPath], batch_size: int
) -> list[str]:
    """Transcribe with NeMo's own pipeline, which is the reference for `transcribe`.

    Args:
        model: NeMo's model.
        audio: A list of audio files, or a manifest.
        batch_size: The most clips in one call of the model.

    Returns:
        Each clip's text. A word that NeMo leaves split at its apostrophe is joined.

    Example:
        ```python
        nemo_transcribe(nemo, ["first.wav", "second.wav"], batch_size=2)
        ```
    """
    given = str(audio) if isinstance(audio, str | os.PathLike) else [str(path) for path in audio]
    with quietly():
        heard = model.transcribe(given, batch_size=batch_size, verbose=False)
    model.eval().requires_grad_(False)  # transcribe leaves the encoder unfrozen and training
    return [join_apostrophes(hypothesis.text) for hypothesis in heard]
