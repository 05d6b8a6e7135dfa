"""The models that contenders are given: a pretrained one, or a published shape with random weights."""

from pathlib import Path

from tunewright.hub import model_folder
from tunewright.recipe import ModelSettings

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"  # whose tokenizer the random models have too
VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
# Unsloth renders pictures with the processor's own template.
VISION_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _text(*sizes: int, **more: object) -> dict:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    # The padding token's row starts at zero, so it must be none of the template's: Tunewright would train that row.
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "max_position_embeddings": 131072}
    return dict(zip(names.split(), sizes, strict=True)) | tokens | more


def _vision(text: dict, width: int, depth: int, heads: int) -> dict:
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    tower = {"embed_dim": width, "depth": depth, "num_heads": heads, "hidden_size": text["hidden_size"]}
    return {"model_type": "qwen2_vl", "text_config": text | {"rope_parameters": rope}, "vision_config": tower}


SHAPES = {
    "tiny": _text(49152, 64, 128, 2, 4, 2, model_type="qwen2", tie_word_embeddings=True),  # for trying the harness
    "gemma2-100m": _text(49152, 768, 2048, 10, 6, 3, model_type="gemma2", head_dim=128),
    "qwen2-0.5b": _text(151936, 896, 4864, 24, 14, 2, model_type="qwen2", tie_word_embeddings=True),
    "qwen2-7b": _text(152064, 3584, 18944, 28, 28, 4, model_type="qwen2"),
    "tiny-vl": _vision(_text(49216, 128, 128, 1, 1, 1), 32, 1, 2),
    # Qwen2-VL-2B's proportions, at a third of its width and a quarter of its depth.
    "qwen2-vl-100m": _vision(_text(49216, 512, 2944, 7, 4, 1), 400, 8, 5),
    "qwen2-vl-7b": _vision(_text(152064, 3584, 18944, 28, 28, 4), 1280, 32, 16),
}


def folder_of(name: str) -> Path:
    """Contenders get a folder, so that none of them spends measured time asking the hub."""
    return model_folder(ModelSettings(model_name_or_path=name), weights=True)


def write_random(shape: str, folder: Path) -> None:
    import torch
    import transformers as hf

    settings, tokenizer = SHAPES[shape], hf.AutoTokenizer.from_pretrained(folder_of(PRETRAINED))
    builder, processor = hf.AutoModelForCausalLM, tokenizer
    if "vision_config" in settings:
        tokenizer.add_tokens(list(VISION_TOKENS.values()), special_tokens=True)
        settings = settings | {name: tokenizer.convert_tokens_to_ids(token) for name, token in VISION_TOKENS.items()}
        parts = hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor()
        builder, processor = hf.AutoModelForImageTextToText, hf.Qwen2VLProcessor(*parts, chat_template=VISION_TEMPLATE)
    torch.manual_seed(0)
    draft = folder.with_name(f"{folder.name}.draft")
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        builder.from_config(hf.AutoConfig.for_model(**settings), dtype=torch.bfloat16).save_pretrained(draft)
    processor.save_pretrained(draft)
    draft.rename(folder)
