"""Draws what `tunewright data` found. Names and samples are the user's text, so none of it is read as markup."""

import math
from itertools import groupby

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tunewright.cli.terminal import CONTROL
from tunewright.workflows.data import DataOverview, Example

LOSS_STYLE = "green"
BAR_WIDTH = 40
RUN_CHARACTERS = 400  # of a longer stretch with or without loss, only the ends are shown


def show_data(console: Console, overview: DataOverview) -> None:
    console.print(_datasets(overview))
    for dataset in overview.datasets:
        fields = {name: used for tally in dataset.files.values() for name, used in tally.fields.items()}
        if unused := [name for name, used in fields.items() if not used]:
            console.print(_plain(f"Fields of {dataset.name} that are not used: {', '.join(unused)}", "dim"))
    console.print()
    console.print(_splits(overview))
    console.print(f"About {overview.shared:.0%} of a step's tokens are in shared prefixes.", highlight=False)
    console.print()
    console.print(_histogram(overview))
    coloured = console.color_system is not None and not console.no_color
    legend = Text("in green", LOSS_STYLE) if coloured else Text("between ⟦ and ⟧")
    console.print(Text.assemble("\nTokens with loss are ", legend, "."))
    for example in overview.examples:
        counts = f"{len(example.pieces):,} tokens, {sum(example.labelled):,} with loss"
        console.print(Text(f"\n{example.title}: {counts}", "bold"))
        console.print(_masked(example, coloured), soft_wrap=True)
    if overview.dump:
        console.print(_plain(f"\nWrote the tokens to {overview.dump}."), soft_wrap=True)


def _table(first: str, *numbers: str) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(first, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _datasets(overview: DataOverview) -> Table:
    table = _table("Data set", "Rows", "Left out", "Dropped", "Kept", "Cut")
    for dataset in overview.datasets:
        rows, dropped, kept, cut = map(dataset.total, ("rows", "dropped", "kept", "cut_rows"))
        name = dataset.name + (" (eval)" if dataset.purpose == "eval" else "")
        table.add_row(_plain(name), *(f"{count:,}" for count in (rows, rows - dropped - kept, dropped, kept, cut)))
    return table


def _splits(overview: DataOverview) -> Table:
    table = _table("Split", "Samples", "Tokens", "With loss", "Mean", "Longest")
    for split in overview.splits:
        table.add_row(
            _plain(split.name),
            f"{split.samples:,}",
            f"{split.tokens:,}",
            f"{split.labels:,} ({split.labels / split.tokens:.0%})",
            f"{split.tokens / split.samples:,.0f}",
            f"{split.longest:,}",
        )
    return table


def _histogram(overview: DataOverview) -> Table:
    table = _table("Tokens", "Samples")
    table.add_column()
    tallest = max(bar.samples for bar in overview.histogram)
    for bar in overview.histogram:
        span = f"{bar.shortest:,}" + (f"-{bar.longest:,}" if bar.longest > bar.shortest else "")
        table.add_row(span, f"{bar.samples:,}", Text("█" * math.ceil(BAR_WIDTH * bar.samples / tallest), "cyan"))
    return table


def _masked(example: Example, coloured: bool) -> Text:
    text = Text()
    for labelled, tokens in groupby(zip(example.labelled, example.pieces, strict=True), key=lambda token: token[0]):
        run = "".join(piece for _, piece in tokens)
        if len(run) > RUN_CHARACTERS:
            run = f"{run[: RUN_CHARACTERS // 2]} … {run[-RUN_CHARACTERS // 2 :]}"
        if labelled:
            text += _plain(run if coloured else f"⟦{run}⟧", LOSS_STYLE)
        else:
            text += _plain(run, "dim")
    return text


def _plain(text: str, style: str = "") -> Text:
    """Control characters are spelled out, or data could drive the terminal."""
    return Text(CONTROL.sub(lambda match: repr(match[0])[1:-1], text), style)
