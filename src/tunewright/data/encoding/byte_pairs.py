"""Runs a byte-level BPE, such as Qwen's or Llama 3's, on tiktoken, which is three to four times as fast.

The tokenizers library spends most of its time tracking where each byte came from. Tokens of bytes need no tracking:
their lengths say where they are. tiktoken joins whichever neighbours spell the lowest id, where the library follows
a list of merges. `_ranks` says when the two are the same.
"""

import json
import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models, pre_tokenizers

_LONGEST_TEXT = 100_000  # characters; tiktoken's matcher runs out of stack on far longer runs of spaces
# Where Unicode adds its new scripts. The two libraries follow different editions, and so differ on what is a digit.
_NEW_SCRIPTS = re.compile("[\U00010000-\U0001efff]")
# The ways of cutting text into words that both libraries' regular expressions are tested to read alike.
_WORDS_AND = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLIT_PATTERNS = (_WORDS_AND % r"\p{N}", _WORDS_AND % r"\p{N}{1,3}")  # Qwen's; Llama 3's and GLM-4's
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT2_AFTER_DIGITS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"


class BytePairTokenizer:
    def __init__(self, pattern: str, ranks: dict[bytes, int], added: dict[str, int], normalizes: bool) -> None:
        import tiktoken

        # A vocabulary may lack some bytes. They get ids of no length, which `encode` notices.
        end = max(*ranks.values(), *added.values()) + 1
        absent = {bytes([byte]): end + byte for byte in range(256) if bytes([byte]) not in ranks}
        self._encoding = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks | absent, special_tokens=added)
        self._lengths = np.zeros(end + 256, np.int32)
        self._lengths[[*ranks.values(), *added.values()]] = [*map(len, ranks), *(len(text.encode()) for text in added)]
        self._normalizes = normalizes

    @classmethod
    def twin_of(cls, backend: Tokenizer) -> Self | None:
        """None unless it would give the same tokens. It takes most of a second to make."""
        state = json.loads(backend.to_str())
        pattern, normalizer = _pattern(state["pre_tokenizer"]), state["normalizer"]
        if pattern is None or normalizer not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
            return None
        added = {token["content"]: token["id"] for token in state["added_tokens"]}
        ranks = _ranks(state["model"], added) if _are_found_plainly(state["added_tokens"]) else None
        return cls(pattern, ranks, added, normalizer == {"type": "NFC"}) if ranks else None

    def encode(self, text: str, characters: Sequence[int]) -> tuple[NDArray[np.int32], list[int | None]] | None:
        """The text's tokens, and the first token of each of the given characters. None if the library must do it."""
        if not 0 < len(text) <= _LONGEST_TEXT or (self._normalizes and not unicodedata.is_normalized("NFC", text)):
            return None
        if not text.isascii() and _NEW_SCRIPTS.search(text):
            return None
        ids = self._encoding.encode_to_numpy(text, allowed_special="all").astype(np.int32)
        ends = self._lengths[ids].cumsum()  # in bytes
        if ends[-1] != len(text.encode()):
            return None
        offsets = [len(text[:character].encode()) for character in characters]
        return ids, [*ends.searchsorted(offsets, "right").tolist()]


def _pattern(pre_tokenizer: dict[str, Any] | None) -> str | None:
    """One expression that cuts text as this pre-tokenizer's steps do."""
    *steps, last = (pre_tokenizer or {}).get("pretokenizers") or [pre_tokenizer or {}]
    if last.get("type") != "ByteLevel" or last["add_prefix_space"]:
        return None
    match steps, last["use_regex"]:
        case [], True:
            return _GPT2
        case [{"type": "Digits", "individual_digits": True}], True:
            return _GPT2_AFTER_DIGITS
        case [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}], False:
            return pattern if pattern in SPLIT_PATTERNS else None
    return None


def _are_found_plainly(added: list[dict[str, Any]]) -> bool:
    """tiktoken looks for added tokens in one pass, as they are spelt, and does not prefer the longer of two."""
    spellings = sorted(token["content"] for token in added)
    return (
        len({token["normalized"] for token in added}) == 1
        and not any(token["lstrip"] or token["rstrip"] or token["single_word"] for token in added)
        and not any(longer.startswith(shorter) for shorter, longer in pairwise(spellings))
    )


def _ranks(model: dict[str, Any], added: dict[str, int]) -> dict[bytes, int] | None:
    """Each token's bytes and id, if merging by id is the same as merging by the list.

    Neighbours that spell a token always stand as they would if that token's bytes were merged alone. So it is enough
    that the list is in the order of the ids, and that a token is offered only if its own bytes merge into it.
    """
    if model["type"] != "BPE" or any(
        model[key] for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
    ):
        return None
    ids, merges = model["vocab"], [(left, right) for left, right in model["merges"]]
    if any(earlier > later for earlier, later in pairwise(ids[left + right] for left, right in merges)):
        return None
    by_the_list = models.BPE(ids, merges)
    alphabet = _alphabet()
    parts = {token: len(by_the_list.tokenize(token)) for token in ids if token not in added}
    if model["ignore_merges"]:  # a word that is a token is taken whole, as in tiktoken
        offered = [] if 2 in parts.values() else list(parts)
    else:
        offered = [token for token, count in parts.items() if count == 1]
    try:
        return {token.translate(alphabet).encode("latin-1"): ids[token] for token in offered}
    except UnicodeEncodeError:  # a token that is not spelt in bytes
        return None


def _alphabet() -> dict[int, int]:
    """A vocabulary spells a visible byte as itself, and the others, in order, with the characters from 256 up."""
    characters = sorted(map(ord, pre_tokenizers.ByteLevel.alphabet()))
    invisible = [byte for byte in range(256) if byte not in characters]
    return dict(zip(characters[-len(invisible) :], invisible, strict=True))
