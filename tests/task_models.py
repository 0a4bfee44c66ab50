"""Tiny models of each task, saved as their own libraries save them."""

import torch
import transformers

WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "bird",
    "sleeps",
    "runs",
    "sings",
    "in",
    "on",
    "garden",
    "roof",
    "river",
    "query",
    "passage",
    ":",
    ".",
    ",",
    "?",
    "red",
    "quick",
    "slow",
    "engine",
    "built",
    "every",
    "answer",
    "was",
    "right",
    "and",
    "then",
    "lost",
    "my",
    "weights",
    "how",
    "many",
    "people",
    "live",
    "berlin",
]
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "initializer_range": 0.3,
}
MAX_LENGTH = 32


def tiny_bert(folder, architecture="BertModel", words=WORDS, lower=True, **settings):
    torch.manual_seed(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    ids = {word: number for number, word in enumerate(vocabulary)}
    tokenizer = transformers.BertTokenizer(
        vocab=ids, do_lower_case=lower, model_max_length=MAX_LENGTH
    )
    config = transformers.BertConfig(
        vocab_size=len(ids), max_position_embeddings=80, **SIZES, **settings
    )
    getattr(transformers, architecture)(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tiny_embedder(folder, lower=True, include_prompt=True, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    encoder = modules.Transformer(str(tiny_bert(folder / "encoder", lower=lower)))
    pooling = modules.Pooling(SIZES["hidden_size"], "mean", include_prompt)
    steps = [encoder, pooling, modules.Normalize()]
    model = SentenceTransformer(modules=steps, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return folder


def tiny_reranker(folder):
    from sentence_transformers import CrossEncoder

    base = tiny_bert(folder / "encoder", "BertForSequenceClassification", num_labels=1)
    CrossEncoder(str(base), device="cpu").save(str(folder), create_model_card=False)
    return folder


def tiny_text_classifier(folder):
    names = {0: "negative", 1: "neutral", 2: "positive"}
    return tiny_bert(folder, "BertForSequenceClassification", id2label=names)


def tiny_image_classifier(folder):
    torch.manual_seed(0)
    names = {0: "cat", 1: "coffee", 2: "camera", 3: "astronaut"}
    config = transformers.ViTConfig(image_size=32, patch_size=8, id2label=names, **SIZES)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder
