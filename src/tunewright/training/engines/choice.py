"""Loads the model into the engine that the plan calls for."""

from collections.abc import Callable

import torch
from torch import nn

from tunewright.devices import Device
from tunewright.models.assembly import after_structure
from tunewright.models.scoring.scorer import Scorer
from tunewright.models.weights.loading import dtype_for_trainable, place
from tunewright.planning.memory import MemoryModel
from tunewright.recipe import Recipe
from tunewright.training.engines import Engine
from tunewright.training.engines.replicated import ReplicatedEngine
from tunewright.training.optimizer import Optimizer
from tunewright.training.ranks.group import ALONE, Group, ensure_process_group
from tunewright.training.ranks.weights import arriving, mirrored


def start_engine(
    recipe: Recipe,
    memory: MemoryModel,
    steps: int,
    device: Device,
    dtype: torch.dtype,
    group: Group,
    load: Callable[[], nn.Module],
    make_scorer: Callable[[nn.Module], Scorer],
) -> Engine:
    """`load` gives the model on the host."""
    compute = recipe.compute
    on_deepspeed = compute.engine == "deepspeed"

    def placed(where: torch.device) -> nn.Module:
        model = load()
        place(model, where, dtype, dtype_for_trainable(recipe.optimizer, dtype), device.upload_threads)
        return model

    def optimizer(model: nn.Module, shards: Group) -> Optimizer:
        made = Optimizer(model, recipe.optimizer, steps, device, dtype == torch.float16, shards)
        made.set_loss_scale(scale=compute.loss_scale or 2.0**16, growth_interval=compute.loss_scale_window or 2**31 - 1)
        return made

    if recipe.model.quantization_bit or not (group.size > 1 or memory.is_sharded or on_deepspeed):
        model = placed(device.torch_device)
        return ReplicatedEngine(make_scorer(model), optimizer(model, ALONE), group)

    model = mirrored(group, lambda: placed(torch.device("cpu")), lambda model: after_structure(model, recipe))
    ensure_process_group(device)
    if on_deepspeed:
        from tunewright.training.engines import deepspeed

        library, config = deepspeed.import_deepspeed(device.card.is_host), deepspeed.configuration(recipe, memory)
        library.init_distributed(dist_init_required=False)
        deepspeed.shard(arriving(model, group, device.torch_device, model), config, library)
        return deepspeed.DeepSpeedEngine(make_scorer(model), recipe, steps, group, config, library)
    if memory.is_sharded:
        from tunewright.training.engines import fsdp

        root = fsdp.Root(model)
        fsdp.shard(arriving(model, group, device.torch_device, root), memory, device, dtype)
        return fsdp.FsdpEngine(make_scorer(model), optimizer(model, group), group, root, memory)
    list(arriving(model, group, device.torch_device, model))
    return ReplicatedEngine(make_scorer(model), optimizer(model, ALONE), group)
