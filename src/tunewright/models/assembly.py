"""From a recipe to a model on the host with its trainable parts chosen."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedConfig

from tunewright.data.encoding import Encoder
from tunewright.hub import model_folder
from tunewright.models.loading import pretrained_model, random_model
from tunewright.models.storage import load_adapter_weights
from tunewright.models.tuning import tune
from tunewright.recipe import Recipe


def assemble(
    recipe: Recipe,
    config: PreTrainedConfig,
    adapters: Sequence[Path],
    encoder: Encoder,
    dtype: torch.dtype,
    checkpoint: Path | None,
) -> nn.Module:
    """With `checkpoint`, the trained weights are those saved there."""
    method = recipe.tuning.finetuning_type
    # Weights that will be trained must not pass through a narrower dtype on their way to fp32.
    if method == "full" or (method == "freeze" and (checkpoint or config.dtype == torch.float32)):
        dtype = torch.float32
    torch.manual_seed(recipe.schedule.seed)
    if checkpoint and method != "lora":
        model = pretrained_model(checkpoint, config, dtype)
    elif recipe.model.train_from_scratch:
        model = random_model(config, dtype)
    else:
        model = pretrained_model(model_folder(recipe.model, weights=True), config, dtype)
    torch.manual_seed(recipe.schedule.seed)
    model = tune(model, recipe.tuning, adapters, encoder.frame_token_ids)
    if checkpoint and method == "lora":
        load_adapter_weights(model, checkpoint)
    return model.train()
