"""Tiny random models with a byte-level tokenizer, and conversations to train them on."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SIZES = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # Large enough for attention to be far from uniform, and for the soft-caps to be reached.
    "initializer_range": 0.1,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 11},
    "gemma2": {
        "sliding_window": 11,
        "attn_logit_softcapping": 0.7,
        "final_logit_softcapping": 1.5,
        "query_pre_attn_scalar": 12,
    },
    "glm": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    # Its convolutions would carry one sample into the next on a flat row.
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
}
WORDS = ["red", "oak", "sails", "under", "seven", "quiet", "lamps", "河", "naïve", "42"]


def tokenizer():
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = {piece: index for index, piece in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=special[0], eos_token=special[2], chat_template=CHATML
    )


def config(family, **changes):
    return AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)


def model(family, **changes):
    """Norms and biases are random too, so that ignoring one shows."""
    torch.manual_seed(0)
    built = AutoModelForCausalLM.from_config(config(family, **changes), dtype=torch.float32)
    with torch.no_grad():
        for parameter in built.parameters():
            if parameter.min() == parameter.max():
                parameter.add_(0.1 * torch.randn_like(parameter))
    return built


def conversations(count, seed=0):
    """Two system prompts among them, so that prefixes are shared, and some with two turns."""
    chance = random.Random(seed)

    def text(most):
        return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))

    rows = []
    for index in range(count):
        messages = [{"role": "system", "content": ["Answer in few words.", "Answer at length."][index % 2]}]
        for _ in range(1 + (index % 3 == 0)):
            messages += [{"role": "user", "content": text(5)}, {"role": "assistant", "content": text(6)}]
        rows.append(messages)
    return rows


def write_sharegpt(folder, rows):
    roles = {"system": "system", "user": "human", "assistant": "gpt"}
    records = [{"conversations": [{"from": roles[m["role"]], "value": m["content"]} for m in row]} for row in rows]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "chat.json").write_text(json.dumps(records))
    (folder / "dataset_info.json").write_text(
        json.dumps({"chat": {"file_name": "chat.json", "formatting": "sharegpt"}})
    )
