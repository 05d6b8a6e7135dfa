"""Takes steps until the run is over, and logs, evaluates and saves between them."""

import logging
import math
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunewright.data import PreparedData
from tunewright.errors import TrainingError
from tunewright.recipe.settings import OutputSettings
from tunewright.training.evaluation import evaluate
from tunewright.training.history import History
from tunewright.training.observer import Observer, Progress
from tunewright.training.order import Order
from tunewright.training.saved_run import SavedRun
from tunewright.training.step import Stepper

logger = logging.getLogger(__name__)

# Reading a loss makes the host wait for the device, so losses are read this often and when something needs them.
READ_EVERY_SECONDS = 0.5
# A loss scale that starts at 2**16 and halves at each overflow is below 1 by then.
MAX_OVERFLOWS_IN_A_ROW = 32


@dataclass
class Loop:
    stepper: Stepper
    data: PreparedData
    order: Order
    settings: OutputSettings
    saved: SavedRun
    write_model: Callable[[Path], None]
    observer: Observer
    history: History
    _unread: list[Tensor] = field(default_factory=list)  # [loss, gradient norm] of each step
    _norm: float = math.nan
    _overflows: int = 0

    def run(self) -> dict[str, dict[str, float]]:
        settings, order, history = self.settings, self.order, self.history
        logs = order.every(settings.logging_strategy, settings.logging_steps)
        evaluations = order.every(settings.eval_strategy, settings.eval_steps or settings.logging_steps)
        saves = order.every(settings.save_strategy, settings.save_steps)
        self._start = history.model_copy()
        self._started = self._last_read = time.monotonic()
        if settings.eval_on_start and not history.step:
            self._log(evaluate(self.stepper, self.data.evaluation))

        with _stop_requests() as stop:
            while history.step < order.steps:
                self._step()
                step, last = history.step, history.step == order.steps
                log = step in logs or (step == 1 and settings.logging_first_step)
                log = log or (last and settings.logging_strategy != "no")
                save = step in saves or (last and settings.save_strategy != "no")
                stopping = stop.is_set() and not last
                overdue = time.monotonic() - self._last_read > READ_EVERY_SECONDS
                if log or save or step in evaluations or stopping or last or overdue or step == self._start.step + 1:
                    self._read()
                if log:
                    self._log_losses()
                if step in evaluations:
                    self._log(evaluate(self.stepper, self.data.evaluation))
                if save or stopping:
                    resumable = stopping or not settings.save_only_model
                    path = self.saved.checkpoint(self.write_model, history, self.stepper.optimizer, resumable)
                if stopping:
                    raise TrainingError(
                        f"Stopped at step {step}, and saved {path}.", "The same command resumes the run."
                    )
            return self._finish()

    def _step(self) -> None:
        history, indices = self.history, self.order.indices(self.history.step)
        self._unread.append(
            torch.stack(self.stepper.train([self.data.train[index] for index in indices], history.step))
        )
        history.step += 1
        history.samples += len(indices)
        history.tokens += int(self.data.train.tokens[indices].sum())

    def _read(self) -> None:
        history = self.history
        for step, (loss, norm) in enumerate(torch.stack(self._unread).tolist(), history.step - len(self._unread) + 1):
            self._check(step, loss, norm)
            history.loss_sum += loss
            history.unlogged_losses.append(loss)
        self._unread.clear()
        self._last_read = time.monotonic()
        self.saved.begin(history)
        elapsed, steps = self._last_read - self._started, self.order.steps
        self.observer.advanced(
            Progress(
                history.step,
                steps,
                loss,
                tokens_per_second=(history.tokens - self._start.tokens) / elapsed,
                seconds_left=elapsed / (history.step - self._start.step) * (steps - history.step),
                peak_bytes=self.stepper.scorer.device.peak_bytes(),
            )
        )

    def _check(self, step: int, loss: float, norm: float) -> None:
        self._norm = norm
        self._overflows = 0 if math.isfinite(norm) else self._overflows + 1
        scaled = self.stepper.optimizer.scaler.is_enabled()
        if math.isfinite(loss) and self._overflows <= (MAX_OVERFLOWS_IN_A_ROW if scaled else 0):
            return
        what = f"The gradient's norm is {norm}" if math.isfinite(loss) else f"The loss is {loss}"
        remedy = "This model overflows fp16: set precision=bf16 or fp32" if scaled else "Check the model's weights"
        raise TrainingError(
            f"{what} at step {step}. Nothing since the last checkpoint was saved.", f"{remedy}, or lower learning_rate."
        )

    def _log_losses(self) -> None:
        history = self.history
        norm = {"grad_norm": self._norm} if math.isfinite(self._norm) else {}  # none for a step that fp16 skipped
        loss, history.unlogged_losses = statistics.fmean(history.unlogged_losses), []
        self._log({"loss": loss, **norm, "learning_rate": self.stepper.optimizer.rate(history.step - 1)})

    def _log(self, metrics: dict[str, Any]) -> None:
        history = self.history
        history.seconds = self._start.seconds + time.monotonic() - self._started
        entry = metrics | {
            "epoch": self.order.epoch(history.step),
            "step": history.step,
            "num_input_tokens_seen": history.tokens,
            "elapsed_seconds": history.seconds,
        }
        self.saved.log(history, entry)
        self.observer.logged(entry)

    def _finish(self) -> dict[str, dict[str, float]]:
        history, shape = self.history, self.stepper.plan.memory.shape
        self.saved.begin(history)
        seconds = self._start.seconds + time.monotonic() - self._started
        train = {
            "train_loss": history.loss_sum / history.step,
            "train_runtime": seconds,
            "train_samples_per_second": history.samples / seconds,
            "train_steps_per_second": history.step / seconds,
            "train_tokens_per_second": history.tokens / seconds,
            "total_flos": 6.0 * shape.layers * shape.layer_parameters * history.tokens,
        }
        self._log(train)
        epoch = {"epoch": self.order.epoch(history.step)}
        peak = self.stepper.scorer.device.peak_bytes()
        results = {"train": train | epoch | {"num_input_tokens_seen": history.tokens, "peak_memory_bytes": peak}}
        if self.data.evaluation:
            final = [entry for entry in history.entries if entry["step"] == history.step]
            known = {name: value for entry in final for name, value in entry.items() if name.startswith("eval_")}
            results["eval"] = (known or evaluate(self.stepper, self.data.evaluation)) | epoch
        self.saved.finish(self.write_model, history, results)
        return results


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM ask for a checkpoint after the current step. A second Ctrl-C stops at once."""
    stop = threading.Event()

    def request(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
