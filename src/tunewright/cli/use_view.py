"""Draws what `predict`, `eval` and `export` did."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table

from tunewright.cli.terminal import SILENCE_SECONDS

if TYPE_CHECKING:
    from tunewright.workflows.export import ExportResult


class AnswerCounter:
    """One progress bar, or now and then a line when the output is not a terminal."""

    def __init__(self, console: Console) -> None:
        self._console, self._last_line = console, time.monotonic()
        columns = MofNCompleteColumn(), BarColumn(None), TimeRemainingColumn()
        self._bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, expand=True)
        self._task = self._bar.add_task("")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def __call__(self, done: int, wanted: int) -> None:
        self._bar.update(self._task, completed=done, total=wanted)
        if self._console.is_terminal:
            self._bar.start()
        elif time.monotonic() - self._last_line > SILENCE_SECONDS:
            self._last_line = time.monotonic()
            self._console.print(f"answered {done:,}/{wanted:,}")


def show_metrics(console: Console, metrics: Mapping[str, float]) -> None:
    """With the base model's beside the tuned one's, if there are any."""
    base = {name.replace("_base_", "_"): value for name, value in metrics.items() if name.startswith("predict_base_")}
    sides = {"base": base, "tuned": metrics} if base else {"tuned": metrics}
    table = Table("", *sides, box=None, pad_edge=False, show_header=bool(base))
    for name in metrics:
        if not name.startswith("predict_base_"):
            table.add_row(name, *(f"{side[name]:.6g}" if name in side else "" for side in sides.values()))
    if metrics:
        console.print(table)


def show_export(console: Console, result: "ExportResult") -> None:
    effect = f"; the adapter moves them by {result.effect:.2%}" if result.effect else ""
    checked = "Checked before conversion" if any(file.endswith(".gguf") for file in result.files) else "Checked"
    console.print(f"{checked}: the merged model's logits are within {result.drift:.2%} of the tuned model's{effect}.")
    console.print(f"Exported to {result.export_dir}", style="green")
