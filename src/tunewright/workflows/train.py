"""`tunewright train`: here, or as one rank for each card."""

import json
from dataclasses import dataclass
from pathlib import Path

from tunewright.devices import Device, visible_cards
from tunewright.recipe import Recipe
from tunewright.training.observer import Observer
from tunewright.training.ranks.environment import is_follower
from tunewright.training.ranks.group import joined
from tunewright.training.ranks.launcher import launch, ranks_to_launch


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    metrics: dict[str, float]  # the content of all_results.json; empty on any rank but the first


def train(recipe: Recipe, observer: Observer | None = None, device: Device | None = None) -> TrainResult:
    """`observer` sees nothing of ranks that are launched from here: rank 0 draws its own progress."""
    cards = 0 if device or recipe.compute.use_cpu else visible_cards()
    if not device and (ranks := ranks_to_launch(cards, recipe.compute.offload != "none")):
        launch(recipe, ranks)
    else:
        from tunewright.workflows.blueprint import working_device
        from tunewright.workflows.training_job import TrainingJob

        device = device or working_device(recipe.compute.use_cpu)
        with joined(device, recipe.compute.ddp_timeout) as group:
            TrainingJob(recipe, device, group).train(observer if observer and group.leads else Observer())
    folder = recipe.output.output_dir
    assert folder
    results = folder / "all_results.json"
    return TrainResult(folder, json.loads(results.read_bytes()) if results.exists() and not is_follower() else {})
