"""The typed recipe. Field names are the user's keys; each part of the program receives one section."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, SecretStr


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())


class ModelSettings(Section):
    model_name_or_path: str
    model_revision: str = "main"
    cache_dir: Path | None = None
    trust_remote_code: bool = False
    hf_hub_token: SecretStr | None = None
    ms_hub_token: SecretStr | None = None
    train_from_scratch: bool = False


class TuningSettings(Section):
    finetuning_type: Literal["lora", "freeze", "full"] = "lora"
    adapter_name_or_path: tuple[str, ...] = ()
    create_new_adapter: bool = False
    lora_rank: int = 8
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    lora_target: tuple[str, ...] = ("all",)
    lora_bias: Literal["none", "all", "lora_only"] = "none"
    additional_target: tuple[str, ...] = ()
    use_rslora: bool = False
    use_dora: bool = False
    freeze_trainable_layers: int = 2
    freeze_trainable_modules: tuple[str, ...] = ("all",)
    freeze_extra_modules: tuple[str, ...] = ()


class DataSettings(Section):
    dataset: tuple[str, ...] = ()
    eval_dataset: tuple[str, ...] = ()
    dataset_dir: str = "data"
    max_samples: int | None = None
    val_size: float = 0.0
    eval_on_each_dataset: bool = False
    mix_strategy: Literal["concat", "interleave_under", "interleave_over", "interleave_once"] = "concat"
    interleave_probs: tuple[float, ...] = ()
    streaming: bool = False
    buffer_size: int = 16384
    packing: bool | None = None
    neat_packing: bool = False
    tokenized_path: Path | None = None
    overwrite_cache: bool = False
    preprocessing_num_workers: int | None = None


class EncodingSettings(Section):
    stage: Literal["pt", "sft"] = "sft"
    template: str | None = None
    cutoff_len: int = 2048
    train_on_prompt: bool = False
    mask_history: bool = False
    default_system: str | None = None
    enable_thinking: bool | None = True
    preserve_thinking: bool = False


class ScheduleSettings(Section):
    per_device_train_batch_size: int = 8
    gradient_accumulation_steps: int = 1
    num_train_epochs: float = 3.0
    max_steps: int = -1
    seed: int = 42
    disable_shuffling: bool = False
    dataloader_drop_last: bool = False

    @property
    def samples_per_rank(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps


class OptimizerSettings(Section):
    learning_rate: float = 5e-5
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: dict[str, Any] = {}
    warmup_ratio: float = 0.0
    warmup_steps: float = 0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    loraplus_lr_ratio: float | None = None


class ComputeSettings(Section):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    bf16: bool = False
    fp16: bool = False
    use_cpu: bool = False
    gradient_checkpointing: bool | None = None
    disable_gradient_checkpointing: bool | None = None
    torch_compile: bool | None = None
    micro_batch_tokens: int | None = None
    sharding: Literal["auto", "none", "zero2", "zero3"] = "auto"
    offload: Literal["none", "optimizer", "all"] = "none"


class OutputSettings(Section):
    output_dir: Path | None = None
    overwrite_output_dir: bool = False
    resume_from_checkpoint: Path | None = None
    logging_strategy: Literal["no", "steps", "epoch"] = "steps"
    logging_steps: float = 500
    logging_first_step: bool = False
    save_strategy: Literal["no", "steps", "epoch"] = "steps"
    save_steps: float = 500
    save_total_limit: int | None = None
    save_only_model: bool = False
    eval_strategy: Literal["no", "steps", "epoch"] = "no"
    eval_steps: float | None = None
    eval_on_start: bool = False
    do_eval: bool = False
    plot_loss: bool = False
    report_to: tuple[str, ...] = ()
    logging_dir: Path | None = None


class Recipe(Section):
    model: ModelSettings
    tuning: TuningSettings = TuningSettings()
    data: DataSettings = DataSettings()
    encoding: EncodingSettings = EncodingSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    compute: ComputeSettings = ComputeSettings()
    output: OutputSettings = OutputSettings()
    notes: tuple[str, ...] = ()
