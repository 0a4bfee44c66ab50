"""TensorRT-RTX's compiled kernels, kept between processes."""

import hashlib
from contextlib import suppress
from typing import Any

import torch

from nbhelpers.paths import cache_folder, write_whole
from nbhelpers.runtimes import libraries


class KernelCache:
    """The compiled kernels that one engine's execution contexts share under TensorRT-RTX.

    The file starts with a hash of the plan, the card and the kernels. TensorRT never sees one
    that is damaged, or that was made for anything else.
    """

    def __init__(self, engine: Any, plan_hash: bytes, specialize: bool, shapes: str = "") -> None:
        self._engine, self._saved_hash = engine, b""
        self._arguments, self._cache = libraries.context_arguments(engine, specialize)
        self._identity = plan_hash + (torch.cuda.get_device_name() + shapes).encode()
        name = hashlib.sha256(self._identity + bytes([specialize])).hexdigest()[:32]
        self.path = cache_folder("engines", f"{name}.kernels")
        with suppress(OSError):
            content = self.path.read_bytes()
            if self._cache is not None and content == self._with_hash(content[32:]):
                self._cache.deserialize(content[32:])
                self._saved_hash = content[:32]
                self.path.touch()
        self.loaded = bool(self._saved_hash)
        libraries.take_logged("error")  # kernels that it refuses are just compiled again

    def new_context(self) -> Any:
        return libraries.new_context(self._engine, self._arguments)

    def save(self) -> None:
        """Write the kernels so far to the cache, if there are new ones."""
        if self._cache is not None:
            content = self._with_hash(bytes(self._cache.serialize()))
            if content[:32] != self._saved_hash:
                with suppress(OSError):  # a cache may be read-only
                    write_whole(self.path, content)
                self._saved_hash = content[:32]

    def _with_hash(self, kernels: bytes) -> bytes:
        return hashlib.sha256(self._identity + kernels).digest() + kernels
