"""Tokenizing word by word against its plain twin: the tokenizer given the whole text."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from tests.data.encoding import vocabularies
from tunewright.data.encoding import words
from tunewright.data.encoding.words import WordTokenizer

PARTS = [" "] * 8 + list("aZ7._'\n\t\r▁é中я🙂\xa0\u3000\u0301\x1c\x85\u200b")
PARTS += ["the", "word", "'s", "123", "\n\n", "   ", "<|im_end|>", "<|im_start|>", "</s>", "[INST]", "x" * 40]


@pytest.mark.slow
@pytest.mark.parametrize("vocabulary", ["smollm2_vocabulary", "qwen_vocabulary", "mistral_v3_vocabulary"])
def test_tokens_and_their_places_are_those_of_the_whole_text(request, monkeypatch, vocabulary):
    monkeypatch.setattr(words, "_MOST_REMEMBERED", 500)
    backend = Tokenizer.from_file(str(request.getfixturevalue(vocabulary) / "tokenizer.json"))
    backend.post_processor = None
    by_word = WordTokenizer(backend)
    assert by_word.suits()
    generator = random.Random(0)
    for _ in range(3000):
        text = "".join(generator.choices(PARTS, k=generator.randint(1, 40)))
        characters = sorted(generator.choices(range(len(text)), k=generator.randint(0, 4)))
        whole = backend.encode(text)
        ids, tokens = by_word.encode(text, characters)
        assert (ids.tolist(), tokens) == (whole.ids, [*map(whole.char_to_token, characters)]), repr(text)
    assert len(by_word._memory) <= 500


def joins_words(backend):
    backend.model = models.BPE({"▁": 0, "q": 1, "q▁": 2}, [("q", "▁")])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(split=False)


@pytest.mark.parametrize(
    "change",
    [
        joins_words,
        lambda backend: backend.add_special_tokens([AddedToken("<|end|>", rstrip=True)]),
        lambda backend: backend.add_tokens(["New York"]),
        lambda backend: setattr(backend, "normalizer", normalizers.Replace("q q", "q")),
        lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.ByteLevel(False, use_regex=False)),
    ],
)
def test_a_tokenizer_that_looks_across_spaces_is_given_whole_texts(change):
    backend = vocabularies.small_backend()
    assert WordTokenizer(backend).suits()
    change(backend)
    assert not WordTokenizer(backend).suits()
