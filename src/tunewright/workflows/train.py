"""`tunewright train`: here, or as one rank for each card. A process that only launches ranks loads no model code."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tunewright.recipe import Recipe
from tunewright.training.observer import Observer
from tunewright.training.ranks.environment import hosts, is_follower, is_launched
from tunewright.training.ranks.launcher import launch, ranks_to_launch
from tunewright.training.run_folder import read_results, require_usable

if TYPE_CHECKING:
    from tunewright.devices import Device


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    metrics: dict[str, float]  # the content of all_results.json; empty on any rank but the first


def train(recipe: Recipe, observer: Observer | None = None, device: "Device | None" = None) -> TrainResult:
    """`observer` sees nothing of ranks that are launched from here: rank 0 draws its own progress."""
    check_output_dir(recipe)
    if not device and (ranks := ranks_to_start(recipe)):
        launch(recipe, ranks)
    else:
        _train_here(recipe, observer or Observer(), device)
    folder = recipe.output.output_dir
    assert folder
    return TrainResult(folder, {} if is_follower() else read_results(folder))


def check_output_dir(recipe: Recipe) -> None:
    """Ranks and hosts find out once they have met, so that none waits for one that has already left."""
    assert recipe.output.output_dir
    if hosts() == 1 and not is_launched():
        require_usable(recipe.output.output_dir)


def ranks_to_start(recipe: Recipe) -> int:
    """0 when this process is to train by itself."""
    if recipe.compute.use_cpu or is_launched():
        return ranks_to_launch(cards=0)
    from tunewright.devices import visible_cards  # only torch knows which cards it can use

    return ranks_to_launch(visible_cards(), recipe.compute.offload != "none")


def _train_here(recipe: Recipe, observer: Observer, device: "Device | None") -> None:
    from tunewright.training.ranks.group import joined
    from tunewright.workflows.blueprint import working_device
    from tunewright.workflows.training_job import TrainingJob

    device = device or working_device(recipe.compute.use_cpu)
    with joined(device, recipe.compute.ddp_timeout) as group:
        TrainingJob(recipe, device, group).train(observer if group.leads else Observer())
