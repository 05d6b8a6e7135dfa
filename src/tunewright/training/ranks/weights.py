"""Brings rank 0's model to every rank a layer at a time, so that an engine can shard each before the next arrives.

Only rank 0 reads the checkpoint, so the host holds the weights once however many ranks there are.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from peft import PeftModel, get_peft_model
from torch import Tensor, nn

from tunewright.models.anatomy import decoder_layers, unwrap
from tunewright.models.weights.loading import random_model
from tunewright.training.ranks.group import Group


@dataclass(frozen=True)
class _Slot:
    shape: torch.Size
    dtype: torch.dtype
    trains: bool


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def mirrored(group: Group, load: Callable[[], nn.Module], finish: Callable[[nn.Module], None]) -> nn.Module:
    """`load`'s model on rank 0, and on the others its structure with no storage."""
    loaded: list[nn.Module] = []

    def describe() -> tuple:
        loaded.append(model := load())
        adapter = copy.deepcopy(model.peft_config["default"]) if isinstance(model, PeftModel) else None
        slots = {
            name: _Slot(tensor.shape, tensor.dtype, tensor.requires_grad) for name, tensor in _tensors(model).items()
        }
        return unwrap(model).config, adapter, slots

    config, adapter, slots = group.from_lead(describe)
    if loaded:
        return loaded[0]
    with torch.device("meta"):
        model = random_model(config)
        if adapter:
            adapter.init_lora_weights = True  # others need the weights, and the values come from rank 0 anyway
            model = get_peft_model(model, adapter)
    finish(model)  # it may tie parameters, which changes their names
    for name, tensor in _tensors(model).items():
        tensor.data = torch.empty(slots[name].shape, dtype=slots[name].dtype, device="meta")
        tensor.requires_grad_(slots[name].trains)
    return model.train()


def arriving(model: nn.Module, group: Group, device: torch.device, root: nn.Module) -> Iterator[nn.Module]:
    """Each decoder layer once it is whole on the device, and then `root` with all that remains."""
    names = {id(tensor): name for name, tensor in _tensors(model).items()}
    layers = decoder_layers(model)
    inside = {id(tensor) for layer in layers for tensor in _tensors(layer).values()}
    rest = [tensor for tensor in _tensors(model).values() if id(tensor) not in inside]
    for unit in [*layers, root]:
        tensors = rest if unit is root else list(_tensors(unit).values())
        for tensor in sorted(tensors, key=lambda tensor: names[id(tensor)]):
            value = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.data.to(device)
            value = value.contiguous()
            if group.size > 1:
                dist.broadcast(value, src=0)
            value = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value.detach()
            torch.utils.swap_tensors(tensor, value)  # the same object, so tied weights stay tied
        yield unit
