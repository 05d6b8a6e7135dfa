"""How many steps are taken, and how each moves the weights."""

import math
from typing import Any, Literal, Self

from pydantic import ValidationInfo, field_validator, model_validator

from tunewright.recipe.section import (
    CountOrFraction,
    Section,
    setting,
)
from tunewright.recipe.sections.schedules import ScheduleName, checked_arguments


class ScheduleSettings(Section):
    per_device_train_batch_size: int = setting(8, "Times accumulation and devices: samples per step.", ge=1)
    gradient_accumulation_steps: int = setting(1, "Multiplies samples per step; the plan sizes micro-batches.", ge=1)
    num_train_epochs: float = setting(3.0, "Passes over the data.", ge=0)
    max_steps: int = setting(-1, "Steps to take. When positive, it wins over `num_train_epochs`.")
    seed: int = setting(42, "Seeds the order of data, new weights and dropout.", ge=0, lt=2**32)
    disable_shuffling: bool = setting(False, "Take samples in the order of the data.")
    dataloader_drop_last: bool = setting(False, "Leave out each epoch's last batch when it is short of samples.")

    @property
    def samples_per_rank(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps

    @field_validator("max_steps")
    @classmethod
    def _one_way_to_be_unset(cls, steps: int) -> int:
        return steps if steps > 0 else -1


class OptimizerSettings(Section):
    optim: Literal["adamw", "adamw_8bit", "adafactor", "muon"] = setting("adamw", "The optimizer.")
    learning_rate: float = setting(5e-5, "The peak rate.", ge=0)
    lr_scheduler_type: ScheduleName = setting("linear", "How the rate moves after the warm-up.")
    lr_scheduler_kwargs: dict[str, Any] = setting({}, "The schedule's own arguments, as in transformers.")
    warmup_ratio: float = setting(0.0, "Share of the run spent warming up.", ge=0, le=1)
    warmup_steps: CountOrFraction = setting(0.0, "Warm-up steps, or a fraction of the run. Wins over the ratio.", ge=0)
    warmup_type: Literal["linear", "log"] = setting("linear", "How the rate rises. DeepSpeed's default is `log`.")
    warmup_min_lr: float = setting(0.0, "The rate that the warm-up starts from.", ge=0)
    weight_decay: float = setting(0.0, "AdamW's decoupled weight decay.", ge=0)
    max_grad_norm: float = setting(1.0, "Gradients are clipped to this norm; 0 turns clipping off.", ge=0)
    adam_beta1: float = setting(0.9, "Decay of the gradient's running mean.", ge=0, lt=1)
    adam_beta2: float = setting(0.999, "Decay of the squared gradient's running mean.", ge=0, lt=1)
    adam_epsilon: float = setting(1e-8, "Added to AdamW's denominator.", gt=0)
    loraplus_lr_ratio: float | None = setting(None, "LoRA+: the rate of the B matrices over that of A.", gt=0)
    neftune_noise_alpha: float = setting(0.0, "NEFTune: the scale of the noise added to embeddings.", ge=0)
    pure_bf16: bool = setting(False, "Keep trainable weights and optimizer state in bf16, with no fp32 copy.")

    def warmup(self, total_steps: int) -> int:
        """The warm-up's length in steps."""
        if self.warmup_steps >= 1:
            return int(self.warmup_steps)
        return math.ceil(total_steps * (self.warmup_steps or self.warmup_ratio))

    def scheduler_arguments(self, total_steps: int) -> dict[str, Any]:
        """What transformers' `get_scheduler` takes as `scheduler_specific_kwargs`."""
        if self.lr_scheduler_type != "warmup_stable_decay":
            return dict(self.lr_scheduler_kwargs)
        # LLaMA-Factory holds the rate for a third of what follows the warm-up.
        remaining = max(0, total_steps - self.warmup(total_steps))
        stable = self.lr_scheduler_kwargs.get("num_stable_steps", remaining // 3)
        return {"num_decay_steps": max(0, remaining - stable), **self.lr_scheduler_kwargs}

    @field_validator("lr_scheduler_kwargs")
    @classmethod
    def _fit_the_schedule(cls, arguments: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        name = info.data.get("lr_scheduler_type")
        return checked_arguments(name, arguments) if name else arguments

    @model_validator(mode="after")
    def _floor_is_given(self) -> Self:
        floors = self.lr_scheduler_kwargs.keys() & {"min_lr", "min_lr_rate"}
        if self.lr_scheduler_type.endswith("with_min_lr") and len(floors) != 1:
            raise ValueError(f"{self.lr_scheduler_type} needs one of min_lr and min_lr_rate in lr_scheduler_kwargs")
        return self

    def idle_keys(self) -> list[str]:
        if self.lr_scheduler_type == "constant":
            return ["warmup_ratio", "warmup_steps"]
        return ["warmup_ratio"] if self.warmup_steps else []
