"""One rank's part in training: find the run, take its folder, restore it, and enter the loop."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial

from tunewright.errors import RecipeError
from tunewright.models.scoring.scorer import Scorer
from tunewright.models.weights.storage import save_model
from tunewright.planning.plan import Plan
from tunewright.training.best import Judge
from tunewright.training.evaluation import windows_over
from tunewright.training.loop import Loop
from tunewright.training.observer import Observer
from tunewright.training.order import Order
from tunewright.training.references import Due, References
from tunewright.training.run_folder import LOCK, History, RunFolder
from tunewright.training.run_folder.checkpoint import Checkpoint
from tunewright.training.run_folder.identity import differences
from tunewright.training.run_folder.resuming import find_run
from tunewright.training.run_folder.writer import RunWriter, check_disk
from tunewright.training.step import Stepper
from tunewright.workflows.job import Job

logger = logging.getLogger(__name__)


class TrainingJob(Job):
    def train(self, observer: Observer) -> None:
        recipe, group, data = self.recipe, self.group, self.data
        judge = Judge(recipe.output, data.evaluation, self.objective)
        folder, order, origin = group.from_lead(partial(find_run, recipe, data.train, group.size))
        if folder.record.finished:
            logger.info("%s already holds this run, finished. To run it again, set overwrite_output_dir.", folder.path)
            return
        plan = self.plan(data, order, observer)
        history = origin.manifest.history.model_copy(deep=True) if origin else History()

        with self._holding(folder, order, plan, origin):
            # A checkpoint of other settings may have had another reference.
            same_run = origin and not differences(origin.manifest.learns, folder.record.learns)
            references = References.load(origin.path) if origin and same_run else References()
            due = self._due(references, order, history.step)
            if due and (origin or recipe.preference.ref_model):  # the model that trains is not the reference
                self.score_apart(recipe, references, due, data, order)
                due = []
            stepper = self._rehearsed_stepper(plan, order, origin)
            if due:
                references.compute(stepper, due)
            history.reference_seconds += references.seconds

            write = partial(save_model, stepper.engine.scorer.model, self.encoder, recipe.model.model_name_or_path)
            with closing(RunWriter(folder, recipe, order, origin, stepper.engine, write, references)) as writer:
                Loop(stepper, references.attached(data), order, recipe.output, judge, writer, observer, history).run()

    @contextmanager
    def _holding(self, folder: RunFolder, order: Order, plan: Plan, origin: Checkpoint | None) -> Iterator[None]:
        """The folder is locked, has room, and is seen by every rank that needs it."""
        with folder.locked() if self.group.leads else nullcontext():
            if self.group.leads:
                check_disk(folder, self.recipe, order, plan.memory, origin)
            self.group.wait()
            if (origin or plan.memory.is_sharded) and not (folder.path / LOCK).exists():
                raise RecipeError(
                    f"output_dir: rank {self.group.rank} does not see rank 0's {folder.path}.",
                    "To shard a run or resume it, put it on a disk that all the hosts share.",
                )
            yield

    def _rehearsed_stepper(self, plan: Plan, order: Order, origin: Checkpoint | None) -> Stepper:
        """With the checkpoint's weights and state, once it has taken the run's heaviest samples."""
        stepper = self.stepper(plan, order.steps, origin.path if origin else None)
        if origin:
            origin.restore(stepper.engine)
            logger.info("Resuming from %s.", origin.path)
        if plan.memory.replays:
            self._start_replaying(stepper.engine.scorer, plan)
        sizes = self.objective.largest_groups(self.data.train, self.blueprint.route)
        heaviest = sizes.argsort()[-self.recipe.schedule.samples_per_rank :]
        stepper.rehearse([self.data.train[index] for index in heaviest], has_state=origin is not None)
        return stepper

    def _start_replaying(self, scorer: Scorer, plan: Plan) -> None:
        if not self.blueprint.rehearsal.passes_replayed(self.device, self.dtype, self.kernels):
            logger.warning("CUDA graphs failed in the rehearsal, so this run goes without.")
        elif not scorer.start_replaying(max(plan.budget, plan.longest)):
            logger.info("CUDA graphs need the Triton kernels, and so gcc, and plain adapters. This run goes without.")

    def _due(self, references: References, order: Order, first_step: int) -> Due:
        if not self.objective.needs_reference:
            return []
        held_out = [(samples, windows_over(samples, self.group.size)) for samples in self.data.evaluation.values()]
        return references.due([(self.data.train, map(order.indices, range(first_step, order.steps))), *held_out])
