import errno
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from tests.inference.full_disk import no_file_over
from tests.ui.logs import line, write_run
from tunewright.errors import DataError, RecipeError
from tunewright.ui.curves import MOST_POINTS, LogReader, chart, charts_of_run
from tunewright.ui.jobs import Failure, Job
from tunewright.ui.words import Words


def test_a_log_is_followed_through_half_lines_damage_and_a_rewrite(tmp_path):
    log, reader = tmp_path / "trainer_log.jsonl", LogReader(tmp_path)
    assert reader.series() == {}
    text = line(1, loss=3.0) + "not JSON\n[]\n" + line(2, loss=float("nan")) + line(3, loss=2.0)
    rewritten = "".join(line(step // 2, loss=9.0) for step in range(18))
    for written, losses in (text[:-5], [3.0]), (text, [3.0, 2.0]), (rewritten, [9.0] * 9), ("", None):
        log.write_text(written)
        assert {name: values.tolist() for name, (_, values) in reader.series().items()}.get("loss") == losses


def test_a_long_log_becomes_the_means_of_its_stretches(tmp_path):
    losses = np.random.default_rng(0).random(MOST_POINTS * 7)
    (tmp_path / "trainer_log.jsonl").write_text("".join(line(step, loss=x) for step, x in enumerate(losses.tolist())))
    steps, values = LogReader(tmp_path).series()["loss"]
    assert values == pytest.approx(losses.reshape(-1, 7).mean(1))
    assert steps.tolist() == list(range(3, len(losses), 7))


@pytest.mark.parametrize("seed", range(40))
def test_points_lie_where_the_axis_labels_say(seed):
    chance = np.random.default_rng(seed)
    count, scale = chance.integers(1, 5), 10.0 ** chance.integers(-9, 6)
    values = scale * (chance.normal(size=count) * chance.integers(0, 2) + chance.integers(-1, 3))
    drawn = chart("loss", {"loss": (np.arange(count) * 7.0, values)})
    heights, labels = zip(*reversed(drawn.y_ticks), strict=True)
    labels = [float(label.replace(",", "")) for label in labels]
    read_off = np.interp([y for _, y in drawn.lines[0].points], heights, labels)
    assert read_off == pytest.approx(values, abs=1e-3 * (labels[0] - labels[-1]))


def test_a_metric_shares_its_chart_with_its_evaluations():
    names = "lr", "eval_a_loss", "rewards/margins", "eval_rewards/margins", "loss"
    charts = charts_of_run(dict.fromkeys(names, (np.ones(1), np.ones(1))))
    assert [[each.label for each in drawn.lines] for drawn in charts] == [
        ["loss", "eval_a_loss"],
        ["rewards/margins", "eval_rewards/margins"],
        ["lr"],
    ]


@pytest.mark.parametrize(
    ("log", "state"),
    [
        ("", "stopped"),
        ("The command failed\nTraceback\nRuntimeError: boom", "failed"),
        ("The command failed\nboom\nThe command failed\nTrainingError: Stopped at step 4, and saved x.", "stopped"),
    ],
)
def test_how_a_run_from_a_terminal_ended(workspace, log, state):
    (write_run(Path("saves/a/b"), finished=False) / "tunewright.log").write_text(log)
    assert [(run.name, run.state) for run in workspace.runs()] == [("a/b", state)]


def test_a_run_from_a_terminal_is_seen_running_and_can_be_stopped(workspace):
    write_run(Path("saves/a"), finished=False)
    holder = "import filelock; lock = filelock.FileLock('saves/a/.tunewright.lock'); lock.acquire(); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        assert workspace.run("a").state == "running"
        workspace.run("a").stop()
        assert trainer.wait(30) == -15
    assert workspace.run("a").state == "stopped"


def test_a_process_that_has_a_dead_jobs_number_is_left_alone(workspace):
    Path("saves/a/.webui").mkdir(parents=True)
    Path("saves/a/.webui/train.pid").write_text(str(os.getpid()))
    assert (workspace.run("a").job.shell, workspace.run("a").state) == (None, "stopped")


def test_only_runs_in_the_folder_are_opened(workspace):
    with pytest.raises(RecipeError):
        workspace.run("../data")


def test_an_upload_replaces_nothing(workspace):
    def upload(name, text):
        Path(name).write_text(text)
        return workspace.keep_upload(Path(name)).name

    assert [upload("a,b.CSV", text) for text in ("1", "2", "1")] == ["a_b.CSV", "a_b-2.CSV", "a_b.CSV"]
    for name in "dataset_info.json", "model.py":
        with pytest.raises(DataError, match=name):
            upload(name, "{}")
    Path("data/dataset_info.json").write_text('\ufeff{"named": {}}')
    assert [label for label, _ in workspace.datasets()] == ["named", "a_b-2.CSV", "a_b.CSV"]
    assert Path("data/a_b.CSV").read_text() == "1"


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (Failure("", 137), "memory"),
        (Failure("error: Row 3 of <a>.json says CUDA out of memory.\nCorrect it.", 2), "Row 3 of &lt;a&gt;.json"),
        (Failure("error: The disk is on strike.\nWait.", 1), "The disk is on strike."),
    ],
)
def test_a_failure_opens_with_its_cause(failure, cause):
    assert cause in Words("en").failure(failure).partition("Remedy")[0]


def test_a_full_disk_leaves_no_half_upload_and_keeps_a_runs_recipe(workspace, monkeypatch):
    Path("rows.jsonl").write_text('{"text": "oak"}\n' * 100)
    job = Job(workspace.runs_dir / "stopped", "train")
    job.recipe.parent.mkdir(parents=True)
    job.recipe.write_text("seed: 1\n")
    monkeypatch.setattr(os, "rename", Mock(side_effect=OSError(errno.EXDEV, "uploads are on another disk")))
    for write in lambda: workspace.keep_upload(Path("rows.jsonl")), lambda: job.start(recipe={"dataset": "a" * 200}):
        with pytest.raises(OSError, match="File too large"), no_file_over(160):
            write()
    assert (list(workspace.data_dir.iterdir()), job.recipe.read_text()) == ([], "seed: 1\n")
