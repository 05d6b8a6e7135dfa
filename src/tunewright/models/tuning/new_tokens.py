"""Rows of the embedding and the head for tokens that the base model does not have."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tunewright.errors import RecipeError
from tunewright.models.reward import reward_head
from tunewright.recipe import ModelSettings


def new_token_ids(settings: ModelSettings, tokenizer: Any, config: PreTrainedConfig) -> list[int]:
    """Many models have spare rows, so a new token can lie inside the embedding, and still needs training."""
    named = tokenizer.convert_tokens_to_ids([*settings.add_tokens, *settings.add_special_tokens])
    beyond = range(config.get_text_config(decoder=True).vocab_size, len(tokenizer))
    return sorted({*named, *beyond}) if named or settings.resize_vocab else []


def require_same_tokens(adapters: Sequence[Path], tokenizer: Any, new: Sequence[int]) -> None:
    """An adapter's rows mean nothing under other tokens."""
    for file in (folder / "tokenizer.json" for folder in adapters):
        try:
            theirs = {token["id"]: token["content"] for token in json.loads(file.read_bytes())["added_tokens"]}
        except (OSError, ValueError, KeyError):  # adapters need not come with a tokenizer
            continue
        if lost := [
            token
            for id_, token in theirs.items()
            if id_ >= len(tokenizer) or (id_ in new and tokenizer.convert_ids_to_tokens(id_) != token)
        ]:
            raise RecipeError(
                f"adapter_name_or_path: {file.parent} was trained with new tokens: {', '.join(lost[:5])}.",
                "Give the same add_tokens and add_special_tokens, in the same order.",
            )


def vocabulary_layers(model: PreTrainedModel) -> list[str]:
    """The names of the embedding and of the head, which a reward model does not use."""
    names = {module: name for name, module in model.named_modules()}
    head = model.get_output_embeddings() if reward_head(model) is None else None
    return [names[layer] for layer in (model.get_input_embeddings(), head) if layer]


def is_tied(model: PreTrainedModel) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


@torch.no_grad()
def grow_vocabulary(model: PreTrainedModel, rows: int) -> None:
    """A new row starts as the mean of the old ones, so it takes almost no probability from them."""
    old = len(model.get_input_embeddings().weight)
    if rows > old:
        with torch.random.fork_rng(devices=[]):  # so that new tokens do not change how an adapter starts
            model.resize_token_embeddings(rows, mean_resizing=False)
        for name in vocabulary_layers(model):
            for parameter in model.get_submodule(name).parameters():
                parameter[old:] = parameter[:old].mean(0, dtype=torch.float32)
