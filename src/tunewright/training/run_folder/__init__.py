"""What a run leaves in its output folder, and how it goes on from there.

    records           the stored format: run.json, checkpoint.json and the history
    folder            whose files are whose, the lock, and changes that survive a kill
    checkpoint        finding one that is whole
    starting_weights  the models and adapters that it begins with
    identity          what makes two runs the same
    resuming          the run that a recipe finds in its folder
    logs              what is written as the run goes
    results           what is written at its end
    writer            when each of them is written

The names exported here need no torch.
"""

from tunewright.training.run_folder.checkpoint import require_undamaged, step_in
from tunewright.training.run_folder.folder import (
    LOCK,
    STAGING,
    RunFolder,
    give_usual_modes,
    require_usable,
    require_utf8,
)
from tunewright.training.run_folder.records import (
    LOG_FILE,
    RECORD,
    SAVED_RECIPE,
    TRAINER_LOG,
    History,
    RunRecord,
    read_stored,
)
from tunewright.training.run_folder.results import add_results, read_results

__all__ = [
    "LOCK",
    "LOG_FILE",
    "RECORD",
    "SAVED_RECIPE",
    "STAGING",
    "TRAINER_LOG",
    "History",
    "RunFolder",
    "RunRecord",
    "add_results",
    "give_usual_modes",
    "read_results",
    "read_stored",
    "require_undamaged",
    "require_usable",
    "require_utf8",
    "step_in",
]
