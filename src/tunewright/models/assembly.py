"""From a recipe to a model on the host with its trainable parts chosen."""

import copy
from collections.abc import Collection, Sequence
from functools import reduce
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from tunewright.data.encoding import Encoder
from tunewright.errors import RecipeError
from tunewright.hub import model_folder
from tunewright.models.reward import HEAD, add_reward_head, is_reward_model, mark_as_reward, reward_head
from tunewright.models.scoring.fused import can_fuse
from tunewright.models.tuning.adapters import load_adapter_weights, merged
from tunewright.models.tuning.new_tokens import new_token_ids, require_same_tokens
from tunewright.models.tuning.trainable import continued_adapter, trained_whole, tune
from tunewright.models.weights import quantization
from tunewright.models.weights.chatglm import tie_joined_adapters
from tunewright.models.weights.loading import dtype_for_trainable, pretrained_model, random_model, skeleton_of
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
    tuning, method = recipe.tuning, recipe.tuning.finetuning_type
    continued = continued_adapter(tuning, adapters)
    if recipe.model.quantization_bit and tuning.pissa_init and not continued:
        raise RecipeError("pissa_init changes the base weights, which quantization_bit freezes.", "Keep one of them.")
    judges = recipe.encoding.stage == "rm"
    if not judges and is_reward_model(config, adapters):
        raise RecipeError(
            f"stage: {recipe.encoding.stage} needs a language model, not a reward model.", "Set stage: rm."
        )
    new_tokens = new_token_ids(recipe.model, encoder.tokenizer, config)
    require_same_tokens(adapters, encoder.tokenizer, new_tokens)
    # Weights that will be trained must not pass through a narrower dtype on their way to fp32.
    if method == "full" or (method == "freeze" and (checkpoint or config.dtype == torch.float32)):
        dtype = dtype_for_trainable(recipe.optimizer, dtype)

    torch.manual_seed(recipe.schedule.seed)
    if checkpoint and method != "lora":
        text = (config := copy.deepcopy(config)).get_text_config(decoder=True)
        text.vocab_size = max(text.vocab_size, max(new_tokens, default=0) + 1)
        if judges:
            mark_as_reward(config)
        model = pretrained_model(checkpoint, config, dtype)
    else:
        earlier = adapters[:-1] if continued else adapters
        model = base_model(recipe, config, dtype, earlier, trained_whole(tuning, continued, config))
    torch.manual_seed(recipe.schedule.seed)
    if judges:
        add_reward_head(model)
    model = tune(model, tuning, continued, encoder.frame_token_ids, new_tokens, resuming=checkpoint is not None)
    if checkpoint and method == "lora":
        load_adapter_weights(model, checkpoint)
    if not can_fuse(config.get_text_config(decoder=True)):
        quantization.require_frozen_biases(model)
    after_structure(model, recipe)
    return model.train()


def after_structure(model: nn.Module, recipe: Recipe) -> None:
    """All that shapes a model beyond its config and its adapter's. It reads no weight, and may be called twice."""
    tie_joined_adapters(model)
    if recipe.model.quantization_bit:
        quantization.keep_differentiable(model)


def base_model(
    recipe: Recipe,
    config: PreTrainedConfig,
    dtype: torch.dtype,
    adapters: Sequence[Path] = (),
    unquantised: Collection[str] = (),
) -> PreTrainedModel:
    """The recipe's model with `adapters` merged into it, and then quantised if the recipe says so."""
    settings, options = recipe.model, {}
    if settings.quantization_bit:
        on_host = recipe.compute.use_cpu
        options = quantization.loading_options(skeleton_of(config), settings, dtype, unquantised, on_host)
    if settings.train_from_scratch:
        model = random_model(config, dtype)
    elif adapters:
        model = pretrained_model(model_folder(settings, weights=True), config, dtype)
    else:  # the 16-bit model is never whole in memory
        return pretrained_model(model_folder(settings, weights=True), config, dtype, **options)
    model = reduce(merged, adapters, model)
    if not options:
        return model
    quantised = type(model).from_pretrained(
        None, config=model.config, state_dict=model.state_dict(), dtype=dtype, **options
    )
    quantised.generation_config = model.generation_config
    if (head := reward_head(model)) is not None:
        quantised.add_module(HEAD, head)
    return quantised
