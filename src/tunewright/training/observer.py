"""How a front end follows a run. Notes and warnings travel apart, through `logging`."""

from dataclasses import dataclass
from typing import Any

from tunewright.planning.summary import PlanSummary


@dataclass(frozen=True)
class Progress:
    step: int
    steps: int
    loss: float
    tokens_per_second: float
    seconds_left: float
    peak_bytes: int


class Observer:
    """Ignores everything. Override what you need."""

    def planned(self, summary: PlanSummary) -> None: ...

    def advanced(self, progress: Progress) -> None: ...

    def logged(self, entry: dict[str, Any]) -> None: ...
