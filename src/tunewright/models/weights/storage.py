"""Writes weights as stock PEFT and transformers read them, and reads every save back."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from peft import PeftModel
from safetensors import safe_open
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from tunewright.data.encoding import Encoder
from tunewright.errors import TrainingError
from tunewright.models.anatomy import count_parameters
from tunewright.models.reward import mark_as_reward, reward_head
from tunewright.models.tuning.adapters import write_adapter

SHARD_BYTES = 5 * 10**9


def save_model(
    model: nn.Module, encoder: Encoder, base_name: str, folder: Path, state: dict[str, Tensor] | None = None
) -> None:
    """The weights, and the tokenizer with the template that they were trained on.

    `state` stands in for `model.state_dict()` when the model's own parameters are shards.
    """
    encoder.save(folder)
    if isinstance(model, PeftModel):
        expected = write_adapter(model, base_name, folder, state)
    else:
        save_whole(model, encoder, folder, SHARD_BYTES, state)
        expected = count_parameters(model)

    found = 0
    for name, tensor in _saved_tensors(folder):
        found += tensor.numel()
        if tensor.is_floating_point() and not tensor.sum(dtype=torch.float32).isfinite():
            raise TrainingError(f"The weight {name} is not finite, so nothing was saved.", "Lower learning_rate.")
    if found < expected:
        raise TrainingError(f"Only {found:,} of {expected:,} weights could be read back from {folder}.")


def save_whole(
    model: PreTrainedModel, encoder: Encoder, folder: Path, shard_bytes: int, state: dict[str, Tensor] | None = None
) -> None:
    stop_at(model.generation_config, encoder.stop_token_ids)
    model.save_pretrained(folder, state_dict=state, max_shard_size=shard_bytes)
    if reward_head(model) is not None:  # it was saved under the name of its causal class
        mark_as_reward(model.config)
        model.config.save_pretrained(folder)


def stop_at(config: GenerationConfig, tokens: Sequence[int]) -> None:
    own = config.eos_token_id
    own = [own] if isinstance(own, int) else own
    config.eos_token_id = list(dict.fromkeys([*tokens, *(own or [])]))
    try:
        config.validate(strict=True)
    except ValueError:
        # Many checkpoints set a temperature and not do_sample, which transformers loads but refuses to save.
        config.do_sample = True


def _saved_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
