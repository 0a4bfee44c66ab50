"""Checking a pipeline from raw input against stored answers. Saved folders carry a copy."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import torch
from torch import Tensor

from ...errors import WrongAnswer
from ...measure.compare import Comparison, compare_tensors
from .pipeline import EMBEDDING, Item, Pipeline

FEW_CLASSES = 16


@dataclass
class Probes:
    """Awkward inputs, with the answers that the model's own library gave.

    Attributes:
        names: What is awkward about each.
        items: The texts, pairs or image files.
        outputs: The embeddings or logits, a row for each.
        reference: The call that gave them.
        tolerance: The relative error that a row may have.
    """

    names: list[str]
    items: list[Item]
    outputs: Tensor
    reference: str
    tolerance: float

    @classmethod
    def load(cls, path: Path) -> "Probes":
        """Read a folder's probes.pt."""
        return cls(**torch.load(path, weights_only=True))

    def check(self, pipeline: Pipeline) -> Comparison:
        """Run the probes together, and then in each shape that a GPU will use.

        Returns:
            The worst comparison.

        Raises:
            WrongAnswer: If an answer differs.
        """
        comparisons = []
        for where, numbers, actual in self._runs(pipeline):
            comparison = self._compare(pipeline, actual, self.outputs[numbers])
            if not comparison:
                raise WrongAnswer(
                    f"From raw input, the answer differs from {self.reference}{where}"
                    f"{self._name_the_worst(actual, numbers)}. {comparison}"
                )
            comparisons.append(comparison)
        return max(comparisons, key=lambda comparison: comparison.severity)

    def describe(self, worst: Comparison) -> str:
        """Say in one line how a check that passed went."""
        return (
            f"From raw input, {len(self.items)} probes agree with {self.reference}: "
            f"relative error {worst.error:.1e} (limit {self.tolerance:g})."
        )

    def _runs(self, pipeline: Pipeline) -> Iterator[tuple[str, list[int], Tensor]]:
        """Yield where some probes ran, their numbers, and their outputs."""
        samples = pipeline.preprocess(self.items)
        together = pipeline.run(samples)[pipeline.output]
        yield "", list(range(len(samples))), torch.from_numpy(together)
        # TensorRT-RTX compiles other kernels for each shape, and one of them can be wrong alone.
        for shape in pipeline.batching.shapes:
            fitting = [n for n, sample in enumerate(samples) if sample.length <= shape.length]
            numbers = list(islice(cycle(reversed(fitting)), shape.rows))
            if numbers:
                outputs = pipeline.call([samples[number] for number in numbers], shape)
                yield f" at shape {tuple(shape)}", numbers, outputs[pipeline.output].float().cpu()

    def _compare(self, pipeline: Pipeline, actual: Tensor, expected: Tensor) -> Comparison:
        has_few_classes = pipeline.kind != EMBEDDING and expected.shape[1] <= FEW_CLASSES
        if has_few_classes and actual.shape == expected.shape:
            # On a neutral text all of a few logits are near 0, where rounding swamps them. As
            # single values, each is set against the RMS of all.
            return compare_tensors(actual.flatten(), expected.flatten(), self.tolerance)
        return compare_tensors(actual, expected, self.tolerance)

    def _name_the_worst(self, actual: Tensor, numbers: list[int]) -> str:
        expected = self.outputs[numbers]
        if actual.shape != expected.shape:
            return ""
        worst = (actual - expected).norm(dim=1).nan_to_num(torch.inf).argmax()
        return f", most on {self.names[numbers[int(worst)]]}"
