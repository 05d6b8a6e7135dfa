"""Decides what is trained: LoRA adapters, some layers, or everything."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedModel

from tunewright.errors import RecipeError
from tunewright.models.anatomy import LINEAR_LAYERS, decoder_layers
from tunewright.models.storage import load_adapter_weights
from tunewright.models.untrained_tokens import untrained_rows
from tunewright.recipe.settings import TuningSettings


def tune(
    model: PreTrainedModel, settings: TuningSettings, adapters: Sequence[Path], frame_tokens: Sequence[int] = ()
) -> nn.Module:
    """Merges the given adapters, all but one that goes on learning, and makes the rest of the recipe trainable."""
    continued = _continued(settings, adapters)
    for folder in adapters[:-1] if continued else adapters:
        model = _with_adapter(model, folder).merge_and_unload()
    if continued:
        return _with_adapter(model, continued)
    if settings.finetuning_type != "lora":
        return tune_structure(model, settings, ())
    config = _new_lora_config(model, settings)
    config.trainable_token_indices = untrained_rows(model, frame_tokens, config)
    return get_peft_model(model, config)


def tune_structure(model: PreTrainedModel, settings: TuningSettings, adapters: Sequence[Path]) -> nn.Module:
    """The same trainable parts as `tune` makes, for a model that has no real weights."""
    if settings.finetuning_type == "full":
        return model.requires_grad_(True)
    if settings.finetuning_type == "freeze":
        return _freeze(model, settings)
    if continued := _continued(settings, adapters):
        config = _saved_config(continued)
        config.trainable_token_indices, config.init_lora_weights = None, True
        return _attach(model, config, continued)
    return get_peft_model(model, _new_lora_config(model, settings))


def _continued(settings: TuningSettings, adapters: Sequence[Path]) -> Path | None:
    return adapters[-1] if adapters and settings.finetuning_type == "lora" and not settings.create_new_adapter else None


def _saved_config(folder: Path) -> LoraConfig:
    try:
        config = PeftConfig.from_pretrained(folder)
    except (OSError, ValueError, TypeError) as error:
        raise RecipeError(f"adapter_name_or_path: {folder} has no usable adapter_config.json.", str(error)) from error
    if not isinstance(config, LoraConfig):
        raise RecipeError(f"adapter_name_or_path: {folder} is a {config.peft_type.value} adapter.", "Use a LoRA one.")
    config.inference_mode = False
    return config


def _attach(model: PreTrainedModel, config: LoraConfig, folder: Path) -> PeftModel:
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise RecipeError(f"adapter_name_or_path: {folder} was made for another model.", str(error)) from error


def _with_adapter(model: PreTrainedModel, folder: Path) -> PeftModel:
    tuned = _attach(model, _saved_config(folder), folder)
    load_adapter_weights(tuned, folder)
    return tuned


def _new_lora_config(model: PreTrainedModel, settings: TuningSettings) -> LoraConfig:
    names = dict(model.named_modules())
    _require_known("additional_target", settings.additional_target, names)
    if "all" in settings.lora_target:
        targets = _all_linear(model, settings.additional_target)
    else:
        targets = list(settings.lora_target)
        adaptable = [name for name, module in names.items() if isinstance(module, (*LINEAR_LAYERS, nn.Embedding))]
        _require_known("lora_target", targets, adaptable)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=int(settings.alpha) if float(settings.alpha).is_integer() else settings.alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=targets,
        modules_to_save=list(settings.additional_target) or None,
        bias=settings.lora_bias,
        use_rslora=settings.use_rslora,
        use_dora=settings.use_dora,
    )


def _all_linear(model: PreTrainedModel, trained_whole: Collection[str]) -> list[str]:
    """Every linear layer of the decoder's layers, by short name unless another part of the model shares one."""
    inside = {module for layer in decoder_layers(model) for module in layer.modules()}
    linear = {name: module for name, module in model.named_modules() if isinstance(module, LINEAR_LAYERS)}
    # Mamba's kernels read this layer's weight directly, which would bypass an adapter.
    skipped = [*trained_whole, "mixer.out_proj", "mamba.out_proj", "dt_proj"]
    chosen = {name for name, module in linear.items() if module in inside and not _matches(name, skipped)}
    short = {name.rpartition(".")[2] for name in chosen}
    return sorted(chosen if any(_matches(name, short) for name in linear.keys() - chosen) else short)


def _freeze(model: PreTrainedModel, settings: TuningSettings) -> PreTrainedModel:
    model.requires_grad_(False)
    count, layers = settings.freeze_trainable_layers, decoder_layers(model)
    parts = settings.freeze_trainable_modules
    if "all" not in parts:
        _require_known(
            "freeze_trainable_modules", parts, [name for layer in layers for name, _ in layer.named_modules()]
        )
    for layer in layers[-count:] if count > 0 else layers[:-count]:
        for name, module in layer.named_modules():
            if "all" in parts or _matches(name, parts):
                module.requires_grad_(True)

    inside = {module for layer in layers for module in layer.modules()}
    outside = {name: module for name, module in model.named_modules() if module not in inside}
    _require_known("freeze_extra_modules", settings.freeze_extra_modules, outside)
    for name, module in outside.items():
        if _matches(name, settings.freeze_extra_modules):
            module.requires_grad_(True)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise RecipeError("freeze_trainable_layers: nothing is left to train.", "Give a number of layers other than 0.")
    return model


def _matches(name: str, suffixes: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{suffix}") for suffix in suffixes)


def _require_known(key: str, wanted: Iterable[str], names: Collection[str]) -> None:
    for suffix in wanted:
        if not any(_matches(name, [suffix]) for name in names):
            known = sorted({short for name in names if (short := name.rpartition(".")[2]) and not short.isdigit()})
            guess = "".join(f"Did you mean {near}? " for near in difflib.get_close_matches(suffix, known, n=1))
            raise RecipeError(f"{key}: the model has no module {suffix!r}.", f"{guess}It has {', '.join(known)}.")
