"""Starts contenders, each in a process of its own. This process never imports torch, and so holds nothing of theirs."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil

from benchmarks import models

HERE = Path(__file__).parent
OURS = "tunewright"
PEERS = {
    "llamafactory": ["llamafactory==0.9.5", "bitsandbytes", "liger-kernel", "jieba", "nltk", "rouge-chinese"],
    "unsloth": ["unsloth==2026.10.9", "xformers"],
}
PEERS_PYTHON = "python3.13"  # the datasets that LLaMA-Factory 0.9.5 pins cannot run on 3.14
LONGEST_RUN = 300  # seconds
NO_ROOM = re.compile(r"out of memory|OutOfMemoryError|can't allocate memory|does not fit", re.IGNORECASE)
BALLAST = """
import sys, torch
ballast = torch.empty(torch.cuda.mem_get_info()[0] - int(sys.argv[1]), dtype=torch.uint8, device="cuda")
print("held", flush=True)
sys.stdin.read()
"""


class Failure(Exception):
    """Its text goes in the table, where the contender's figures would have been."""


class OutOfMemory(Failure):
    pass


@dataclass(frozen=True)
class Finished:
    launched: float  # by time.time(), which other processes and the dates of files share
    seconds: float
    peak_bytes: int


@dataclass
class Bench:
    """What the contenders of one row share."""

    public: Path
    out: Path
    row: str
    gpu: bool
    pythons: Mapping[str, list[str]]
    deadline: float  # by time.monotonic()

    @property
    def folder(self) -> Path:
        return self.out / self.row

    @property
    def data(self) -> Path:
        return self.folder / "data"

    def place(self, contender: str) -> Path:
        folder = self.folder / re.sub(r"\W", "-", contender)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def model(self, name: str) -> Path:
        if name not in models.SHAPES:
            return models.folder_of(name)
        folder = self.out / "models" / name
        if not folder.exists():
            apart(models.write_random, name, folder)
        return folder

    def command(self, trainer: str, task: str, recipe: dict, folder: Path) -> list[str]:
        """`task` is one of Tunewright's commands."""
        path = folder / "recipe.yaml"  # JSON is YAML too, and LLaMA-Factory 0.9.5 cannot open a file named .json
        path.write_text(json.dumps(recipe, indent=2))
        if trainer == OURS:
            return [sys.executable, "-m", "tunewright", task, str(path)]
        if recipe.get("do_train"):
            return [*self.pythons[trainer], str(HERE / "peer.py"), "prepare" if task == "data" else trainer, str(path)]
        return [*self.pythons[trainer], "-m", "llamafactory.cli", task, str(path)]

    @contextmanager
    def started(self, command: list[str], folder: Path, **variables: str) -> Iterator[subprocess.Popen]:
        """The process has data caches of its own in `folder`, and is killed with its children when time is up."""
        limit = min(LONGEST_RUN, self.deadline - time.monotonic())
        if limit <= 0:
            raise Failure("not run: the row's time was up")
        caches = {"TUNEWRIGHT_CACHE": str(folder / "cache"), "HF_DATASETS_CACHE": str(folder / "cache")}
        environment = {"CUDA_VISIBLE_DEVICES": "0", **os.environ, **caches, **variables}
        with (folder / "output.log").open("w") as log:
            process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        late = threading.Event()

        def kill() -> None:
            late.set()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(limit, kill)
        timer.start()
        try:
            yield process
        except Failure:
            if late.is_set():
                raise Failure(f"stopped after {limit:.0f} s") from None
            raise
        finally:
            timer.cancel()
            kill()
            process.wait()

    def run(self, command: list[str], folder: Path, workers: bool = False, **variables: Any) -> Finished:
        """Memory is the peak resident set. With `workers` it is sampled over all processes, shared pages once."""
        launched, sampled = time.time(), [0]
        with self.started(command, folder, **variables) as process:
            if workers:
                threading.Thread(target=_sample_memory, args=(process.pid, sampled), daemon=True).start()
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.time() - launched
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode:
                raise failure(process.returncode, folder)
        return Finished(launched, seconds, max(usage.ru_maxrss * 1024, *sampled))


def failure(code: int, folder: Path) -> Failure:
    log = folder / "output.log"
    # Linux ends a process with SIGKILL when the host's memory runs out.
    if code == -signal.SIGKILL or NO_ROOM.search(log.read_text(errors="replace")[-4000:]):
        return OutOfMemory("out of memory")
    return Failure(f"failed: see {log}")


def _sample_memory(pid: int, samples: list[int]) -> None:
    while psutil.pid_exists(pid):
        with suppress(psutil.Error):  # a worker may end between the listing and the reading
            parent = psutil.Process(pid)
            samples.append(sum(each.memory_full_info().pss for each in [parent, *parent.children(recursive=True)]))
        time.sleep(1)  # reading takes processor time too


def has_card() -> bool:
    return bool(shutil.which("nvidia-smi")) and not subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """For work that needs torch."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def card_capped(gibibytes: int | None) -> Iterator[None]:
    """Another process holds the rest of the card, so contenders see the cap when they ask what is free."""
    if gibibytes is None:
        yield
        return
    command = [sys.executable, "-c", BALLAST, str(gibibytes * 2**30)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ballast:
        assert ballast.stdout
        if not ballast.stdout.readline():
            raise Failure(f"the card could not be capped to {gibibytes} GiB")
        yield


def peer_python(peer: str, given: str | None) -> list[str]:
    """Unless it is given, the peer is installed once in .peers/, with the same torch as ours."""
    if given:
        program, *arguments = shlex.split(given)
        return [str(Path(program).absolute()) if os.sep in program else program, *arguments]
    home = HERE.parent / ".peers" / peer
    python = str(home / "bin/python")
    if not (home / "installed").exists():
        if not shutil.which(PEERS_PYTHON) or subprocess.run([PEERS_PYTHON, "-m", "venv", home]).returncode:
            sys.exit(f"{peer} needs {PEERS_PYTHON} on PATH, or an environment of its own named with --{peer}.")
        same_torch = f"torch=={version('torch').partition('+')[0]}"
        subprocess.run([python, "-m", "pip", "install", "--quiet", same_torch, *PEERS[peer]], check=True)
        (home / "installed").touch()
    return [python]
