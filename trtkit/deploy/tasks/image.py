"""The pipeline of image classification. Saved folders carry a copy."""

import multiprocessing
import os
from collections.abc import Iterable, Iterator, Sequence

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from ...errors import BadInput
from ...models.image_decoding import decode_image, upright_rgb
from ..manifest import Manifest
from .batching import Shape
from .image_transforms import make_transform
from .pipeline import Item, Model, Pipeline, Sample

MAX_WORKERS = 16
MIN_IMAGES_FOR_PROCESSES = 1024  # below this, starting them takes longer than it saves


class ImagePipeline(Pipeline):
    """Resizes with the model's own library, and normalizes on the model's device.

    Pixels stay 8-bit until then, which makes them a quarter of the size to hand over.
    """

    def __init__(self, model: Model, manifest: Manifest) -> None:
        super().__init__(model, manifest)
        self.chunk_size = self.batch_size
        self.threads = min(_usable_cores(), MAX_WORKERS)
        self._transform = make_transform(self.task["transform"])
        self._scale_and_shift = None
        if self.task["normalize"]:
            values = torch.tensor(self.task["normalize"], device=self.device)  # [2, channels]
            self._scale_and_shift = values[:, :, None, None].unbind()

    def preprocess(self, items: Sequence[Item]) -> list[Sample]:
        return [self._sample(item) for item in items]

    def collate(self, samples: Sequence[Sample], shape: Shape) -> list[Tensor]:
        first = samples[0].data
        batch = torch.empty(shape.rows, *first.shape, dtype=first.dtype, pin_memory=self.on_gpu)
        # NumPy copies in this thread. PyTorch would wake threads that compete with the decoders.
        for row, sample in zip(batch.numpy(), samples, strict=True):
            row[...] = sample.data
        pixels = batch.to(self.device, non_blocking=True)
        if self._scale_and_shift:
            scale, shift = self._scale_and_shift
            pixels = torch.addcmul(shift, pixels.float(), scale)
        return [pixels.to(self.inputs[0].dtype)]

    def blank_sample(self) -> Sample:
        return self._sample(Image.new("RGB", (64, 64)))

    def preprocess_ahead(self, items: Iterable[Item]) -> Iterator[list[Sample]]:
        """Decode a long list in processes, since threads share Python's lock for part of it."""
        can_fork = "fork" in multiprocessing.get_all_start_methods() and self.on_gpu
        is_long = isinstance(items, Sequence) and len(items) >= MIN_IMAGES_FOR_PROCESSES
        if not (can_fork and is_long) or multiprocessing.current_process().daemon:
            return super().preprocess_ahead(items)
        return self.preprocess_in_processes(list(items))

    def preprocess_in_processes(self, items: list[Item]) -> Iterator[list[Sample]]:
        """Yield each chunk's samples from forked workers, which need nothing to be pickled."""
        loader: DataLoader[Item] = DataLoader(
            items,  # type: ignore[arg-type]
            batch_size=self.chunk_size,
            collate_fn=self._decode_chunk,
            num_workers=max(self.threads - 1, 1),
            multiprocessing_context="fork",
        )
        for pixels, errors in loader:
            if isinstance(pixels, str):
                raise BadInput(pixels)
            rows = iter(pixels)
            yield [Sample(None, error=error) if error else Sample(next(rows)) for error in errors]

    def _decode_chunk(self, items: list[Item]) -> tuple[Tensor | str, list[str | None]]:
        """In a worker: return a chunk's pixels as one tensor in shared memory, and its errors."""
        try:
            samples = self.preprocess(items)
        except BadInput as error:  # the loader would wrap it in a traceback
            return str(error), []
        pixels = [sample.data for sample in samples if sample.error is None]
        stacked = torch.stack(pixels) if pixels else torch.empty(0)
        return stacked, [sample.error for sample in samples]

    def _sample(self, item: Item) -> Sample:
        if not isinstance(item, Image.Image | bytes | str | os.PathLike):
            raise BadInput(
                f"An image must be a path, bytes or a PIL image, not {type(item).__name__}."
            )
        try:
            image = upright_rgb(item) if isinstance(item, Image.Image) else decode_image(item)
        except BadInput as error:
            return Sample(None, error=str(error))
        return Sample(self._transform(image))


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
