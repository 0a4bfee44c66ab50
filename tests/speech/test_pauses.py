"""Where a long recording is cut."""

import math
import random
from itertools import accumulate

import pytest
import torch

from nbhelpers import load_audio, speech
from trtkit.errors import BadInput

RATE = 16_000


def noise(seconds, loudness):
    generator = torch.Generator().manual_seed(0)
    return loudness * torch.randn(round(seconds * RATE), generator=generator)


def cuts_in_seconds(pieces):
    return [samples / RATE for samples in accumulate(map(len, pieces[:-1]))]


def test_ten_minutes_of_speech_are_cut_only_between_sentences():
    sentences = [load_audio(clip.path) for clip in speech.read_manifest(speech.SHIPPED_MANIFEST)]
    parts = []
    for sentence in random.Random(0).choices(sentences, k=120):
        parts += [sentence, noise(0.3, loudness=1e-3)]
    recording = torch.cat(parts)
    assert len(recording) > 600 * RATE

    pieces = speech.split_at_pauses(recording)

    assert torch.equal(torch.cat(pieces), recording)
    assert max(map(len, pieces)) <= 30 * RATE
    edges = cuts_in_seconds(parts)
    for cut in cuts_in_seconds(pieces):  # each clip has 0.2 s of silence of its own at each end
        assert min(abs(cut - edge) for edge in edges) <= 0.2


@pytest.mark.parametrize("offset", [0.0, 0.05])
def test_a_noisy_pause_is_preferred_to_the_silence_inside_a_word(offset):
    recording = noise(40, loudness=0.1)
    recording[18 * RATE : round(18.1 * RATE)] = 0
    recording[25 * RATE : round(25.4 * RATE)] = noise(0.4, loudness=0.02)
    (cut,) = cuts_in_seconds(speech.split_at_pauses(recording + offset))
    assert 25.1 <= cut <= 25.3


@pytest.mark.parametrize("max_seconds", [2, 7.5, 30])
@pytest.mark.parametrize("loudness", [0.0, 0.1])
def test_sound_with_no_pause_still_fits_and_leaves_no_scrap(loudness, max_seconds):
    for seconds in (max_seconds + 1 / RATE, 3.3 * max_seconds):
        recording = noise(seconds, loudness)
        recording[-RATE // 2 :] = 0
        pieces = speech.split_at_pauses(recording, max_seconds)
        assert torch.equal(torch.cat(pieces), recording)
        assert max(map(len, pieces)) <= max_seconds * RATE
        assert min(map(len, pieces)) >= max_seconds * RATE / 10


@pytest.mark.parametrize("seconds", [0, 0.001, 30])
def test_a_recording_that_fits_is_one_piece(seconds):
    (piece,) = speech.split_at_pauses(noise(seconds, loudness=0.1))
    assert len(piece) == seconds * RATE


def test_stereo_is_refused():
    with pytest.raises(BadInput, match="mono"):
        speech.split_at_pauses(torch.zeros(2, RATE))


@pytest.mark.parametrize("max_seconds", [-1, 1.9, math.nan, math.inf])
def test_a_limit_out_of_range_is_refused(max_seconds):
    with pytest.raises(BadInput, match="max_seconds"):
        speech.split_at_pauses(torch.zeros(RATE), max_seconds)
