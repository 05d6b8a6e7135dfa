"""`tunewright data`: what a recipe would train on."""

import json
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tunewright.data import Samples, prepare_data
from tunewright.data.encoding import decode_pieces
from tunewright.data.media.references import shown
from tunewright.data.report import DatasetReport
from tunewright.data.sample import Sample, TokenSequence, shared_length
from tunewright.errors import RecipeError
from tunewright.recipe import PAIRED_STAGES, Recipe

IGNORED_LABEL = -100
HISTOGRAM_BARS = 10
EXAMPLES = 3
SHARING_TOKENS = 100_000  # how many the estimate of shared prefixes looks at


class Split(NamedTuple):
    name: str
    samples: int
    tokens: int
    labels: int
    longest: int


class Bar(NamedTuple):
    shortest: int
    longest: int
    samples: int


class Example(NamedTuple):
    title: str
    pieces: list[str]  # the text of each token
    labelled: list[bool]


@dataclass(frozen=True)
class DataOverview:
    datasets: list[DatasetReport]
    splits: list[Split]
    histogram: list[Bar]  # this and the rest describe the first split
    shared: float  # of the tokens in a step
    examples: list[Example]
    dump: Path | None


def inspect_data(recipe: Recipe, dump: Path | None) -> DataOverview:
    """Drops and cuts are logged, as in training. The dump has a line for each sequence of the first split."""
    prepared = prepare_data(recipe.model, recipe.data, recipe.encoding, recipe.schedule)
    splits = {"train": prepared.train} if len(prepared.train) else {}
    splits |= {f"eval {name}".strip(): samples for name, samples in prepared.evaluation.items()}
    samples = next(iter(splits.values()))
    if dump:
        _dump(samples, dump, prepared.report.datasets, recipe.encoding.stage)
    return DataOverview(
        datasets=prepared.report.datasets,
        splits=[
            Split(name, len(split), int(split.tokens.sum()), int(split.labels.sum()), int(split.tokens.max()))
            for name, split in splits.items()
        ],
        histogram=_histogram(samples.tokens),
        shared=_shared_share(samples, recipe.schedule.samples_per_rank, recipe.schedule.seed),
        examples=_examples(samples, recipe),
        dump=dump,
    )


def _dump(samples: Samples, path: Path, datasets: list[DatasetReport], stage: str) -> None:
    sources = {Path(file).resolve() for dataset in datasets for file in dataset.files}
    if path.resolve() in sources:
        raise RecipeError(f"--dump {path} would overwrite the data itself.", "Choose another file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="ascii") as file:
            grouped = len(samples.sequences) > len(samples)
            for index, sample in enumerate(samples):
                for role, sequence in zip(_roles(sample, stage), sample, strict=True):
                    labels = np.where(sequence.labelled, sequence.ids, IGNORED_LABEL)
                    record = {"input_ids": sequence.ids.tolist(), "labels": labels.tolist()}
                    record |= {"role": role} if role else {}
                    file.write(json.dumps(record | {"sample": index} if grouped else record) + "\n")
    except OSError as error:
        raise RecipeError(f"--dump {path} cannot be written: {error.strerror}.", "Choose another file.") from None


def _roles(sample: Sample, stage: str) -> list[str]:
    if stage == "kto":
        return ["desirable" if sample[0].desirable else "undesirable", "mismatched"]
    return ["chosen", "rejected"] if stage in PAIRED_STAGES else [""] * len(sample)


def _histogram(tokens: np.ndarray) -> list[Bar]:
    """Bars of the smallest round width that covers the range."""
    low, high = int(tokens.min()), int(tokens.max())
    widths = (step * 10**power for power in range(10) for step in (1, 2, 5))
    width = next(width for width in widths if high // width - low // width < HISTOGRAM_BARS + 2)
    edges = range(low // width * width, high + width + 1, width)
    counts, _ = np.histogram(tokens, bins=edges)
    return [Bar(start, start + width - 1, int(count)) for start, count in zip(edges, counts, strict=False)]


def _shared_share(samples: Samples, per_step: int, seed: int) -> float:
    """The share of tokens that repeat another sequence's opening within a step, over some random steps."""
    generator = np.random.default_rng(seed)
    shared = total = 0
    for _ in range(min(32, -(-len(samples) // per_step))):
        step = generator.choice(len(samples), min(per_step, len(samples)), replace=False).tolist()
        # In sorted order, a sequence shares the most with the one just before it.
        identities = (sequence.identities().astype(np.int32) for index in step for sequence in samples[index])
        sequences = sorted(identities, key=np.ndarray.tobytes)
        shared += sum(shared_length(first, second) for first, second in pairwise(sequences))
        total += sum(map(len, sequences))
        if total > SHARING_TOKENS:
            break
    return shared / total


def _examples(samples: Samples, recipe: Recipe) -> list[Example]:
    """The first sample, the last, and some evenly between them."""
    chosen: dict[str, TokenSequence] = {}
    for index in np.linspace(0, len(samples) - 1, EXAMPLES).astype(int).tolist():
        sample = samples[index]
        roles = [f", {role}" for role in _roles(sample, recipe.encoding.stage) if role not in ("", "mismatched")]
        parts = roles or [f", first of {len(sample)} sequences" if len(sample) > 1 else ""]
        chosen |= {f"Sample {index + 1:,}{part}": sequence for part, sequence in zip(parts, sample, strict=False)}
    # One call, because it loads the tokenizer.
    ids = np.concatenate([sequence.ids for sequence in chosen.values()]).tolist()
    pieces = iter(decode_pieces(recipe.model, recipe.encoding, ids))
    return [
        Example(title, _with_media_named([next(pieces) for _ in sequence.ids], sequence), sequence.labelled.tolist())
        for title, sequence in chosen.items()
    ]


def _with_media_named(pieces: list[str], sequence: TokenSequence) -> list[str]:
    """Hundreds of equal tokens would hide the text around them, and not say which file they stand for."""
    for (kind, files), start, end in sequence.media:
        pieces[start:end] = [f"[{kind} {shown(files[0])}: {end - start:,} tokens]"] + [""] * (end - start - 1)
    return pieces
