"""Making execution contexts, and keeping their kernels on disk. Saved folders carry a copy."""

import hashlib
import uuid
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from ..errors import Unavailable
from .known_bugs import is_rtx
from .trt_log import last_errors, take_logged

if TYPE_CHECKING:
    from tensorrt import ICudaEngine, IExecutionContext, IRuntimeCache, IRuntimeConfig

HASH_BYTES = 32  # a SHA-256


def runtime_config(
    trt: ModuleType, engine: "ICudaEngine", specialize: bool, kernels: "IRuntimeCache | None" = None
) -> tuple["IRuntimeConfig", "IRuntimeCache"]:
    """Make the settings for TensorRT-RTX's execution contexts.

    Args:
        trt: The TensorRT-RTX module.
        engine: The loaded engine.
        specialize: Whether to compile kernels for each new shape, or to use general ones.
        kernels: A cache of kernels to share, in place of a new one.

    Returns:
        The settings, and the cache that will hold the kernels. Keep both while they are used.
    """
    strategies = trt.DynamicShapesKernelSpecializationStrategy
    config = engine.create_runtime_config()
    # The default, LAZY, swaps kernels in the background while they are being timed.
    strategy = strategies.EAGER if specialize else strategies.NONE
    config.dynamic_shapes_kernel_specialization_strategy = strategy
    if kernels is None:
        kernels = config.create_runtime_cache()
    config.set_runtime_cache(kernels)
    return config, kernels


class KernelCache:
    """The compiled kernels that an engine's execution contexts share under TensorRT-RTX.

    The file starts with a hash of the plan, the GPU and the kernels, so TensorRT never sees one
    that is damaged or was made for anything else. Standard TensorRT keeps its kernels in the plan,
    and has no file.

    Args:
        trt: The TensorRT module.
        engine: The loaded engine.
        plan_hash: The SHA-256 of its plan.
        folder: Where to keep the file.
        specialize: Whether to compile kernels for each new shape, or to use general ones.
        shapes: The input shapes as text, if these kernels are for those alone.

    Attributes:
        path: The file.
        loaded: Whether kernels were read from it.
    """

    def __init__(
        self,
        trt: ModuleType,
        engine: "ICudaEngine",
        *,
        plan_hash: bytes,
        folder: Path,
        specialize: bool,
        shapes: str = "",
    ) -> None:
        self._trt = trt
        self._engine = engine
        self._specialize = specialize
        self._config: IRuntimeConfig | None = None
        self._user_managed_config: IRuntimeConfig | None = None
        self._kernels: IRuntimeCache | None = None
        if is_rtx(trt):
            self._config, self._kernels = runtime_config(trt, engine, specialize)

        self._identity = plan_hash + (torch.cuda.get_device_name() + shapes).encode()
        name = hashlib.sha256(self._identity + bytes([specialize])).hexdigest()[:32]
        self.path = folder / f"{name}.kernels"
        self._saved_hash = b""
        with suppress(OSError):  # there may be no file yet
            self._load()
        self.loaded = bool(self._saved_hash)
        take_logged("error")  # kernels that TensorRT refuses are just compiled again

    def new_context(self, user_managed: bool = False) -> "IExecutionContext":
        """Make an execution context that uses these kernels.

        Args:
            user_managed: Whether the caller will give it scratch memory. If not, it takes enough
                for the profile's largest shapes.

        Returns:
            TensorRT's own context.

        Raises:
            Unavailable: TensorRT could not make one, as when the GPU's memory is full.
        """
        if user_managed:
            context = self._new_user_managed_context()
        elif self._config is None:
            context = self._engine.create_execution_context()
        else:
            context = self._engine.create_execution_context(self._config)
        if context is None:
            raise Unavailable(f"TensorRT could not start this engine: {last_errors()}")
        # Plans are built with layer details, which would otherwise be reported at every launch.
        context.nvtx_verbosity = self._trt.ProfilingVerbosity.NONE
        return context

    def save(self) -> None:
        """Write the kernels so far to their file, if there are new ones."""
        if self._kernels is None:
            return
        kernels = bytes(self._kernels.serialize())
        new_hash = self._hash(kernels)
        if new_hash == self._saved_hash:
            return
        with suppress(OSError):  # the folder may be read-only
            self.path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = self.path.with_name(f".{uuid.uuid4().hex}.partial")
            unfinished.write_bytes(new_hash + kernels)
            unfinished.replace(self.path)
        self._saved_hash = new_hash

    def _new_user_managed_context(self) -> "IExecutionContext | None":
        strategy = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not is_rtx(self._trt):
            return self._engine.create_execution_context(strategy)
        if self._user_managed_config is None:
            config, _ = runtime_config(self._trt, self._engine, self._specialize, self._kernels)
            config.set_execution_context_allocation_strategy(strategy)
            self._user_managed_config = config
        return self._engine.create_execution_context(self._user_managed_config)

    def _load(self) -> None:
        if self._kernels is None:
            return
        content = self.path.read_bytes()
        stored_hash = content[:HASH_BYTES]
        kernels = content[HASH_BYTES:]
        if stored_hash != self._hash(kernels):
            return
        self._kernels.deserialize(kernels)
        self._saved_hash = stored_hash
        self.path.touch()  # the cache deletes what was used longest ago

    def _hash(self, kernels: bytes) -> bytes:
        return hashlib.sha256(self._identity + kernels).digest()
