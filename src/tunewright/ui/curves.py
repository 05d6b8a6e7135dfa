"""From `trainer_log.jsonl` to charts. A log is read once, and a chart has a bounded number of points."""

import json
import math
import threading
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tunewright.training.run_folder import TRAINER_LOG

MOST_POINTS, MOST_MARKED = 300, 30
_NOT_CURVES = ("_steps", "epoch", "percentage", "total_tokens", "_bytes", "runtime", "_per_second")  # endings of names
Series = tuple[np.ndarray, np.ndarray]  # steps, and values


def entries_in(lines: Iterable[str | bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        try:
            entry = json.loads(line)
        except ValueError:
            continue
        if isinstance(entry, dict) and isinstance(entry.get("current_steps"), int):
            yield entry


class LogReader:
    """Follows one log as it grows, and starts again when a resumed run has rewritten it."""

    def __init__(self, run: Path) -> None:
        self._path, self._lock = run / TRAINER_LOG, threading.Lock()
        self._forget()

    def _forget(self) -> None:
        self._offset, self._last_line = 0, b""
        self._points: dict[str, array[float]] = defaultdict(lambda: array("d"))  # step, value, step, value...

    def series(self) -> dict[str, Series]:
        """Every number that was logged, by name."""
        with self._lock:
            with suppress(OSError), self._path.open("rb") as file:
                file.seek(self._offset - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:
                    self._forget()
                file.seek(self._offset)
                for entry in entries_in(self._whole_lines(file)):
                    for name, value in entry.items():
                        if type(value) in (float, int) and math.isfinite(value):
                            self._add(self._points[name], entry["current_steps"], value)
            curves = {name: points for name, points in self._points.items() if not name.endswith(_NOT_CURVES)}
            return {name: _thinned(np.array(points).reshape(-1, 2)) for name, points in curves.items()}

    @staticmethod
    def _add(points: "array[float]", step: int, value: float) -> None:
        if not points or points[-2] != step:  # an evaluation's line repeats some of its step's figures
            points.extend((step, value))

    def _whole_lines(self, file: Iterable[bytes]) -> Iterator[bytes]:
        for line in file:
            if not line.endswith(b"\n"):
                return
            self._offset, self._last_line = self._offset + len(line), line
            yield line


def _thinned(points: np.ndarray) -> Series:
    """The means of equal stretches."""
    edges = np.linspace(0, len(points), min(len(points), MOST_POINTS) + 1).astype(int)
    means = np.add.reduceat(points, edges[:-1]) / np.diff(edges)[:, None]
    return means[:, 0], means[:, 1]


class Line(NamedTuple):
    label: str
    colour: int
    points: list[tuple[float, float]]  # in per cent, from the top left
    marked: bool


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def charts_of_run(series: Mapping[str, Series]) -> list[Chart]:
    """A chart for each metric, the loss first. A metric shares one with its evaluation."""
    groups: dict[str, dict[str, Series]] = defaultdict(dict)
    for name in sorted(series, key=lambda name: (name.startswith("eval_"), name)):
        metric = "loss" if name.startswith("eval_") and name.endswith("_loss") else name.removeprefix("eval_")
        groups[metric][name] = series[name]
    return [chart(next(iter(groups[name])), groups[name]) for name in sorted(groups, key=_importance)]


def charts_across(runs: Mapping[str, Mapping[str, Series]]) -> list[Chart]:
    """A chart for each metric, in which a run keeps its colour."""
    names = sorted({name for series in runs.values() for name in series}, key=_importance)
    return [chart(name, {run: all_[name] for run, all_ in runs.items() if name in all_}, list(runs)) for name in names]


def _importance(name: str) -> tuple[bool, bool, bool, str]:
    return name != "loss", not name.endswith("loss"), name in ("lr", "throughput", "grad_norm"), name


def chart(title: str, series: Mapping[str, Series], order: Sequence[str] = ()) -> Chart:
    steps, values = (np.concatenate(axis) for axis in zip(*series.values(), strict=True))
    last = max(float(steps.max()), 1.0)
    across, up = [tick for tick in _ticks(0, last, 1) if tick <= last], _ticks(values.min(), values.max(), 0)

    def height(value: float) -> float:
        return round(100 * (up[-1] - value) / (up[-1] - up[0]), 2)

    lines = [
        Line(
            label,
            list(order or series).index(label),
            [(round(100 * x / last, 2), height(y)) for x, y in zip(xs.tolist(), ys.tolist(), strict=True)],
            len(xs) <= MOST_MARKED,
        )
        for label, (xs, ys) in series.items()
    ]
    x_ticks = [(100 * tick / last, f"{tick:,.0f}") for tick in across]
    return Chart(title, lines, x_ticks, [(height(tick), f"{tick:,.6g}") for tick in up])


def _ticks(low: float, high: float, finest: float) -> list[float]:
    """Round values that enclose the range."""
    span = high - low if high - low > 1e-5 * abs(high) else abs(high) or 1.0
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = max(finest, next(power * size for size in (1, 2, 5, 10) if span <= 5.001 * power * size))
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
