import pytest
import torch

from nbhelpers import NbhelpersError, TrtRunner, build_engine, compare, export_onnx, load_audio
from nbhelpers.speech.ctc import word_error_rate
from nbhelpers.speech.manifest import SHIPPED_MANIFEST, read_manifest
from nbhelpers.speech.pipeline import Wav2Vec2Recognizer, transcribe
from nbhelpers.speech.wav2vec2 import PaddedWav2Vec2, at_any_length, load_wav2vec2


@pytest.fixture
def clip():
    audio = load_audio(read_manifest(SHIPPED_MANIFEST)[1].path)[None]
    return (audio - audio.mean()) / audio.std()


def test_padding_changes_nothing_and_a_longer_clip_is_refused(clip):
    model, _ = load_wav2vec2()
    padded = PaddedWav2Vec2(model, torch.float32)
    assert compare(at_any_length(padded, 80_000)(clip), model(clip).logits, tolerance=1e-3)
    with pytest.raises(NbhelpersError, match="limit here is 16,000"):
        at_any_length(padded, 16_000)(clip)


@pytest.mark.gpu
def test_the_engine_keeps_the_word_error_rate(clip, eval_data, tmp_path):
    model, tokenizer = load_wav2vec2()
    example = (torch.zeros(1, 304_000), torch.tensor([304_000]))
    plan = build_engine(export_onnx(PaddedWav2Vec2(model), example, tmp_path / "m.onnx"))
    engine = at_any_length(TrtRunner(plan, cuda_graph=True), 304_000)
    utterances = read_manifest(eval_data / "speech-dev/manifest.jsonl")
    heard = transcribe(Wav2Vec2Recognizer(tokenizer, engine), utterances)
    errors = word_error_rate([utterance.text for utterance in utterances], heard)
    agreement = compare(engine(clip), model(clip).logits)
    print(errors, agreement)
    assert agreement
    assert errors.percent == pytest.approx(10.7, abs=0.5)
