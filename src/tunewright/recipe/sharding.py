"""Reads DeepSpeed files and `fsdp` keys into `sharding`, `offload` and the training values that they state."""

import os
import re
from pathlib import Path
from typing import Any

from tunewright.errors import RecipeError
from tunewright.recipe.documents import as_mapping
from tunewright.recipe.draft import Draft, same, shown
from tunewright.recipe.keys import suggestion
from tunewright.recipe.section import as_switch, expand_home
from tunewright.recipe.settings import FIELDS

STOCK_FOLDERS = ("deepspeed", "playground", "cache", "llamaboard_cache")
STOCK_FILES = {
    "ds_z0_config.json": ("none", "none"),
    "ds_z2_config.json": ("zero2", "none"),
    "ds_z2_offload_config.json": ("zero2", "optimizer"),
    "ds_z3_config.json": ("zero3", "none"),
    "ds_z3_offload_config.json": ("zero3", "all"),
    "deepspeed_config_s2.json": ("zero2", "optimizer"),
    "deepspeed_config_s3.json": ("zero3", "all"),
}
_STAGES = {"0": "none", "1": "zero2", "2": "zero2", "3": "zero3"}
_LOSS_SCALE_KEYS = ("loss_scale", "initial_scale_power", "loss_scale_window")
# What moves, its switch in old files, our name for it, and the stages that can.
_OFFLOADS = (("optimizer", "cpu_offload", "optimizer", "123"), ("param", "cpu_offload_param", "all", "3"))
_STATED_KEYS = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
}
_PRECISION_KEYS = {"fp16.enabled": "fp16", "bf16.enabled": "bf16", "bfloat16.enabled": "bf16"}
_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine_with_min_lr"}
# Switches that change what is learned. Each counts when it, or an `enabled` anywhere under it, is true.
_REFUSED_FEATURES = (
    "amp",
    "compression_training",
    "curriculum_learning",
    "data_efficiency",
    "progressive_layer_drop",
    "quantize_training",
    "zero_optimization.zero_quantized_gradients",
    "zero_optimization.zero_quantized_nontrainable_weights",
    "zero_optimization.zero_quantized_weights",
    "optimizer.params.amsgrad",
)
# Besides those that are read, these tune DeepSpeed's own engine and are in nearly every file.
_USUAL_SECTIONS = {
    *(path.partition(".")[0] for path in (*_STATED_KEYS, *_PRECISION_KEYS, *_REFUSED_FEATURES)),
    *("train_batch_size", "steps_per_print", "wall_clock_breakdown", "zero_allow_untested_optimizer"),
}
_ENGINE_SECTIONS = ("zero_optimization", "aio", "communication_data_type")  # passed on under engine: deepspeed
_FSDP_STRATEGIES = {
    "full_shard": "zero3",
    "hybrid_shard": "zero3",
    "shard_grad_op": "zero2",
    "hybrid_shard_zero2": "zero2",
    "no_shard": "none",
}


def read_sharding(draft: Draft) -> None:
    deepspeed, fsdp, fsdp_config = (draft.values.pop(key, None) for key in ("deepspeed", "fsdp", "fsdp_config"))
    uses_fsdp = bool(fsdp) and as_switch(fsdp) is not False
    if deepspeed and uses_fsdp:
        raise RecipeError(f"{draft.where('deepspeed')} and fsdp both say how to shard.", "Keep one.")
    if deepspeed:
        _read_deepspeed(draft, deepspeed)
    if uses_fsdp:
        _read_fsdp(draft, fsdp, as_mapping(fsdp_config or {}, "fsdp_config"))
    elif fsdp_config:
        draft.ignored.append("fsdp_config")


def _fill(draft: Draft, sharding: str, offload: str) -> None:
    draft.values.setdefault("sharding", sharding)
    draft.values.setdefault("offload", offload)


def _read_deepspeed(draft: Draft, source: Any) -> None:
    if source is True:
        raise RecipeError(f"{draft.where('deepspeed')} needs the path of a DeepSpeed file.")
    path = Path(expand_home(str(source)))
    if isinstance(source, dict) or str(source).startswith("{") or os.path.exists(path):  # noqa: PTH110 (never raises)
        for reason in _DeepSpeedFile(draft, as_mapping(source, "deepspeed")).read():
            draft.refuse("deepspeed", source, reason)
    elif path.name in STOCK_FILES and path.parent.name in STOCK_FOLDERS:
        sharding, offload = STOCK_FILES[path.name]
        draft.notes.append(f"{source} is not here; the stock file means sharding: {sharding}, offload: {offload}.")
        _fill(draft, sharding, offload)
    else:  # Commands that do not train have no use for the file.
        draft.refuse("deepspeed", source, "no such file; correct the path, or set sharding and offload instead")


def _stated(config: dict[str, Any]) -> dict[str, Any]:
    """Without "auto", which means the recipe's value, and so is also what a missing entry gets."""
    inner = {name: _stated(value) if isinstance(value, dict) else value for name, value in config.items()}
    return {name: value for name, value in inner.items() if value not in ("auto", None, {})}


def _by_dotted_path(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        flat |= _by_dotted_path(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


class _DeepSpeedFile:
    def __init__(self, draft: Draft, config: dict[str, Any]) -> None:
        self.draft = draft
        self.config = _stated(config)
        self.stated = _by_dotted_path(self.config)
        self.refused: list[str] = []

    def read(self) -> list[str]:
        """Fills the draft, and returns what cannot be expressed."""
        for path, key in (_STATED_KEYS | ({} if self._is_set("precision") else _PRECISION_KEYS)).items():
            if path in self.stated:
                self._derive(key, self.stated[path], path)
        self._zero()
        self._loss_scale()
        self._optimizer()
        self._scheduler()
        self._batch()
        for path, value in self.stated.items():
            section = path.partition(".")[0]
            is_feature = path in _REFUSED_FEATURES or (section in _REFUSED_FEATURES and path.endswith(".enabled"))
            if (is_feature and as_switch(value)) or path == "sparse_attention.mode":
                self.refused.append(f"its {path} is not supported")
            elif section not in _USUAL_SECTIONS and not (section in _ENGINE_SECTIONS and self._on_deepspeed):
                self.draft.ignored.append(f"deepspeed's {section}")
        return self.refused

    @property
    def _on_deepspeed(self) -> bool:
        return "deepspeed_options" in self.draft.values

    def _is_set(self, key: str) -> bool:
        return not same(self.draft.values.get(key, "auto"), "auto")

    def _derive(self, key: str, value: Any, path: str) -> None:
        self.draft.derive(key, value, origin=f"the DeepSpeed file's {path}")

    def _zero(self) -> None:
        prefix = "zero_optimization."
        zero = {path.removeprefix(prefix): value for path, value in self.stated.items() if path.startswith(prefix)}
        stage = str(zero.get("stage", 1 if as_switch(self.stated.get("zero_optimization")) else 0))
        if stage not in _STAGES:
            raise RecipeError(f"The DeepSpeed file's {prefix}stage should be 0, 1, 2 or 3, not {shown(stage)}.")

        offload = "none"
        for part, old_switch, level, stages in _OFFLOADS:
            device = str(zero.get(f"offload_{part}.device", "cpu" if as_switch(zero.get(old_switch)) else "none"))
            if device == "none" or stage not in stages:
                continue
            to_disk = device != "cpu" and "offload" not in self.draft.values  # only DeepSpeed can do that
            if to_disk and not same(self.draft.values.setdefault("engine", "deepspeed"), "deepspeed"):
                self.refused.append(f"its offload_{part} goes to {shown(device)}, which needs engine: deepspeed")
            offload = level
        values = self.draft.values
        if same(values.get("engine"), "deepspeed") and "sharding" not in values and "offload" not in values:
            values["deepspeed_options"] = {name: part for name, part in self.config.items() if name in _ENGINE_SECTIONS}
        _fill(self.draft, _STAGES[stage], offload)

    def _loss_scale(self) -> None:
        values, stated = self.draft.values, self.stated
        # In a file that is given as JSON text, numbers are text too.
        fixed, power, window = (stated.get(f"fp16.{key}") for key in _LOSS_SCALE_KEYS)
        if fixed and not same(fixed, 0):
            values.setdefault("loss_scale", fixed)
            values.setdefault("loss_scale_window", 0)
        if str(power) in map(str, range(64)):
            values.setdefault("loss_scale", 2 ** int(str(power)))
        if window and not same(window, 0):
            values.setdefault("loss_scale_window", window)

    def _optimizer(self) -> None:
        kind = str(self.stated.get("optimizer.type", "AdamW"))
        if kind.lower() not in ("adam", "adamw"):
            self.refused.append(f"its optimizer {shown(kind)} is not supported; use AdamW")
        coupled = kind.lower() == "adam" and as_switch(self.stated.get("optimizer.params.adam_w_mode")) is False
        if coupled and self.draft.peek("weight_decay", float):
            self.refused.append("its adam_w_mode is false, and only AdamW's weight decay is supported")
        if (betas := self.stated.get("optimizer.params.betas")) is not None:
            if not isinstance(betas, list | tuple) or len(betas) != 2:
                raise RecipeError('The DeepSpeed file\'s optimizer.params.betas should be "auto" or two numbers.')
            for key, beta in zip(("adam_beta1", "adam_beta2"), betas, strict=True):
                if beta != "auto":
                    self._derive(key, beta, "optimizer.params.betas")

    def _scheduler(self) -> None:
        if (kind := self.stated.get("scheduler.type")) is None:
            return
        if str(kind) not in _SCHEDULES:
            self.refused.append(f"its scheduler {shown(kind)} is not supported; use one of {', '.join(_SCHEDULES)}")
            return
        values, name = self.draft.values, _SCHEDULES[kind]
        params = {
            path.rpartition(".")[2]: value for path, value in self.stated.items() if path.startswith("scheduler.")
        }
        # As under transformers, the file's schedule replaces the recipe's.
        if not same(values.get("lr_scheduler_type", name), name):
            self.draft.notes.append(f"The DeepSpeed file's {kind} replaces lr_scheduler_type with {name}.")
        values["lr_scheduler_type"] = name
        values["lr_scheduler_kwargs"] = {"min_lr_rate": params.get("cos_min_ratio", 1e-4)} if "Cosine" in kind else {}
        if self.draft.peek("warmup_steps", float) or self.draft.peek("warmup_ratio", float):
            values.setdefault("warmup_type", params.get("warmup_type", "log"))
            values.setdefault("warmup_min_lr", params.get("warmup_min_lr", 0))
            if not same(params.get("warmup_min_ratio", 0), 0):
                self.refused.append("its warmup_min_ratio is not supported; set warmup_min_lr in the recipe")
        if "total_num_steps" in params and not same(params["total_num_steps"], values.get("max_steps")):
            self.refused.append('its total_num_steps is not max_steps; make it "auto"')

    def _batch(self) -> None:
        """The total counts every device, and how many there will be is not known yet."""
        if (total := self.stated.get("train_batch_size")) is None:
            return
        batch = self.draft.peek("per_device_train_batch_size", int, FIELDS["per_device_train_batch_size"].default)
        per_device = batch * self.draft.peek("gradient_accumulation_steps", int, 1)
        if not re.fullmatch("[0-9]{1,9}", str(total)) or per_device < 1 or int(total) % per_device:
            self.refused.append(f'its train_batch_size is no multiple of {per_device} samples a device; make it "auto"')
        else:
            self.draft.notes.append(
                f"A step is {per_device} samples a device; that is the DeepSpeed file's train_batch_size of {total} "
                f"only on {int(total) // per_device} device(s)."
            )


def _read_fsdp(draft: Draft, fsdp: Any, config: dict[str, Any]) -> None:
    config = {str(key).removeprefix("fsdp_"): value for key, value in config.items()}
    words = " ".join(map(str, fsdp)) if isinstance(fsdp, list | tuple) else str(fsdp)
    options = [] if as_switch(fsdp) else words.lower().replace(",", " ").split()
    known = (*_FSDP_STRATEGIES, "offload", "auto_wrap")
    for option in options:
        if option not in known:
            hint = suggestion(option, known)
            raise RecipeError(f"{draft.where('fsdp')} has no option {option}.{hint}", f"Use {', '.join(known)}.")
    named = [option for option in options if option in _FSDP_STRATEGIES] or ["full_shard"]
    strategy = str(config.get("reshard_after_forward", config.get("sharding_strategy", named[0]))).lower()
    sharding = _FSDP_STRATEGIES.get(strategy, "zero2" if as_switch(strategy) is False else "zero3")
    offloads = "offload" in options or any(as_switch(config.get(key)) for key in ("cpu_offload", "offload_params"))
    _fill(draft, sharding, "all" if offloads else "none")
    if as_switch(config.get("activation_checkpointing")):
        draft.values["gradient_checkpointing"] = True
