"""Takes steps until the run is over, and logs, evaluates and saves between them."""

import logging
import math
import statistics
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tunewright.data import PreparedData
from tunewright.errors import TrainingError
from tunewright.recipe import OutputSettings
from tunewright.training.bad_layer import first_bad_layer
from tunewright.training.best import Judge
from tunewright.training.evaluation import evaluate
from tunewright.training.observer import Observer, Progress
from tunewright.training.order import Order
from tunewright.training.run_folder import History
from tunewright.training.run_folder.writer import RunWriter
from tunewright.training.signals import handling_stops
from tunewright.training.step import Share, Stepper

logger = logging.getLogger(__name__)

# Reading a loss makes the host wait for the device, so losses are read this often and when something needs them.
READ_EVERY_SECONDS = 0.5
# A loss scale that starts at 2**16 and halves at each overflow is below 1 by then.
MAX_OVERFLOWS_IN_A_ROW = 32
# No loss scale cures an overflow in the forward pass, so those steps' samples are never learned.
MAX_LOST_STEPS = 10


@dataclass
class Loop:
    stepper: Stepper
    data: PreparedData
    order: Order
    settings: OutputSettings
    judge: Judge
    writer: RunWriter
    observer: Observer
    history: History
    _unread: list[Tensor] = field(default_factory=list)  # the gradient's norm and the objective's figures, by step
    _norm: float = math.nan
    _overflows: int = 0

    def run(self) -> None:
        settings, order, history = self.settings, self.order, self.history
        self._logs = order.every(settings.logging_strategy, settings.logging_steps)
        self._evaluations = order.every(settings.eval_strategy, settings.eval_steps or settings.logging_steps)
        self._saves = order.every(settings.save_strategy, settings.save_steps)
        self._start, self._inherited = history.model_copy(), self.writer.steps_kept()
        self._started = self._last_read = time.monotonic()
        if settings.eval_on_start and not history.step:
            self._log(self._evaluate())

        stop, over = threading.Event(), history.step >= order.steps or self.judge.out_of_patience(history)
        with handling_stops(stop.set):
            upcoming = self.stepper.ahead(self.data.train, order.indices(history.step))
            while not over:
                share, upcoming = upcoming, self.stepper.ahead(self.data.train, order.indices(history.step + 1))
                self._step(share)
                # Ranks agree on both, as each leads to collectives.
                is_stale = time.monotonic() - self._last_read > READ_EVERY_SECONDS
                stops, stale = self.stepper.engine.group.gather(stop.is_set(), is_stale)
                over = self._after_step(any(stops), any(stale))
            self._finish()

    def _step(self, share: Share) -> None:
        history, indices = self.history, share.indices
        self._unread.append(self.stepper.train(share, history.step))
        history.step += 1
        history.samples += len(indices)
        history.tokens += int(self.data.train.tokens[indices].sum())

    def _after_step(self, stopping: bool, stale: bool) -> bool:
        """Logs, evaluates and saves, as far as each is due. Returns whether the run is over."""
        settings, history, step = self.settings, self.history, self.history.step
        last, evaluates = step == self.order.steps, step in self._evaluations
        logs = step in self._logs or (step == 1 and settings.logging_first_step)
        logs = logs or (last and settings.logging_strategy != "no")
        due = logs or evaluates or step in self._saves or stopping or last or step == self._start.step + 1
        if due or stale:
            self._read()
        if logs and history.unlogged:
            self._log_losses()
        if evaluates or (last and self.judge.active):
            self._log(self._evaluate())
            last = last or self.judge.out_of_patience(history)
        best = self._best() if due else None
        interrupted = stopping and not last
        if step in self._saves or step == best or (last and settings.save_strategy != "no") or interrupted:
            history.seconds = self._seconds()
            path = self.writer.checkpoint(history, stopping or not settings.save_only_model, best)
            if interrupted:
                raise TrainingError(f"Stopped at step {step}, and saved {path}.", "The same command resumes the run.")
        return last

    def _best(self) -> int | None:
        """A resumed history may know of a better step whose checkpoint is elsewhere, or gone."""
        if not self.settings.load_best_model_at_end:
            return None
        return self.judge.best_step(
            self.history, among={*self._inherited, *range(self._start.step + 1, self.order.steps + 1)}
        )

    def _best_that_is_whole(self) -> int | None:
        if not self.settings.load_best_model_at_end:
            return None
        kept = set(self.writer.steps_kept())
        while (best := self.judge.best_step(self.history, among=kept)) and not self.writer.has_whole_weights(best):
            kept.remove(best)
        return best

    def _evaluate(self) -> dict[str, float]:
        return evaluate(self.stepper, self.data.evaluation, self.settings.compute_accuracy or self.judge.needs_accuracy)

    def _seconds(self) -> float:
        return self._start.seconds + time.monotonic() - self._started

    def _read(self) -> None:
        history = self.history
        first = history.step - len(self._unread) + 1
        for step, (norm, loss, *others) in enumerate(torch.stack(self._unread).tolist(), first):
            self._check(step, loss, norm)
            if math.isfinite(loss):
                history.loss_sum += loss
                history.unlogged.append([loss, *others])
        self._unread.clear()
        self._last_read = time.monotonic()
        self.writer.begin(history)
        elapsed, steps = self._last_read - self._started, self.order.steps
        self.observer.advanced(
            Progress(
                history.step,
                steps,
                loss,
                tokens_per_second=(history.tokens - self._start.tokens) / elapsed,
                seconds_left=elapsed / (history.step - self._start.step) * (steps - history.step),
                peak_bytes=self.stepper.engine.scorer.device.peak_bytes(),
            )
        )

    def _check(self, step: int, loss: float, norm: float) -> None:
        self._norm = norm
        self._overflows = 0 if math.isfinite(norm) else self._overflows + 1
        scaled = self.stepper.engine.scales_loss
        self.history.lost_steps += not math.isfinite(loss)
        is_skipped = not math.isfinite(norm) and step > 1 and self.history.lost_steps <= MAX_LOST_STEPS
        if self._overflows > (MAX_OVERFLOWS_IN_A_ROW if scaled else 0) or not (math.isfinite(loss) or is_skipped):
            raise self._not_finite(step, loss, norm)
        if not math.isfinite(loss):
            logger.warning("Step %d overflowed fp16 in its forward pass, and was skipped.", step)

    def _not_finite(self, step: int, loss: float, norm: float) -> TrainingError:
        if math.isfinite(loss):
            problem = f"The gradient's norm is {norm} at step {step}."
        else:
            problem = f"The loss is {loss} at step {step}."
            share = self.stepper.share(self.data.train, self.order.indices(step - 1))
            if layer := first_bad_layer(self.stepper, share):
                problem += f" The first output that is not finite is that of {layer}."
        overflows = self.stepper.engine.scales_loss
        remedy = "This model overflows fp16: set precision=bf16 or fp32" if overflows else "Check the model's weights"
        return TrainingError(
            f"{problem} Nothing since the last checkpoint was saved.", f"{remedy}, or lower learning_rate."
        )

    def _log_losses(self) -> None:
        history = self.history
        norm = {"grad_norm": self._norm} if math.isfinite(self._norm) else {}  # none for a step that fp16 skipped
        objective, means = self.stepper.objective, map(statistics.fmean, zip(*history.unlogged, strict=True))
        figures, history.unlogged = objective.report(dict(zip(objective.figures, means, strict=True))), []
        self._log({**figures, **norm, "learning_rate": self.stepper.engine.rate(history.step - 1)})

    def _log(self, metrics: dict[str, Any]) -> None:
        history = self.history
        history.seconds = self._seconds()
        entry = metrics | {
            "epoch": self.order.epoch(history.step),
            "step": history.step,
            "num_input_tokens_seen": history.tokens,
            "elapsed_seconds": history.seconds,
            "peak_memory_bytes": self.stepper.engine.scorer.device.peak_bytes(),
        }
        self.writer.log(history, entry)
        self.observer.logged(entry)

    def _finish(self) -> None:
        history, shape = self.history, self.stepper.plan.memory.shape
        self.writer.begin(history)
        seconds = self._seconds() + history.reference_seconds
        train = {
            "train_loss": history.loss_sum / (history.step - history.lost_steps),
            "train_runtime": seconds,
            "train_samples_per_second": history.samples / seconds,
            "train_steps_per_second": history.step / seconds,
            "train_tokens_per_second": history.tokens / seconds,
            "total_flos": 6.0 * shape.layers * shape.layer_parameters * history.tokens,
        }
        self._log(train)
        epoch = {"epoch": self.order.epoch(history.step)}
        peak, planned = self.stepper.engine.scorer.device.peak_bytes(), self.stepper.plan.peak.total
        totals = {"num_input_tokens_seen": history.tokens, "peak_memory_bytes": peak, "planned_memory_bytes": planned}
        results = {"train": train | epoch | totals}
        best = self._best_that_is_whole()
        if self.data.evaluation:
            results["eval"] = (history.evaluation_at(best or history.step) or self._evaluate()) | epoch
        if history.step < self.order.steps:
            logger.info("Stopped early, at step %d: evaluation has stopped improving.", history.step)
        if best:
            logger.info("The result is the checkpoint of step %d, which evaluated best.", best)
        self.writer.finish(history, results, best)
