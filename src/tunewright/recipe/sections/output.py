"""What a run logs, evaluates and saves."""

from typing import Literal

from tunewright.recipe.section import (
    CountOrFraction,
    Names,
    OptionalLimit,
    OptionalPath,
    Section,
    setting,
)

Strategy = Literal["no", "steps", "epoch"]


class OutputSettings(Section):
    output_dir: OptionalPath = setting(None, "Where the result, checkpoints and logs go. Training needs it.")
    overwrite_output_dir: bool = setting(False, "Replace a finished or different run in `output_dir`.")
    resume_from_checkpoint: OptionalPath = setting(None, "A checkpoint to continue. Unset, true or false: the latest.")
    logging_strategy: Strategy = setting("steps", "When to log.")
    logging_steps: CountOrFraction = setting(500.0, "Steps between log entries, or a fraction of the run.", gt=0)
    logging_first_step: bool = setting(False, "Log the first step too.")
    save_strategy: Strategy = setting("steps", "When to save checkpoints.")
    save_steps: CountOrFraction = setting(500.0, "Steps between checkpoints, or a fraction of the run.", gt=0)
    save_total_limit: OptionalLimit = setting(None, "Keep only the newest n checkpoints.")
    save_only_model: bool = setting(False, "Leave the optimizer's state out of checkpoints.")
    eval_strategy: Strategy = setting("no", "When to evaluate during training.")
    eval_steps: CountOrFraction | None = setting(None, "Likewise for evaluation. Unset: `logging_steps`.", gt=0)
    eval_on_start: bool = setting(False, "Evaluate before the first step.")
    do_eval: bool = setting(False, "Evaluate at the end. Any `eval_strategy` turns it on.")
    compute_accuracy: bool = setting(False, "Evaluation also reports the share of tokens predicted exactly.")
    load_best_model_at_end: bool = setting(False, "Save the checkpoint that evaluated best as the result.")
    metric_for_best_model: str = setting("eval_loss", "The metric that picks the best checkpoint and stops early.")
    greater_is_better: bool | None = setting(None, "Of that metric. Unset: unless it is a loss or a perplexity.")
    early_stopping_steps: OptionalLimit = setting(None, "Stop after this many evaluations without a new best.")
    do_train: bool = setting(True, "Train. Unset: true, unless the recipe only evaluates or predicts.")
    do_predict: bool = setting(False, "Generate answers for the evaluation data at the end, and score them.")
    predict_with_generate: bool = setting(False, "With `do_eval`, the same as `do_predict`.")
    plot_loss: bool = setting(False, "Draw `training_loss.png`.")
    report_to: Names = setting((), "`tensorboard` or `none`. Other trackers are noted and left out.")
    logging_dir: OptionalPath = setting(None, "Where TensorBoard's files go, if not under `output_dir`.")

    def idle_keys(self) -> list[str]:
        kinds = ("logging", "save", "eval")
        idle = [f"{kind}_steps" for kind in kinds if getattr(self, f"{kind}_strategy") != "steps"]
        return idle if self.report_to else [*idle, "logging_dir"]
