"""How near answers are to their references, from 0 to 100. Every measure works on text without spaces, as Chinese."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from rapidfuzz.distance import LCSseq
from sacrebleu.metrics import BLEU

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"  # Thai, kana and Han
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
NAMES = ("bleu-4", "rouge-1", "rouge-2", "rouge-l", "exact_match")


def score(answers: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Means of each row's scores."""
    bleu = BLEU(tokenize="none", smooth_method="exp", effective_order=True)
    rows = [
        _row(bleu, answer.strip(), reference.strip()) for answer, reference in zip(answers, references, strict=True)
    ]
    return {name: 100 * fmean(values) for name, values in zip(NAMES, zip(*rows, strict=True), strict=True)}


def _row(bleu: BLEU, answer: str, reference: str) -> tuple[float, ...]:
    # BLEU is over characters, spaces among them, as in LLaMA-Factory. One too short for a 4-gram is scored on the rest.
    letters = [" ".join(str(ord(letter)) for letter in text) for text in (answer, reference)]
    words = [_WORD.findall(text.casefold()) for text in (answer, reference)]
    numbers: dict[str, int] = {}
    ours, theirs = ([numbers.setdefault(word, len(numbers)) for word in each] for each in words)
    return (
        bleu.sentence_score(letters[0], letters[1:]).score / 100,
        _overlap(Counter(ours), Counter(theirs)),
        _overlap(*(Counter(pairwise(each)) for each in (ours, theirs))),
        2 * LCSseq.similarity(ours, theirs) / max(1, len(ours) + len(theirs)),
        answer == reference,
    )


def _overlap(ours: Counter, theirs: Counter) -> float:
    """F1."""
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())
