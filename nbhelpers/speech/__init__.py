"""Audio, manifests, CitriNet, CTC decoding and word error rate."""

from nbhelpers.lazy import offer

__all__, __getattr__ = offer(
    __name__,
    {
        ".hub": "CITRINET",
        "banded": "BandedCitrinet BandedConv",
        "checkpoints": "load_citrinet nemo_transcribe",
        "citrinet": "Citrinet",
        "ctc": "word_error_rate",
        "manifest": "SHIPPED_MANIFEST Utterance read_manifest",
        "pipeline": "CitrinetRecognizer Wav2Vec2Recognizer pad_batch transcribe",
        "stand_in": "fit_citrinet",
        "wav2vec2": "PaddedWav2Vec2 at_any_length load_wav2vec2",
        "workload": "NOT_PRETRAINED nemo_forward speech_batch",
    },
)
