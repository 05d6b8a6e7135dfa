"""One rank's part in training: find the run, take its folder, restore it, and enter the loop."""

import logging
from contextlib import ExitStack, closing
from functools import partial

from tunewright.errors import RecipeError
from tunewright.models.storage import save_model
from tunewright.training.best import Judge
from tunewright.training.evaluation import windows_over
from tunewright.training.loop import Loop
from tunewright.training.observer import Observer
from tunewright.training.order import Order
from tunewright.training.references import Due, References
from tunewright.training.run_folder import LOCK, History
from tunewright.training.run_folder.resuming import find_run
from tunewright.training.run_folder.writer import RunWriter, check_disk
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

        with ExitStack() as stack:
            if group.leads:
                stack.enter_context(folder.locked())
                check_disk(folder, recipe, order, plan.memory, origin)
            group.wait()
            if (origin or plan.memory.is_sharded) and not (folder.path / LOCK).exists():
                raise RecipeError(
                    f"output_dir: rank {group.rank} does not see rank 0's {folder.path}.",
                    "To shard a run or resume it, put it on a disk that all the hosts share.",
                )
            # A checkpoint of other settings may have had another reference.
            same_run = origin and origin.manifest.learns == folder.record.learns
            references = References.load(origin.path) if origin and same_run else References()
            due = self._due(references, order, history.step)
            if due and (origin or recipe.preference.ref_model):
                self.score_apart(recipe, references, due, data, order)
                due = []
            stepper = self.stepper(plan, order.steps, origin.path if origin else None)
            if origin:
                origin.restore(stepper.engine)
                logger.info("Resuming from %s.", origin.path)
            sizes = self.objective.largest_groups(data.train, self.blueprint.route)
            heaviest = sizes.argsort()[-recipe.schedule.samples_per_rank :]
            stepper.rehearse([data.train[index] for index in heaviest], has_state=origin is not None)
            if due:
                references.compute(stepper, due)
            history.reference_seconds += references.seconds

            write = partial(save_model, stepper.engine.scorer.model, self.encoder, recipe.model.model_name_or_path)
            saved = RunWriter(folder, recipe, order, origin, stepper.engine, write, references)
            stack.enter_context(closing(saved))
            Loop(stepper, references.attached(data), order, recipe.output, judge, saved, observer, history).run()

    def _due(self, references: References, order: Order, first_step: int) -> Due:
        if not self.objective.needs_reference:
            return []
        held_out = [(samples, windows_over(samples, self.group.size)) for samples in self.data.evaluation.values()]
        return references.due([(self.data.train, map(order.indices, range(first_step, order.steps))), *held_out])
