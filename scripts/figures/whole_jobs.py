"""Whole jobs, from raw input to the answer, against the tools that people use for them."""

from figures.markdown import score_cell, speed_cell, table
from figures.recordings import Recording, Row
from nbhelpers import passed
from trtkit.measure.tables import three_figures

# The scopes and labels of the notebooks' cells.
SENTENCES = "texts to vectors, sentences"
PASSAGES = "texts to vectors, passages"
ENCODE = "sentence-transformers FP16, best batch size"
TENSORRT_LAYOUTS = ["TensorRT FP16, buckets", "TensorRT FP16, packed"]
EAGER_LAYOUTS = ["Eager FP16, buckets", "Eager FP16, packed"]
PREDICT = "Saved folder, model.predict"
OVER_HTTP = "Saved folder, /v1/embeddings"
OPENAI_RATE = r"The openai client, and TensorRT on the GPU: ([\d,]+) texts a second"

FILES_TO_TEXT = "files to text"
GENERATE = "generate FP16"
FASTER_WHISPER = "faster-whisper FP16, batched"
CTRANSLATE2 = "CTranslate2 FP16, in our pipeline"
EAGER_WHISPER = "Eager FP16, CUDA graph"
ALL_TENSORRT = "TensorRT FP16, encoder and step"

CITRINET = "CitriNet-256 (not pretrained)"
NEMO = "NeMo transcribe"
TORCH_TENSORRT = "Torch-TensorRT FP16"

FILES_TO_SCORES = "JPEG files to scores"
DATALOADER = "DataLoader, eager FP16"
CPU_DECODING = ["DataLoader, bytes in, engine", "Threads, bytes in, engine"]
GPU_DECODING = "GPU decoding, engine"


def whole_jobs() -> str:
    """The headline: each job's usual tool against TensorRT in the notebook's pipeline."""
    lines = [*_embedding_lines(), *_speech_lines(), *_image_lines()]
    headings = ["Job", "Usual tool", "Speed-up", "Its speed", "With TensorRT"]
    return f"{table(headings, lines)}\n\n{_without_tensorrt()}"


def _without_tensorrt() -> str:
    """Say what the same pipelines give with no compiler at all."""
    sentences, *_ = _speeds(Recording("14"), SENTENCES, ENCODE, EAGER_LAYOUTS, "texts")
    speech, *_ = _speeds(Recording("15"), FILES_TO_TEXT, FASTER_WHISPER, EAGER_WHISPER, "files")
    return (
        f"With no TensorRT, eager PyTorch in the same pipelines gives {sentences} on sentences, "
        f"and {speech} over faster-whisper."
    )


def _embedding_lines() -> list[list[str]]:
    recording = Recording("14")
    jobs: list[tuple[str, str, str | list[str]]] = [
        ("Embed sentences, MiniLM", SENTENCES, TENSORRT_LAYOUTS),
        ("Embed passages, MiniLM", PASSAGES, TENSORRT_LAYOUTS),
        ("Embed sentences with a saved folder's `predict`", SENTENCES, PREDICT),
    ]
    return [
        [job, "sentence-transformers, FP16", *_speeds(recording, scope, ENCODE, label, "texts")]
        for job, scope, label in jobs
    ]


def _speech_lines() -> list[list[str]]:
    whisper = Recording("15")
    tools = {
        FASTER_WHISPER: "faster-whisper, FP16",
        GENERATE: "Transformers' `generate`, FP16, same batch size",
    }
    lines = []
    for label, tool in tools.items():
        speeds = _speeds(whisper, FILES_TO_TEXT, label, ALL_TENSORRT, "files")
        lines.append(["Transcribe, whisper-base", tool, *speeds])

    citrinet = Recording("04")
    citrinet.rows(model=CITRINET, scope=FILES_TO_TEXT)  # a pretrained model has another name
    speeds = _speeds(citrinet, FILES_TO_TEXT, NEMO, TORCH_TENSORRT, "files")
    return [*lines, [f"Transcribe, {CITRINET}", "NeMo, FP32", *speeds]]


def _image_lines() -> list[list[str]]:
    recording = Recording("12")
    jobs: dict[str, str | list[str]] = {
        "Classify JPEGs, ResNet-50": CPU_DECODING,
        "Classify JPEGs, decoding on the GPU (the pixels differ slightly)": GPU_DECODING,
    }
    lines = []
    for job, labels in jobs.items():
        speeds = _speeds(recording, FILES_TO_SCORES, DATALOADER, labels, "images")
        lines.append([job, "`DataLoader`, FP16", *speeds])
    return lines


def _speeds(
    recording: Recording, scope: str, baseline: str, variants: str | list[str], unit: str
) -> list[str]:
    """Return the speed-up of the fastest of the variants, the baseline's speed, and its own."""
    theirs = recording.fastest(scope=scope, label=baseline)
    ours = recording.fastest(scope=scope, label=variants)
    speeds = [f"{three_figures(row['per_second'])} {unit}/s" for row in (theirs, ours)]
    return [f"**{recording.speedup(ours, theirs):.1f}x**", *speeds]


def _ratio_cell(recording: Recording, row: Row | None, baseline: Row) -> str:
    if row is None or not passed(row):
        return ""
    return f"{recording.speedup(row, baseline):.2f}x"


def embeddings() -> str:
    """Notebook 14: every step and backend, on both collections."""
    recording = Recording("14")
    backends = ("Eager", "torch.compile", "TensorRT")
    required = [f"{name} FP16, {layout}" for layout in ("buckets", "packed") for name in backends]
    sentences = recording.rows(*required, PREDICT, OVER_HTTP, scope=SENTENCES)
    passages = recording.rows(*required, PREDICT, scope=PASSAGES)
    passages_by_label = {row["label"]: row for row in passages}
    baselines = [recording.fastest(scope=scope, label=ENCODE) for scope in (SENTENCES, PASSAGES)]

    lines = []
    for on_sentences in sentences:
        label = on_sentences["label"]
        cells = [label]
        pair = (on_sentences, passages_by_label.get(label))
        for row, baseline in zip(pair, baselines, strict=True):
            cells += [speed_cell(row, "per_second"), _ratio_cell(recording, row, baseline)]
        lines.append(cells)

    headings = ["Variant", "Sentences/s", "Ratio", "Passages/s", "Ratio"]
    counts = [f"{row['batch']:,}" for row in baselines]
    best_batches = [int(row["note"].removeprefix("Batch ")) for row in baselines]
    return (
        f"{table(headings, lines)}\n\n"
        f"The jobs are {counts[0]} sentences and {counts[1]} passages, for which the library's "
        f"best batch sizes were {best_batches[0]:,} and {best_batches[1]:,}. Through the `openai` "
        f"client, a shorter job ran at {recording.printed(OPENAI_RATE)} sentences/s."
    )


def whisper() -> str:
    """Notebook 15: from files to text, with the word error rate."""
    recording = Recording("15")
    rows = recording.rows(ALL_TENSORRT, CTRANSLATE2, scope=FILES_TO_TEXT)
    baselines = [
        recording.fastest(scope=FILES_TO_TEXT, label=label) for label in (GENERATE, FASTER_WHISPER)
    ]
    lines = [
        [
            row["label"],
            speed_cell(row, "per_second"),
            speed_cell(row, "audio_per_second"),
            *(_ratio_cell(recording, row, baseline) for baseline in baselines),
            score_cell(row, "wer"),
        ]
        for row in rows
    ]
    headings = ["Variant", "Files/s", "Audio s/s", "Over `generate`", "Over faster-whisper"]
    batch = recording.fastest(scope="encoder")["batch"]
    at_once = recording.fastest(scope="files to text, in one batch")
    return (
        f"{table([*headings, 'Word error rate %'], lines)}\n\n"
        f"The job is {at_once['batch']} files, in batches of {batch}. Given all of them as one "
        f"batch, `generate` reaches {three_figures(at_once['per_second'])} files/s."
    )


def whisper_parts() -> str:
    """Notebook 15: the encoder and the decoder step, each on every backend."""
    recording = Recording("15")
    lines = []
    for backend in ("Eager", "torch.compile", "TensorRT"):
        (encoder,) = recording.rows(scope="encoder", label=f"{backend} FP16")
        (step,) = recording.rows(scope="one step", label=f"{backend} FP16, CUDA graph")
        lines.append([backend, speed_cell(encoder), speed_cell(step)])
    return table(["Backend, FP16", "Encoder, ms", "One decoder step, ms"], lines)


def speech_files() -> str:
    """Notebook 04: CitriNet from files to text."""
    return _rates(Recording("04"), FILES_TO_TEXT, NEMO, "Files")


def image_files() -> str:
    """Notebook 12: ResNet-50 from JPEG files to scores."""
    recording = Recording("12")
    workers = recording.fastest(scope=FILES_TO_SCORES, label=DATALOADER)["note"]
    rates = _rates(recording, FILES_TO_SCORES, DATALOADER, "Images")
    return f"{rates} Each `DataLoader` has {workers}."


def _rates(recording: Recording, scope: str, baseline_label: str, unit: str) -> str:
    baseline = recording.fastest(scope=scope, label=baseline_label)
    lines = [
        [row["label"], speed_cell(row, "per_second"), _ratio_cell(recording, row, baseline)]
        for row in recording.rows(scope=scope)
    ]
    rates = table(["Variant", f"{unit}/s", "Ratio"], lines)
    return f"{rates}\n\nThe job is {baseline['batch']:,} files."


def serving() -> str:
    """Notebook 11: each server at the load where it gave the most replies."""
    loads = Recording("11").note("load")["rows"]
    columns = ["per second", "p99 ms", "mean batch", "model busy %", "HTTP busy %"]
    lines = []
    rates = []
    for server in ("one at a time", "batching"):
        own_loads = [load for load in loads if load["server"] == server]
        peak = max(own_loads, key=lambda load: load["per second"])
        lines.append([server, peak["clients"], *(three_figures(peak[name]) for name in columns)])
        rates.append(peak["per second"])
    headings = ["Server", "Clients", "Replies/s", "p99 ms", "Mean batch"]
    peaks = table([*headings, "Model busy %", "HTTP busy %"], lines)
    return f"{peaks}\n\nBatching gives {rates[1] / rates[0]:.2f}x the throughput."


BLOCKS = [whole_jobs, embeddings, whisper, whisper_parts, speech_files, image_files, serving]
