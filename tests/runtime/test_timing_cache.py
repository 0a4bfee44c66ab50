"""Standard TensorRT's stored kernel timings, when it refuses them."""

import pytest

from nbhelpers import build_engine, new_network
from trtkit.errors import BuildFailed
from trtkit.paths import cache_folder
from trtkit.runtime import libraries


class Config:
    """Stands in for a builder's config, to test what we do with its answers."""

    def __init__(self, accepts):
        self.accepts = accepts
        self.attached = None

    def create_timing_cache(self, content):
        return None if content == b"damaged" else content

    def set_timing_cache(self, timings, ignore_mismatch):
        if timings not in self.accepts:
            return False
        self.attached = timings
        return True


@pytest.mark.parametrize(
    ("stored", "attached"), [(b"ours", b"ours"), (b"another GPU's", b""), (b"damaged", b"")]
)
def test_refused_timings_are_replaced_by_an_empty_cache(stored, attached):
    config = Config(accepts=[b"ours", b""])
    assert libraries.attach_timing_cache(config, stored) == attached
    assert config.attached == attached


@pytest.mark.builder
def test_a_builder_that_takes_no_cache_at_all_is_an_error():
    with pytest.raises(BuildFailed, match="takes no timing cache"):
        libraries.attach_timing_cache(Config(accepts=[]), b"ours")


@pytest.mark.gpu
def test_a_build_replaces_damaged_timings(dense_onnx):
    if libraries.is_rtx():
        pytest.skip("TensorRT-RTX times no kernels")
    build_engine(dense_onnx(batch=4)[0])
    (stored,) = cache_folder("timings").iterdir()
    stored.write_bytes(b"damaged")

    build_engine(dense_onnx(batch=8)[0])

    builder, _ = new_network()
    assert builder.create_builder_config().create_timing_cache(stored.read_bytes()) is not None
