"""The tokenizers of ChatGLM2, ChatGLM3 and GLM-4's original layout, built from `tokenizer.model` without their code."""

import json
from base64 import b64decode
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_MASKS = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>")
_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_MEDIA = ("<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>")
# These follow the file's last token, in this order.
_SPECIAL = {2: _MASKS, 3: _MASKS + _ROLES, 4: ("<|endoftext|>", *_MASKS, *_ROLES, *_MEDIA)}
_GLM4_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
# The prompts that the models' chat code builds. Each part was tokenized by itself, which put a space before it.
_PROMPTS = {
    2: (
        "[gMASK]<sop>{% set state = namespace(round=0) %}{% for message in messages %}"
        "{% if message['role'] == 'assistant' %}{{ ' ' + message['content'] + ('' if loop.last else '\\n\\n') }}"
        "{% elif message['role'] == 'system' %}{{ message['content'] + '\\n\\n' }}"
        "{% else %}{% set state.round = state.round + 1 %}"
        "{{ '[Round ' ~ state.round ~ ']\\n\\n问：' ~ message['content'] ~ '\\n\\n答：' }}{% endif %}{% endfor %}"
    ),
    3: (
        "[gMASK]<sop>{% for message in messages %}{{ '<|' + message['role'] + '|>\\n ' + message['content'] }}"
        "{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    ),
}


def chatglm_generation(folder: Path) -> int | None:
    """2, 3 or 4 for a checkpoint in ChatGLM's own layout. Their configs look alike, and their tokenizers differ."""

    def text(name: str) -> str:
        return (folder / name).read_text("utf-8", "replace") if (folder / name).is_file() else ""

    try:
        config = json.loads(text("config.json"))
    except ValueError:
        return None
    if not isinstance(config, dict) or config.get("model_type") != "chatglm":
        return None
    evidence = text("tokenizer_config.json") + text("tokenization_chatglm.py")  # read, and never run
    if "ChatGLM4Tokenizer" in evidence:
        return 4
    return 3 if "<|user|>" in evidence or "chatglm3" in str(config.get("_name_or_path")).lower() else 2


def chatglm_tokenizer(folder: Path, generation: int) -> Any:
    from transformers import TokenizersBackend

    file = folder / "tokenizer_config.json"
    saved = json.loads(file.read_bytes()) if file.is_file() else {}
    backend = (_from_ranks if generation == 4 else _from_pieces)(folder / "tokenizer.model")
    backend.add_special_tokens(list(_SPECIAL[generation]))
    for id_, token in sorted((int(id_), token) for id_, token in saved.get("added_tokens_decoder", {}).items()):
        if id_ == backend.get_vocab_size():  # added by an earlier fine-tuning
            backend.add_tokens([AddedToken(token["content"], special=token.get("special", False), normalized=False)])
    opening = [(token, backend.token_to_id(token)) for token in ("[gMASK]", "<sop>")]
    backend.post_processor = processors.TemplateProcessing(single="[gMASK] <sop> $A", special_tokens=opening)

    eos, pad = ("<|endoftext|>", "<|endoftext|>") if generation == 4 else ("</s>", "<unk>")
    jinja = folder / "chat_template.jinja"
    template = jinja.read_text("utf-8") if jinja.is_file() else saved.get("chat_template") or _PROMPTS.get(generation)
    return TokenizersBackend(
        tokenizer_object=backend,
        eos_token=eos,
        pad_token=pad,
        chat_template=template and template.replace("[gMASK]sop", "[gMASK]<sop>"),
    )


def _from_pieces(file: Path) -> Tokenizer:
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(model_proto=file.read_bytes())
    vocabulary = {pieces.id_to_piece(id_): id_ for id_ in range(len(pieces))}
    control = [piece for piece, id_ in vocabulary.items() if pieces.is_control(id_) or pieces.is_unknown(id_)]
    ranks = {
        piece: -pieces.get_score(id_)
        for piece, id_ in vocabulary.items()
        if piece not in control and not pieces.is_byte(id_)
    }
    backend = Tokenizer(models.BPE(vocabulary, _merges(ranks), unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.add_special_tokens(["<unk>", "</s>"])
    return backend


def _from_ranks(file: Path) -> Tokenizer:
    """A tiktoken file: on each line, a token's bytes in base 64 and its rank."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    lines = (line.split() for line in file.read_bytes().splitlines() if line.strip())
    ranks = {b64decode(token).decode("latin-1").translate(letters): int(rank) for token, rank in lines}
    backend = Tokenizer(models.BPE(ranks, _merges(ranks), ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(_GLM4_WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Every pair that spells a token, by that token's rank. Among equals, a run grows from its left end."""
    pairs = [
        (rank, -cut, token[:cut], token[cut:])
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    return [(left, right) for _, _, left, right in sorted(pairs)]
