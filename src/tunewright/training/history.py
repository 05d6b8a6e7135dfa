"""What has happened in a run so far. A checkpoint stores it, and the logs are views of it."""

from typing import Any

from pydantic import BaseModel


class History(BaseModel):
    step: int = 0
    samples: int = 0
    tokens: int = 0  # real tokens: no padding, and a shared prefix counts for each sample that has it
    seconds: float = 0.0
    reference_seconds: float = 0.0  # apart from the steps', which say how long the rest will take
    lost_steps: int = 0  # whose loss overflowed fp16
    loss_sum: float = 0.0
    unlogged: list[list[float]] = []  # the objective's figures, for each step
    entries: list[dict[str, Any]] = []  # transformers' `log_history`

    def evaluations(self, metric: str) -> dict[int, float]:
        """By step. One taken before training has no checkpoint, and is left out."""
        return {entry["step"]: entry[metric] for entry in self.entries if metric in entry and entry["step"]}

    def evaluation_at(self, step: int) -> dict[str, float]:
        entries = [entry for entry in self.entries if entry["step"] == step]
        return {name: value for entry in entries for name, value in entry.items() if name.startswith("eval_")}
