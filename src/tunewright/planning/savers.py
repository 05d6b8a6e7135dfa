"""The recipe's ways to hold weights and optimizer state in fewer bytes."""

from dataclasses import dataclass
from typing import Self

from tunewright.planning.shape import ModelShape
from tunewright.recipe import Recipe

FP32 = 4


@dataclass(frozen=True)
class Savers:
    quantization_bit: int | None = None
    double_quantization: bool = True
    optim: str = "adamw"
    pure_bf16: bool = False

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        model, optimizer = recipe.model, recipe.optimizer
        return cls(model.quantization_bit, model.double_quantization, optimizer.optim, optimizer.pure_bf16)

    @property
    def can_shard(self) -> bool:
        return not self.quantization_bit and self.optim == "adamw"

    def frozen_bytes(self, shape: ModelShape, width: int) -> int:
        # In 4 bits, 64 weights share a scale, and 256 scales share another when they are quantised too.
        scale = 1 + FP32 / 256 if self.double_quantization else FP32
        each = {None: width, 4: 0.5 + scale / 64, 8: 1 + FP32 / shape.widths.hidden}[self.quantization_bit]
        return (shape.parameters - shape.trainable - shape.quantisable) * width + int(shape.quantisable * each)

    def optimizer_bytes(self, shape: ModelShape, width: int) -> int:
        """`width` is that of a trainable weight."""
        if self.optim == "adafactor":  # its update of one tensor takes two more of that size
            return (shape.trainable_edges + 2 * shape.largest_trainable) * FP32
        if self.optim == "muon":  # one moment, and AdamW's two for the embedding and the head
            return (shape.trainable + shape.trainable_embedding + shape.trainable_head) * width
        if self.optim == "adamw_8bit":  # 256 moments share a scale; the embedding's stay in fp32
            small = shape.trainable - shape.trainable_embedding
            return 2 * (int(small * (1 + FP32 / 256)) + shape.trainable_embedding * FP32)
        return 2 * shape.trainable * width
