"""The real command in a child of one process that has already imported torch, which makes a launch nearly free."""

import multiprocessing
import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

PRELOADED = [
    "tunewright.cli.session",
    "tunewright.cli.run_view",
    "tunewright.workflows.training_job",
    "transformers.models.llama.modeling_llama",
    "torch.utils.tensorboard",
    "torch._dynamo",
    "tensorboard.backend.event_processing.event_accumulator",
    "pytest",
]


def _command(words, environment, screen, prepare):
    os.environ.update(environment)
    with screen.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = ["tunewright", *words]
    if prepare:
        prepare()
    from tunewright.cli import main

    main()


@dataclass
class Forked:
    process: multiprocessing.Process
    screen: Path

    def ended(self):
        """The exit code, and all that the command said."""
        self.process.join(200)
        assert self.process.exitcode is not None, "it hangs"
        return self.process.exitcode, self.screen.read_text(errors="replace")


@contextmanager
def forking(folder):
    """Yields `start(recipe, prepare)`. The child first runs `prepare`, which must pickle."""
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(PRELOADED)

    def start(recipe, prepare=None, **environment):
        words = ["train", *(f"--{key}={value}" for key, value in recipe.items())]
        screen = folder / f"screen-{len(started)}"
        started.append(context.Process(target=_command, args=(words, os.environ | environment, screen, prepare)))
        started[-1].start()
        return Forked(started[-1], screen)

    try:
        yield start
    finally:
        for process in started:
            process.kill()
            process.join()
