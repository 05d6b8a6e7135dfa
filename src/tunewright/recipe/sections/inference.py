"""Settings of the commands that use a model: how it generates, and how it is exported."""

from typing import Literal

from tunewright.recipe.section import OptionalPath, Section, setting


class GenerationSettings(Section):
    do_sample: bool | None = setting(None, "Sample instead of taking the likeliest token. Unset: not in `predict`.")
    temperature: float = setting(0.95, "Sampling temperature; 0 is greedy.", ge=0)
    top_p: float = setting(0.7, "Sample from the likeliest tokens that add up to this.", gt=0, le=1)
    top_k: int = setting(50, "Sample from at most this many tokens; 0 is all.", ge=0)
    repetition_penalty: float = setting(1.0, "Above 1, makes tokens that have appeared less likely.", gt=0)
    max_new_tokens: int = setting(1024, "Most tokens in an answer.", ge=1)
    skip_special_tokens: bool = setting(True, "Leave special tokens out of answers.")
    infer_dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting("auto", "Number format for inference.")


class ExportSettings(Section):
    export_dir: OptionalPath = setting(None, "Where `export` writes the merged model.")
    export_format: Literal["safetensors", "gguf"] = setting("safetensors", "transformers' layout, or one GGUF file.")
    export_gguf_type: Literal["f16", "q8_0"] = setting("f16", "The number format of a GGUF file.")
    export_size: float = setting(5.0, "Most gigabytes in a shard.", gt=0)
