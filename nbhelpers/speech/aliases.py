"""Names for the types that the speech modules share."""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

# NeMo and Transformers build these from configuration files, so their parts have no static types.
NemoModel: TypeAlias = Any
Wav2Vec2Model: TypeAlias = Any
Tokenizer: TypeAlias = Any
Layer: TypeAlias = Any

CtcNetwork: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a padded batch and its lengths to scores (batch, frames, tokens) and their lengths."""
