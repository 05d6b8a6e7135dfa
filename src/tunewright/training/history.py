"""What has happened in a run so far. A checkpoint stores it, and the logs are views of it."""

from typing import Any

from pydantic import BaseModel


class History(BaseModel):
    step: int = 0
    samples: int = 0
    tokens: int = 0  # real tokens: no padding, and a shared prefix counts for each sample that has it
    seconds: float = 0.0
    loss_sum: float = 0.0
    unlogged_losses: list[float] = []
    entries: list[dict[str, Any]] = []  # transformers' `log_history`
