"""Tokenizes text a word at a time, and remembers the words.

Tokenizing is most of the cost of preparing data, and nearly every word has been seen before. Most tokenizers never
join a word to the one before it, so a text's tokens are its words' tokens in a row, and a dictionary finds those
several times faster than the tokenizer does. `WordTokenizer.suits` says for which tokenizers that holds.
"""

import re
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate, product

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer, models, normalizers

# One space, between anything visible and a letter. Other white space is tokenized by what surrounds it.
_BETWEEN_WORDS = re.compile(r" (?<=[^\s▁] )(?=[^\W\d_])")
_LONGEST_REMEMBERED = 64  # characters: enough for two words with the frame between them
_MOST_REMEMBERED = 1 << 17  # words; about 20 MB
_ID_BYTES = 4


class _Memory(dict[str, bytes]):
    """From a word to the tokens of that word after a space, as bytes because those are the quickest to join."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend

    def __missing__(self, word: str) -> bytes:
        ids = array("i", self._backend.encode(" " + word, add_special_tokens=False).ids).tobytes()
        if len(word) <= _LONGEST_REMEMBERED:
            if len(self) >= _MOST_REMEMBERED:
                self.clear()
            self[word] = ids
        return ids


class WordTokenizer:
    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        self._memory = _Memory(backend)
        self._recent = lru_cache(maxsize=2048)(partial(backend.encode, add_special_tokens=False))

    def encode(self, text: str, characters: Sequence[int]) -> tuple[NDArray[np.int32], list[int | None]]:
        """The text's tokens, and the token that holds each of the given characters, which must be in order."""
        words = _BETWEEN_WORDS.split(text)
        # Word i, with the space before it, ends at character letters[i] + i.
        letters = list(accumulate(map(len, words))) if characters else []
        encoding = self._with_offsets(words[0])
        ids = bytearray(array("i", encoding.ids))
        word = first_character = first_token = 0  # of the word that `encoding` holds
        tokens: list[int | None] = []
        for character in characters:
            if character >= letters[word] + word:
                following = bisect_right(range(len(words)), character, word, key=lambda i: letters[i] + i)
                ids += b"".join(map(self._memory.__getitem__, words[word + 1 : following]))
                word, first_token = following, len(ids) // _ID_BYTES
                first_character = letters[word - 1] + word - 1
                encoding = self._with_offsets(" " + words[word])
                ids += array("i", encoding.ids)
            token = encoding.char_to_token(character - first_character)
            tokens.append(None if token is None else first_token + token)
        ids += b"".join(map(self._memory.__getitem__, words[word + 1 :]))
        return np.frombuffer(ids, np.int32), tokens

    def _with_offsets(self, word: str) -> Encoding:
        return (self._recent if len(word) <= _LONGEST_REMEMBERED else self._recent.__wrapped__)(word)

    def suits(self) -> bool:
        """Whether no stage of the tokenizer looks across the space between two words."""
        backend, normalizer = self._backend, self._backend.normalizer
        is_empty = normalizer is None or (isinstance(normalizer, normalizers.Sequence) and len(normalizer) == 0)
        if not (is_empty or isinstance(normalizer, normalizers.NFC)) or backend.pre_tokenizer is None:
            return False
        added = backend.get_added_tokens_decoder().values()
        if any(token.rstrip or (" " in token.content and not token.content.isspace()) for token in added):
            return False
        samples = ["the", "I", "it's", "é", "7", "2024", ".", "):", "'", "_", "中文", "слово", "😀", "\n", "  ", "a\tb"]
        trial = " ".join(" ".join(pair) for pair in product(samples, repeat=2))
        splits = {start for _, (start, _) in backend.pre_tokenizer.pre_tokenize_str(trial)}
        if not splits >= {space.start() for space in _BETWEEN_WORDS.finditer(trial)}:
            # SentencePiece leaves the text whole. Its words stay apart if no token has a space mark after its start.
            vocabulary = backend.get_vocab(with_added_tokens=False)
            if not isinstance(backend.model, models.BPE) or "▁" not in vocabulary:
                return False
            if any("▁" in token.lstrip("▁") for token in vocabulary):
                return False
        trial += "".join(f"{token.content} a {token.content}a" for token in list(added)[:8])
        return self.encode(trial, ())[0].tolist() == backend.encode(trial, add_special_tokens=False).ids
