import gzip

import pytest

from nbhelpers import NbhelpersError
from nbhelpers.vision.mnist import load_mnist


def write_part(folder, prefix, count):
    size = count.to_bytes(4, "big")
    images = b"\0\0\x08\x03" + size + b"\0\0\0\x1c" * 2 + b"\xff" * 784 * count
    (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(b"\0\0\x08\x01" + size + b"\7" * count)


def test_offline_the_shipped_digits_are_split(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("NBHELPERS_MODELS", raising=False)
    digits = load_mnist()
    assert "shipped" in digits.source
    assert digits.test_labels.bincount().min() > 70
    seen = {image.numpy().tobytes() for image in digits.train_images}
    assert not any(image.numpy().tobytes() in seen for image in digits.test_images)


def test_a_folder_gives_what_it_has(tmp_path):
    with pytest.raises(NbhelpersError, match="lacks t10k"):
        load_mnist(tmp_path)
    write_part(tmp_path, "t10k", 2)
    assert repr(load_mnist(tmp_path)).startswith("5,000 digits to train on, 2 held out")
    write_part(tmp_path, "train", 3)
    digits = load_mnist(tmp_path)
    assert digits.source == "full MNIST"
    assert digits.train_labels.tolist() == [7, 7, 7]
    assert digits.train_images.max() == 1
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(b"\0\0")
    with pytest.raises(NbhelpersError, match="not a whole MNIST"):
        load_mnist(tmp_path)
