"""Loading speech models: CitriNet through NeMo, and wav2vec 2.0."""

import contextlib
import io
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from nbhelpers import hub
from nbhelpers.errors import BadInput, Unavailable, brief
from nbhelpers.paths import StrPath, existing_file
from nbhelpers.progress import quietly
from nbhelpers.speech.ctc import INSTALL


@cache
def import_nemo() -> Any:
    """Return `nemo.collections.asr`, with its start-up notices hidden. It takes up to a minute."""
    try:
        with quietly():
            import nemo.collections.asr as asr
            from nemo.utils import logging
    except ImportError as error:
        raise Unavailable(f"NeMo does not import ({brief(error)}). Run: {INSTALL}") from error
    logging.set_verbosity(logging.ERROR)
    return asr


def load_citrinet(source: StrPath = hub.CITRINET, device: str = "cpu") -> Any:
    """Load a `.nemo` file, a Hugging Face name (`nvidia/...`) or an NGC name, for inference."""
    models = import_nemo().models
    if source in hub.COURSE_MODELS:
        source = next(hub.model_folder(str(source)).glob("*.nemo"))
    if isinstance(source, os.PathLike) or source.endswith(".nemo") or Path(source).is_file():
        path = existing_file(source, "checkpoint")
        try:
            with quietly():
                model = models.ASRModel.restore_from(str(path), map_location=device)
        except Exception as error:  # tar, YAML, Hydra and state-dict errors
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


def nemo_transcribe(model: Any, audio: StrPath | Sequence[StrPath], batch_size: int) -> list[str]:
    """Return the texts that NeMo's own `transcribe` gives for audio files, or for a manifest."""
    given = str(audio) if isinstance(audio, str | os.PathLike) else [str(path) for path in audio]
    with quietly():
        heard = model.transcribe(given, batch_size=batch_size, verbose=False)
    model.eval().requires_grad_(False)  # transcribe leaves the encoder unfrozen and training
    return [hypothesis.text for hypothesis in heard]


class _Scores(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        return self.model(audio).logits


class _NormOverTime(torch.nn.Module):
    """A group norm with one channel a group. TensorRT-RTX's own fails to launch on long clips."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        centred = wide - wide.mean(-1, keepdim=True)
        scale = (centred.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (centred * (scale * self.weight[:, None]) + self.bias[:, None]).to(x.dtype)


def load_wav2vec2() -> tuple[torch.nn.Module, Any]:
    """Return pretrained wav2vec 2.0 as a module from waveform to scores, and its tokenizer."""
    import transformers

    folder = hub.model_folder(hub.WAV2VEC2)
    transformers.logging.disable_progress_bar()
    with quietly():
        model = transformers.AutoModelForCTC.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # Weight normalisation is for training; left in, an FP16 copy would redo it in FP16.
    position = model.wav2vec2.encoder.pos_conv_embed.conv
    torch.nn.utils.parametrize.remove_parametrizations(position, "weight")
    first = model.wav2vec2.feature_extractor.conv_layers[0]
    first.layer_norm = _NormOverTime(first.layer_norm)
    return _Scores(model).eval().requires_grad_(False), tokenizer
