"""The typed recipe. Field names are the user's keys; each part of the program receives one section."""

import math
from os.path import isdir, realpath
from typing import Any, Literal, NamedTuple

from pydantic import SecretStr, ValidationInfo, field_validator, model_validator

from tunewright.errors import RecipeError
from tunewright.recipe.documents import write_yaml
from tunewright.recipe.inference import ExportSettings, GenerationSettings
from tunewright.recipe.preference import PREFERENCE_STAGES, PreferenceSettings
from tunewright.recipe.schedules import ScheduleName, checked_arguments
from tunewright.recipe.section import (
    CountOrFraction,
    Location,
    Locations,
    Names,
    OptionalLimit,
    OptionalPath,
    Section,
    Weights,
    bits_as_a_number,
    setting,
)

Strategy = Literal["no", "steps", "epoch"]


class ModelSettings(Section):
    model_name_or_path: Location = setting(..., "The model: a folder, or an id on the hub.", min_length=1)
    model_revision: str = setting("main", "Branch, tag or commit on the hub.")
    cache_dir: OptionalPath = setting(None, "Where downloads are kept, if not in the hub's own cache.")
    trust_remote_code: bool = setting(False, "Allow Python code that comes with the model to run.")
    hf_hub_token: SecretStr | None = setting(None, "Hugging Face access token. Never logged or saved.")
    ms_hub_token: SecretStr | None = setting(None, "ModelScope access token. Never logged or saved.")
    train_from_scratch: bool = setting(False, "Take only the architecture, and start from random weights.")
    quantization_bit: Literal[4, 8] | None = setting(None, "QLoRA: hold the frozen weights in 4 or 8 bits.")
    quantization_type: Literal["nf4", "fp4"] = setting("nf4", "The 4-bit number format.")
    double_quantization: bool = setting(True, "Quantise the 4-bit scales too.")
    rope_scaling: Literal["none", "linear", "dynamic", "yarn", "llama3"] = setting(
        "none", "Stretch the model's positions to reach `cutoff_len`."
    )
    add_tokens: Names = setting((), "New ordinary tokens.")
    add_special_tokens: Names = setting((), "New special tokens.")
    resize_vocab: bool = setting(False, "Grow the embeddings to the tokenizer's size, as new tokens do anyway.")

    @field_validator("quantization_bit", mode="before")
    @classmethod
    def _bits_as_a_number(cls, bits: Any) -> Any:
        return bits_as_a_number(bits)

    def idle_keys(self) -> list[str]:
        return [] if self.quantization_bit == 4 else ["quantization_type", "double_quantization"]


class TuningSettings(Section):
    finetuning_type: Literal["lora", "freeze", "full"] = setting("lora", "Train an adapter, some layers, or all.")
    adapter_name_or_path: Locations = setting((), "Adapters to load. The last keeps learning; the others are merged.")
    create_new_adapter: bool = setting(False, "Merge every loaded adapter, and train a new one.")
    lora_rank: int = setting(8, "Rank of the adapter's matrices.", ge=1)
    lora_alpha: float | None = setting(None, "The adapter is scaled by alpha / rank. Unset: twice the rank.", gt=0)
    lora_dropout: float = setting(0.0, "Dropout on the adapter's input.", ge=0, lt=1)
    lora_target: Names = setting(("all",), "Modules to adapt; `all` is every linear one but the head.", min_length=1)
    lora_bias: Literal["none", "all", "lora_only"] = setting("none", "Which biases train beside the adapter.")
    additional_target: Names = setting((), "Modules trained and saved whole beside the adapter.")
    use_rslora: bool = setting(False, "Scale the adapter by alpha / sqrt(rank).")
    use_dora: bool = setting(False, "Learn each weight's magnitude apart from its direction (DoRA).")
    pissa_init: bool = setting(False, "Start the adapter from the weights' principal components (PiSSA).")
    pissa_iter: int = setting(16, "Iterations of PiSSA's fast SVD; -1 is the exact one.", ge=-1)
    freeze_vision_tower: bool = setting(True, "Leave the vision tower as it is.")
    freeze_multi_modal_projector: bool = setting(True, "Leave the layers between tower and language model as they are.")
    freeze_language_model: bool = setting(False, "Leave the language model as it is.")
    freeze_trainable_layers: int = setting(2, "Freeze tuning trains the last n layers; negative: the first n.")
    freeze_trainable_modules: Names = setting(("all",), "Parts of those layers that train, such as `mlp`.")
    freeze_extra_modules: Names = setting((), "Modules outside the layers that train, such as `embed_tokens`.")

    @property
    def alpha(self) -> float:
        return 2.0 * self.lora_rank if self.lora_alpha is None else self.lora_alpha

    @model_validator(mode="after")
    def _adapters_need_lora(self) -> "TuningSettings":
        if self.adapter_name_or_path and self.finetuning_type != "lora":
            raise ValueError(f"adapter_name_or_path needs finetuning_type: lora, not {self.finetuning_type}")
        return self

    def idle_keys(self) -> list[str]:
        methods = {key: "freeze" if key.startswith("freeze_") else "lora" for key in type(self).model_fields}
        always = ("finetuning_type", "freeze_vision_tower", "freeze_multi_modal_projector", "freeze_language_model")
        return [key for key, method in methods.items() if key not in always and method != self.finetuning_type]


class DataSettings(Section):
    dataset: Locations = setting((), "Training data: names in `dataset_info.json`, or paths of files.")
    eval_dataset: Locations = setting((), "Evaluation data, named in the same way.")
    dataset_dir: Location = setting("data", "The folder that holds `dataset_info.json`.")
    media_dir: Location | None = setting(
        None, "The folder that images' and videos' paths start from. Unset: the data's."
    )
    max_samples: int | None = setting(None, "Use only the first n rows of each data set.", ge=1)
    val_size: CountOrFraction = setting(0.0, "Rows held out for evaluation: a count, or a fraction under 1.", ge=0)
    eval_on_each_dataset: bool = setting(False, "Report each evaluation set's loss separately.")
    mix_strategy: Literal["concat", "interleave_under", "interleave_over", "interleave_once"] = setting(
        "concat", "Join data sets, or interleave them until one ends, all have ended, or each row was used once."
    )
    interleave_probs: Weights = setting((), "Each data set's share when interleaving. Unset: they take turns.")
    streaming: bool = setting(False, "Read data as it is needed. Needs `max_steps`.")
    buffer_size: int = setting(16384, "Rows in the shuffle window when streaming.", ge=1)
    packing: bool | None = setting(None, "A sample is a full `cutoff_len` of rows. Unset: on for `stage: pt` only.")
    neat_packing: bool = setting(False, "Implies `packing`; packed conversations never see each other either way.")
    tokenized_path: OptionalPath = setting(None, "A folder in which to keep the tokenized data.")
    overwrite_cache: bool = setting(False, "Tokenize again even when a cached result matches.")
    preprocessing_num_workers: OptionalLimit = setting(None, "Most processes that prepare data. Unset: automatic.")

    @model_validator(mode="after")
    def _check_sources(self) -> "DataSettings":
        if self.val_size and self.eval_dataset:
            raise ValueError("val_size and eval_dataset both give evaluation data; keep one")
        if self.streaming and 0 < self.val_size < 1:
            raise ValueError("with streaming the number of rows is unknown, so val_size must be a count")
        if shares := self.interleave_probs:
            if self.mix_strategy == "concat":
                raise ValueError("interleave_probs needs a mix_strategy that interleaves, such as interleave_under")
            if self.dataset and len(shares) != len(self.dataset):
                raise ValueError(f"interleave_probs has {len(shares)} values, and dataset has {len(self.dataset)}")
            if not math.isclose(sum(shares), 1, abs_tol=1e-6):
                raise ValueError(f"interleave_probs must add up to 1, not {sum(shares):g}")
        return self

    def idle_keys(self) -> list[str]:
        return [] if self.streaming else ["buffer_size"]


class EncodingSettings(Section):
    stage: Literal["pt", "sft", "dpo", "kto", "rm"] = setting(
        "sft", "Learn plain text, answers, pairs of answers, answers marked good or bad, or a reward from pairs."
    )
    template: str | None = setting(None, "Name of a chat template. Unset: the model's own.")
    cutoff_len: int = setting(2048, "Most tokens in a sample, prompt and answer together.", ge=2)
    train_on_prompt: bool = setting(False, "Put the loss on prompts as well as answers.")
    mask_history: bool = setting(False, "Put the loss on the last answer only.")
    default_system: str | None = setting(None, "System text for rows that have none.")
    enable_thinking: bool | None = setting(True, "Train reasoning (true), strip it (false), or follow each row (null).")
    preserve_thinking: bool = setting(False, "Keep the reasoning of earlier turns in the context.")
    image_max_pixels: int = setting(589824, "Larger images are scaled down to this area.", ge=1)
    image_min_pixels: int = setting(1024, "Smaller images are scaled up to this area.", ge=1)
    video_max_pixels: int = setting(65536, "Larger frames are scaled down to this area.", ge=1)
    video_min_pixels: int = setting(256, "Smaller frames are scaled up to this area.", ge=1)
    video_fps: float = setting(2.0, "Frames taken from each second of a video.", gt=0)
    video_maxlen: int = setting(128, "Most frames taken from a video.", ge=1)

    @model_validator(mode="after")
    def _check_masks(self) -> "EncodingSettings":
        if self.train_on_prompt and self.mask_history:
            raise ValueError("train_on_prompt and mask_history contradict each other; keep one")
        if self.stage != "sft" and (self.train_on_prompt or self.mask_history):
            raise ValueError(f"train_on_prompt and mask_history are for stage: sft, not {self.stage}")
        return self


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
    def _floor_is_given(self) -> "OptimizerSettings":
        floors = self.lr_scheduler_kwargs.keys() & {"min_lr", "min_lr_rate"}
        if self.lr_scheduler_type.endswith("with_min_lr") and len(floors) != 1:
            raise ValueError(f"{self.lr_scheduler_type} needs one of min_lr and min_lr_rate in lr_scheduler_kwargs")
        return self

    def idle_keys(self) -> list[str]:
        if self.lr_scheduler_type == "constant":
            return ["warmup_ratio", "warmup_steps"]
        return ["warmup_ratio"] if self.warmup_steps else []


class ComputeSettings(Section):
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = setting(
        "auto", "Number format. Wins over `bf16` and `fp16`. `fp8` is bf16, with LoRA's frozen weights in 8 bits."
    )
    bf16: bool = setting(False, "Compute in bf16, or in the nearest safe format that the device has.")
    fp16: bool = setting(False, "Compute in fp16 with loss scaling, or in the nearest safe format.")
    use_cpu: bool = setting(False, "Train on the CPU even when there is a card.")
    gradient_checkpointing: bool | None = setting(None, "Recompute every layer, or none. Unset: as memory requires.")
    disable_gradient_checkpointing: bool | None = setting(None, "True forbids recomputation; false changes nothing.")
    torch_compile: bool | None = setting(None, "Compile the step. Unset: when the run is long enough to repay it.")
    micro_batch_tokens: int | None = setting(None, "Most tokens in one forward pass. Unset: planned.", ge=1)
    sharding: Literal["auto", "none", "zero2", "zero3"] = setting(
        "auto", "Split gradients and optimizer state (`zero2`), or weights too (`zero3`), across devices."
    )
    offload: Literal["none", "optimizer", "all"] = setting("none", "Keep optimizer state, or weights too, on the host.")
    engine: Literal["fsdp", "deepspeed"] = setting("fsdp", "What shards the model: torch's FSDP2, or DeepSpeed.")
    deepspeed_options: dict[str, Any] = setting({}, "What only `engine: deepspeed` reads. Taken from `deepspeed`.")
    loss_scale: float | None = setting(None, "fp16's first loss scale. Unset: 65536.", gt=0)
    loss_scale_window: int = setting(2000, "Steps without overflow after which the scale doubles; 0 is never.", ge=0)
    ddp_timeout: int = setting(1800, "Seconds that a rank waits for the others within a step, up to 1800.", ge=1)

    @property
    def recompute(self) -> bool | None:
        """What the user demanded of recomputation; None leaves it to the plan."""
        return False if self.disable_gradient_checkpointing else self.gradient_checkpointing

    @model_validator(mode="after")
    def _check_contradictions(self) -> "ComputeSettings":
        if self.bf16 and self.fp16 and self.precision == "auto":
            raise ValueError("bf16 and fp16 are both true; keep one")
        if self.gradient_checkpointing and self.disable_gradient_checkpointing:
            raise ValueError("gradient_checkpointing and disable_gradient_checkpointing are both true; keep one")
        return self


class OutputSettings(Section):
    output_dir: OptionalPath = setting(None, "Where the result, checkpoints and logs go. Training needs it.")
    overwrite_output_dir: bool = setting(False, "Replace a finished or different run in `output_dir`.")
    resume_from_checkpoint: OptionalPath = setting(None, "A checkpoint to continue. Unset, true or false: the latest.")
    logging_strategy: Strategy = setting("steps", "When to log.")
    logging_steps: CountOrFraction = setting(500.0, "Steps between log entries, or a fraction of the run.", gt=0)
    logging_first_step: bool = setting(False, "Log the first step too.")
    save_strategy: Strategy = setting("steps", "When to save checkpoints.")
    save_steps: CountOrFraction = setting(500.0, "Steps between checkpoints, or a fraction of the run.", gt=0)
    save_total_limit: OptionalLimit = setting(None, "Keep only the newest n checkpoints.")
    save_only_model: bool = setting(False, "Leave the optimizer's state out of checkpoints.")
    eval_strategy: Strategy = setting("no", "When to evaluate during training.")
    eval_steps: CountOrFraction | None = setting(None, "Likewise for evaluation. Unset: `logging_steps`.", gt=0)
    eval_on_start: bool = setting(False, "Evaluate before the first step.")
    do_eval: bool = setting(False, "Evaluate at the end. Any `eval_strategy` turns it on.")
    compute_accuracy: bool = setting(False, "Evaluation also reports the share of tokens predicted exactly.")
    load_best_model_at_end: bool = setting(False, "Save the checkpoint that evaluated best as the result.")
    metric_for_best_model: str = setting("eval_loss", "The metric that picks the best checkpoint and stops early.")
    greater_is_better: bool | None = setting(None, "Of that metric. Unset: unless it is a loss or a perplexity.")
    early_stopping_steps: OptionalLimit = setting(None, "Stop after this many evaluations without a new best.")
    do_train: bool = setting(True, "Train. Unset: true, unless the recipe only evaluates or predicts.")
    do_predict: bool = setting(False, "Generate answers for the evaluation data at the end, and score them.")
    predict_with_generate: bool = setting(False, "With `do_eval`, the same as `do_predict`.")
    plot_loss: bool = setting(False, "Draw `training_loss.png`.")
    report_to: Names = setting((), "`tensorboard` or `none`. Other trackers are noted and left out.")
    logging_dir: OptionalPath = setting(None, "Where TensorBoard's files go, if not under `output_dir`.")

    def idle_keys(self) -> list[str]:
        kinds = ("logging", "save", "eval")
        idle = [f"{kind}_steps" for kind in kinds if getattr(self, f"{kind}_strategy") != "steps"]
        return idle if self.report_to else [*idle, "logging_dir"]


class Refusal(NamedTuple):
    """A setting that would change what is learned, and that cannot be honoured."""

    key: str
    value: Any
    message: str


class Recipe(Section):
    model: ModelSettings
    tuning: TuningSettings = TuningSettings()
    data: DataSettings = DataSettings()
    encoding: EncodingSettings = EncodingSettings()
    preference: PreferenceSettings = PreferenceSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    compute: ComputeSettings = ComputeSettings()
    output: OutputSettings = OutputSettings()
    generation: GenerationSettings = GenerationSettings()
    export: ExportSettings = ExportSettings()
    notes: tuple[str, ...] = ()
    refusals: tuple[Refusal, ...] = ()

    def __eq__(self, other: object) -> bool:
        """Recipes are equal when they ask for the same job; notes and secrets do not count."""
        return isinstance(other, Recipe) and self.resolved() == other.resolved()

    def idle_keys(self) -> list[str]:
        stage = self.encoding.stage
        idle = [key for name in SECTIONS for key in getattr(self, name).idle_keys()]
        idle += [key for key in PreferenceSettings.model_fields if key not in self.preference.keys_in_use(stage)]
        if stage in PREFERENCE_STAGES:
            idle += ["lora_dropout", "neftune_noise_alpha", "compute_accuracy", "neat_packing"]
            idle += ["packing"] * bool(self.data.packing and not self.data.neat_packing)
        return idle

    def check_trainable(self) -> None:
        """Raises one error that names everything between this recipe and a training run."""
        if self.refusals:
            problems, remedy = [refusal.message for refusal in self.refusals], "Remove or change each setting named."
        else:
            problems, remedy = self._training_faults(), ""
        if problems:
            raise RecipeError("\n  ".join(["This recipe cannot be trained:", *problems]), remedy)

    def check_data_keys(self) -> None:
        """Showing the data needs less than training does: only that the keys which shape it can be honoured."""
        for refusal in self.refusals:
            if refusal.key in DataSettings.model_fields | EncodingSettings.model_fields:
                raise RecipeError(refusal.message)

    def _training_faults(self) -> list[str]:
        model, data, output, schedule = self.model.model_name_or_path, self.data, self.output, self.schedule
        asker = "eval_strategy" if output.eval_strategy != "no" else "do_eval" if output.do_eval else "eval_on_start"
        rules = {
            "dataset is missing: give a name from dataset_info.json, or the path of a file": (
                output.do_train and not data.dataset
            ),
            "do_train is false, and neither do_eval nor do_predict is true: there is nothing to do": not (
                output.do_train or output.do_eval or output.do_predict
            ),
            "export_dir belongs to `tunewright export`: run that, or remove the key": self.export.export_dir,
            "quantization_bit freezes the weights that it holds: use finetuning_type: lora": (
                self.model.quantization_bit and self.tuning.finetuning_type != "lora" and output.do_train
            ),
            "do_predict has no data: set val_size or eval_dataset": (
                output.do_predict and not (data.val_size or data.eval_dataset)
            ),
            "load_best_model_at_end and early_stopping_steps compare evaluations: set eval_strategy": (
                (output.load_best_model_at_end or output.early_stopping_steps) and output.eval_strategy == "no"
            ),
            "output_dir is missing: give a folder for the result": not output.output_dir,
            "output_dir is the base model's own folder: choose another": (
                output.output_dir and isdir(model) and realpath(output.output_dir) == realpath(model)  # noqa: PTH112
            ),
            f"{asker} asks for evaluation, which has no data: set val_size or eval_dataset": (
                (output.do_eval or output.eval_on_start) and not (data.val_size or data.eval_dataset)
            ),
            "streaming data has no known length: set max_steps": data.streaming and schedule.max_steps < 0,
            "num_train_epochs is 0: raise it, or set max_steps": not schedule.num_train_epochs
            and schedule.max_steps < 0,
        }
        return [problem for problem, broken in rules.items() if broken] + self._fp8_faults()

    def _fp8_faults(self) -> list[str]:
        tuning, compute = self.tuning, self.compute
        if compute.precision != "fp8":
            return []
        obstacles = (
            (f"finetuning_type: {tuning.finetuning_type}", tuning.finetuning_type != "lora", "finetuning_type: lora"),
            ("quantization_bit", self.model.quantization_bit, "quantization_bit: none"),
            ("use_dora", tuning.use_dora, "use_dora: false"),
            ("engine: deepspeed", compute.engine == "deepspeed", "engine: fsdp"),
            ("sharding: zero3", compute.sharding == "zero3", "sharding: zero2"),
            ("offload: all", compute.offload == "all", "offload: optimizer"),
        )
        return [
            f"precision: fp8 is for LoRA's frozen weights, whole on each card, and does not go with {setting}: "
            f"use {instead}, or precision: bf16"
            for setting, present, instead in obstacles
            if present
        ]

    def resolved(self) -> dict[str, Any]:
        """Every setting under today's name, without secrets: itself a recipe, which reads back equal."""
        values: dict[str, Any] = {}
        for name in SECTIONS:
            values |= getattr(self, name).model_dump(mode="json", exclude=SECRET_KEYS)
        if "enable_thinking" not in self.encoding.model_fields_set:  # unset leaves it to the template
            del values["enable_thinking"]
        return values | {refusal.key: refusal.value for refusal in self.refusals}

    def to_yaml(self) -> str:
        return write_yaml(self.resolved())


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Recipe.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
FIELDS = {key: field for section in SECTIONS.values() for key, field in section.model_fields.items()}
SECRET_KEYS = frozenset(key for key, field in FIELDS.items() if field.annotation == SecretStr | None)
