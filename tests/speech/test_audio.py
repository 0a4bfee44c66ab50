import gc
import json
import os
import shutil
import sys
import warnings

import av
import numpy as np
import psutil
import pytest
import soundfile
import torch

from nbhelpers import NbhelpersError, load_audio
from nbhelpers.speech.ctc import greedy_decode, word_error_rate
from nbhelpers.speech.manifest import SHIPPED_MANIFEST, Utterance, read_manifest
from nbhelpers.speech.pipeline import Wav2Vec2Recognizer, transcribe


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 44_100, 2, None),
        ("a.wav", 48_000, 1, "FLOAT"),
        ("a.flac", 8_000, 1, None),
        ("a.ogg", 44_100, 2, None),
        ("a.mp3", 44_100, 2, None),
    ],
)
def test_a_tone_keeps_its_length_pitch_and_level(tmp_path, name, rate, channels, subtype):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(20 * rate) / rate)
    soundfile.write(tmp_path / name, np.tile(tone[:, None], channels), rate, subtype)
    audio = load_audio(tmp_path / name)
    assert audio.dtype == torch.float32
    assert audio.shape == (20 * 16_000,)
    assert torch.fft.rfft(audio).abs().argmax() == 20 * 440
    assert float(audio.std()) == pytest.approx(tone.std(), rel=0.05)


def test_an_ogg_of_one_page_loses_no_more_than_its_last_3_ms(tmp_path):
    click = np.eye(1, 44_100, 4410)[0]
    soundfile.write(tmp_path / "a.ogg", click, 44_100)
    audio = load_audio(tmp_path / "a.ogg")  # FFmpeg trims one short block too many
    assert 16_000 - 48 <= len(audio) <= 16_000
    assert audio.argmax() == 1600


def test_bad_audio_is_named(tmp_path):
    path = tmp_path / "bad.wav"
    for said, samples in {"no samples": [], "NaN": [np.nan] * 9, "limit": [0.0] * 3601}.items():
        soundfile.write(path, np.array(samples), 1 if said == "limit" else 16_000, "FLOAT")
        with pytest.raises(NbhelpersError, match=rf"bad\.wav.*{said}"):
            load_audio(path)
    path.write_bytes(b"hello")
    with pytest.raises(NbhelpersError, match=r"bad\.wav is not a readable"):
        load_audio(path)


def encoded(path, codec, rate=48_000):
    """Write six seconds of noise, and return the file's bytes."""
    noise = np.random.RandomState(0).uniform(-0.3, 0.3, (1, 96_000)).astype("float32")
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(noise, "flt", "mono")
        frame.sample_rate = 16_000
        frame.pts = 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return path.read_bytes()


@pytest.mark.parametrize(
    ("name", "codec", "damage"),
    [
        ("a.opus", "libopus", "hole"),
        ("a.webm", "libopus", "hole"),
        ("a.webm", "libopus", "cut"),
        ("a.m4a", "aac", "hole"),
        ("a.flac", "flac", "cut"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, name, codec, damage):
    with pytest.raises(NbhelpersError, match=rf"{name} should last 6\.0\d s, but only"):
        load_audio(damaged(tmp_path / name, codec, damage))


def damaged(path, codec, damage):
    content = encoded(path, codec)
    half = len(content) // 2
    rest = bytes(4096) + content[half + 4096 :] if damage == "hole" else b""
    path.write_bytes(content[:half] + rest)
    return path


@pytest.mark.parametrize("damage", ["hole", "cut"])
def test_a_short_mp3_gives_what_is_left_with_a_warning(tmp_path, damage):
    path = damaged(tmp_path / "a.mp3", "mp3", damage)
    with pytest.warns(UserWarning, match=r"a\.mp3 should last 6\.0\d s, but only"):
        seconds = len(load_audio(path)) / 16_000
    assert 3.5 < seconds < 5.85 if damage == "hole" else 2.5 < seconds < 3.5


@pytest.mark.filterwarnings("error")
def test_an_mp3_is_whole_whatever_follows_it(tmp_path):
    path = tmp_path / "a.mp3"
    content = encoded(path, "mp3")
    lyrics = b"LYRICSBEGININD0000210LYR00011hello world000040LYRICS200TAG" + bytes(125)
    for tail, seconds in ((bytes(2000), 6), (lyrics, 6), (content, 12)):
        path.write_bytes(content + tail)
        assert len(load_audio(path)) / 16_000 == pytest.approx(seconds, abs=0.05)


def test_a_file_that_changes_its_rate_is_refused(tmp_path):
    path = tmp_path / "a.mp3"
    path.write_bytes(encoded(path, "mp3") + encoded(path, "mp3", 16_000))
    with pytest.raises(NbhelpersError, match="not a readable"):
        load_audio(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_messy_manifest_scores_as_a_clean_one(tmp_path, encoding):
    clean = read_manifest(SHIPPED_MANIFEST)
    (tmp_path / "clips").symlink_to(SHIPPED_MANIFEST.parent)
    lines = [
        json.dumps({"audio_filepath": f"clips\\{u.path.name}", "text": f"“{u.text.upper()}!”"})
        for u in clean
    ]
    (tmp_path / "m.json").write_bytes("\r\n\r\n".join(lines).encode(encoding))
    messy = read_manifest(tmp_path / "m.json")
    assert [u.seconds for u in messy] == [u.seconds for u in clean]
    heard = [u.text.replace("amiable", "able") for u in clean]
    assert (
        repr(word_error_rate([u.text for u in messy], heard)) == "WER 2.8% (2 errors in 71 words)"
    )


def test_a_manifest_that_is_not_utf_8_is_refused(tmp_path):
    (tmp_path / "m.json").write_text('{"audio_filepath": "a.wav"}', encoding="utf-16")
    with pytest.raises(NbhelpersError, match=r"m\.json is not UTF-8.*Save it as UTF-8"):
        read_manifest(tmp_path / "m.json")


def test_reading_a_manifest_decodes_no_clip(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(av.filter, "Graph")
        clips = read_manifest(SHIPPED_MANIFEST)
    assert [clip.seconds for clip in clips] == [len(load_audio(c.path)) / 16_000 for c in clips]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("[1,", "one JSON object"),
        ('{"text": "a"}', "audio_filepath"),
        ('{"audio_filepath": "absent.wav"}', "does not exist"),
        ('{"audio_filepath": "CLIP", "offset": 1.5}', "offset"),
        ('{"audio_filepath": "CLIP", "text": 5}', "must be a string"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, said):
    clip = read_manifest(SHIPPED_MANIFEST)[0].path.as_posix()
    (tmp_path / "m.jsonl").write_text("\n" + line.replace("CLIP", clip))
    with pytest.raises(NbhelpersError, match=f"line 2: .*{said}"):
        read_manifest(tmp_path / "m.jsonl")


def test_decoding_merges_drops_blanks_and_stops_at_the_length():
    scores = torch.eye(4)[torch.tensor([[1, 1, 3, 1, 2, 0]])]
    scores[0, 5] = torch.nan
    assert greedy_decode(scores, torch.tensor([5]), blank=3) == [[1, 1, 2]]
    with pytest.raises(NbhelpersError, match="NaN"):
        greedy_decode(scores, torch.tensor([6]), blank=3)


def test_word_errors_are_pooled_and_need_references():
    assert word_error_rate(["Don\u2019t go.", "a b c d", ""], ["don't go", "", "uh"]).errors == 5
    with pytest.raises(NbhelpersError, match="every utterance"):
        word_error_rate(["a", None], ["a", "b"])


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("a.m4a", "aac", {}), ("a.webm", "libopus", {}), ("a.mp3", "mp3", {"write_xing": "0"})],
)
@pytest.mark.filterwarnings("error")
def test_memos_and_files_that_misstate_their_length_load_whole(tmp_path, name, codec, options):
    noise = np.random.RandomState(0).uniform(-0.3, 0.3, (1, 48_000)).astype("float32")
    with av.open(tmp_path / name, "w", options=options) as file:
        stream = file.add_stream(codec, 48_000, layout="mono")
        stream.codec_context.qscale = codec == "mp3"  # a varying rate: loud first, then silent
        samples = np.pad(noise, ((0, 0), (0, 5 * 48_000)))
        frame = av.AudioFrame.from_ndarray(samples, "flt", "mono")
        frame.sample_rate = 48_000
        frame.pts = 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    assert len(load_audio(tmp_path / name)) / 16_000 == pytest.approx(6, abs=0.1)
    assert Utterance.from_file(tmp_path / name).seconds == pytest.approx(6, abs=0.1)


def test_a_wav_whose_header_was_never_finished_loads_whole(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full(32_000, 0.1), 16_000)
    content = (tmp_path / "a.wav").read_bytes()
    (tmp_path / "a.wav").write_bytes(content[:40] + bytes(4) + content[44:])
    assert len(load_audio(tmp_path / "a.wav")) == 32_000
    assert Utterance.from_file(tmp_path / "a.wav").seconds == 2


def test_a_title_that_is_not_utf_8_does_no_harm(tmp_path):
    path = tmp_path / "a.wav"
    with soundfile.SoundFile(path, "w", 16_000, 1) as file:
        file.title = "Cafe"
        file.write(np.full(32_000, 0.1))
    path.write_bytes(path.read_bytes().replace(b"Cafe", "Café".encode("latin-1")))
    assert len(load_audio(path)) == 32_000


@pytest.mark.parametrize(
    ("said", "heard"),
    [
        ("I don't know", "i don ' t know"),
        ("I don't know", "i don' t know"),
        ("We'll see James's at six o'clock, ma'am", "we' ll see james' s at six o' clock ma' am"),
        ("the boys' hats", "the boys ' hats"),
        ("the boys' hats", "the boys hats"),
        ("He said 'go' to them", "he said go to them"),
    ],
)
def test_a_split_apostrophe_is_no_error_and_two_words_stay_two(said, heard):
    found = word_error_rate([said], [heard])
    assert found.errors == 0
    assert found.words == len(said.split())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("name", [b"a: b, 'c' [d];e=\\f %d.flac", "été".encode(), b"\xe9t\xe9 "])
def test_a_file_may_have_any_name(tmp_path, name):
    clip = SHIPPED_MANIFEST.with_name("austen-0880.flac")
    copy = shutil.copy(clip, tmp_path / os.fsdecode(name))
    assert torch.equal(load_audio(copy), load_audio(clip))


def test_a_playlist_is_not_followed(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(1600), 16_000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(NbhelpersError, match="not a readable audio file"):
        load_audio(tmp_path / "list.wav")


def test_a_file_is_closed_without_the_garbage_collector(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, np.zeros(1600), 16_000)
    gc.disable()
    try:
        load_audio(path)
        assert str(path.resolve()) not in [file.path for file in psutil.Process().open_files()]
    finally:
        gc.enable()


def test_a_long_file_keeps_every_sample_and_python_does_not_see_its_frames(tmp_path):
    samples = np.random.RandomState(0).randint(-9999, 9999, 130 * 16_000).astype("int16")
    soundfile.write(tmp_path / "a.flac", samples, 16_000)  # 508 frames
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    try:
        audio = load_audio(tmp_path / "a.flac")
    finally:
        sys.setprofile(None)
    assert np.array_equal(audio * 32_768, samples)
    assert events.count("call") < 508


def test_a_duration_that_is_not_the_files_gets_a_warning(tmp_path):
    soundfile.write(tmp_path / "cut.wav", np.zeros(24_000), 16_000)
    (tmp_path / "m.jsonl").write_text('{"audio_filepath": "cut.wav", "duration": 3}')
    with pytest.warns(UserWarning, match=r"cut\.wav lasts 1\.50 s, but the manifest says 3 s"):
        assert read_manifest(tmp_path / "m.jsonl")[0].seconds == 1.5
    (tmp_path / "m.jsonl").write_text('{"audio_filepath": "cut.wav", "duration": 2}')
    with warnings.catch_warnings(action="error"):  # rounded to a whole second
        read_manifest(tmp_path / "m.jsonl")


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.m4a", "aac")])
def test_a_clip_of_exactly_30_seconds_is_taken(tmp_path, name, codec):
    with av.open(tmp_path / name, "w") as file:
        stream = file.add_stream(codec, 22_050, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 30 * 22_050), "float32"), "flt", "mono")
        frame.sample_rate = 22_050
        frame.pts = 0
        file.mux([*stream.encode(frame), *stream.encode(None)])

    def seconds_heard(audio, lengths):
        return [f"{lengths[0] / 16_000:.1f}"]

    seconds_heard.max_seconds = Wav2Vec2Recognizer.max_seconds
    assert transcribe(seconds_heard, [Utterance.from_file(tmp_path / name)]) == ["30.0"]
