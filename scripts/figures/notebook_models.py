"""The models that the notebooks time alone, with their inputs already on the GPU."""

from figures.markdown import score_cell, speed_cell, table, times_by_batch
from figures.recordings import Recording, Row
from figures.whole_jobs import CITRINET

CONTENDERS = ["torch.compile", "tensorrt"]


def notebook_models() -> str:
    """Each backend's fastest form of a model, in the notebooks that give it to both."""
    resnet = Recording("07")
    lines = [
        _best_of_each("ResNet-50, batch 1", resnet, model="ResNet-50", batch=1),
        _best_of_each("ResNet-50, batch 128", resnet, model="ResNet-50", batch=128),
        _best_of_each(f"{CITRINET}, batch 128", Recording("04"), model=CITRINET, batch=128),
        _best_of_each("ResNet-18, batch 32", Recording("05"), model="resnet18 at 224", batch=32),
        _best_of_each("DistilBERT, 8 texts of 64 tokens", Recording("08"), batch=8),
        _best_of_each("DETR, one 800x1056 image", Recording("10"), batch=1),
    ]
    headings = ["Model", "Notebook", "Eager FP32, ms", "`torch.compile`, ms", "TensorRT, ms"]
    return table([*headings, "Ratio"], lines)


def _best_of_each(name: str, recording: Recording, **where: object) -> list[str]:
    eager = recording.fastest(backend="eager", precision="fp32", **where)
    compiled = recording.fastest(backend="torch.compile", **where)
    engine = recording.fastest(backend="tensorrt", **where)
    times = [speed_cell(row) for row in (eager, compiled, engine)]
    return [name, recording.number, *times, f"{recording.speedup(engine, compiled):.2f}"]


def detection() -> str:
    """Notebook 10: DETR's accuracy."""
    recording = Recording("10")
    eager = recording.fastest(backend="eager", precision="fp32")
    engine = recording.fastest(backend="tensorrt")
    return (
        f"On 50 images of COCO val2017, DETR's mAP is {eager['map']:.1f} in FP32 and "
        f"{engine['map']:.1f} in that engine."
    )


def torch_tensorrt() -> str:
    """Notebook 01: ResNet-50 through Torch-TensorRT."""
    recording = Recording("01")
    compiled = recording.fastest(backend="torch.compile", batch=128)
    engine = recording.fastest(backend="torch-tensorrt", batch=128)
    return (
        f"{times_by_batch(recording.rows(), 'top1', 'Top-1 %')}\n\n"
        f"At batch 128, Torch-TensorRT's best row has {recording.speedup(engine, compiled):.2f}x "
        "the speed of `torch.compile`'s."
    )


def through_onnx() -> str:
    """Notebook 03: ResNet-50 through ONNX."""
    return times_by_batch(Recording("03").rows(scope="on device"))


def rewrites() -> str:
    """Notebook 07: ResNet-50 after each rewrite."""
    forms: dict[tuple[int, str], dict[str, Row]] = {}
    for row in Recording("07").rows(model="ResNet-50", backend=CONTENDERS):
        rewrite = row["label"].partition(", ")[2] or "none"
        forms.setdefault((row["batch"], rewrite), {})[row["backend"]] = row
    lines = []
    for batch, rewrite in sorted(forms, key=lambda form: -form[0]):
        by_backend = forms[batch, rewrite]
        lines.append([batch, rewrite, *(speed_cell(by_backend.get(name)) for name in CONTENDERS)])
    return table(["Batch", "Rewrite", "`torch.compile`, ms", "TensorRT, ms"], lines)


def citrinet() -> str:
    """Notebook 04: CitriNet from features to scores."""
    return times_by_batch(Recording("04").rows(model=CITRINET, scope="on device"))


def wav2vec2() -> str:
    """Notebook 04: wav2vec 2.0, with its word error rate."""
    return times_by_batch(Recording("04").rows(model="wav2vec 2.0"), "wer", "Word error rate %")


def quantized_vit() -> str:
    """Notebook 06: ViT-B/16 in FP16, INT8 and FP8."""
    recording = Recording("06")
    model = "ViT-B/16"
    half = recording.fastest(model=model, precision="fp16")
    engine = recording.fastest(model=model, precision=["int8", "fp8"], backend="tensorrt")
    compiled = recording.fastest(model=model, precision=["int8", "fp8"], backend="torch.compile")
    return (
        f"{times_by_batch(recording.rows(model=model), 'top1', 'Top-1 %')}\n\n"
        f"**TensorRT in {engine['precision'].upper()} has {recording.speedup(engine, half):.2f}x "
        f"the speed of the best FP16 row**, and its top-1 changes by {-engine['drop']:+.2f} "
        f"points. `torch.compile` in {compiled['precision'].upper()} has "
        f"{recording.speedup(compiled, half):.2f}x, with a change of {-compiled['drop']:+.2f}."
    )


def quantized_minilm() -> str:
    """Notebook 06: MiniLM in FP16, INT8 and FP8."""
    rows = Recording("06").rows(model="MiniLM")
    lines = [[row["label"], speed_cell(row), score_cell(row, "cosine", decimals=3)] for row in rows]
    return table(["Variant", f"Batch {rows[0]['batch']}, ms", "Cosine with FP32"], lines)


def quantized_resnet() -> str:
    """Notebook 06: ResNet-50's engine in each precision, and the accuracy of its INT8 recipes."""
    recording = Recording("06")
    recipes = recording.note("int8")
    headings = [heading[0].upper() + heading[1:] for heading in recipes[0]]
    scores = table(headings, [list(recipe.values()) for recipe in recipes])
    return f"{times_by_batch(recording.rows(model='ResNet-50'))}\n\n{scores}"


def generation() -> str:
    """Notebook 13: one step of a language model, its first token and a whole reply."""
    recording = Recording("13")
    scopes = ["one step", "first token", "whole reply"]
    variants: dict[str, dict[str, Row]] = {}
    for scope in scopes:
        for row in recording.rows(scope=scope):
            variants.setdefault(row["label"], {})[scope] = row
    lines = [
        [label, *(speed_cell(by_scope.get(scope)) for scope in scopes)]
        for label, by_scope in variants.items()
    ]
    tokens = recording.fastest(scope="whole reply")["tokens"]
    headings = ["Variant", "One step, ms", "First token, ms", f"{tokens} tokens, ms"]
    compiled = recording.fastest(scope="one step", backend="torch.compile")
    engine = recording.fastest(scope="one step", backend="tensorrt")
    return (
        f"{table(headings, lines)}\n\nFor one step, TensorRT has "
        f"{recording.speedup(engine, compiled):.2f}x the speed of `torch.compile`."
    )


def saved() -> str:
    """Notebooks 08 and 11: the time of a saved folder beside that of the row that it came from."""
    lines = [
        [number, row["label"], speed_cell(row), speed_cell(row, "saved_ms")]
        for number in ("08", "11")
        for row in Recording(number).rows(saved=True)
    ]
    return table(["Notebook", "What was saved", "Before saving, ms", "Loaded again, ms"], lines)


BLOCKS = [
    notebook_models,
    detection,
    torch_tensorrt,
    through_onnx,
    rewrites,
    citrinet,
    wav2vec2,
    quantized_vit,
    quantized_minilm,
    quantized_resnet,
    generation,
    saved,
]
