"""Merges adapters with the weights on disk, so that a model larger than memory can be exported.

transformers maps a checkpoint's files, and reads a weight only when it is used. Writing to such a weight would copy it
into memory, so each is first moved to a scratch file that is mapped for writing. PEFT then merges in place.
"""

import copy
import uuid
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunewright.inference.weights import Weights
from tunewright.models.adapters import merged
from tunewright.models.quantization import dequantised, is_quantised


def trained_base(weights: Weights, plain: Weights, dtype: torch.dtype, scratch: Path) -> PreTrainedModel:
    """Under QLoRA the adapter learnt to correct rounded weights, so those are the ones to merge it into."""
    model = plain.base(dtype)
    if weights.adapters and weights.recipe.model.quantization_bit:
        for name, layer in weights.base(dtype).named_modules():
            if is_quantised(layer):
                target, weight = model.get_submodule(name), dequantised(layer, dtype)
                target.weight.data = _on_disk(weight.T if isinstance(target, Conv1D) else weight, scratch)
    return model


def twin_of(model: PreTrainedModel) -> PreTrainedModel:
    """Other modules around the same memory."""
    return copy.deepcopy(model, {id(weight): nn.Parameter(weight.data, False) for weight in model.parameters()})


def merge(model: PreTrainedModel, adapter: Path | None, dtype: torch.dtype, scratch: Path) -> PreTrainedModel:
    changes_dtype = model.dtype != dtype
    if adapter:
        _move_to_disk(model, torch.float32 if changes_dtype else None, scratch)  # so the sum is rounded only once
        model = merged(model, adapter)
    if changes_dtype and model.dtype != dtype:
        _move_to_disk(model, dtype, scratch)
    return model


def _move_to_disk(model: nn.Module, dtype: torch.dtype | None, scratch: Path) -> None:
    for weight in model.parameters():
        weight.data = _on_disk(weight.data.to(dtype or weight.dtype), scratch)


def _on_disk(tensor: Tensor, scratch: Path) -> Tensor:
    """Written in full before it is mapped, so a full disk is an error and not a crash."""
    file = scratch / uuid.uuid4().hex
    tensor.contiguous().view(-1).view(torch.uint8).numpy().tofile(file)
    mapped = torch.from_file(str(file), shared=True, size=tensor.numel(), dtype=tensor.dtype)
    file.unlink()  # the space returns when the weight is let go, even after a kill
    return mapped.view(tensor.shape)
