"""Runs many jobs in one launch of several ranks, as starting them costs more than a tiny job does."""

import importlib
import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path


def run_on_ranks(jobs, folder, ranks=2, timeout=280):
    """A job is a recipe, as a mapping or a list of flags, or a pair of one and "module:name".

    That names a context manager, which each rank enters around the job. It may yield the device to train on.
    """
    pairs = [job if isinstance(job, tuple) else (job, None) for job in jobs]
    (folder / "jobs.json").write_text(json.dumps(pairs, default=str))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={ranks}", "--module", "tests.ranks", str(folder / "jobs.json")]
    with (folder / "ranks.log").open("w+") as log:
        done = subprocess.run(command, stdout=log, stderr=log, timeout=timeout, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, (folder / "ranks.log").read_text()[-12000:]


if __name__ == "__main__":
    from tunewright.recipe import read_arguments, read_recipe
    from tunewright.training.engines.deepspeed import import_deepspeed
    from tunewright.workflows.train import train

    for source, setting in json.loads(Path(sys.argv[1]).read_text()):
        recipe = read_arguments(source) if isinstance(source, list) else read_recipe(source)
        recipe.check_trainable()
        print("job:", recipe.output.output_dir, flush=True)
        if recipe.compute.engine == "deepspeed":  # it would compile for a minute an operator that only inference uses
            import_deepspeed(on_host=True).ops.__compatible_ops__["deepspeed_shm_comm"] = False
        module, _, name = (setting or "").partition(":")
        with getattr(importlib.import_module(module), name)() if setting else nullcontext() as device:
            train(recipe, device=device)
