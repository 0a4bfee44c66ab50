"""Loading CitriNet through NeMo."""

import contextlib
import io
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from nbhelpers.speech.ctc import join_apostrophes
from trtkit import hub
from trtkit.errors import BadInput, Unavailable, brief
from trtkit.hub import CITRINET
from trtkit.machine import install_command
from trtkit.paths import StrPath, existing_file
from trtkit.progress import quietly


@cache
def import_nemo() -> Any:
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


def load_citrinet(source: StrPath = CITRINET, device: str = "cpu") -> Any:
    """Return NeMo's model on `device`, from a `.nemo` file or a Hugging Face or NGC name."""
    models = import_nemo().models
    if source in hub.COURSE_MODELS:
        source = next(hub.model_folder(str(source)).glob("*.nemo"))
    if isinstance(source, os.PathLike) or source.endswith(".nemo") or Path(source).is_file():
        path, tokenizer = existing_file(source, "checkpoint"), hub.local_copy(hub.WORDPIECE)
        whole = str(path.absolute())
        try:
            # NeMo asks for "bert-base-cased", and a folder of that name is tried before the hub.
            with quietly(), contextlib.chdir(tokenizer.parent if tokenizer else "."):
                model = models.ASRModel.restore_from(whole, map_location=device)
        except Exception as error:  # tar, YAML, Hydra and state-dict errors
            if not tokenizer and _uses_wordpiece(whole):  # NeMo's own error hides that cause
                raise Unavailable(
                    f"{path} uses WordPiece, for which NeMo downloads {hub.WORDPIECE}. Offline, "
                    "run nbhelpers fetch again, and set NBHELPERS_MODELS to its folder."
                ) from error
            raise BadInput(f"NeMo cannot load {path}. {brief(error)}") from error
    else:
        try:
            with quietly(), contextlib.redirect_stdout(io.StringIO()):
                model = models.ASRModel.from_pretrained(source, map_location=device)
        except Exception as error:
            raise Unavailable(
                f"{source} could not be downloaded. To use a local copy, give the path of its "
                f".nemo file instead of the name. ({brief(error, 120)})"
            ) from error
    return model.to(device).eval().requires_grad_(False)


def _uses_wordpiece(path: str) -> bool:
    with contextlib.suppress(Exception), quietly():  # a damaged file has no settings to read
        settings = import_nemo().models.ASRModel.restore_from(path, return_config=True)
        return bool(settings.tokenizer.type == "wpe")
    return False


def nemo_transcribe(model: Any, audio: StrPath | Sequence[StrPath], batch_size: int) -> list[str]:
    """Return the texts that NeMo's `model` gives for `audio`: a list of files, or a manifest.

    A word that NeMo leaves split at its apostrophe is joined, as `transcribe` joins it.
    """
    given = str(audio) if isinstance(audio, str | os.PathLike) else [str(path) for path in audio]
    with quietly():
        heard = model.transcribe(given, batch_size=batch_size, verbose=False)
    model.eval().requires_grad_(False)  # transcribe leaves the encoder unfrozen and training
    return [join_apostrophes(hypothesis.text) for hypothesis in heard]
