"""Notebook 15's own functions, run with the pretrained model on the shipped clips."""

import ast
import json
import shutil
import wave
from functools import partial
from types import ModuleType, SimpleNamespace

import pytest
import torch
import transformers

from nbhelpers import (
    CudaGraph,
    TrtRunner,
    build_engine,
    cast,
    compare,
    export_onnx,
    load_audio,
    model_folder,
    speech,
    what_ran,
)
from trtkit.paths import NOTEBOOKS

NOTEBOOK = NOTEBOOKS / "15_whisper.ipynb"
RATE = 16_000
CLIPS = speech.read_manifest(speech.SHIPPED_MANIFEST)
SHORT_CLIP = CLIPS[1]


def is_definition(node, given):
    if isinstance(node, ast.Assign):
        name = ast.unparse(node.targets[0])
        return name.isupper() and name not in given
    return isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)


def load_notebook(device, **constants):
    """Run the notebook's imports, definitions and constants, with `constants` for its own."""
    checkpoint = model_folder("openai/whisper-base")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(checkpoint)
    notebook = ModuleType("notebook")
    notebook.model = model.to(device).eval().requires_grad_(False)
    notebook.processor = transformers.WhisperProcessor.from_pretrained(checkpoint)
    notebook.device = device
    notebook.lesson = SimpleNamespace(pick=lambda quick, **larger: quick)
    notebook.recognizer_name = "Eager FP32"
    vars(notebook).update(constants)
    for cell in json.loads(NOTEBOOK.read_bytes())["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "code" and not source.startswith("# needs:"):
            body = [node for node in ast.parse(source).body if is_definition(node, constants)]
            exec(compile(ast.Module(body, []), NOTEBOOK.name, "exec"), vars(notebook))
    encoder = notebook.Encoder().eval()
    notebook.recognize = notebook.make_recognizer(encoder, notebook.Step().eval(), torch.float32)
    return notebook


def generated(notebook, clips):
    return notebook.transcribe(partial(notebook.with_generate, notebook.model), clips)


def long_recording(notebook, seconds):
    """Return a recording of the clips in turn, and what `generate` hears in them one by one."""
    pairs = zip(CLIPS, generated(notebook, CLIPS), strict=True)
    heard_alone = [speech.Utterance(clip.path, clip.seconds, text) for clip, text in pairs]
    return notebook.join_clips(heard_alone, seconds)


def write_wav(path, waveform):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((waveform * 32767).short().numpy().tobytes())
    return path


@pytest.fixture(scope="module")
def notebook():
    return load_notebook("cpu", BATCH=1)


def test_no_words_are_lost_at_the_joins_of_a_long_recording(notebook, tmp_path):
    recording, text = long_recording(notebook, seconds=55)
    assert len(speech.split_at_pauses(recording)) == 3

    heard = notebook.show_recording(write_wav(tmp_path / "long.wav", recording))
    assert speech.word_error_rate([text], [heard]).errors == 0

    cut_blindly = " ".join(notebook.hear(recording.split(30 * RATE)))
    assert speech.word_error_rate([text], [cut_blindly]).errors > 0


def test_a_transcript_that_fills_the_cache_says_so():
    notebook = load_notebook("cpu", BATCH=1, SLOTS=9)
    (heard,) = notebook.transcribe(notebook.recognize, [SHORT_CLIP])
    assert heard.startswith("He was not an ill")
    assert heard.endswith("[The cache is full, so the rest of this clip is missing.]")
    assert [heard] == generated(notebook, [SHORT_CLIP])


def test_a_transcript_that_ends_in_the_last_slot_is_whole(notebook):
    (word,) = notebook.processor.tokenizer.encode(" man", add_special_tokens=False)
    (text,) = notebook.to_texts([[word] * (notebook.MAX_TOKENS - 1) + [notebook.END]])
    assert text.endswith("man")


def test_a_clip_over_the_window_is_refused_and_not_cut_short(notebook):
    with pytest.raises(ValueError, match="split_at_pauses"):
        notebook.log_mel([torch.zeros(30 * RATE + 1)])


def test_a_folder_has_a_row_for_each_recording_whatever_is_in_it(notebook, tmp_path):
    (tmp_path / "a broken.mp3").write_bytes(b"no sound")
    shutil.copy(SHORT_CLIP.path, tmp_path / "b speech.FLAC")
    write_wav(tmp_path / "c silence.wav", torch.zeros(40 * RATE))
    (tmp_path / "notes.txt").write_text("not a recording")

    broken, spoken, silent = notebook.show_folder(str(tmp_path)).frame.itertuples()

    assert "not a readable audio file" in broken.error
    assert spoken.file == "b speech.FLAC"
    assert speech.word_error_rate([SHORT_CLIP.text], [spoken.text]).errors == 0
    assert silent.text == ""
    assert silent.error == ""


def test_a_folder_with_nothing_to_hear_says_why(notebook, tmp_path):
    assert "no such folder" in notebook.show_folder("")
    assert "no such folder" in notebook.show_folder(str(tmp_path / "missing"))
    assert "has no .flac" in notebook.show_folder(str(tmp_path))


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    """Return the notebook with both parts in TensorRT, and a batch that the clips do not fill."""
    folder = tmp_path_factory.mktemp("whisper")
    notebook = load_notebook("cuda", BATCH=4)
    encoder = cast(notebook.Encoder(), torch.float16)
    step = cast(notebook.Step(), torch.float16)
    features = notebook.log_mel([load_audio(clip.path) for clip in CLIPS[:4]]).half()
    decoder = notebook.Decoder(step, torch.float16)
    call = (decoder.text[0], notebook.POSITIONS[0], *decoder.cache.clone(), *decoder.cross)

    encoder_path = export_onnx(encoder, features, folder / "encoder.onnx", check=False)
    step_path = export_onnx(step, call, folder / "step.onnx", check=False)
    encoder_runner = TrtRunner(build_engine(encoder_path))
    notebook.step_runner = TrtRunner(build_engine(step_path))
    context = notebook.step_runner.context()
    notebook.recognize = notebook.make_recognizer(encoder_runner, context, torch.float16)
    return notebook


@pytest.mark.gpu
def test_the_engines_write_the_words_of_generate(on_gpu):
    heard = on_gpu.transcribe(on_gpu.recognize, CLIPS)
    assert speech.word_error_rate(generated(on_gpu, CLIPS), heard).errors <= 1


@pytest.mark.gpu
def test_the_step_engine_is_right_in_a_cuda_graph_up_to_the_last_slot(on_gpu):
    features = on_gpu.log_mel([load_audio(clip.path) for clip in CLIPS[:4]])
    reference = on_gpu.Decoder(on_gpu.Step().eval(), torch.float32)
    reference.start(on_gpu.Encoder().eval()(features), 4)
    for position in on_gpu.POSITIONS:
        reference.advance(position)
    decoder = on_gpu.Decoder(on_gpu.step_runner.context(), torch.float16)
    decoder.start(reference.cross, 4)
    decoder.cache.copy_(reference.cache)

    graph = CudaGraph(decoder, reference.text[0], on_gpu.POSITIONS[0])
    for place in (0, 8, on_gpu.SLOTS - 1):
        call = (reference.text[place], on_gpu.POSITIONS[place])
        compare(graph(*call), reference(*call)).require()
    assert what_ran(graph).backend == "tensorrt"


@pytest.mark.gpu
def test_the_engines_transcribe_a_recording_of_ten_minutes(on_gpu, tmp_path):
    recording, text = long_recording(on_gpu, seconds=600)
    heard = on_gpu.show_recording(write_wav(tmp_path / "long.wav", recording))
    assert speech.word_error_rate([text], [heard]).percent <= 2
