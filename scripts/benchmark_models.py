"""The models of the recorded benchmarks: what each is, and how to load it with its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import torch

from nbhelpers import DISTILBERT, model_folder

Loaded = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
DDPM = "google/ddpm-cifar10-32"
CONVOLUTIONAL = "convolutional networks"
TRANSFORMER = "transformers"
HYBRID = "hybrids"
DIFFUSION = "diffusion U-Nets"
FAMILIES = (CONVOLUTIONAL, TRANSFORMER, HYBRID, DIFFUSION)


@dataclass(frozen=True)
class Model:
    """One benchmarked model.

    Attributes:
        title: Its name in tables.
        family: One of `FAMILIES`.
        batch: The batch size that it is timed at.
        inputs: One sample, and the weights, in words.
        load: Takes a batch size. None for DETR, which benchmark_detr.py loads with its metric.
        search_seconds: The search's budget; 0 for no search.
    """

    title: str
    family: str
    batch: int
    inputs: str
    load: Callable[[int], Loaded] | None
    search_seconds: float = 240


class FirstOutput(torch.nn.Module):
    """Keeps only the first of a model's outputs."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs)[0]


def tokens(batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return 128 random ids for each text, and a mask that keeps at least 40 of them."""
    lengths = torch.randint(40, 129, (batch, 1))
    ids = torch.randint(1000, 20000, (batch, 128))
    mask = (torch.arange(128) < lengths).long()
    return ids, mask


# Each loader imports its own library: they take seconds, and the course does not install diffusers.
def classifier(name: str, batch: int) -> Loaded:
    from nbhelpers.vision import load_classifier

    loaded = load_classifier(f"timm:{name}", pretrained=False, image_size=224)
    return loaded.model, (loaded.photo_batch(batch),)


def distilbert(batch: int) -> Loaded:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    folder = model_folder(DISTILBERT)
    texts = [f"A {word} lesson. " * (3 + 2 * n) for n, word in enumerate(["fine", "dull"] * batch)]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    encoded = tokenizer(
        texts[:batch], return_tensors="pt", padding="max_length", max_length=64, truncation=True
    )
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    return FirstOutput(model), (encoded["input_ids"], encoded["attention_mask"])


def bert_base(batch: int) -> Loaded:
    from transformers import BertConfig, BertModel

    return FirstOutput(BertModel(BertConfig())), tokens(batch)


def minilm(batch: int) -> Loaded:
    from transformers import AutoModel

    return FirstOutput(AutoModel.from_pretrained(MINILM)), tokens(batch)


def whisper_encoder(batch: int) -> Loaded:
    from transformers import WhisperFeatureExtractor, WhisperModel

    from nbhelpers import load_audio
    from nbhelpers.speech import SHIPPED_MANIFEST, read_manifest

    clips = [load_audio(clip.path).numpy() for clip in read_manifest(SHIPPED_MANIFEST)]
    extract = WhisperFeatureExtractor.from_pretrained(WHISPER)
    features = extract(list(islice(cycle(clips), batch)), sampling_rate=16000, return_tensors="pt")
    return FirstOutput(WhisperModel.from_pretrained(WHISPER).encoder), (features["input_features"],)


def ddpm(batch: int) -> Loaded:
    from diffusers import UNet2DModel

    noise = torch.randn(batch, 3, 32, 32)
    step = torch.full((batch,), 500)
    return FirstOutput(UNet2DModel.from_pretrained(DDPM)), (noise, step)


def stable_diffusion(batch: int) -> Loaded:
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)  # version 1.5's sizes
    latents = torch.randn(batch, 4, 64, 64)
    step = torch.full((batch,), 500)
    return FirstOutput(unet), (latents, step, torch.randn(batch, 77, 768))


def from_timm(family: str, **titles: str) -> dict[str, Model]:
    inputs = "224x224 pictures; random weights"
    return {
        name: Model(title, family, batch=32, inputs=inputs, load=partial(classifier, name))
        for name, title in titles.items()
    }


# No rule of the search was written for these.
UNSEEN = {
    **from_timm(
        CONVOLUTIONAL,
        efficientnetv2_rw_t="EfficientNetV2-T",
        regnetx_032="RegNetX-3.2GF",
        resnest26d="ResNeSt-26",
        resnet34="ResNet-34",
        wide_resnet50_2="Wide ResNet-50",
    ),
    **from_timm(TRANSFORMER, deit_small_patch16_224="DeiT-S"),
    **from_timm(HYBRID, mobilevit_s="MobileViT-S"),
    "bert_base": Model(
        "BERT-base", TRANSFORMER, batch=8, inputs="128 tokens; random weights", load=bert_base
    ),
    "minilm": Model("MiniLM", TRANSFORMER, batch=32, inputs="128 tokens; pretrained", load=minilm),
    "whisper_tiny_encoder": Model(
        "Whisper-tiny's encoder",
        TRANSFORMER,
        batch=8,
        inputs="80x3000 features; pretrained",
        load=whisper_encoder,
    ),
    "ddpm_cifar10": Model(
        "DDPM's U-Net",
        DIFFUSION,
        batch=64,
        inputs="32x32 pictures; pretrained",
        load=ddpm,
        search_seconds=1,
    ),
    "stable_diffusion_unet": Model(
        "Stable Diffusion's U-Net",
        DIFFUSION,
        batch=2,
        inputs="64x64 latents; random weights",
        load=stable_diffusion,
        search_seconds=0,
    ),
}
# The rules were written with these in view.
TUNED = {
    **from_timm(
        CONVOLUTIONAL,
        convnext_tiny="ConvNeXt-T",
        densenet121="DenseNet-121",
        efficientnet_b0="EfficientNet-B0",
        mobilenetv2_100="MobileNetV2",
        mobilenetv3_large_100="MobileNetV3",
        regnety_016="RegNetY-1.6GF",
        resnet50="ResNet-50",
        resnext50_32x4d="ResNeXt-50",
        vgg16="VGG-16",
    ),
    **from_timm(
        TRANSFORMER, swin_tiny_patch4_window7_224="Swin-T", vit_base_patch16_224="ViT-B/16"
    ),
    "distilbert": Model(
        "DistilBERT", TRANSFORMER, batch=8, inputs="64 tokens; pretrained", load=distilbert
    ),
    "detr": Model("DETR", HYBRID, batch=1, inputs="800x1056 pictures; pretrained", load=None),
}
MODELS = UNSEEN | TUNED
