import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tunewright.ui.runs import Workspace

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "data", "saves":
        (tmp_path / name).mkdir(exist_ok=True)
    return Workspace(Path("data"), Path("saves"))


@pytest.fixture
def webui(workspace, tmp_path):
    """`with webui() as (url, process)` runs the real command, on a free port of 127.0.0.1."""

    @contextmanager
    def start(**variables):
        ours = {"GRADIO_SERVER_NAME": "127.0.0.1", "GRADIO_SERVER_PORT": "0", "TMPDIR": str(tmp_path)}
        command = [sys.executable, "-m", "tunewright", "webui"]
        with subprocess.Popen(command, env=os.environ | ours | variables, stderr=subprocess.PIPE, text=True) as process:
            try:
                line = process.stderr.readline()
                found = re.search(r"http://127\.0\.0\.1:\d+", line)
                assert found, line
                yield found[0], process
            finally:
                process.kill()

    yield start
    for run in workspace.runs():
        run.stop()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no chromium on PATH: run `make browser`")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser):
    """Fails the test if the page crashes, or tries to load anything from elsewhere."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 900}, locale="en-GB"), []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda sent: re.match(r"http://127\.0\.0\.1:|data:|blob:", sent.url) or faults.append(sent.url))
    yield page
    page.close()
    assert not faults
