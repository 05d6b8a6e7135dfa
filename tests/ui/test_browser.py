"""The real command in a real browser, used as a newcomer would use it."""

import json
import os
import re
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from tests.processes import assert_all_end
from tests.ui.logs import line, write_run
from tunewright.recipe import read_recipe

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]

MARKUP = "<b id=injected>${7*7}{{7*7}} **x** ![](x.png)</b>"
NO_OPERATOR = "call aclnnNLLLossBackward failed, detail:EZ9999: Op NLLLossGrad does not has any binary."
# Stands in for the card, in training processes only. It is broken for one run, and stalls another after its second
# evaluation for as long as the file `stall` exists.
CARD = f"""
import pathlib, sys, time
if "train" in sys.orig_argv:
    import torch
    def backward(*args, real=torch.autograd.backward, **kwargs):
        if "doomed" in sys.orig_argv[-1]:
            raise RuntimeError({NO_OPERATOR!r})
        stall, log = pathlib.Path("stall"), pathlib.Path("saves/first/trainer_log.jsonl")
        while stall.exists() and log.exists() and log.read_text().count('"eval_loss"') >= 2:
            time.sleep(0.05)
        return real(*args, **kwargs)
    torch.autograd.backward = backward
"""


@pytest.fixture
def card(tmp_path):
    (tmp_path / "card").mkdir()
    (tmp_path / "card" / "sitecustomize.py").write_text(CARD)
    path = os.pathsep.join(filter(None, [str(tmp_path / "card"), os.environ.get("PYTHONPATH")]))
    yield {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    (tmp_path / "stall").unlink(missing_ok=True)


@contextmanager
def held_up(page):
    """What the page asks of the server does not arrive until the block ends."""
    waiting, is_open = [], False
    page.route("**/queue/join*", lambda request: request.continue_() if is_open else waiting.append(request))
    yield
    is_open = True
    for request in waiting:
        request.continue_()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press(page, name):
    button(page, name).click()


def go(page, name):
    page.get_by_role("tab", name=name, exact=True).click()


def field(page, key, prefix="key"):
    return page.locator(f"#{prefix}-{key}").locator("input, textarea")


def upload(page, button, path):
    with page.expect_file_chooser() as chooser:
        press(page, button)
    chooser.value.set_files(path)


def tile(page, panel, name):
    return page.locator(f"{panel} .tiles > div", has=page.get_by_text(name, exact=True)).locator("dd")


def test_from_a_data_file_to_an_exported_model(page, webui, card, model_folder, tmp_path):
    rows = [{"instruction": f"{MARKUP} {number}", "output": "<i>aye</i>"} for number in range(40)]
    Path("mine.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [*rows, {"instruction": "No answer."}]))
    Path("stall").touch()
    run = Path("saves/first")

    with webui(**card) as (url, _):
        page.goto(url)
        upload(page, "Upload", "mine.jsonl")
        expect(page.locator("#key-dataset")).to_contain_text("mine.jsonl")
        field(page, "model_name_or_path").fill(str(model_folder()))
        for key, value in {"learning_rate": "0.02", "num_train_epochs": "16", "output_dir": str(run)}.items():
            field(page, key).fill(value)
        press(page, "Preview the data")
        press(page, "Plan")
        expect(tile(page, "#preview", "Dropped")).to_have_text("1")
        expect(page.locator("#preview .notice")).to_contain_text("41")
        expect(page.locator("#preview .sample").first).to_contain_text(MARKUP)
        expect(page.locator("#preview mark").first).to_have_text("<i>aye</i><|im_end|>")
        expect(page.locator("#preview .histogram")).to_be_visible()
        expect(page.locator("#plan")).to_contain_text("It fits.")
        expect(tile(page, "#plan", "Steps")).to_have_text("80")

        press(page, "Start training")
        expect(page.locator("#status .badge")).to_have_text("running")
        page.reload()
        expect(page.locator("#status .badge")).to_have_text("running")

    # That UI was killed. The run goes on, and another UI takes it over.
    with webui(**card) as (url, process):
        page.goto(url)
        expect(page.locator("#status .badge")).to_have_text("running")
        expect(page.locator("#status")).to_contain_text("Step 16 of 80")
        curves = page.locator("#curves [data-metric=loss]")
        expect(curves.locator("polyline")).to_have_count(2)
        expect(curves).to_contain_text("eval_loss")
        press(page, "Stop and save")
        expect(page.get_by_text("will save a checkpoint")).to_be_visible()
        Path("stall").unlink()
        expect(page.locator("#status .badge")).to_have_text("stopped")
        expect(page.get_by_text("will save a checkpoint")).to_be_hidden()
        (checkpoint,) = run.glob("checkpoint-*")
        press(page, "Resume")
        expect(page.locator("#status .badge")).to_have_text("finished")
        expect(page.locator("#status")).to_contain_text("Step 80 of 80")
        expect(page.locator("#log")).to_contain_text(f"Resuming from {checkpoint}")
        losses = [entry["loss"] for entry in map(json.loads, (run / "trainer_log.jsonl").open()) if "loss" in entry]
        expect(tile(page, "#status", "Loss")).to_have_text(f"{losses[-1]:.4g}")
        assert len(curves.locator("polyline").first.get_attribute("points").split()) == len(losses) == 16

        go(page, "Export")
        press(page, "Export the model")
        expect(page.locator("#export")).to_contain_text("Exported and checked.")
        assert (run / "export" / "model.safetensors").is_file()

        go(page, "Evaluate")
        field(page, "max_new_tokens", "predict").fill("16")
        press(page, "Predict and score")
        expect(page.locator("#predict")).to_contain_text("Scores")
        predicted = json.loads((run / "generated_predictions.jsonl").read_text().splitlines()[0])
        assert predicted["predict"] != predicted["base_predict"]

        go(page, "Chat")
        press(page, "Load")
        expect(field(page, "model", "chat")).to_have_value("first")
        expect(page.locator("#transcript")).to_contain_text("Ready.")
        field(page, "temperature", "chat").fill("0")
        field(page, "max_new_tokens", "chat").fill("16")
        page.locator("#question").locator("input, textarea").fill(re.search(r"<b id.*</b> \d+", predicted["prompt"])[0])
        press(page, "Send")
        expect(page.locator(".answer.tuned")).to_have_text(predicted["predict"])
        expect(page.locator(".answer.base")).to_have_text(predicted["base_predict"])
        expect(page.locator(".question")).to_contain_text(MARKUP)
        expect(page.locator("#injected, .answer i")).to_have_count(0)

        ui = psutil.Process(process.pid)
        servers = ui.children()
        assert len(servers) == 2
        assert sys.platform != "linux" or not [part for part in ui.memory_maps() if "libtorch" in part.path]
    assert_all_end(servers)  # they hold the card, so they must not outlive even a killed UI


def test_faults_are_shown_where_they_are_and_explained(page, webui, card, recipe):
    Path("mine.yaml").write_text(json.dumps(recipe | {"output_dir": "saves/doomed", "lora_r": 4, "hf_hub_token": "s3"}))
    with webui(**card) as (url, _):
        page.goto(url)
        upload(page, "Load a recipe", "mine.yaml")
        expect(field(page, "output_dir")).to_have_value("saves/doomed")
        field(page, "learning_rate").fill('fast"</style>')
        press(page, "Start training")
        expect(page.locator("#setup-notice")).to_contain_text("learning_rate should be a number")
        mark = "field => getComputedStyle(field, '::after').content"
        assert "</style>" in page.locator("#key-learning_rate").evaluate(mark)
        assert page.locator("#key-cutoff_len").evaluate(mark) == "none"

        field(page, "learning_rate").fill("1e-3")
        with page.expect_download() as download:
            press(page, "Save the recipe")
        saved = Path(download.value.path())
        assert read_recipe(saved) == read_recipe(recipe, output_dir="saves/doomed", lora_rank=4, learning_rate=1e-3)
        assert "s3" not in saved.read_text().split()
        assert list(Path().rglob("mine.yaml")) == [Path("mine.yaml")], "the upload, with its token, was kept"

        press(page, "Start training")
        expect(page.locator("#failure .finding").first).to_contain_text(re.compile("Cause.*NLLLoss.*Remedy", re.S))
        expect(page.locator("#failure .finding").first).to_be_visible()
        traceback = page.locator("#failure details pre")
        expect(traceback).to_be_hidden()
        page.locator("#failure summary").click()
        expect(traceback).to_contain_text("Traceback (most recent call last)")

        press(page, "Edit as a new run")
        expect(field(page, "output_dir")).to_have_value("")
        expect(field(page, "learning_rate")).to_be_visible()

        page.get_by_role("link", name="中文").click()
        go(page, "诊断")
        field(page, "log", "pasted").fill(f"{MARKUP}\nRuntimeError: {NO_OPERATOR}")
        press(page, "分析")
        expect(page.locator("#diagnosis")).to_contain_text(re.compile("原因.*算子", re.S))


def test_runs_from_a_terminal_are_followed_and_compared(page, webui):
    write_run(Path("saves/short"), lora_rank=16)
    long = write_run(Path("saves/qwen/lora/long"), steps=100_000)
    with webui() as (url, _):
        page.goto(url)
        go(page, "Training")
        expect(page.locator("#status")).to_contain_text("Step 100,000 of 100,000")
        assert len(page.locator("#curves").inner_html()) < 50_000
        with (long / "trainer_log.jsonl").open("a") as log:
            log.write(line(100_001, 100_001, **{"rewards/margins": 0.5}))
        expect(page.locator("#curves")).to_contain_text("rewards/margins")

        go(page, "Runs")
        expect(page.get_by_role("tab")).to_have_count(7)
        expect(page.locator("#runs td b")).to_have_text(["qwen/lora/long", "short"])
        expect(page.locator("#comparison [data-metric=loss] polyline")).to_have_count(2)
        expect(page.locator("#comparison tr").last).to_have_text("lora_rank816")


def test_on_a_slow_link_no_press_is_lost(page, webui):
    run = write_run(Path("saves/first"))
    with webui() as (url, _):
        page.goto(url)
        with held_up(page):
            for tab, action in ("Export", "Export the model"), ("Evaluate", "Predict and score"), ("Chat", "Load"):
                go(page, tab)
                expect(button(page, action)).to_be_disabled()  # it has no run to act on yet
            go(page, "Training")
        expect(page.locator("#curves")).to_contain_text("loss")
        with (run / "trainer_log.jsonl").open("a") as log:
            log.write(line(1_000, 1_000, **{"rewards/margins": 0.5}))
        expect(page.locator("#curves")).to_contain_text("rewards/margins")

        go(page, "Doctor")
        with held_up(page):
            for text in "All is well.", f"RuntimeError: {NO_OPERATOR}":
                field(page, "log", "pasted").fill(text)
                press(page, "Explain")
        expect(page.locator("#diagnosis")).to_contain_text("NLLLoss")
