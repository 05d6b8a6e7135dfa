"""Tokenizes rendered text, and finds which tokens cover which characters."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from tunewright.data.encoding.byte_pairs import BytePairTokenizer
from tunewright.data.encoding.tokenizer import has_backend
from tunewright.data.encoding.words import WordTokenizer
from tunewright.data.sample import shared_length

Ids = NDArray[np.int32]
Span = tuple[int, int]  # start and end, of characters or of tokens
_Found = tuple[Ids, list[int | None]]  # with the token that holds each of some characters


def _without_finishing(whole: Tokenizer) -> Tokenizer:
    """With no padding, truncation or post-processor, which may trim spaces off offsets. It shares the large model."""
    bare = Tokenizer(whole.model)
    bare.normalizer, bare.pre_tokenizer = whole.normalizer, whole.pre_tokenizer
    added = whole.get_added_tokens_decoder()
    bare.add_tokens([added[id_] for id_ in sorted(added)])
    return bare


class Vocabulary:
    """Tokenizes rendered text as `apply_chat_template` does: whole, and with no tokens added."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.added: dict[str, int] = {text: id_ for text, id_ in tokenizer.get_added_vocab().items() if text.strip()}
        self.added_pattern = re.compile("|".join(map(re.escape, sorted(self.added, key=len, reverse=True))) or "(?!)")
        self._backend = self._words = None
        self._byte_pairs: BytePairTokenizer | None = None
        if has_backend(tokenizer):
            self._backend = _without_finishing(tokenizer.backend_tokenizer)
            words = WordTokenizer(self._backend)
            self._words = words if words.suits() else None

    def ids(self, text: str) -> list[int]:
        if self._backend is None:
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return self._backend.encode(text, add_special_tokens=False).ids

    @cached_property
    def leading_ids(self) -> list[int]:
        """What the tokenizer puts before a text when left to itself: usually BOS, or nothing."""
        full = self.tokenizer.backend_tokenizer.encode("a").ids if self._backend else self.tokenizer.encode("a")
        return full[: full.index(self.ids("a")[0])]

    def token_starts(self, text: str) -> list[int]:
        """The character at which each token starts. A tokenizer written in Python only allows an estimate."""
        if self._backend is None:
            return np.linspace(0, len(text), len(self.ids(text)), endpoint=False, dtype=int).tolist()
        return [start for start, _ in self._backend.encode(text, add_special_tokens=False).offsets]

    def locate(self, texts: Sequence[tuple[str, Sequence[Span]]]) -> list[tuple[Ids, list[Span]]]:
        """Each text's tokens, and for each of its spans of characters, the tokens that overlap it."""
        if self._backend is None:
            return [self._locate_by_prefix(text, spans) for text, spans in texts]
        # A span closes with an end token, so its last character lies in exactly one token.
        edges = [[edge for start, end in spans for edge in (start, end - 1)] for _, spans in texts]
        found = [self._quickly(text, each) for (text, _), each in zip(texts, edges, strict=True)]
        left = [text for (text, _), done in zip(texts, found, strict=True) if done is None]
        encodings = iter(self._backend.encode_batch(left, add_special_tokens=False) if left else ())
        located = []
        for (text, spans), each, done in zip(texts, edges, found, strict=True):
            ids, tokens = done or _read_off(next(encodings), each)
            known = [token for token in tokens if token is not None]
            if len(known) < len(tokens):  # the normaliser removed a character
                located.append(self._locate_by_prefix(text, spans))
            else:
                located.append((ids, [(known[i], known[i + 1] + 1) for i in range(0, len(known), 2)]))
        return located

    def expect_much_text(self) -> None:
        """Sets up a faster way to the same tokens, where there is one."""
        if self._backend and not self._byte_pairs:
            self._byte_pairs = BytePairTokenizer.twin_of(self._backend)

    def _quickly(self, text: str, characters: list[int]) -> _Found | None:
        if self._byte_pairs and (found := self._byte_pairs.encode(text, characters)):
            return found
        return self._words.encode(text, characters) if self._words else None

    def _locate_by_prefix(self, text: str, spans: Sequence[Span]) -> tuple[Ids, list[Span]]:
        ids = np.array(self.ids(text), np.int32)
        return ids, [(shared_length(ids, self.ids(text[:start])), len(self.ids(text[:end]))) for start, end in spans]


def _read_off(encoding: Encoding, characters: list[int]) -> _Found:
    return np.array(encoding.ids, np.int32), [*map(encoding.char_to_token, characters)]
