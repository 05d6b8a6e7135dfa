"""Writes weights as stock PEFT and transformers read them, and reads every save back."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import load_peft_weights
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import GenerationConfig

from tunewright.data.encoding import Encoder
from tunewright.errors import RecipeError, TrainingError
from tunewright.models.anatomy import count_parameters


def save_model(
    model: nn.Module, encoder: Encoder, base_name: str, folder: Path, state: dict[str, Tensor] | None = None
) -> None:
    """The weights, and the tokenizer with the template that they were trained on.

    `state` stands in for `model.state_dict()` when the model's own parameters are shards.
    """
    encoder.tokenizer.save_pretrained(folder)
    if isinstance(model, PeftModel):
        model.peft_config["default"].base_model_name_or_path = base_name  # not this machine's copy of it
        model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # an empty form
        expected = sum(tensor.numel() for tensor in _adapter_state(model).values())
    else:
        _stop_at(model.generation_config, encoder.stop_token_ids)
        model.save_pretrained(folder, state_dict=state, max_shard_size="5GB")  # type: ignore[operator]
        expected = count_parameters(model)

    found = 0
    for name, tensor in _saved_tensors(folder):
        found += tensor.numel()
        if tensor.is_floating_point() and not tensor.float().sum().isfinite():
            raise TrainingError(f"The weight {name} is not finite, so nothing was saved.", "Lower learning_rate.")
    if found < expected:
        raise TrainingError(f"Only {found:,} of {expected:,} weights could be read back from {folder}.")


def _stop_at(config: GenerationConfig, tokens: Sequence[int]) -> None:
    own = config.eos_token_id
    config.eos_token_id = list(dict.fromkeys([*tokens, *([own] if isinstance(own, int) else own or [])]))
    try:
        config.validate(strict=True)
    except ValueError:
        # Many checkpoints set a temperature and not do_sample, which transformers loads but refuses to save.
        config.do_sample = True


def _saved_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def _adapter_state(model: PeftModel) -> dict[str, Tensor]:
    state: dict[str, Tensor] = get_peft_model_state_dict(model, save_embedding_layers=False)
    return state


def load_adapter_weights(model: PeftModel, folder: Path) -> None:
    """Fills the model's adapter from `folder`. PEFT alone only warns when names do not match."""
    try:
        saved = load_peft_weights(str(folder), device="cpu", local_files_only=True)
        for parameter in model.parameters():
            if parameter.requires_grad:  # or the saved fp32 values would be rounded on the way in
                parameter.data = parameter.data.to(torch.float32)
        result = set_peft_model_state_dict(model, saved)
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        detail = " ".join(str(error).split())[:300]
        raise RecipeError(f"The adapter in {folder} cannot be loaded: {detail}", _CHECK_THE_PAIR) from error
    if strays := [*result.unexpected_keys, *(name for name in result.missing_keys if ".lora_" in name)]:
        raise RecipeError(f"The adapter in {folder} does not match the model at {strays[0]}.", _CHECK_THE_PAIR)


_CHECK_THE_PAIR = "Check that its files are whole, and that it was trained on this model."
