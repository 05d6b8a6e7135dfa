"""The real command: one rank for each card, several hosts, and how a job ends when a rank does."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

import tunewright
from tests import oracle
from tests.processes import assert_all_end

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(recipe, tmp_path):
    """With spaces and Chinese in every path."""
    for key in "model_name_or_path", "dataset_dir":
        recipe[key] = str(shutil.copytree(recipe[key], tmp_path / f"我的 {key}"))
    recipe |= {"output_dir": str(tmp_path / "第一次 run"), "hf_hub_token": "s3cr3t-token"}
    return recipe | {"max_steps": 30, "save_steps": 2, "save_total_limit": 2, "adam_epsilon": 1e-2, "sharding": "zero3"}


@pytest.fixture
def start(command):
    started = []

    def launch(recipe, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(psutil.Popen(command("train", recipe), env=os.environ | variables, **pipes))
        return started[-1]

    yield launch
    for process in started:
        if process.poll() is None:
            process.kill()


def last_saved_step(recipe):
    return max((int(path.name[11:]) for path in Path(recipe["output_dir"]).glob("checkpoint-*")), default=0)


def ranks_at_work(launcher, recipe, after=0):
    while last_saved_step(recipe) <= after:
        assert launcher.poll() is None, launcher.communicate()
        time.sleep(0.02)
    (agent,) = launcher.children()
    return sorted(agent.children(), key=lambda rank: rank.environ()["RANK"])


def assert_unbroken(recipe, tmp_path):
    expected = tunewright.train(recipe, output_dir=tmp_path / "alone", per_device_train_batch_size=4).output_dir
    oracle.assert_same(*(load_file(Path(run, "adapter_model.safetensors")) for run in (recipe["output_dir"], expected)))


def test_a_frozen_rank_then_ctrl_c_then_the_same_command(recipe, start, tmp_path):
    launcher = start(recipe | {"ddp_timeout": 12}, NPROC_PER_NODE="2")
    ranks = ranks_at_work(launcher, recipe)
    ranks[1].suspend()
    listening = [
        one for rank in [*ranks, ranks[0].parent()] for one in rank.net_connections() if one.status == "LISTEN"
    ]
    assert {one.laddr.ip for one in listening} <= {"127.0.0.1", "::1"}
    meeting = Path(ranks[0].environ()["TUNEWRIGHT_MEETING_FOLDER"])
    assert "s3cr3t" not in str([process.cmdline() for process in launcher.children(recursive=True)])
    assert "第一次" in json.loads((meeting / "recipe.json").read_text())["output_dir"]
    assert not any(b"s3cr3t" in path.read_bytes() for path in meeting.iterdir() if path.is_file())
    assert not any("libtorch" in mapped.path for mapped in launcher.memory_maps())
    _, errors = launcher.communicate(timeout=60)
    assert (launcher.returncode, errors.count("error:")) == (1, 1)
    assert "Rank 1 has not answered" in errors
    assert_all_end(ranks)

    launcher = start(recipe, FORCE_TORCHRUN="1", NPROC_PER_NODE="2")
    ranks = ranks_at_work(launcher, recipe, after=last_saved_step(recipe) + 2)
    launcher.send_signal(signal.SIGINT)
    output, errors = launcher.communicate(timeout=60)
    assert (launcher.returncode, errors.count("Stopped at step"), output.count("Resuming from")) == (1, 1, 1)
    assert "Traceback" not in output + errors
    assert_all_end(ranks)

    tunewright.train(recipe, overwrite_output_dir=True)  # on one rank, which must not make it a new run
    assert_unbroken(recipe, tmp_path)


def test_two_hosts_lose_a_rank_and_start_again(recipe, start, tmp_path):
    def both_hosts():
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        shared = {"NNODES": "2", "NPROC_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        return [start(recipe, NODE_RANK=str(host), GLOO_SOCKET_IFNAME="lo", **shared) for host in (0, 1)]

    hosts = both_hosts()
    ranks = [ranks_at_work(host, recipe)[0] for host in hosts]
    ranks[1].kill()
    errors = [host.communicate(timeout=60)[1] for host in hosts]
    assert [host.returncode for host in hosts] == [1, 1]
    assert "Rank 1 was killed by SIGKILL" in errors[1]
    assert all(len(text.splitlines()) < 6 for text in errors)
    assert_all_end(ranks)

    hosts = both_hosts()
    assert [(host.communicate(timeout=120)[1], host.returncode) for host in hosts] == [("", 0)] * 2
    assert_unbroken(recipe, tmp_path)


SHORT_OF_MEMORY = """
import os
if os.environ.get("RANK") == "1" and os.environ["TUNEWRIGHT_SHRINKS"] == "0":
    import torch
    from tunewright.training.step import Stepper

    def accumulate(self, share, step, baseline, real=Stepper.accumulate):
        if step == 3:
            raise torch.OutOfMemoryError("another process took it")
        return real(self, share, step, baseline)

    Stepper.accumulate = accumulate
"""


def test_ranks_that_run_out_of_memory_restart_from_the_last_checkpoint(recipe, start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SHORT_OF_MEMORY)
    recipe |= {"max_steps": 5, "micro_batch_tokens": 400}
    launcher = start(recipe, NPROC_PER_NODE="2", PYTHONPATH=str(tmp_path))
    output, errors = launcher.communicate(timeout=200)
    assert (launcher.returncode, errors.count("ran out of memory")) == (0, 1)
    assert "up to 200 tokens" in output
    assert "checkpoint-2" in output
    assert_unbroken(recipe, tmp_path)
