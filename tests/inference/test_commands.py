import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.in_process import invoke
from tests.inference.lessons import LESSONS, user


def test_chat_remembers_until_it_is_cleared(taught):
    typed = "Count.\nMore.\n\nclear\nMore.\n" + "a" * 5000 + "\nexit\nCount.\n"
    *lines, refusal = invoke("chat", taught, "do_sample=false", typed=typed).splitlines()
    assert lines == ["one, two, three", "four", "History has been removed.", "of what?"]
    assert "context holds 4,096" in refusal


def test_predict_and_export_say_what_they_found(taught, tmp_path):
    (tmp_path / "test.json").write_text(json.dumps(LESSONS))
    options = f"eval_dataset={tmp_path}/test.json", f"output_dir={tmp_path}/out", "max_new_tokens=20"
    lines = [line.split() for line in invoke("predict", taught, "--compare", *options).splitlines()]
    assert ["base", "tuned"] in lines
    assert ["predict_exact_match", "0", "100"] in lines
    assert f"Exported to {tmp_path}/merged" in invoke("export", taught, "--export_dir", tmp_path / "merged")


@pytest.mark.slow
def test_the_server_takes_its_variables_and_ends_cleanly(taught):
    openai = pytest.importorskip("openai")
    variables = {"API_HOST": "127.0.0.1", "API_PORT": "0", "API_KEY": "hush", "API_MODEL_NAME": "tides"}
    command = [sys.executable, "-m", "tunewright", "api", taught]
    with subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "Serving tides at" in line).split()[-1]
            with openai.OpenAI(base_url=url, api_key="hush") as client:
                answer = client.chat.completions.create(model="tides", messages=[user("Count.")], temperature=0)
        finally:
            server.send_signal(signal.SIGINT)
        assert (server.stderr.read(), server.wait(30)) == ("", 0)
    assert (answer.model, answer.choices[0].message.content) == ("tides", "one, two, three")


def test_the_example_of_the_python_api_runs(model_folder, tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "api.py"))
    example["main"](str(model_folder()), tmp_path, steps=3)
    assert "exact answers:" in capsys.readouterr().out
    assert (tmp_path / "run" / "export" / "model.safetensors").is_file()
