"""The real command under kills, full disks, lost terminals and prying eyes. Nothing is lost, and the cause is named."""

import json
import multiprocessing.connection
import os
import pty
import random
import resource
import signal
import sys
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.workflows.forked import forking

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("forked")]

KILLS = int(os.environ.get("TUNEWRIGHT_TEST_KILLS", 5))
TIMES = ("time", "second", "throughput", "peak_memory")


@pytest.fixture
def recipe(recipe):
    settings = {"max_steps": 6, "save_steps": 1, "save_total_limit": 2, "lora_dropout": 0.1}
    return recipe | settings | {"val_size": 2, "eval_strategy": "steps", "eval_steps": 3, "report_to": "tensorboard"}


@pytest.fixture
def start(tmp_path):
    with forking(tmp_path) as start:
        yield start


def outcome(folder):
    """All of a finished run that does not depend on the clock."""

    def timeless(entry):
        return {name: None if any(word in name for word in TIMES) else value for name, value in entry.items()}

    folder = Path(folder)
    board = EventAccumulator(str(folder / "runs")).Reload()
    return {
        "names": sorted(path.name for path in folder.iterdir() if path.name != "tunewright.log"),
        "tensors": {
            (path.relative_to(folder), name): tensor.tobytes()
            for path in folder.rglob("*.safetensors")
            for name, tensor in load_file(path).items()
        },
        "log": [timeless(json.loads(line)) for line in (folder / "trainer_log.jsonl").read_text().splitlines()],
        "state": list(map(timeless, json.loads((folder / "trainer_state.json").read_text())["log_history"])),
        "results": timeless(json.loads((folder / "all_results.json").read_text())) | {"planned_memory_bytes": None},
        "board": {event.step: event.value for event in board.Scalars("train/loss")},
    }


@pytest.fixture(scope="module")
def outcomes():
    return {}


@pytest.fixture
def unbroken(recipe, start, outcomes, tmp_path):
    """The outcome of the recipe as the fixture gives it."""
    if not outcomes:
        code, said = start(recipe | {"output_dir": tmp_path / "unbroken"}).ended()
        assert code == 0, said
        outcomes.update(outcome(tmp_path / "unbroken"))
    return outcomes


def assert_finishes_like(expected, start, recipe):
    code, said = start(recipe).ended()
    assert code == 0, said
    assert outcome(recipe["output_dir"]) == expected
    return said


def before_call(method, number, action):
    """In the child: `action` runs before that call of a method of the writer, counted from 1."""
    from tunewright.training.run_folder.writer import RunWriter

    calls, real = iter(range(1, 10**6)), getattr(RunWriter, method)

    def watched(*arguments):
        if next(calls) == number:
            action()
        return real(*arguments)

    setattr(RunWriter, method, watched)


def signal_self(number):
    os.kill(os.getpid(), number)


def kill_after_seconds(seconds):
    threading.Timer(seconds, signal_self, [signal.SIGKILL]).start()
    sys.setswitchinterval(1e-4)


def kill_after_file_operations(count):
    left = iter(range(count, -1, -1))

    def hook(event, _):
        if event.startswith(("open", "os.", "shutil.")) and event != "os.kill" and next(left, None) == 0:
            signal_self(signal.SIGKILL)

    sys.addaudithook(hook)


def random_kill(chance):
    """Within a save, a pruning or the final save, after some file operation or some time; or at any time at all."""
    method, calls, operations, seconds = chance.choice(
        [
            ("checkpoint", 3, 40, 0.03),
            ("_prune", 4, 18, 0.004),
            ("finish", 1, 60, 0.02),
            ("begin", 1, 25, 0.01),
            (None,) * 4,
        ]
    )
    if not method:
        return "anywhere", partial(kill_after_seconds, chance.uniform(0, 1))
    kills = (
        partial(kill_after_file_operations, chance.randrange(operations)),
        partial(kill_after_seconds, chance.uniform(0, seconds)),
    )
    return method, partial(before_call, method, chance.randint(1, calls), chance.choice(kills))


def test_after_kills_at_random_moments_the_same_command_ends_like_an_unbroken_run(recipe, start, unbroken, tmp_path):
    chance, kills = random.Random(0), Counter()
    while sum(kills.values()) < KILLS:
        recipe["output_dir"] = tmp_path / f"run-{chance.random()}"
        for _ in range(chance.randint(1, 3)):
            where, kill = random_kill(chance)
            code, said = start(recipe, kill).ended()
            assert code in (0, -signal.SIGKILL) and "warning" not in said, said
            kills[where] += code != 0
        assert "warning" not in assert_finishes_like(unbroken, start, recipe)
    print(kills)  # for longer runs of this test


def limit_files_to(size):
    """Writes past it fail in any library, as they do on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.mark.parametrize(
    ("method", "call", "size", "resumes"),
    [("checkpoint", 3, 150_000, 2), ("finish", 1, 50_000, 6)],
    ids=["optimizer", "result"],
)
def test_a_disk_that_fills_during_a_save(method, call, size, resumes, recipe, start, unbroken):
    code, said = start(recipe, partial(before_call, method, call, partial(limit_files_to, size))).ended()
    assert code == 1
    assert f"cannot be written in {recipe['output_dir']}: File too large" in said
    assert "Traceback" not in said
    assert not Path(recipe["output_dir"], ".tunewright.staging").exists()
    assert f"checkpoint-{resumes}." in assert_finishes_like(unbroken, start, recipe)


def fill_the_disk_for_two_log_entries():
    before_call("log", 4, partial(limit_files_to, 1_000))  # in the middle of a line
    before_call("log", 6, partial(limit_files_to, resource.RLIM_INFINITY))


def test_a_log_that_cannot_be_written_catches_up(recipe, start, unbroken):
    recipe["save_steps"] = 6
    code, said = start(recipe, fill_the_disk_for_two_log_entries).ended()
    assert (code, "Traceback" in said) == (0, False), said
    assert outcome(recipe["output_dir"])["log"] == unbroken["log"]


def as_nobody_in(folder):
    """Root may write anywhere. It steps down late, as nobody may be unable to read our source."""
    from tunewright.workflows import train

    def check_output_dir(recipe, real=train.check_output_dir):
        if os.geteuid() == 0:
            os.setuid(65534)
        real(recipe)

    os.chdir(folder)
    train.check_output_dir = check_output_dir


def test_an_output_folder_that_cannot_be_one_is_refused_before_anything_is_read(recipe, start, tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "read-only").mkdir(0o555)
    tmp_path.chmod(0o755)
    recipe["model_name_or_path"] = tmp_path / "never-looked-at"
    for folder, prepare, cause in [
        (tmp_path / "file", None, "file is not a folder"),
        (tmp_path / "file/run", None, "file is not a folder"),
        ("read-only", partial(as_nobody_in, tmp_path), "this user may not write in read-only"),
    ]:
        code, said = start(recipe | {"output_dir": folder}, prepare).ended()
        assert (code, cause in said) == (2, True), said
    assert (tmp_path / "file").read_text() == "mine"


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def test_of_two_runs_started_at_once_in_one_folder_one_wins(recipe, start, unbroken, tmp_path):
    hold = partial(before_call, "finish", 1, partial(wait_for, tmp_path / "go"))
    runs = [start(recipe | {"overwrite_output_dir": True}, hold) for _ in range(2)]
    multiprocessing.connection.wait([run.process.sentinel for run in runs], timeout=100)
    (tmp_path / "go").touch()
    (won, _), (lost, said) = sorted(run.ended() for run in runs)
    assert (won, lost, "another run is using" in said) == (0, 2, True)
    assert outcome(recipe["output_dir"]) == unbroken


def lose_the_reader(kind):
    reader, writer = os.pipe() if kind == "pipe" else pty.openpty()
    os.dup2(writer, 1)
    os.dup2(writer, 2)
    sys.stdout = os.fdopen(1, "w", closefd=False)  # the old one takes it for a file
    before_call("log", 2, partial(os.close, reader))


def hang_up(ignored):
    signal.signal(signal.SIGHUP, signal.SIG_IGN if ignored else signal.SIG_DFL)
    lose_the_reader("terminal")
    before_call("log", 2, partial(signal_self, signal.SIGHUP))


@pytest.mark.parametrize("prepare", [partial(lose_the_reader, "pipe"), partial(hang_up, True)], ids=["pipe", "nohup"])
def test_a_run_outlives_whoever_was_reading_it(prepare, recipe, start, unbroken):
    assert start(recipe, prepare, TERM="xterm").ended()[0] == 0
    assert outcome(recipe["output_dir"]) == unbroken


def test_a_hang_up_saves_first(recipe, start, unbroken):
    assert start(recipe | {"save_strategy": "no"}, partial(hang_up, False), TERM="xterm").ended()[0] == 1
    assert "checkpoint-3." in assert_finishes_like(unbroken, start, recipe)


def with_ascii_output():
    sys.stdout.reconfigure(encoding="ascii", errors="strict")


def test_output_that_cannot_spell_a_path_escapes_it(recipe, start, tmp_path):
    code, said = start(recipe | {"output_dir": tmp_path / "我的 run", "max_steps": 1}, with_ascii_output).ended()
    assert (code, "\\u6211\\u7684 run" in said) == (0, True), said


SECRETS = {"hf_hub_token": "s3cr3t-of-hf", "ms_hub_token": "s3cr3t-of-ms", "swanlab_api_key": "s3cr3t-of-swanlab"}
SECRET_VARIABLES = {
    "HF_TOKEN": "s3cr3t-variable",
    "OPENAI_API_KEY": "s3cr3t-api-key",
}


def blurt(crashes):
    """As a careless library would."""
    import logging

    stored_login = "hf_s3cr3t" + "x" * 28
    quoted = [SECRETS["hf_hub_token"], SECRETS["ms_hub_token"], *SECRET_VARIABLES.values(), stored_login]
    quoted.append("https://user:s3cr3t-pass@mirror.example")
    text = (
        f"request failed: {quoted} https://cdn.example/file?X-Amz-Signature=s3cr3t-signed&page=2 Bearer s3cr3t-bearer"
    )
    logging.getLogger("library").warning(text)
    logging.getLogger("tunewright.hub").warning(text)
    if crashes:
        raise RuntimeError(text)


@pytest.mark.parametrize("crashes", [False, True])
def test_no_secret_is_in_anything_that_a_run_writes(crashes, recipe, start, tmp_path):
    careless = partial(before_call, "checkpoint", 3, partial(blurt, crashes))
    cache = {"TUNEWRIGHT_CACHE": str(tmp_path / "cache")}
    code, said = start(recipe | SECRETS, careless, **SECRET_VARIABLES, **cache).ended()
    assert code == crashes, said
    log = Path(recipe["output_dir"], "tunewright.log").read_text()
    assert "https://***@mirror.example" in log and "page=2" in log and ("Traceback" in log) == crashes
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()] == []
