"""Makes the torch optimizer that a recipe names."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tunewright.recipe.settings import OptimizerSettings

# transformers' Trainer spares these from weight decay, so recipes assume it.
UNDECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")


def make_update_rule(
    model: nn.Module, tensors: Mapping[str, Tensor], settings: OptimizerSettings, fused: bool
) -> torch.optim.Optimizer:
    """`tensors` are the model's trainable parameters by name, or this rank's shards of them.

    Each group has a `rate_ratio`, which the schedule's rate is multiplied by.
    """
    groups = defaultdict(list)
    for name, tensor in tensors.items():
        in_norm = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.LayerNorm)
        decay = 0.0 if in_norm or UNDECAYED.search(name.lower()) else settings.weight_decay
        ratio = settings.loraplus_lr_ratio if settings.loraplus_lr_ratio and ".lora_B." in name else 1.0
        groups[decay, ratio].append(tensor)
    return torch.optim.AdamW(
        [{"params": group, "weight_decay": decay, "rate_ratio": ratio} for (decay, ratio), group in groups.items()],
        lr=settings.learning_rate,
        betas=(settings.adam_beta1, settings.adam_beta2),
        eps=settings.adam_epsilon,
        fused=fused,
        foreach=False,  # it would copy every second moment at once
    )
