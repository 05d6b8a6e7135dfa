"""Which model is loaded, and which of its weights learn."""

from typing import Literal, Self

from pydantic import SecretStr, model_validator

from tunewright.recipe.section import (
    Bits,
    Location,
    Locations,
    Names,
    OptionalPath,
    Section,
    setting,
)


class ModelSettings(Section):
    model_name_or_path: Location = setting(..., "The model: a folder, or an id on the hub.", min_length=1)
    model_revision: str = setting("main", "Branch, tag or commit on the hub.")
    cache_dir: OptionalPath = setting(None, "Where downloads are kept, if not in the hub's own cache.")
    trust_remote_code: bool = setting(False, "Allow Python code that comes with the model to run.")
    hf_hub_token: SecretStr | None = setting(None, "Hugging Face access token. Never logged or saved.")
    ms_hub_token: SecretStr | None = setting(None, "ModelScope access token. Never logged or saved.")
    train_from_scratch: bool = setting(False, "Take only the architecture, and start from random weights.")
    quantization_bit: Bits = setting(None, "QLoRA: hold the frozen weights in 4 or 8 bits.")
    quantization_type: Literal["nf4", "fp4"] = setting("nf4", "The 4-bit number format.")
    double_quantization: bool = setting(True, "Quantise the 4-bit scales too.")
    rope_scaling: Literal["none", "linear", "dynamic", "yarn", "llama3"] = setting(
        "none", "Stretch the model's positions to reach `cutoff_len`."
    )
    add_tokens: Names = setting((), "New ordinary tokens.")
    add_special_tokens: Names = setting((), "New special tokens.")
    resize_vocab: bool = setting(False, "Grow the embeddings to the tokenizer's size, as new tokens do anyway.")

    def token(self, key: str) -> str | None:
        """In the clear, for a hub's client alone."""
        secret: SecretStr | None = getattr(self, key)
        return secret.get_secret_value().strip() if secret else None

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
    def _adapters_need_lora(self) -> Self:
        if self.adapter_name_or_path and self.finetuning_type != "lora":
            raise ValueError(f"adapter_name_or_path needs finetuning_type: lora, not {self.finetuning_type}")
        return self

    def idle_keys(self) -> list[str]:
        methods = {key: "freeze" if key.startswith("freeze_") else "lora" for key in type(self).model_fields}
        always = ("finetuning_type", "freeze_vision_tower", "freeze_multi_modal_projector", "freeze_language_model")
        return [key for key, method in methods.items() if key not in always and method != self.finetuning_type]
