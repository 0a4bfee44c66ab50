import contextlib
import json
import shutil
import string
import sys
import weakref
from types import SimpleNamespace

import nbformat
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbhelpers import NbhelpersError, cast, compare, load_audio, speech
from nbhelpers.speech import pipeline
from nbhelpers.speech.architecture import SIZES, new_citrinet
from nbhelpers.speech.banded import BandedCitrinet, BandedConv
from nbhelpers.speech.checkpoints import import_nemo, load_citrinet, nemo_transcribe
from nbhelpers.speech.citrinet import Citrinet
from nbhelpers.speech.manifest import SHIPPED_MANIFEST, Utterance, read_manifest
from nbhelpers.speech.pipeline import CitrinetRecognizer, pad_batch, transcribe
from nbhelpers.speech.stand_in import fit_citrinet
from trtkit import hub
from trtkit.paths import NOTEBOOKS

CLIPS = read_manifest(SHIPPED_MANIFEST)
TEXTS = [clip.text for clip in CLIPS]


@pytest.fixture(scope="module")
def nemo():
    return load_citrinet(fit_citrinet(CLIPS))


@pytest.fixture(params=["plain", "banded"])
def recognizer(request, nemo):
    network = Citrinet(nemo)
    return CitrinetRecognizer(
        nemo, BandedCitrinet(network) if request.param == "banded" else network
    )


@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_words_equal_nemos(nemo, recognizer, batch_size):
    theirs = nemo_transcribe(nemo, [clip.path for clip in CLIPS], 5)
    assert transcribe(recognizer, CLIPS, batch_size) == theirs == TEXTS


@pytest.mark.parametrize("clip", CLIPS, ids=lambda clip: clip.path.stem)
def test_the_stand_in_has_no_near_tie_in_any_frame(nemo, clip):
    recognizer = CitrinetRecognizer(nemo, Citrinet(nemo))
    inputs = recognizer.features(*pad_batch([load_audio(clip.path)]))
    scores, (frames,) = recognizer.network(*inputs)
    best, second = scores[0, :frames].topk(2).values.unbind(-1)
    assert (best - second).min() > 3


def test_a_fit_that_is_never_sure_fails_and_caches_nothing(tmp_path, monkeypatch):
    monkeypatch.setitem(SIZES, "small", (8, 1, 128, [[3]]))
    monkeypatch.setattr("nbhelpers.speech.stand_in.MAX_CYCLES", 1)
    soundfile.write(tmp_path / "short.wav", load_audio(CLIPS[0].path)[:3200], 16_000)
    too_many_words = Utterance.from_file(tmp_path / "short.wav", TEXTS[0])
    with pytest.raises(NbhelpersError, match=r"still unsure of 1 of 1 clips.*and mister john"):
        fit_citrinet([too_many_words])
    assert not list(tmp_path.rglob("*.nemo"))


def cell_with(words):
    cells = nbformat.read(NOTEBOOKS / "04_citrinet_asr.ipynb", 4).cells
    (source,) = (cell.source for cell in cells if words in cell.source)
    return source


def choose_clips(manifest, pretrained):
    """Run the cell of notebook 04 that chooses the clips, and return its variables."""
    source = cell_with("(MANIFEST)")
    names = {"speech": speech, "clips": CLIPS, "MANIFEST": manifest, "pretrained": pretrained}
    exec(source, names)
    return SimpleNamespace(**names)


def manifest_of(folder, *seconds_and_texts):
    lines = []
    for number, (seconds, text) in enumerate(seconds_and_texts):
        soundfile.write(folder / f"{number}.wav", torch.zeros(int(16_000 * seconds)), 16_000)
        lines.append(json.dumps({"audio_filepath": f"{number}.wav", "text": text}))
    (folder / "manifest.jsonl").write_text("\n".join(lines))
    return folder / "manifest.jsonl"


def test_only_a_pretrained_model_gets_the_manifests_clips(tmp_path):
    unusable = [(31, "too long"), (0.01, "short"), (1, None), (1, "...")]
    manifest = manifest_of(tmp_path, (20, "fine"), *unusable)
    assert choose_clips(manifest, pretrained=False).utterances == CLIPS
    chosen = choose_clips(manifest, pretrained=True)
    assert [clip.text for clip in chosen.listed] == ["fine"]
    assert [clip.text for clip in chosen.utterances] == [*TEXTS, "fine"]


def test_a_manifest_with_no_usable_clip_leaves_the_shipped_ones_and_says_so(tmp_path, capsys):
    assert choose_clips(manifest_of(tmp_path, (31, "too long")), pretrained=True).listed == CLIPS
    assert "1 of the manifest's 1 clips are left out" in capsys.readouterr().out


def test_padding_never_reaches_a_clip(recognizer):
    short = load_audio(CLIPS[1].path)[:16_000]
    long = load_audio(CLIPS[0].path).repeat(3)[:240_000]
    alone, (frames,) = recognizer.network(*recognizer.features(*pad_batch([short])))
    audio, lengths = pad_batch([short, long])
    audio[0, 16_000:].normal_()
    features, counts = recognizer.features(audio, lengths)
    features[0, :, counts[0] :].normal_()
    assert compare(recognizer.network(features, counts)[0][0, :frames], alone[0, :frames], 1e-4)
    assert recognizer(audio, lengths)[0] == recognizer(*pad_batch([short]))[0] != ""


def test_silence_and_clips_out_of_range(recognizer, tmp_path):
    scores, _ = recognizer.network(*recognizer.features(*pad_batch([torch.zeros(16_000)])))
    assert scores.isfinite().all()
    for seconds in (0.01, 31):
        soundfile.write(tmp_path / "a.wav", torch.zeros(int(16_000 * seconds)), 16_000)
        with pytest.raises(NbhelpersError, match=rf"a\.wav lasts {seconds:.2f} s.*0.05 to 30.71"):
            transcribe(recognizer, [Utterance.from_file(tmp_path / "a.wav")])


def test_another_width_and_vocabulary_loads_and_matches(tmp_path):
    made = new_citrinet(["un deux trois"], tmp_path, 48, 3, 40, [[7, 9], [5]])
    for layer in made.modules():
        if isinstance(layer, torch.nn.BatchNorm1d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.02, 0.1)
    made.save_to(str(tmp_path / "mine.nemo"))
    model = load_citrinet(tmp_path / "mine.nemo")
    x = torch.randn(2, 80, 203)
    lengths = torch.tensor([203, 77])
    expected = model(processed_signal=x, processed_signal_length=lengths)[:2]
    for network in (Citrinet(model), BandedCitrinet(Citrinet(model))):
        assert compare(network(x, lengths), expected, 1e-4)
        assert not compare(network(x.flip(1), lengths), expected, 1e-4)


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    return new_citrinet(TEXTS, tmp_path_factory.mktemp("full"), *SIZES["full"]).eval()


def test_the_full_size_is_citrinet_256(full_size):
    assert sum(parameter.numel() for parameter in full_size.parameters()) == 10_259_729


def test_a_laptop_exports_three_blocks_of_a_full_size_model(full_size, tmp_path):
    source = cell_with("banded.onnx")
    exported = []
    names = {"torch": torch, "speech": speech, "cast": cast, "FRAMES": 64, "BATCHES": [1, 2]}
    names |= {"lesson": SimpleNamespace(gpu=False), "folder": tmp_path, "clips": CLIPS}
    names |= {"nemo": full_size, "export_onnx": lambda *call, **_: exported.append(call[:2])}
    exec(source, names)
    ((model, (features, lengths)),) = exported
    assert len(model.blocks) == 3
    assert len(full_size.encoder.encoder) == 23
    assert model.float()(features.float(), lengths)[0].shape == (2, 32, 1025)


def test_what_cannot_be_reproduced_is_refused(nemo, tmp_path, monkeypatch):
    monkeypatch.setattr(nemo.encoder.encoder[2].mconv[-1], "context_window", 128)
    with pytest.raises(NbhelpersError, match=r"Block 2 .* whole utterance"):
        Citrinet(nemo)
    (tmp_path / "bad.nemo").write_text("hello")
    with pytest.raises(NbhelpersError, match=r"cannot load .*bad\.nemo"):
        load_citrinet(tmp_path / "bad.nemo")


@given(half=st.integers(0, 20), stride=st.sampled_from([1, 2]), pieces=st.integers(1, 3))
def test_the_banded_product_is_the_convolution(half, stride, pieces):
    conv = torch.nn.Conv1d(3, 3, 2 * half + 1, stride, half, groups=3, bias=False).double()
    x = torch.randn(2, 3, 64 * pieces).double()
    assert compare(BandedConv(conv, 64)(x.transpose(0, 1)).transpose(0, 1), conv(x), 1e-12)


def test_a_longer_manifest_holds_no_more_audio(monkeypatch):
    alive = weakref.WeakSet()
    peaks = []

    def load(path):
        audio = load_audio(path)
        alive.add(audio)
        return audio

    def count_clips(audio, lengths):
        peaks.append(len(alive))
        return [""] * len(audio)

    count_clips.max_seconds = 30
    monkeypatch.setattr(pipeline, "load_audio", load)
    transcribe(count_clips, CLIPS * 40, batch_size=4)
    assert 4 <= max(peaks) <= 12


def test_without_the_extra_the_error_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "nemo.collections.asr", None)
    monkeypatch.setattr("trtkit.machine.installed_by_make", lambda: False)
    with pytest.raises(NbhelpersError, match=r"Run: python -m pip install .*\[speech\]"):
        import_nemo.__wrapped__()  # not the cached import


def test_a_wordpiece_checkpoint_loads_offline_after_fetch(tmp_path, monkeypatch):
    shutil.copytree(hub.model_folder(hub.WORDPIECE), tmp_path / "models" / hub.WORDPIECE)
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "'", *string.ascii_lowercase]
    (tmp_path / "wpe").mkdir()
    letters = [f"##{letter}" for letter in string.ascii_lowercase]
    (tmp_path / "wpe/vocab.txt").write_text("\n".join([*pieces, *letters, ""]))
    config = new_citrinet(TEXTS, tmp_path, *SIZES["small"]).cfg
    config.tokenizer = {"dir": str(tmp_path / "wpe"), "type": "wpe"}
    config.decoder.num_classes = -1
    with contextlib.chdir(tmp_path / "models/google-bert"):
        import_nemo().models.EncDecCTCModelBPE(config).save_to(str(tmp_path / "wpe.nemo"))

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setenv("NBHELPERS_MODELS", str(tmp_path))
    with pytest.raises(NbhelpersError, match="run nbhelpers fetch again"):
        load_citrinet(tmp_path / "wpe.nemo")
    monkeypatch.setenv("NBHELPERS_MODELS", str(tmp_path / "models"))
    model = load_citrinet(tmp_path / "wpe.nemo")
    heard = transcribe(CitrinetRecognizer(model, Citrinet(model)), CLIPS[:2])
    assert heard == nemo_transcribe(model, [clip.path for clip in CLIPS[:2]], 2)
    assert model.tokenizer.vocab_size == len(pieces) + 26

    # Have the model say "don't", whose apostrophe is a token of its own.
    tokens = torch.tensor(model.tokenizer.text_to_ids("don't"))
    scores = torch.eye(model.tokenizer.vocab_size + 1)[tokens][None].log_softmax(-1)
    frames = torch.tensor([len(tokens)])
    assert transcribe(CitrinetRecognizer(model, lambda *_: (scores, frames)), CLIPS[:1]) == [
        "don't"
    ]
    monkeypatch.setattr(model, "forward", lambda **_: (scores, frames, tokens[None]))
    assert nemo_transcribe(model, [CLIPS[0].path], 1) == ["don't"]
