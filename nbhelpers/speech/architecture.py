"""An untrained NeMo CitriNet of any size, with a tokenizer for given texts."""

from collections.abc import Sequence
from pathlib import Path

from nbhelpers.speech.aliases import NemoModel
from nbhelpers.speech.audio import SAMPLE_RATE
from nbhelpers.speech.checkpoints import import_nemo

Settings = dict[str, object]
# Width, repeats in a block, tokens, and the kernel size of each block in the three groups.
SIZES: dict[str, tuple[int, int, int, list[Sequence[int]]]] = {
    "small": (64, 2, 128, [[11], [13], [25, 27]]),
    "full": (256, 5, 1024, [range(11, 22, 2), range(13, 26, 2), range(25, 40, 2)]),
}


def new_citrinet(
    texts: Sequence[str],
    folder: Path,
    width: int,
    repeat: int,
    tokens: int,
    groups: Sequence[Sequence[int]],
) -> NemoModel:
    """Make an untrained NeMo CitriNet.

    Args:
        texts: What its tokenizer learns its word pieces from.
        folder: Where the tokenizer's files go.
        width: The channels of each block.
        repeat: The separable convolutions in each block.
        tokens: The size of the vocabulary.
        groups: Each block's kernel size, in groups. The first block of a group halves the frames.

    Returns:
        NeMo's model.
    """
    asr = import_nemo()
    from omegaconf import OmegaConf

    blocks = [_block(width, kernel=5)]
    for first, *others in groups:
        blocks.append(_block(width, kernel=first, repeat=repeat, stride=2))
        blocks += [_block(width, kernel=kernel, repeat=repeat) for kernel in others]
    last = width * 5 // 2
    blocks.append(_block(last, kernel=41))
    _write_tokenizer(texts, folder, tokens)
    config = {
        "sample_rate": SAMPLE_RATE,
        "tokenizer": {"dir": str(folder), "type": "bpe"},
        "validation_ds": {"manifest_filepath": None, "shuffle": False},  # transcribe reads it
        "preprocessor": _module(
            "AudioToMelSpectrogramPreprocessor",
            sample_rate=SAMPLE_RATE,
            window_size=0.025,
            window_stride=0.01,
            features=80,
        ),
        "encoder": _module("ConvASREncoder", feat_in=80, activation="relu", jasper=blocks),
        "decoder": _module("ConvASRDecoder", feat_in=last, num_classes=-1, vocabulary=[]),
    }
    return asr.models.EncDecCTCModelBPE(OmegaConf.create(config))


def _block(filters: int, kernel: int, repeat: int = 1, stride: int = 1) -> Settings:
    return {
        "filters": filters,
        "repeat": repeat,
        "kernel": [kernel],
        "stride": [stride],
        "stride_last": True,
        "dilation": [1],
        "dropout": 0.0,
        "separable": True,
        "residual": repeat > 1,
        "residual_mode": "stride_add",
        "se": True,
    }


def _module(name: str, **settings: object) -> Settings:
    return {"_target_": f"nemo.collections.asr.modules.{name}", **settings}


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
