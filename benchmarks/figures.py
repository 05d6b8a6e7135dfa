"""The arithmetic behind each figure, and the table that shows them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.launching import OURS

Figures = dict[str, Any]  # of one contender. One that did not finish has only "failure"
# bf16 rounds differently in each trainer, and LLaMA-Factory also puts loss on the newline after each answer.
LOSS_TOLERANCE = 0.03


class Step(NamedTuple):
    end: float  # in seconds
    tokens: int  # real ones: no padding, and a shared prefix counts for each sample that has it
    labels: int
    loss: float


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    form: str = "{:.1f}"
    more_is_better: bool = False

    def cell(self, figures: Figures) -> str:
        return self.form.format(figures[self.key]) if self.key in figures else ""


def steady_rate(started: float, steps: Sequence[Step], skipped: float) -> float:
    """Tokens a second, without the first `skipped` share of the steps. A run's only step is counted whole."""
    warm_up = math.ceil((len(steps) - 1) * skipped)
    since = steps[warm_up - 1].end if warm_up else started
    return sum(step.tokens for step in steps[warm_up:]) / (steps[-1].end - since)


def mean_loss(steps: Sequence[Step]) -> float:
    return sum(step.loss * step.labels for step in steps) / sum(step.labels for step in steps)


def loss_verdict(ours: Sequence[Step], theirs: Sequence[Step], same_steps: bool) -> str:
    """Runs that group the same data into other steps can agree only in the mean over all of its labels."""
    if not same_steps:
        gaps, how = [abs(mean_loss(theirs) / mean_loss(ours) - 1)], f"in the mean, {len(theirs)} steps for {len(ours)}"
    elif len(ours) == len(theirs):
        gaps = [abs(other.loss / step.loss - 1) for step, other in zip(ours, theirs, strict=True)]
        how = "at the worst step"
    else:
        return f"no: {len(theirs)} steps for {len(ours)}"
    if any(map(math.isnan, gaps)):
        return "no: not a number"
    return f"{'yes' if max(gaps) <= LOSS_TOLERANCE else 'no'}: {max(gaps):.1%} {how}"


def trainer_of(contender: str) -> str:
    return contender.partition(":")[0]


def is_tuned(contender: str) -> bool:
    return trainer_of(contender) != OURS and ":" in contender


def with_ratios(results: Mapping[str, Figures], headline: Column) -> dict[str, Figures]:
    """Gives each run of ours its lead over the best peer as written, and over the best tuned one."""
    values = {name: figures[headline.key] for name, figures in results.items() if headline.key in figures}
    peers = {name: value for name, value in values.items() if trainer_of(name) != OURS and value}
    compared = {name: dict(figures) for name, figures in results.items()}
    for name in values.keys() - peers.keys():
        for key, tuned in ("against_as_written", False), ("against_tuned", True):
            rivals = [value for peer, value in peers.items() if is_tuned(peer) == tuned]
            if rivals and trainer_of(name) == OURS:
                compared[name][key] = (
                    values[name] / max(rivals) if headline.more_is_better else min(rivals) / values[name]
                )
    return compared


def markdown(results: Mapping[str, Figures], columns: Sequence[Column]) -> str:
    """The first column is the headline, and the ratios are of it."""
    headline, *others = columns
    ratios = (
        Column("against_as_written", "Against as written", "{:.2f}x"),
        Column("against_tuned", "Against tuned", "{:.2f}x"),
    )
    filled = [column for column in (*ratios, *others) if any(column.key in figures for figures in results.values())]
    lines = [["Run", headline.title, *(column.title for column in filled)], ["---"] * (2 + len(filled))]
    for name, figures in results.items():
        first = figures.get("failure") or headline.cell(figures)
        lines.append([name, first, *(column.cell(figures) for column in filled)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
