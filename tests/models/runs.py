"""What the tests of whole runs share."""

import json
from pathlib import Path

import pytest

import tunewright
from tests import oracle
from tunewright.recipe import read_recipe
from tunewright.training.observer import Observer
from tunewright.workflows.train import train

# AdamW's usual epsilon would turn every gradient into its sign, and hide a wrong scale.
STEADY = {"disable_shuffling": True, "adam_epsilon": 1e-2, "lr_scheduler_type": "constant"}


def logged(run, name="loss"):
    entries = json.loads(Path(run, "trainer_state.json").read_text())["log_history"]
    return [entry[name] for entry in entries if name in entry]


def in_steps(samples):
    return [samples[:4], samples[4:8], samples[8:]]


def assert_follows(recipe, expected, samples, tolerance=1e-4, **settings):
    """Trains the oracle and the recipe for three steps, and returns the run's folder."""
    log = oracle.train(expected, in_steps(samples), [recipe["learning_rate"]] * 3, epsilon=1e-2)
    run = tunewright.train(recipe, **STEADY | settings).output_dir
    assert [*logged(run), *logged(run, "grad_norm")] == pytest.approx(
        [value for column in zip(*log, strict=True) for value in column], rel=tolerance
    )
    return run


def assert_same_loss(actual, expected, samples, tolerance=1e-5):
    losses = [oracle.mean_loss(model.eval(), samples[:3]) for model in (actual, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=tolerance)


def assert_resumes(recipe, **settings):
    """A run that is killed after its checkpoint ends on the same bits as one that is not."""

    class Killed(BaseException):
        pass

    class Killer(Observer):
        def logged(self, entry):
            steps.append(entry["step"])
            if steps == [1, 2, 3]:
                raise Killed

    recipe, steps = recipe | {"max_steps": 4, "save_steps": 2} | settings, []
    whole = tunewright.train(recipe, output_dir=recipe["output_dir"] + "-whole").output_dir
    broken = read_recipe(recipe, output_dir=recipe["output_dir"] + "-broken")
    with pytest.raises(Killed):
        train(broken, Killer())
    resumed = train(broken, Killer()).output_dir
    assert steps[3] == 3
    (weights,) = whole.glob("*.safetensors")
    assert weights.read_bytes() == (resumed / weights.name).read_bytes()
    return whole
