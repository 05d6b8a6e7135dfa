"""A tokenizer as GGUF states it. llama.cpp has its own tokenizers, so ours must be one that it knows."""

import json
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from tunewright.data.encoding import Encoder
from tunewright.errors import RecipeError

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _MARK = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
# llama.cpp's name for each way of splitting text into words, by the steps of the pre-tokenizer.
WORD_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (rf"{_CONTRACTIONS}|{_MARK}\p{{L}}+|\p{{N}}{_REST}",): "qwen2",
    (rf"{_CONTRACTIONS}|{_MARK}\p{{L}}+|\p{{N}}{{1,3}}{_REST}",): "llama-bpe",
    (
        rf"{_MARK}{_UPPER}*{_LOWER}+|{_MARK}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+",
    ): "tekken",
}


class GgufVocabulary:
    """Making one refuses a tokenizer that llama.cpp would not reproduce."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, backend = encoder, getattr(encoder.tokenizer, "backend_tokenizer", None)
        self._state = state = json.loads(backend.to_str()) if backend else {"model": {}}
        self._model = state["model"]
        self._is_sentencepiece = self._model.get("byte_fallback") and "▁" in self._model["vocab"]
        self._splitter = "default" if self._is_sentencepiece else WORD_SPLITTERS.get(_steps(state.get("pre_tokenizer")))
        if self._model.get("type") != "BPE" or self._splitter is None:
            raise RecipeError(
                "export_format: gguf does not know this model's tokenizer.",
                "Export safetensors, and convert them with llama.cpp's convert_hf_to_gguf.py.",
            )

    def write(self, writer: GGUFWriter, rows: int) -> None:
        tokenizer, vocabulary = self._encoder.tokenizer, self._model["vocab"]
        pieces = [(f"[PAD{row}]", TokenType.UNUSED) for row in range(rows)]
        for text, row in vocabulary.items():
            is_byte = self._is_sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", text)
            pieces[row] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
        for token in self._state["added_tokens"]:
            if token["id"] < rows:
                pieces[token["id"]] = (
                    token["content"],
                    TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED,
                )
        merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in self._model["merges"]]

        writer.add_tokenizer_model("llama" if self._is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(str(self._splitter))
        writer.add_token_list([text for text, _ in pieces])
        writer.add_token_types([kind for _, kind in pieces])
        if self._is_sentencepiece:  # it joins the pair whose result scores highest, as BPE takes the earliest merge
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(text, len(merges))) for text, _ in pieces])
            # llama.cpp puts a space before every run of text or before none. Prompts open with a special token.
            writer.add_add_space_prefix(tokenizer.tokenize(f"{tokenizer.eos_token}a")[1].startswith("▁"))
        else:
            writer.add_token_merges([" ".join(pair) for pair in merges])
        stops, leading = self._encoder.stop_token_ids, self._encoder.prompt("").ids.tolist()
        writer.add_add_bos_token(bool(leading))
        named = [(writer.add_bos_token_id, tokenizer.bos_token_id), (writer.add_pad_token_id, tokenizer.pad_token_id)]
        named += zip((writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False)
        for add, token in [*named, (writer.add_unk_token_id, tokenizer.unk_token_id)]:
            if token is not None:
                add(token)
        if isinstance(tokenizer.chat_template, str):
            writer.add_chat_template(tokenizer.chat_template)


def _steps(splitter: dict[str, Any] | None) -> tuple[str, ...]:
    if splitter is None or splitter.get("use_regex") is False:
        return ()
    if splitter["type"] == "Sequence":
        return tuple(step for part in splitter["pretokenizers"] for step in _steps(part))
    return (splitter["pattern"].get("Regex", "") if splitter["type"] == "Split" else splitter["type"],)
