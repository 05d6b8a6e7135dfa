"""ChatGLM in its original layout, written out plainly, and tiny checkpoints of each generation."""

import io
import json
from base64 import b64encode
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from sentencepiece import SentencePieceTrainer
from torch import nn

from tests import tiny

HIDDEN, HEADS, GROUPS, WIDTH, INNER, LAYERS, VOCABULARY = 64, 4, 2, 16, 96, 2, 448
CONFIG = {
    "model_type": "chatglm",
    "architectures": ["ChatGLMModel"],
    "auto_map": {"AutoConfig": "configuration_chatglm.ChatGLMConfig"},
    "add_bias_linear": False,
    "add_qkv_bias": True,
    "apply_query_key_layer_scaling": True,
    "ffn_hidden_size": INNER,
    "hidden_size": HIDDEN,
    "kv_channels": WIDTH,
    "layernorm_epsilon": 1e-2,  # large, so that another would show
    "multi_query_attention": True,
    "multi_query_group_num": GROUPS,
    "num_attention_heads": HEADS,
    "num_layers": LAYERS,
    "padded_vocab_size": VOCABULARY,
    "seq_length": 32768,
    "torch_dtype": "float16",
    "eos_token_id": 2,
    "pad_token_id": 0,
}
CORPUS = [
    *(message["content"] for row in tiny.conversations(40) for message in row),
    *["[Round 1]\n\n问：你好\n\n答：philosophy for people", "a  b    c        d"] * 20,
]


def module(**children):
    built = nn.Module()
    for name, child in children.items():
        built.add_module(name, child)
    return built


class Original(nn.Module):
    device = torch.device("cpu")

    def __init__(self, base=1e4, position_divisor=1):
        super().__init__()
        self.base, self.position_divisor = base, position_divisor

        def norm():
            return nn.RMSNorm(HIDDEN, CONFIG["layernorm_epsilon"])

        layers = [
            module(
                input_layernorm=norm(),
                self_attention=module(
                    query_key_value=nn.Linear(HIDDEN, (HEADS + 2 * GROUPS) * WIDTH),
                    dense=nn.Linear(HIDDEN, HIDDEN, bias=False),
                ),
                post_attention_layernorm=norm(),
                mlp=module(
                    dense_h_to_4h=nn.Linear(HIDDEN, 2 * INNER, bias=False),
                    dense_4h_to_h=nn.Linear(INNER, HIDDEN, bias=False),
                ),
            )
            for _ in range(LAYERS)
        ]
        self.transformer = module(
            embedding=module(word_embeddings=nn.Embedding(VOCABULARY, HIDDEN)),
            encoder=module(layers=nn.ModuleList(layers), final_layernorm=norm()),
            output_layer=nn.Linear(HIDDEN, VOCABULARY, bias=False),
        )
        torch.manual_seed(0)
        for name, parameter in self.named_parameters():
            parameter.data = (0.15 * torch.randn_like(parameter) + ("norm" in name)).half().float()

    def turned(self, x):
        """[position, head, width]. Neighbours in the first half of a head are complex numbers that turn."""
        half = WIDTH // 2
        angles = torch.outer(
            torch.arange(len(x)) / self.position_divisor, self.base ** -(torch.arange(0, half, 2) / half)
        )
        pairs = torch.view_as_complex(x[..., :half].unflatten(-1, (-1, 2)).contiguous())
        return torch.cat([torch.view_as_real(pairs * torch.exp(1j * angles)[:, None]).flatten(-2), x[..., half:]], -1)

    def forward(self, input_ids, **_):
        x = self.transformer.embedding.word_embeddings(input_ids[0])
        future = torch.ones(len(x), len(x)).triu(1).bool()
        for layer in self.transformer.encoder.layers:
            joined = layer.self_attention.query_key_value(layer.input_layernorm(x))
            query, key, value = joined.unflatten(1, (-1, WIDTH)).split([HEADS, GROUPS, GROUPS], 1)
            key, value = (part.repeat_interleave(HEADS // GROUPS, 1) for part in (self.turned(key), value))
            scores = torch.einsum("qhd,khd->hqk", self.turned(query), key) / WIDTH**0.5
            mixed = torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), value)
            x = x + layer.self_attention.dense(mixed.flatten(1))
            gate, up = layer.mlp.dense_h_to_4h(layer.post_attention_layernorm(x)).chunk(2, -1)
            x = x + layer.mlp.dense_4h_to_h(nn.functional.silu(gate) * up)
        return SimpleNamespace(logits=self.transformer.output_layer(self.transformer.encoder.final_layernorm(x))[None])


def sentencepiece_model():
    file = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=file,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    return file.getvalue()


def tiktoken_ranks():
    words = [b" " + word.encode() for word in tiny.WORDS] + [b"    ", b"\n\n", b"123"]
    starts = sorted({word[:end] for word in words for end in range(2, len(word) + 1)}, key=lambda w: (len(w), w))
    return {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *starts])}


def write_checkpoint(folder, generation=2, **changes):
    """ChatGLM2 and 3 came as fp16 .bin shards, and GLM-4 as safetensors. Their code must never run."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.half() for name, tensor in Original().state_dict().items()}
    tensors["transformer.rotary_pos_emb.inv_freq"] = torch.ones(WIDTH // 4)
    tokenizer_class = "ChatGLM4Tokenizer" if generation == 4 else "ChatGLMTokenizer"
    if generation == 4:
        save_file(tensors, folder / "model.safetensors")
        ranks = tiktoken_ranks()
        (folder / "tokenizer.model").write_bytes(b"".join(b"%s %d\n" % (b64encode(t), r) for t, r in ranks.items()))
        changes = {"pad_token_id": len(ranks), "eos_token_id": [len(ranks), len(ranks) + 7, len(ranks) + 9]} | changes
    else:
        shards = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(tensors)}
        for file in set(shards.values()):
            torch.save({name: tensors[name] for name in tensors if shards[name] == file}, folder / file)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    auto_map = {"AutoTokenizer": [f"tokenization_chatglm.{tokenizer_class}", None]}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": tokenizer_class, "auto_map": auto_map})
    )
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    (folder / "configuration_chatglm.py").write_text("raise SystemExit('remote code ran')\n")
    roles = "ROLES = ['<|user|>']\n" * (generation > 2)
    (folder / "tokenization_chatglm.py").write_text(f"{roles}raise SystemExit('remote code ran')\n")
    return folder
