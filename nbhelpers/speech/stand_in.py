"""Real NeMo CitriNets fitted to a few clips, for where the pretrained one cannot be had.

They memorise their clips and recognise nothing else. They exist because an engine has to be checked
on trained weights: in a deep random network the signal either dies or drowns in rounding error.
"""

import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from nbhelpers.speech.aliases import NemoModel
from nbhelpers.speech.architecture import SIZES, new_citrinet
from nbhelpers.speech.audio import load_audio
from nbhelpers.speech.ctc import greedy_decode, normalize
from nbhelpers.speech.manifest import Utterance
from nbhelpers.speech.pipeline import pad_batch
from trtkit.errors import BadInput, NbhelpersError
from trtkit.paths import atomic_write, cache_folder
from trtkit.prefetch import in_groups
from trtkit.progress import progress, quietly

MAX_UTTERANCES = 50
BATCH = 5
# In every frame, the best token's log-probability must lead the next by this much. No word can
# then change unless a score moves by half of it.
MARGIN = 4.0
STEPS_BETWEEN_CHECKS = 10
MAX_CYCLES = 3


class Batch(NamedTuple):
    """Clips to train on together, and the tokens that they should spell."""

    features: torch.Tensor  # (clips, 80, frames)
    frames: torch.Tensor
    tokens: torch.Tensor  # (clips, the most tokens), on the CPU
    token_counts: torch.Tensor


def fit_citrinet(utterances: Sequence[Utterance], size: str = "small", device: str = "cpu") -> Path:
    """Train a CitriNet until it has memorised some clips, with no near tie that FP16 could tip.

    Args:
        utterances: Up to 50 clips, each with its text.
        size: "small", or "full" for CitriNet-256's shape, which wants a GPU.
        device: Where to train.

    Returns:
        The model's `.nemo` file, which is cached.

    Raises:
        NbhelpersError: If the model never becomes sure of every word. Nothing is cached then.

    Example:
        ```python
        nemo = load_citrinet(fit_citrinet(read_manifest(SHIPPED_MANIFEST)))
        ```
    """
    texts = [normalize(utterance.text or "") for utterance in utterances]
    if size not in SIZES or not 1 <= len(texts) <= MAX_UTTERANCES or not all(texts):
        raise BadInput(
            f"Fitting needs a size from {list(SIZES)}, and 1 to {MAX_UTTERANCES} clips with texts."
        )
    digest = hashlib.sha256(repr((SIZES[size], MARGIN, texts)).encode())
    for utterance in utterances:
        digest.update(utterance.path.read_bytes())
    path = cache_folder("speech", f"memorised-{size}-{digest.hexdigest()[:16]}.nemo")
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder, quietly(), torch.random.fork_rng():
            torch.manual_seed(0)
            model = new_citrinet(texts, Path(folder), *SIZES[size]).to(device)
            _memorise(model, [load_audio(utterance.path) for utterance in utterances], texts)
            model.save_to(f"{folder}/model.nemo")
            atomic_write(path, Path(folder, "model.nemo").read_bytes())
    return path


def _memorise(model: NemoModel, clips: list[torch.Tensor], texts: list[str]) -> None:
    model.eval()
    batches = []
    order = sorted(range(len(clips)), key=lambda index: len(clips[index]))
    for chosen in in_groups(order, BATCH):
        audio, lengths = (t.to(model.device) for t in pad_batch([clips[i] for i in chosen]))
        features, frames = model.preprocessor(input_signal=audio, length=lengths)
        spellings = [torch.tensor(model.tokenizer.text_to_ids(texts[i])) for i in chosen]
        tokens, token_counts = pad_batch(spellings)
        batches.append(Batch(features, frames, tokens, token_counts))

    # Start each block near its shortcut, so that a hundred layers train in a few hundred steps.
    for block in model.encoder.encoder:
        if block.res is not None:
            torch.nn.init.constant_(block.mconv[-2].weight, 0.2)
            torch.nn.init.dirac_(block.res[0][0].conv.weight)
            torch.nn.init.constant_(block.res[0][1].bias, 1.0)

    steps = 120 + 60 * len(batches)
    for _ in range(MAX_CYCLES):
        if _train_until_sure(model, batches, steps):
            return
    unsure = [
        texts[index]
        for chosen, batch in zip(in_groups(order, BATCH), batches, strict=True)
        for index, margin in zip(chosen, _margins(model, batch), strict=True)
        if margin < MARGIN
    ]
    raise NbhelpersError(
        f"After {MAX_CYCLES * steps} steps the stand-in is still unsure of {len(unsure)} of "
        f"{len(texts)} clips, so FP16 could change its words. The first is {unsure[0]!r}. Check "
        "that each text is what its clip says, or fit fewer clips."
    )


def _train_until_sure(model: NemoModel, batches: list[Batch], steps: int) -> bool:
    """Train for one cycle of the learning rate at most. Say whether every clip has its margin."""
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for step in progress(range(1, steps + 1), "Memorising the clips"):
        model.train(step <= 0.7 * steps)  # finish with the batch statistics that inference uses
        batch = batches[int(torch.randint(len(batches), ()))]
        optimizer.zero_grad()
        with torch.enable_grad():
            _loss(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        due = step % STEPS_BETWEEN_CHECKS == 0
        if due and all(min(_margins(model, each)) >= MARGIN for each in batches):
            return True
    return False


def _loss(model: NemoModel, batch: Batch) -> torch.Tensor:
    """Return CTC's loss, plus one that widens the margin of each clip that is spelled right.

    CTC alone leaves near ties, since it does not care which frame a token falls on.
    """
    scores, frames, right = _spell(model, batch)
    loss = F.ctc_loss(
        scores.transpose(0, 1),
        batch.tokens.to(scores.device),
        frames,
        batch.token_counts,
        blank=scores.shape[-1] - 1,
        zero_infinity=True,
    )
    for clip_scores, length, is_right in zip(scores, frames, right, strict=True):
        if is_right:
            loss = loss - clip_scores[:length].amax(-1).mean()
    return loss


@torch.no_grad()
def _margins(model: NemoModel, batch: Batch) -> list[float]:
    """Return each clip's smallest lead of a frame's best token over the next; 0 if misspelled."""
    model.eval()
    scores, frames, right = _spell(model, batch)
    best, second = scores.topk(2).values.unbind(-1)
    return [
        float(leads[:length].min()) if is_right else 0.0
        for leads, length, is_right in zip(best - second, frames, right, strict=True)
    ]


def _spell(model: NemoModel, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, list[bool]]:
    """Return a batch's log-probabilities, their lengths, and whether each clip spells its text."""
    scores, frames, _ = model(processed_signal=batch.features, processed_signal_length=batch.frames)
    spelled = greedy_decode(scores.detach(), frames, blank=scores.shape[-1] - 1)
    right = [
        heard == tokens[:count].tolist()
        for heard, tokens, count in zip(spelled, batch.tokens, batch.token_counts, strict=True)
    ]
    return scores, frames, right
