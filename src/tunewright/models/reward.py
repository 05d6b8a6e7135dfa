"""A reward model is the causal model with one more layer, named and saved as transformers' classifiers have it.

So it trains by every route, engine and kind of tuning, and `AutoModelForSequenceClassification` loads the result.
Its config says that it has the layer, as does its adapter's.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as STOCK_CLASSES

from tunewright.data.sample import TokenSequence
from tunewright.errors import RecipeError
from tunewright.models.anatomy import AnyModule, unwrap
from tunewright.models.scoring.rerouting import rerouted
from tunewright.models.tuning.adapter_files import saved_config

HEAD, ADAPTER_TASK, CLASSIFIER = "score", "SEQ_CLS", "ForSequenceClassification"


def is_reward_config(config: PreTrainedConfig) -> bool:
    return any(name.endswith(CLASSIFIER) for name in config.architectures or ()) and config.num_labels == 1


def is_reward_model(config: PreTrainedConfig, adapters: Sequence[Path]) -> bool:
    return is_reward_config(config) or any(saved_config(one).task_type == ADAPTER_TASK for one in adapters)


def require_reward_model(config: PreTrainedConfig, adapters: Sequence[Path]) -> None:
    if not is_reward_model(config, adapters):
        raise RecipeError(
            "stage: rm scores with a trained reward model, and this one has no `score` layer.",
            "Give the folder of a run of stage: rm. LLaMA-Factory's value_head files are not read.",
        )


def reward_head(model: nn.Module) -> AnyModule | None:
    return getattr(unwrap(model), HEAD, None)


def mark_as_reward(config: PreTrainedConfig) -> None:
    family = re.sub("Config$", "", type(config).__name__)
    config.architectures, config.num_labels = [STOCK_CLASSES.get(config.model_type, family + CLASSIFIER)], 1


def add_reward_head(model: PreTrainedModel) -> None:
    """Unless it has one. The weights start as transformers' own do."""
    if reward_head(model) is None:
        text, like = model.config.get_text_config(decoder=True), model.get_output_embeddings().weight
        head = nn.Linear(like.shape[1], 1, bias=False, device=like.device, dtype=like.dtype)
        nn.init.normal_(head.weight, std=getattr(text, "initializer_range", None) or 0.02)
        model.add_module(HEAD, head)
        mark_as_reward(model.config)


def load_reward_head(model: PreTrainedModel, files: Sequence[Path]) -> bool:
    """Whether any of the files had it."""
    add_reward_head(model)
    for path in files:
        with safe_open(path, "pt") as file:
            if f"{HEAD}.weight" in file.keys():  # noqa: SIM118
                model.get_submodule(HEAD).load_state_dict({"weight": file.get_tensor(f"{HEAD}.weight")})
                return True
    return False


def to_judge(sequence: TokenSequence, pad_token: int | None) -> TokenSequence:
    """With one label, behind the token that transformers reads a reward at: the last that is not padding."""
    end = len(sequence) - int((sequence.ids != pad_token)[::-1].argmax())
    ids = np.append(sequence.ids[:end], sequence.ids[end - 1])
    return TokenSequence(ids, np.arange(end + 1) == end, sequence.media)


def rewards(head: AnyModule, hidden: Tensor) -> Tensor:
    """[row, hidden] -> [row], in fp32: a pair's rewards may differ by less than 16 bits can tell."""
    layer = head.modules_to_save["default"] if hasattr(head, "modules_to_save") else head
    with rerouted({layer: lambda rows: torch.mv(rows.float(), layer.weight[0].float())}):
        values: Tensor = layer(hidden)
    return values
