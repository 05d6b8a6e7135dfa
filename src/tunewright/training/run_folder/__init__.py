"""What a run leaves in its output folder, and how it goes on from there.

    records     the stored format: run.json, checkpoint.json and the history
    folder      whose files are whose, the lock, and changes that survive a kill
    checkpoint  finding one that is whole
    identity    what makes two runs the same
    resuming    the run that a recipe finds in its folder
    logs        what is written as the run goes
    results     what is written at its end
    writer      when each of them is written

The names exported here need no torch.
"""

from tunewright.training.run_folder.checkpoint import require_undamaged
from tunewright.training.run_folder.folder import LOCK, RunFolder, require_usable, require_utf8
from tunewright.training.run_folder.records import RECORD, SAVED_RECIPE, History, RunRecord, read_stored
from tunewright.training.run_folder.results import add_results, read_results

__all__ = [
    "LOCK",
    "RECORD",
    "SAVED_RECIPE",
    "History",
    "RunFolder",
    "RunRecord",
    "add_results",
    "read_results",
    "read_stored",
    "require_undamaged",
    "require_usable",
    "require_utf8",
]
