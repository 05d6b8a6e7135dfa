"""Tokenizer folders to test with: small ones trained here, and real ones from their makers' packages."""

import base64
import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
FRAME_TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
FRAME_TOKENS += ["<start_of_turn>", "<end_of_turn>", "<｜User｜>", "<｜Assistant｜>"]
FRAME_TOKENS += ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_TOKENS = {"<|endoftext|>": 151643, "<|im_start|>": 151644, "<|im_end|>": 151645}


def package_file(package, path):
    spec = find_spec(package)
    if spec is None:
        pytest.skip(f"needs the dev extra's {package}")
    return Path(spec.origin).parent / path


def published_template(name):
    """A model's own chat template, from TRL's collection."""
    return package_file("trl", f"chat_templates/{name}.jinja").read_text(encoding="utf-8")


def save(folder, backend, template=None, stops=(), **config):
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text("{}")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend", **config}))
    if template:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    if stops:
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [*map(backend.token_to_id, stops)]}))
    return folder


@cache
def _small_model():
    backend = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(QWEN_PATTERN), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    text = "the user asks and the assistant answers:\n\n one two three four five word words"
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator([text, "a\n\n", "a    "], trainer)
    return backend.to_str()


def small_backend(tokens=FRAME_TOKENS):
    backend = Tokenizer.from_str(_small_model())
    backend.add_special_tokens(list(tokens))
    return backend


def small(folder, template=None, tokens=FRAME_TOKENS, **config):
    return save(folder, small_backend(tokens), template, **{"bos_token": "<s>", "eos_token": "</s>", **config})


def small_for(folder, template):
    """With a token for each thing in the template that is spelt like one."""
    spelt = re.findall(
        r"<[|｜][^<>\s'\"]+>|<[^<>\s'\"]+\|>|<\w+_of_\w+>|\[/?[A-Z_]{3,}\]|</?think>|</?tool_call>", template
    )
    return small(folder, template, ["<s>", "</s>", *sorted(set(spelt))])


def qwen_ranks():
    lines = package_file("dashscope", "resources/qwen.tiktoken").read_bytes().splitlines()
    return {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, lines)}


def qwen(folder, template):
    from transformers.convert_slow_tokenizer import TikTokenConverter

    file = package_file("dashscope", "resources/qwen.tiktoken")
    backend = TikTokenConverter(str(file), pattern=QWEN_PATTERN, extra_special_tokens=list(QWEN_TOKENS)).converted()
    backend.normalizer = normalizers.NFC()
    return save(folder, backend, template, eos_token="<|endoftext|>")


def mistral(folder, file, template=None):
    """A SentencePiece model as a BPE, merging in the order of the pieces' scores."""
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_file=str(package_file("mistral_common", f"data/{file}")))
    vocab = {model.id_to_piece(id_): id_ for id_ in range(model.get_piece_size())}
    cuts = [
        (piece, at) for piece in vocab for at in range(1, len(piece)) if piece[:at] in vocab and piece[at:] in vocab
    ]
    cuts.sort(key=lambda cut: (-model.get_score(vocab[cut[0]]), -cut[1]))
    backend = Tokenizer(models.BPE(vocab, [(piece[:at], piece[at:]) for piece, at in cuts], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(
        [AddedToken(piece, normalized=False) for piece in vocab if model.is_control(vocab[piece])]
    )
    return save(folder, backend, template, bos_token="<s>", eos_token="</s>")
