import random
import sys
import time

import pytest
import torch

from benchmarks import peer
from benchmarks.figures import Column, Step, loss_verdict, markdown, steady_rate, trainer_of, with_ratios
from benchmarks.launching import Bench, Failure
from benchmarks.rows import ROWS
from benchmarks.training import LOSS, RATE
from tunewright.recipe import read_recipe

JOBS = {
    f"{name}-{'gpu' if gpu else 'cpu'}": (job, gpu)
    for name, row in ROWS.items()
    for job, gpu in ((row.gpu, True), (row.cpu, False))
    if job
}


def curve(*losses, labels=10):
    return [Step(end, 100, labels, loss) for end, loss in enumerate(losses, 1)]


@pytest.mark.parametrize("name", JOBS)
def test_every_row_builds_recipes_that_the_reader_accepts(name, tmp_path):
    job, gpu = JOBS[name]
    recipes = {each: job.recipe(each, tmp_path, tmp_path / "data", tmp_path / "run", gpu) for each in job.contenders}
    ours = [recipe for contender, recipe in recipes.items() if trainer_of(contender) == "tunewright"]
    assert ours
    for recipe in ours:
        assert not read_recipe(recipe).refusals
    for as_written in recipes.keys() & {"llamafactory", "unsloth"}:
        assert recipes[as_written] == recipes["tunewright"]


def test_the_rate_leaves_out_the_warm_up():
    slow_start = [Step(50, 999, 1, 1.0), Step(52, 100, 1, 1.0), Step(55, 400, 1, 1.0)]
    assert steady_rate(10, slow_start, 1 / 4) == 100
    assert steady_rate(10, [Step(14, 100, 1, 1.0)], 1 / 2) == 25
    two_slow_of_eight = [Step(end, 30, 1, 1.0) for end in (20, 40, 41, 42, 43, 44, 45, 46)]
    assert steady_rate(0, two_slow_of_eight, 1 / 4) == 30
    assert steady_rate(0, [*slow_start, Step(57, 600, 1, 1.0)], 1 / 2) == 200


def test_ratios_are_against_the_best_peer_of_each_kind_that_finished():
    values = {"tunewright": 60, "tunewright:compiled": 90, "llamafactory": 10, "unsloth": 20, "unsloth:tuned": 30}
    results = {name: {"x": value} for name, value in values.items()} | {"llamafactory:tuned": {"failure": "no room"}}
    rate = Column("x", "Rate", "{}", more_is_better=True)
    assert markdown(with_ratios(results, rate), [rate, LOSS]).splitlines() == [
        "| Run | Rate | Against as written | Against tuned |",
        "| --- | --- | --- | --- |",
        "| tunewright | 60 | 3.00x | 2.00x |",
        "| tunewright:compiled | 90 | 4.50x | 3.00x |",
        "| llamafactory | 10 |  |  |",
        "| unsloth | 20 |  |  |",
        "| unsloth:tuned | 30 |  |  |",
        "| llamafactory:tuned | no room |  |  |",
    ]
    by_time = with_ratios(results, Column("x", "Seconds"))["tunewright"]
    assert by_time == {"x": 60, "against_as_written": 10 / 60, "against_tuned": 30 / 60}
    assert with_ratios({"tunewright": {RATE.key: 5}}, RATE) == {"tunewright": {RATE.key: 5}}


def test_the_same_samples_must_give_the_same_loss_at_every_step():
    assert loss_verdict(curve(2, 1), curve(2.02, 0.98), same_steps=True) == "yes: 2.0% at the worst step"
    assert loss_verdict(curve(2, 1), curve(1, 2), same_steps=True) == "no: 100.0% at the worst step"
    assert loss_verdict(curve(2, 1), curve(2), same_steps=True) == "no: 1 steps for 2"
    assert loss_verdict(curve(2, 1), curve(2, float("nan")), same_steps=True).startswith("no")


def test_regrouping_the_same_token_losses_leaves_the_mean_alone():
    chance = random.Random(0)
    losses = [chance.expovariate(0.5) for _ in range(200)]

    def grouped(steps, scale=1):
        cuts = [0, *sorted(chance.sample(range(1, 200), steps - 1)), 200]
        groups = [losses[cuts[index] : cuts[index + 1]] for index in range(steps)]
        return [Step(0, 0, len(group), scale * sum(group) / len(group)) for group in groups]

    for _ in range(20):
        assert loss_verdict(grouped(9), grouped(3), same_steps=False) == "yes: 0.0% in the mean, 3 steps for 9"
        assert loss_verdict(grouped(9), grouped(3, scale=1.1), same_steps=False).startswith("no: 10.0%")


def test_only_peers_that_regroup_are_excused_from_matching_each_step():
    results = {"tunewright": curve(2, 1), "unsloth": curve(1, 2), "unsloth:tuned": curve(1, 2)}
    for row, verdict in ("chat", "yes"), ("8k", "no"):
        compared = {name: {"steps": steps} for name, steps in results.items()}
        ROWS[row].gpu.compare(compared)
        assert compared["unsloth"][LOSS.key].startswith("no")
        assert compared["unsloth:tuned"][LOSS.key].startswith(verdict)


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ({"labels": [[-100, 5, 6, -100], [-100, -100, 5, 6]], "attention_mask": [[1, 1, 1, 0], [0, 1, 1, 1]]}, (6, 4)),
        ({"labels": [[-100, 5, -100, 6, -100, -100]], "attention_mask": [[1] * 6]}, (4, 2)),
        ({"labels": [[-100, 5, -100, 6]]}, (4, 2)),
        ({"completion_mask": [[0, 1, 1], [0, 1, 0]], "attention_mask": [[1, 1, 1], [1, 1, 0]]}, (5, 3)),
    ],
    ids=["padded on either side", "packed, with padding under the mask", "flat", "a pair"],
)
def test_a_peer_is_credited_with_real_tokens_only(batch, expected):
    assert peer.count({name: torch.tensor(values) for name, values in batch.items()}) == expected


@pytest.mark.parametrize(
    ("program", "seconds", "cell"),
    [
        ("raise SystemExit('CUDA out of memory')", 60, "out of memory"),
        ("raise SystemExit(3)", 60, "failed: see .*output.log"),
        ("import time; time.sleep(600)", 0.3, "stopped after"),
        ("pass", 0, "not run"),
    ],
)
def test_a_contender_that_does_not_finish_says_why(program, seconds, cell, tmp_path):
    bench = Bench(tmp_path, tmp_path, "row", False, {}, deadline=time.monotonic() + seconds)
    with pytest.raises(Failure, match=cell):
        bench.run([sys.executable, "-c", program], tmp_path)
