"""Draws a run: its plan, then one progress bar, or plain lines when the output is not a terminal."""

import time
from collections.abc import Callable
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from tunewright.cli.plan_view import show_plan
from tunewright.cli.terminal import SILENCE_SECONDS
from tunewright.planning.summary import PlanSummary, gib
from tunewright.training.observer import Observer, Progress
from tunewright.training.run_folder.logs import clock
from tunewright.workflows.train import TrainResult


class RunView(Observer):
    def __init__(self, console: Console, on_first_step: Callable[[], object]) -> None:
        self._console, self._on_first_step = console, on_first_step
        columns = TextColumn("{task.completed:,}/{task.total:,}"), BarColumn(None), TextColumn("{task.description}")
        self._bar = Bar(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2, expand=True)
        self._latest: Progress | None = None
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def planned(self, summary: PlanSummary) -> None:
        show_plan(self._console, summary)

    def advanced(self, progress: Progress) -> None:
        if self._latest and time.monotonic() - self._last_line > SILENCE_SECONDS:
            self._line(self._latest.loss)
        if self._latest is None:
            self._on_first_step()
            self._task = self._bar.add_task("", total=progress.steps)
            self._bar.start()
        self._latest = progress
        self._bar.update(self._task, completed=progress.step, description=self._figures(progress.loss))

    def logged(self, entry: dict[str, Any]) -> None:
        if "loss" in entry:
            self._line(entry["loss"])
        for name, value in entry.items():
            if name.startswith("eval_") and name.endswith("loss"):
                self._console.print(f"step {entry['step']:,}  {name} {value:.4f}")

    def finished(self, result: TrainResult) -> None:
        if self._latest:
            metrics = result.metrics
            losses = "".join(f", {name} {value:.4f}" for name, value in metrics.items() if name.endswith("loss"))
            self._console.print(f"Trained in {clock(metrics['train_runtime'])}{losses}.")
            self._console.print(f"Saved to {result.output_dir}", style="green")

    def _figures(self, loss: float) -> str:
        assert self._latest
        speed, memory, left = self._latest.tokens_per_second, self._latest.peak_bytes, self._latest.seconds_left
        return f"loss {loss:.4f}  {speed:,.0f} tokens/s  {gib(memory)}  {clock(left)} left"

    def _line(self, loss: float) -> None:
        self._last_line = time.monotonic()
        if self._latest and not self._console.is_terminal:
            self._console.print(f"step {self._latest.step:,}/{self._latest.steps:,}  {self._figures(loss)}")
