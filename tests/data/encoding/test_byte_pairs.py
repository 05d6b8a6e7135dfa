"""Byte-level BPE on tiktoken against its plain twin: the tokenizers library."""

import json
import random
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from tests.data.encoding import vocabularies
from tests.data.encoding.test_words import PARTS
from tunewright.data.cache import tokenizing
from tunewright.data.encoding.byte_pairs import SPLIT_PATTERNS, BytePairTokenizer

BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
LLAMA3 = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(SPLIT_PATTERNS[1]), "isolated"), BYTES])
MORE = ["'S", "'ſ", "'ll", "²", "٣", "Ⅷ", "\x04", "\r\n", "，", "今天天气很好", "ing", "12345", "<|im_"]


def done_alike(backend, texts):
    """How many of the texts the twin took on."""
    twin, draw, done = BytePairTokenizer.twin_of(backend), random.Random(0), 0
    for text in texts:
        characters = sorted(draw.choices(range(len(text)), k=draw.randint(0, 4)))
        if found := twin.encode(text, characters):
            whole = backend.encode(text)
            assert (found[0].tolist(), found[1]) == (whole.ids, [*map(whole.char_to_token, characters)]), ascii(text)
            done += 1
    return done


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vocabulary", "steps"), [("smollm2", None), ("smollm2", GPT2), ("smollm2", LLAMA3), ("qwen", None)]
)
def test_tokens_and_their_places_are_those_of_the_library(request, vocabulary, steps):
    backend = Tokenizer.from_file(str(request.getfixturevalue(f"{vocabulary}_vocabulary") / "tokenizer.json"))
    backend.post_processor, backend.pre_tokenizer = None, steps or backend.pre_tokenizer
    draw = random.Random(0)
    texts = ["".join(draw.choices(PARTS + MORE, k=draw.randint(1, 40))) for _ in range(2000)]
    letters = [chr(code) for code in range(0x20000) if unicodedata.category(chr(code)) != "Cs"]
    texts += [
        f"a{letter}'s {letter}1  {letter}" for letter in [*draw.sample(letters, 2000), "\U00011de0", "\U00016ff4"]
    ]
    assert done_alike(backend, [*texts, " " * 100_000, "中" * 30_000]) > 2400


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_any_list_of_merges_is_followed_or_declined(ignore_merges):
    draw, followed = random.Random(0), 0
    for _ in range(150):
        tokens, merges = ["a", "b"], []
        for _ in range(draw.randint(1, 8)):
            merges.append(tuple(draw.choices(tokens, k=2)))
            tokens.append("".join(merges[-1]))
        ids = {token: id_ for id_, token in enumerate(dict.fromkeys(tokens))}
        backend = Tokenizer(models.BPE(ids, list(dict.fromkeys(merges)), ignore_merges=ignore_merges))
        backend.pre_tokenizer = GPT2
        backend.add_special_tokens(["<s>"])
        if BytePairTokenizer.twin_of(backend):
            followed += 1
            done_alike(backend, tokens + ["".join(draw.choices("ab", k=draw.randint(2, 20))) for _ in range(30)])
    assert 30 < followed < 150


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: backend.add_special_tokens([AddedToken("<|end|>", rstrip=True)]),
        lambda backend: backend.add_special_tokens(["<s>>"]),
        lambda backend: backend.add_tokens(["normalised"]),
        lambda backend: setattr(backend, "normalizer", normalizers.Lowercase()),
        lambda backend: setattr(backend, "pre_tokenizer", BYTES),
        lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.Metaspace()),
        lambda backend: setattr(backend, "model", models.WordLevel({"a": 0}, "a")),
    ],
)
def test_any_other_tokenizer_is_declined(change):
    backend = vocabularies.small_backend()
    assert BytePairTokenizer.twin_of(backend)
    change(backend)
    assert BytePairTokenizer.twin_of(backend) is None


def test_a_large_data_set_gets_the_same_samples(rig, monkeypatch):

    encoded, encode = [], BytePairTokenizer.encode
    monkeypatch.setattr(BytePairTokenizer, "encode", lambda *given: encoded.append(1) or encode(*given))
    rig.write("a.json", json.dumps([{"instruction": "中" * n + " é", "output": f"答 {n}"} for n in range(1, 30)]))
    plain = rig.prepare("a.json").train
    assert not encoded
    monkeypatch.setattr(tokenizing, "MANY_CHUNKS", 1)
    assert rig.prepare("a.json", overwrite_cache=True).train.fingerprint == plain.fingerprint
    assert len(encoded) == 29
