"""The data and the models that every trainer in a benchmark is given."""

import json
from multiprocessing import get_context
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_PROMPT_TOKENS = 600


def _shape(family: str, *sizes: int, **more: object) -> dict:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return {"model_type": family, **dict(zip(names.split(), sizes, strict=True)), **more}


SHAPES = {
    "gemma2-100m": _shape("gemma2", 49152, 768, 2048, 10, 6, 3, head_dim=128),
    "llama-135m": _shape("llama", 49152, 576, 1536, 30, 9, 3, tie_word_embeddings=True),
    "qwen2-0.5b": _shape("qwen2", 151936, 896, 4864, 24, 14, 2, tie_word_embeddings=True),
    "qwen2-7b": _shape("qwen2", 152064, 3584, 18944, 28, 28, 4),
}


def write_random_model(shape: str, tokenizer: str, out: Path) -> Path:
    """In a child process, so that this one holds none of the card's memory during the runs."""
    folder = out / shape
    if not (folder / "tokenizer.json").exists():
        with get_context("spawn").Pool(1) as pool:
            pool.apply(_write_random_model, (shape, tokenizer, folder))
    return folder


def _write_random_model(shape: str, tokenizer: str, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    config = AutoConfig.for_model(**SHAPES[shape], bos_token_id=1, eos_token_id=2, pad_token_id=2)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def write_data(alpaca: Path, workload: str, count: int, model: str, folder: Path) -> int:
    """Writes the conversations for a recipe, and their tokens for Unsloth. Returns an epoch's real tokens."""
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(model), json.loads(alpaca.read_text(encoding="utf-8"))
    system = "You are a helpful assistant."
    if workload == "system":
        prose = " ".join(row["output"] for row in rows[-20:])
        system = tokenizer.decode(tokenizer.encode(prose)[:SYSTEM_PROMPT_TOKENS])

    conversations, samples = [], []
    for row in rows[:count]:
        question = "\n".join(filter(None, [row["instruction"], row.get("input")]))
        conversations.append({"system": system, "instruction": question, "output": row["output"]})
        turns = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n"
        prompt = tokenizer.encode(f"{turns}<|im_start|>assistant\n")
        answer = tokenizer.encode(f"{row['output']}<|im_end|>")
        samples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})

    folder.mkdir(parents=True, exist_ok=True)
    columns = {"prompt": "instruction", "response": "output", "system": "system"}
    registry = {"benchmark": {"file_name": "benchmark.json", "columns": columns}}
    for name, content in ("dataset_info", registry), ("benchmark", conversations), ("tokens", samples):
        (folder / f"{name}.json").write_text(json.dumps(content))
    return sum(len(sample["input_ids"]) for sample in samples)
