"""Real NeMo CitriNets fitted to a few clips, for where the pretrained one cannot be had.

They memorise their clips and recognise nothing else. They exist because an engine has to be checked
on trained weights: in a deep random network the signal either dies or drowns in rounding error.
"""

import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from nbhelpers.errors import BadInput
from nbhelpers.loading import in_groups
from nbhelpers.paths import cache_folder, write_whole
from nbhelpers.progress import progress, quietly
from nbhelpers.speech.audio import SAMPLE_RATE, load_audio
from nbhelpers.speech.checkpoints import import_nemo
from nbhelpers.speech.ctc import normalize
from nbhelpers.speech.manifest import Utterance
from nbhelpers.speech.pipeline import pad_batch

MAX_UTTERANCES = 50
BATCH = 5
# Width, repeats in a block, tokens, and the kernel size of each block in the three groups.
SIZES: dict[str, tuple[int, int, int, list[Sequence[int]]]] = {
    "small": (64, 2, 128, [[11], [13], [25, 27]]),
    "full": (256, 5, 1024, [range(11, 22, 2), range(13, 26, 2), range(25, 40, 2)]),
}


def fit_citrinet(utterances: Sequence[Utterance], size: str = "small", device: str = "cpu") -> Path:
    """Train a CitriNet on `device` to memorise up to 50 `utterances`. Return its `.nemo` file.

    `size` is "small", or "full" for CitriNet-256's shape, which wants a GPU. The file is cached.
    """
    texts = [normalize(utterance.text or "") for utterance in utterances]
    if size not in SIZES or not 1 <= len(texts) <= MAX_UTTERANCES or not all(texts):
        raise BadInput(
            f"Fitting needs a size from {list(SIZES)}, and 1 to {MAX_UTTERANCES} clips with texts."
        )
    digest = hashlib.sha256(repr((SIZES[size], texts)).encode())
    for utterance in utterances:
        digest.update(utterance.path.read_bytes())
    path = cache_folder("speech", f"memorised-{size}-{digest.hexdigest()[:16]}.nemo")
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder, quietly(), torch.random.fork_rng():
            torch.manual_seed(0)
            model = new_citrinet(texts, Path(folder), *SIZES[size]).to(device)
            _memorise(model, [load_audio(utterance.path) for utterance in utterances], texts)
            model.save_to(f"{folder}/model.nemo")
            write_whole(path, Path(folder, "model.nemo").read_bytes())
    return path


def new_citrinet(
    texts: Sequence[str],
    folder: Path,
    width: int,
    repeat: int,
    tokens: int,
    groups: Sequence[Sequence[int]],
) -> Any:
    """Return an untrained NeMo CitriNet, with a tokenizer for `texts` that is kept in `folder`."""
    asr = import_nemo()
    from omegaconf import OmegaConf

    def block(filters: int, kernel: int, repeat: int = 1, stride: int = 1) -> dict[str, Any]:
        sizes = {"filters": filters, "repeat": repeat, "kernel": [kernel], "stride": [stride]}
        fixed = {"dilation": [1], "dropout": 0.0, "separable": True, "stride_last": True}
        residual = {"residual": repeat > 1, "residual_mode": "stride_add"}
        return {**sizes, **fixed, **residual, "se": True}

    def module(name: str, **settings: Any) -> dict[str, Any]:
        return {"_target_": f"nemo.collections.asr.modules.{name}", **settings}

    body = [block(width, k, repeat, 2 if k == group[0] else 1) for group in groups for k in group]
    last = width * 5 // 2
    blocks = [block(width, 5), *body, block(last, 41)]
    _write_tokenizer(texts, folder, tokens)
    config = {
        "sample_rate": SAMPLE_RATE,
        "tokenizer": {"dir": str(folder), "type": "bpe"},
        "validation_ds": {"manifest_filepath": None, "shuffle": False},  # transcribe reads it
        "preprocessor": module(
            "AudioToMelSpectrogramPreprocessor",
            sample_rate=SAMPLE_RATE,
            window_size=0.025,
            window_stride=0.01,
            features=80,
        ),
        "encoder": module("ConvASREncoder", feat_in=80, activation="relu", jasper=blocks),
        "decoder": module("ConvASRDecoder", feat_in=last, num_classes=-1, vocabulary=[]),
    }
    return asr.models.EncDecCTCModelBPE(OmegaConf.create(config))


def _write_tokenizer(texts: Sequence[str], folder: Path, tokens: int) -> None:
    """Learn word pieces; where the texts have too few, unused ones make up the number."""
    import sentencepiece

    def train(unused: int) -> list[str]:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_prefix=folder / "tokenizer",
            model_type="bpe",
            vocab_size=tokens,
            hard_vocab_limit=False,
            character_coverage=1.0,
            user_defined_symbols=[f"<unused{number}>" for number in range(unused)],
            bos_id=-1,
            eos_id=-1,
            minloglevel=2,
        )
        lines = (folder / "tokenizer.vocab").read_text(encoding="utf-8").splitlines()
        return [line.partition("\t")[0] for line in lines]

    pieces = train(unused=tokens - len(train(unused=0)))
    (folder / "vocab.txt").write_text("\n".join(pieces), encoding="utf-8")


def _memorise(model: Any, clips: list[torch.Tensor], texts: list[str]) -> None:
    model.eval()
    batches: list[Any] = []
    order = sorted(range(len(clips)), key=lambda index: len(clips[index]))
    for chosen in in_groups(order, BATCH):
        audio, lengths = (t.to(model.device) for t in pad_batch([clips[i] for i in chosen]))
        targets = pad_batch([torch.tensor(model.tokenizer.text_to_ids(texts[i])) for i in chosen])
        batches.append((*model.preprocessor(input_signal=audio, length=lengths), *targets))

    # Start each block near its shortcut, so that a hundred layers train in a few hundred steps.
    for block in model.encoder.encoder:
        if block.res is not None:
            torch.nn.init.constant_(block.mconv[-2].weight, 0.2)
            torch.nn.init.dirac_(block.res[0][0].conv.weight)
            torch.nn.init.constant_(block.res[0][1].bias, 1.0)

    steps = 120 + 60 * len(batches)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    with torch.enable_grad():
        for step in progress(range(steps), "Memorising the clips"):
            model.train(step < 0.7 * steps)  # finish with the batch statistics that inference uses
            features, frames, labels, counts = batches[int(torch.randint(len(batches), ()))]
            scores, frames, _ = model(processed_signal=features, processed_signal_length=frames)
            blank = scores.shape[-1] - 1
            labels = labels.to(model.device)
            loss = F.ctc_loss(scores.transpose(0, 1), labels, frames, counts, blank, "mean", True)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
