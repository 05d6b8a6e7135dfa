"""Which evaluation was the best so far, and whether to stop waiting for a better one."""

import statistics
from collections.abc import Collection

from tunewright.errors import RecipeError
from tunewright.objectives import Objective
from tunewright.recipe import OutputSettings
from tunewright.training.evaluation import metric_name
from tunewright.training.run_folder import History


class Judge:
    def __init__(self, settings: OutputSettings, sets: Collection[str], objective: Objective) -> None:
        """With several evaluation sets, a metric that names none of them is their mean."""
        self.active = bool(settings.load_best_model_at_end or settings.early_stopping_steps)
        self._patience = settings.early_stopping_steps
        wanted = settings.metric_for_best_model.removeprefix("eval_")
        kinds = [*objective.report(dict.fromkeys(objective.figures, 1.0))]
        if objective.predicts_tokens:
            kinds += ["perplexity", "accuracy"]
        known = {f"{name}_{kind}": [metric_name(name, kind)] for name in sets if name for kind in kinds}
        known |= {kind: [metric_name(name, kind) for name in sets] for kind in kinds}
        if self.active and wanted not in known:
            raise RecipeError(f"metric_for_best_model: there is no {wanted}.", f"Use one of {', '.join(known)}.")
        self._metrics = known[wanted] if self.active else []
        self.needs_accuracy = self.active and wanted.endswith("accuracy")
        by_name = not wanted.endswith(("loss", "perplexity"))
        greater = by_name if settings.greater_is_better is None else settings.greater_is_better
        self._pick = max if greater else min

    def best_step(self, history: History, among: Collection[int] | None = None) -> int | None:
        scores = {step: score for step, score in self._scores(history).items() if among is None or step in among}
        return self._pick(scores, key=scores.__getitem__, default=None)

    def out_of_patience(self, history: History) -> bool:
        if not self._patience or (best := self.best_step(history)) is None:
            return False
        return sum(step > best for step in self._scores(history)) >= self._patience

    def _scores(self, history: History) -> dict[int, float]:
        columns = [history.evaluations(metric) for metric in self._metrics]
        return {step: statistics.fmean(column[step] for column in columns) for step in (columns[0] if columns else ())}
