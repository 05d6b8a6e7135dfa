"""The command as a user meets it."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny
from tunewright import plan

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def tunewright(*words, **options):
    return subprocess.run(
        [sys.executable, *options.pop("python", []), "-m", "tunewright", *words],
        capture_output=True,
        text=True,
        **options,
    )


@pytest.mark.parametrize(
    ("words", "code", "says"),
    [
        (["--help"], 0, "doctor"),
        (["version"], 0, "tunewright 0."),
        (["env"], 0, "transformers: 5."),
        (["--model_name_or_path", "m", "--learning_rte", "1"], 2, "Did you mean learning_rate?"),
        (["doctor", str(ROOT / "LICENSE"), "--json"], 0, '"findings": []'),
    ],
)
def test_quick_answers_import_nothing_heavy(words, code, says):
    done = tunewright(*words, python=["-X", "importtime"])
    assert done.returncode == code
    assert says in done.stdout + done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "transformers", "numpy", "datasets"}


def test_a_path_that_the_locale_cannot_spell_is_refused_at_once(recipe, command, tmp_path):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    words = command("train", recipe | {"output_dir": str(tmp_path / "输出")})
    done = subprocess.run(words, capture_output=True, text=True, env=ascii_only)
    assert done.returncode == 2
    assert "output_dir" in done.stderr and "LC_ALL=C.UTF-8" in done.stderr


def test_bare_flags_train_with_plain_lines_and_no_noise(recipe):
    flags = [word for key, value in recipe.items() for word in (f"--{key}", str(value))]
    done = tunewright("--local_rank=0", *flags, "logging_steps=2")
    assert (done.returncode, done.stderr) == (0, "")
    starts = [line.split()[0] for line in done.stdout.splitlines()]
    assert starts == ["Model", "Steps", "Device", "Batches", "Recompute", "Memory", "step", "step", "Trained", "Saved"]
    assert "\x1b" not in done.stdout


def test_a_terminal_gets_one_bar(recipe, command):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command("train", recipe), stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        screen = b""
        while b"Saved to" not in screen:
            screen += os.read(ours, 65536)
    assert all(text in screen.decode() for text in ("━", "3/3", "tokens/s", "GiB", "left"))
    assert b"step 1/3" not in screen


def test_a_plan_that_does_not_fit_exits_2_with_json(recipe, run, tmp_path):
    tiny.config("llama", hidden_size=8192, intermediate_size=28672, num_hidden_layers=40).save_pretrained(
        tmp_path / "big"
    )
    tiny.tokenizer().save_pretrained(tmp_path / "big")
    done = run("plan", recipe, f"model_name_or_path={tmp_path / 'big'}", "--device", "t4", "--json")
    planned = json.loads(done.stdout)
    assert (done.returncode, planned["fits"], planned["precision"]) == (2, False, "fp32")
    assert planned["peak_bytes"] > 4 * planned["parameters"]
    assert "would make it fit" in done.stderr


def test_a_crash_is_a_few_lines_and_its_traceback_goes_to_the_log(recipe, command, tmp_path):
    crash = "def fail(*_):\n    raise ZeroDivisionError('out of the blue')\nimport os\nos.fsync = fail\n"
    (tmp_path / "sitecustomize.py").write_text(crash)
    plan(recipe)  # fills the token cache
    done = subprocess.run(
        command("train", recipe), capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) <= 5
    assert "ZeroDivisionError: out of the blue" in done.stderr
    assert "Traceback" in Path(recipe["output_dir"], "tunewright.log").read_text()


def test_a_built_wheel_holds_all_that_training_needs(recipe, command, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", ROOT]
    subprocess.run(install, check=True, capture_output=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = subprocess.check_output(
        [sys.executable, "-c", "import tunewright as t; print(t.__file__)"], env=environment
    )
    assert Path(where.decode()).is_relative_to(tmp_path)
    subprocess.run(command("train", recipe | {"template": "qwen"}), check=True, env=environment, cwd=tmp_path)
    assert Path(recipe["output_dir"], "adapter_model.safetensors").exists()


def test_doctor_probes_this_machines_operators():
    report = json.loads(tunewright("doctor", "--json", stdin=subprocess.DEVNULL).stdout)
    states = {result["operator"]: result["state"] for result in report["operators"]}
    assert set(states.values()) == {"ok"}
    assert {"attention", "training step (lora)"} <= states.keys()
