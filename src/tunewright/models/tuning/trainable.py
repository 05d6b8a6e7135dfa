"""Decides what is trained: LoRA adapters, some layers, or everything."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from tunewright.errors import RecipeError
from tunewright.models.anatomy import LINEAR_LAYERS, decoder_layers
from tunewright.models.reward import HEAD, reward_head
from tunewright.models.tuning import pissa
from tunewright.models.tuning.adapter_files import adapter_config
from tunewright.models.tuning.adapters import attach, trained_rows, with_adapter
from tunewright.models.tuning.new_tokens import grow_vocabulary, is_tied, vocabulary_layers
from tunewright.models.tuning.untrained_tokens import untrained_tokens
from tunewright.models.vision import frozen_parts, vision_parts
from tunewright.models.weights import chatglm
from tunewright.recipe import TuningSettings

_MODULE_KEYS = ("lora_target", "additional_target", "freeze_trainable_modules", "freeze_extra_modules")


def tune(
    model: PreTrainedModel,
    settings: TuningSettings,
    continued: Path | None,
    frame_tokens: Sequence[int] = (),
    new_tokens: Sequence[int] = (),
    resuming: bool = False,
) -> nn.Module:
    """Makes the recipe's parts trainable, and the rows of tokens that the model has never seen."""
    if continued:
        return _with_head_unused(_continue(model, continued, new_tokens))
    grow_vocabulary(model, max(new_tokens, default=0) + 1)
    if settings.finetuning_type != "lora":
        tune_structure(model, settings, ())
        layers = [name for name in vocabulary_layers(model) if not model.get_submodule(name).weight.requires_grad]
        if new_tokens and layers:
            raise RecipeError(
                f"New tokens cannot be learned while {' and '.join(layers)} stay frozen.",
                "Name them in freeze_extra_modules, and leave freeze_language_model off.",
            )
        return model

    config = _new_lora_config(model, settings)
    layers = _plain_vocabulary_layers(model, config)
    looks = layers == _distinct_vocabulary_layers(model) and not settings.freeze_language_model
    rows = sorted({*new_tokens, *untrained_tokens(model, [t for t in frame_tokens if looks and t not in new_tokens])})
    config.trainable_token_indices = dict.fromkeys(layers, rows) if layers and rows else None
    tuned = get_peft_model(model, config)
    if settings.pissa_init:
        if not resuming:  # a checkpoint has its own start
            pissa.start(tuned, settings.pissa_iter)
        pissa.remember_start(tuned)
    return _with_head_unused(tuned)


def _with_head_unused(tuned: PeftModel) -> PeftModel:
    """A classifier has no output head, so it could not load an adapter that has weights for one."""
    model = tuned.get_base_model()
    if reward_head(model) is not None and any(weight.requires_grad for weight in _only_in_head(model)):
        raise RecipeError(
            "The adapter trains the output head, which a reward model does not use.",
            "Leave it out of lora_target and additional_target. To merge a loaded one, set create_new_adapter: true.",
        )
    return tuned


def _only_in_head(model: PreTrainedModel) -> set[nn.Parameter]:
    return set(model.get_output_embeddings().parameters()) - set(model.get_input_embeddings().parameters())


def tune_structure(model: PreTrainedModel, settings: TuningSettings, adapters: Sequence[Path]) -> nn.Module:
    """The same trainable parts as `tune` makes, for a model that has no real weights."""
    if settings.finetuning_type != "lora":
        return _train_own_weights(model, _natively_named(settings, model.config))
    if continued := continued_adapter(settings, adapters):
        config = adapter_config(continued, model.config)
        config.trainable_token_indices, config.init_lora_weights = None, True
        tuned = attach(model, config, continued)
    else:
        tuned = get_peft_model(model, _new_lora_config(model, settings))
    chatglm.tie_joined_adapters(tuned)
    return tuned


def continued_adapter(settings: TuningSettings, adapters: Sequence[Path]) -> Path | None:
    """The adapter that goes on learning. The others are merged into the base."""
    return adapters[-1] if adapters and settings.finetuning_type == "lora" and not settings.create_new_adapter else None


def trained_whole(settings: TuningSettings, continued: Path | None, config: PreTrainedConfig) -> Collection[str]:
    """The modules that are trained and saved whole beside the adapter."""
    if continued:
        return adapter_config(continued, config).modules_to_save or ()
    return _natively_named(settings, config).additional_target


def _continue(model: PreTrainedModel, folder: Path, new_tokens: Sequence[int]) -> PeftModel:
    config = adapter_config(folder, model.config)
    frozen = _plain_vocabulary_layers(model, config)
    tuned = with_adapter(model, folder)
    rows = trained_rows(config) if frozen else range(len(model.get_input_embeddings().weight))
    if any(token not in rows for token in new_tokens):
        raise RecipeError(
            f"adapter_name_or_path: {folder} has no rows to train for the recipe's new tokens.",
            "Set create_new_adapter: true, to merge it and train a new one.",
        )
    return tuned


def _natively_named(settings: TuningSettings, config: PreTrainedConfig) -> TuningSettings:
    if config.model_type != "glm":
        return settings
    return settings.model_copy(update={key: chatglm.native_modules(getattr(settings, key)) for key in _MODULE_KEYS})


def _new_lora_config(model: PreTrainedModel, written: TuningSettings) -> LoraConfig:
    settings = _natively_named(written, model.config)
    _require_known("additional_target", settings.additional_target, dict(model.named_modules()))
    whole, vocabulary = list(settings.additional_target), vocabulary_layers(model)
    # Two trained copies of a tied matrix could not be merged into one again.
    judges = reward_head(model) is not None
    keeps_tie = is_tied(model) and not judges and any(_matches(name, whole) for name in vocabulary)
    whole += [name for name in vocabulary if keeps_tie and not _matches(name, whole)]
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=int(settings.alpha) if float(settings.alpha).is_integer() else settings.alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=_lora_targets(model, settings) + [chatglm.JOINED] * _joins_qkv(written, model.config),
        modules_to_save=whole + [HEAD] * judges or None,
        ensure_weight_tying=keeps_tie,
        bias=settings.lora_bias,
        use_rslora=settings.use_rslora,
        use_dora=settings.use_dora,
    )


def _joins_qkv(settings: TuningSettings, config: PreTrainedConfig) -> bool:
    named = config.model_type == "glm" and any(name.endswith(chatglm.JOINED) for name in settings.lora_target)
    if named and settings.pissa_init:
        raise RecipeError(
            f"pissa_init cannot start one adapter over {chatglm.JOINED}.", f"Target {','.join(chatglm.PARTS)} instead."
        )
    return named or ("all" in settings.lora_target and getattr(config, "joined_qkv", False) and not settings.pissa_init)


def _lora_targets(model: PreTrainedModel, settings: TuningSettings) -> list[str]:
    """By short name, unless that would also reach a part of the model that is left alone."""
    modules = dict(model.named_modules())
    if "all" in settings.lora_target:
        inside = _within([*decoder_layers(model), *vision_parts(model)])
        # Mamba's kernels read these weights directly, which would bypass an adapter. Llama 4's router returns a pair.
        skipped = ["mixer.out_proj", "mamba.out_proj", "dt_proj", "feed_forward.router"]
        linear = [name for name, module in modules.items() if isinstance(module, LINEAR_LAYERS) and module in inside]
        wanted = [name for name in linear if not _matches(name, skipped)]
    else:
        adaptable = [name for name, module in modules.items() if isinstance(module, (*LINEAR_LAYERS, nn.Embedding))]
        _require_known("lora_target", settings.lora_target, adaptable)
        wanted = [name for name in adaptable if _matches(name, settings.lora_target)]
    whole = [module for name, module in modules.items() if _matches(name, settings.additional_target)]
    left_alone = _within([*frozen_parts(model, settings), *whole])
    chosen = {name for name in wanted if modules[name] not in left_alone}
    if not chosen:
        raise RecipeError(
            "lora_target: every module that it names is frozen or trained whole.",
            "Check additional_target, freeze_vision_tower, freeze_multi_modal_projector and freeze_language_model.",
        )
    short = {name.rpartition(".")[2] for name in chosen}
    reaches_others = any(name.rpartition(".")[2] in short for name in modules.keys() - chosen)
    return sorted(chosen if reaches_others else short)


def _distinct_vocabulary_layers(model: PreTrainedModel) -> list[str]:
    """A tied head is left out: PEFT keeps it tied to the embedding's trained rows."""
    return vocabulary_layers(model)[: 1 if is_tied(model) else 2]


def _plain_vocabulary_layers(model: PreTrainedModel, config: LoraConfig) -> list[str]:
    """Those that the adapter does not train anyway."""
    trained = [*(config.modules_to_save or ()), *config.target_modules]
    return [name for name in _distinct_vocabulary_layers(model) if not _matches(name, trained)]


def _train_own_weights(model: PreTrainedModel, settings: TuningSettings) -> PreTrainedModel:
    model.requires_grad_(settings.finetuning_type == "full")
    if settings.finetuning_type == "freeze":
        for part in [*_unfrozen_layers(model, settings), *vision_parts(model)]:
            part.requires_grad_(True)
    for part in frozen_parts(model, settings):
        part.requires_grad_(False)
    if (head := reward_head(model)) is not None:
        head.requires_grad_(True)
        for weight in _only_in_head(model):
            weight.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        keys = "freeze_language_model" if settings.freeze_language_model else "freeze_trainable_layers"
        raise RecipeError(f"{keys}: nothing is left to train.", "Leave some part of the model unfrozen.")
    return model


def _unfrozen_layers(model: PreTrainedModel, settings: TuningSettings) -> list[nn.Module]:
    count, layers = settings.freeze_trainable_layers, decoder_layers(model)
    parts, extras = settings.freeze_trainable_modules, settings.freeze_extra_modules
    if "all" not in parts:
        _require_known("freeze_trainable_modules", parts, {name for one in layers for name, _ in one.named_modules()})
    inside = _within(layers)
    outside = {name: module for name, module in model.named_modules() if module not in inside}
    _require_known("freeze_extra_modules", extras, outside)
    return [module for name, module in outside.items() if _matches(name, extras)] + [
        module
        for layer in (layers[-count:] if count > 0 else layers[:-count])
        for name, module in layer.named_modules()
        if "all" in parts or _matches(name, parts)
    ]


def _within(parts: Iterable[nn.Module]) -> set[nn.Module]:
    return {module for part in parts for module in part.modules()}


def _matches(name: str, suffixes: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{suffix}") for suffix in suffixes)


def _require_known(key: str, wanted: Iterable[str], names: Collection[str]) -> None:
    for suffix in wanted:
        if not any(_matches(name, [suffix]) for name in names):
            known = sorted({short for name in names if (short := name.rpartition(".")[2]) and not short.isdigit()})
            guess = "".join(f"Did you mean {near}? " for near in difflib.get_close_matches(suffix, known, n=1))
            raise RecipeError(f"{key}: the model has no module {suffix!r}.", f"{guess}It has {', '.join(known)}.")
