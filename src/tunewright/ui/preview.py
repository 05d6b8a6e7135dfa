"""Prints what `tunewright data` shows, as JSON. It runs as a child, because tokenizing may import torch."""

import json
import sys
from itertools import groupby
from typing import Any

from tunewright.errors import TunewrightError
from tunewright.recipe import read_recipe
from tunewright.workflows.data import DataOverview, Example, inspect_data

STRETCH_CHARACTERS = 1200  # of a longer stretch with or without loss, only the ends are shown


def _stretches(example: Example) -> list[tuple[bool, str]]:
    half, tokens = STRETCH_CHARACTERS // 2, zip(example.labelled, example.pieces, strict=True)
    texts = [(loss, "".join(piece for _, piece in run)) for loss, run in groupby(tokens, lambda token: token[0])]
    return [(loss, text if len(text) <= 2 * half else f"{text[:half]} … {text[-half:]}") for loss, text in texts]


def summary(overview: DataOverview) -> dict[str, Any]:
    counts = {name: sum(each.total(name) for each in overview.datasets) for name in ("rows", "dropped", "cut_rows")}
    return counts | {
        "split": overview.splits[0]._asdict(),
        "held_out": sum(split.samples for split in overview.splits[1:]),
        "warnings": [line for dataset in overview.datasets for line in dataset.warnings()],
        "histogram": [bar._asdict() for bar in overview.histogram],
        "examples": [(each.title.partition(", ")[2], _stretches(each)) for each in overview.examples],
    }


if __name__ == "__main__":
    try:
        print(json.dumps(summary(inspect_data(read_recipe(sys.argv[1]), None))))
    except TunewrightError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
