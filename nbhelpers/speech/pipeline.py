"""From audio files to text, a batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from nbhelpers.speech.aliases import CtcNetwork, NemoModel, Tokenizer
from nbhelpers.speech.audio import load_audio
from nbhelpers.speech.ctc import greedy_decode, join_apostrophes
from nbhelpers.speech.manifest import Utterance
from trtkit.errors import BadInput
from trtkit.prefetch import in_groups, read_ahead
from trtkit.progress import progress

MIN_SECONDS = 0.05  # features are normalised over time, which takes a few frames
READERS = 8  # more threads than this only queue for the GIL, and delay the model's own thread


def pad_batch(clips: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Pad clips with zeros to one length.

    Args:
        clips: 1-D tensors.

    Returns:
        One (batch, samples) tensor, and each clip's own length.

    Example:
        ```python
        audio, lengths = pad_batch([load_audio(clip.path) for clip in clips])
        ```
    """
    audio = torch.nn.utils.rnn.pad_sequence(list(clips), batch_first=True)
    return audio, torch.tensor([len(clip) for clip in clips])


@dataclass
class CitrinetRecognizer:
    """For `transcribe`: NeMo's features and tokenizer, around any form of its network.

    Attributes:
        model: NeMo's model.
        network: What runs in its place, such as a `Citrinet` or an engine.
        buckets: Frames are padded to the smallest of these that holds them, so that an engine
            meets few shapes.
        batch: If given, a short batch is padded to this many rows.
        dtype: The type that `network` takes.

    Example:
        ```python
        recognizer = CitrinetRecognizer(nemo, engine, buckets=[1488], batch=32)
        ```
    """

    model: NemoModel
    network: CtcNetwork
    buckets: Sequence[int] = (512, 1024, 1536, 3072)
    batch: int | None = None
    dtype: torch.dtype = torch.float32

    @property
    def max_seconds(self) -> float:
        """The length of the longest clip that fits the largest bucket."""
        return float((max(self.buckets) - 1) * self.model.cfg.preprocessor.window_stride)

    def features(
        self, audio: torch.Tensor, lengths: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Turn the result of `pad_batch` into `network`'s inputs.

        Args:
            audio: (batch, samples).
            lengths: Each clip's length, in samples.

        Returns:
            The padded features, (batch, 80, frames), and their lengths.

        Raises:
            BadInput: If a clip is longer than the largest bucket.
        """
        device = self.model.device
        features, lengths = self.model.preprocessor(
            input_signal=audio.to(device), length=lengths.to(device)
        )
        longest = int(lengths.max())
        largest = max(self.buckets)
        if longest > largest:
            raise BadInput(f"A clip has {longest} frames; the largest bucket is {largest}.")
        frames = min(size for size in self.buckets if size >= longest)
        spare = max((self.batch or 0) - len(features), 0)
        features = F.pad(features, (0, frames - features.shape[-1], 0, 0, 0, spare))
        return features.to(self.dtype), F.pad(lengths, (0, spare), value=1)

    def __call__(self, audio: torch.Tensor, lengths: torch.Tensor) -> list[str]:
        scores, lengths = self.network(*self.features(audio, lengths))
        count = len(audio)  # any further rows are padding
        decoded = greedy_decode(scores[:count], lengths[:count], blank=scores.shape[-1] - 1)
        to_text = self.model.decoding.decode_tokens_to_str_with_strip_punctuation
        return [join_apostrophes(to_text(tokens)) for tokens in decoded]


@dataclass
class Wav2Vec2Recognizer:
    """For `transcribe`: wav2vec 2.0's tokenizer, around any form of its network.

    Padding would change the words of the base model as it comes, so clips go singly.

    Attributes:
        tokenizer: From `load_wav2vec2`.
        network: Turns one clip, (1, samples), into scores, (1, frames, tokens).
        max_seconds: The longest clip to take.

    Example:
        ```python
        recognizer = Wav2Vec2Recognizer(tokenizer, lambda audio: model(audio).logits)
        ```
    """

    tokenizer: Tokenizer
    network: Callable[[torch.Tensor], torch.Tensor]
    max_seconds: float = 30.5  # an encoder may pad a clip of 30 s to a whole frame

    def __call__(self, audio: torch.Tensor, lengths: torch.Tensor) -> list[str]:
        texts = []
        for padded, length in zip(audio, lengths, strict=True):
            clip = padded[None, :length]
            scores = self.network((clip - clip.mean()) / (clip.var(correction=0) + 1e-7).sqrt())
            frames = torch.tensor([scores.shape[1]])
            (tokens,) = greedy_decode(scores, frames, self.tokenizer.pad_token_id)
            texts.append(self.tokenizer.decode(tokens, group_tokens=False).lower())
        return texts


def transcribe(
    recognizer: CitrinetRecognizer | Wav2Vec2Recognizer,
    utterances: Sequence[Utterance],
    batch_size: int = 32,
) -> list[str]:
    """Transcribe audio files. Similar lengths share a batch, and one batch is read ahead.

    Args:
        recognizer: The model.
        utterances: The files.
        batch_size: The most clips in one call of the model.

    Returns:
        Each utterance's text, in order.

    Raises:
        BadInput: If a clip is unreadable, or too short or too long for the recognizer.
        WrongAnswer: If the model's scores hold NaN or infinity.

    Example:
        ```python
        nemo = load_citrinet()
        transcribe(CitrinetRecognizer(nemo, Citrinet(nemo)), [Utterance.from_file("talk.wav")])
        ```
    """
    for utterance in utterances:
        if not MIN_SECONDS <= utterance.seconds <= recognizer.max_seconds:
            raise BadInput(
                f"{utterance.path} lasts {utterance.seconds:.2f} s; this recognizer takes "
                f"{MIN_SECONDS} to {recognizer.max_seconds:g} s. Split a longer clip first."
            )
    order = sorted(range(len(utterances)), key=lambda index: -utterances[index].seconds)
    groups = in_groups(order, batch_size)
    batches = read_ahead(lambda index: load_audio(utterances[index].path), groups, READERS)
    texts = [""] * len(utterances)
    with torch.no_grad():
        for group, clips in zip(progress(groups, "Transcribing"), batches, strict=True):
            for index, text in zip(group, recognizer(*pad_batch(clips)), strict=True):
                texts[index] = text
    return texts
