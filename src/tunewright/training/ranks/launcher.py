"""Starts one rank for each card through torchrun, and ends with one account of what happened."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tunewright.doctor import diagnose, language
from tunewright.errors import RecipeError, TrainingError
from tunewright.hardware import usable_cores
from tunewright.recipe import Recipe, is_switched_on
from tunewright.training.ranks.environment import (
    LAUNCHER_PID,
    MEETING_FOLDER,
    SECRETS,
    SHRINKS,
    Report,
    hosts,
    is_launched,
    number,
    reports_in,
    secrets_of,
)
from tunewright.training.signals import handling_stops

logger = logging.getLogger(__name__)

GRACE_SECONDS = 5  # for the other ranks to report, once one has


def ranks_to_launch(cards: int, offloads: bool = False) -> int:
    """On this host; 0 when this process is to train by itself. One that offloads can only recover by a restart."""
    ranks = number("NPROC_PER_NODE", max(cards, 1))
    if is_launched():
        return 0
    if ranks > cards > 0:
        raise RecipeError(f"NPROC_PER_NODE is {ranks}, and {cards} card(s) are visible.", "Lower it, or unset it.")
    forced = is_switched_on("FORCE_TORCHRUN")
    return ranks if forced or (offloads and cards) or ranks > 1 or hosts() > 1 else 0


def launch(recipe: Recipe, ranks: int) -> None:
    for shrinks in count():
        with TemporaryDirectory(prefix="tunewright-") as folder:
            failure = _attempt(recipe, ranks, Path(folder), shrinks)
        if failure is None:
            return
        if not failure.out_of_memory or hosts() > 1:
            raise (RecipeError if failure.exit_code == RecipeError.exit_code else TrainingError)(failure.message)
        logger.warning("A rank ran out of memory: restarting from the last checkpoint with smaller micro-batches.")


def _torchrun_flags(ranks: int, folder: Path) -> Iterator[str]:
    yield from (f"--nproc-per-node={ranks}", f"--max-restarts={number('MAX_RESTARTS', 0)}")
    if hosts() == 1:  # the ranks meet in files, so nothing listens on a network
        yield from ("--rdzv-backend=c10d", f"--rdzv-endpoint={folder / 'rendezvous'}", "--rdzv-conf=store_type=file")
        yield "--local-addr=127.0.0.1"
        return
    address, port = os.environ.get("MASTER_ADDR", "127.0.0.1"), number("MASTER_PORT", 29500)
    if meeting := os.environ.get("RDZV_ID"):
        yield f"--nnodes={number('MIN_NNODES', hosts())}:{hosts()}"
        yield from ("--rdzv-backend=c10d", f"--rdzv-id={meeting}", f"--rdzv-endpoint={address}:{port}")
    else:
        yield from (f"--nnodes={hosts()}", f"--node-rank={number('NODE_RANK', 0)}")
        yield from (f"--master-addr={address}", f"--master-port={port}")


def _environment(recipe: Recipe, ranks: int, folder: Path, shrinks: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // ranks))}
    if hosts() == 1:
        defaults |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        if "lo" in psutil.net_if_addrs():
            defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return {
        **defaults,
        **os.environ,
        MEETING_FOLDER: str(folder),
        LAUNCHER_PID: str(os.getpid()),
        SHRINKS: str(shrinks),
        SECRETS: json.dumps(secrets_of(recipe)),
    }


def _attempt(recipe: Recipe, ranks: int, folder: Path, shrinks: int) -> Report | None:
    (folder / "recipe.json").write_text(json.dumps(recipe.resolved()), encoding="utf-8")
    command = [sys.executable, "-m", "tunewright.training.ranks.agent", *_torchrun_flags(ranks, folder)]
    command += ["--module", "tunewright", "train", str(folder / "recipe.json")]
    environment = _environment(recipe, ranks, folder, shrinks)
    with (folder / "stderr").open("w+b") as stderr:
        # In a session of its own, so that Ctrl-C reaches the ranks through us: torchrun would not let them save.
        agent = psutil.Popen(command, env=environment, stderr=stderr, start_new_session=True)
        family: set[psutil.Process] = set()
        try:
            _watch(agent, folder, family)
        finally:
            _signal([agent, *family], signal.SIGKILL)
            agent.wait()
        if agent.returncode == 0:
            return None
        stderr.seek(0)
        logger.debug("The ranks wrote:\n%s", stderr.read()[-100_000:].decode(errors="replace"))
        if reports := reports_in(folder):
            return reports[0]
        stderr.seek(0)
        findings = diagnose(stderr, language(None)).findings
    message = f"{findings[0].cause}\n{findings[0].remedy}" if findings else "The ranks ended without a reason."
    return Report(secondary=False, message=message)


def _watch(agent: psutil.Popen, folder: Path, family: set[psutil.Process]) -> None:
    """Until torchrun ends. It waits half a minute for ranks that hang after a failure; we do not."""
    restarts = number("MAX_RESTARTS", 0) > 0

    def stop() -> None:
        nonlocal restarts
        restarts = False  # ranks that save and stop look to torchrun like ranks that failed
        for earlier in folder.glob("*.report"):
            earlier.unlink()
        _signal(agent.children() or [agent], signal.SIGTERM)

    with handling_stops(stop):
        while restarts or all(time.time() - report.time < GRACE_SECONDS for report in reports_in(folder)):
            with suppress(psutil.Error):
                family.update(agent.children(recursive=True))
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                agent.wait(0.25)
                return


def _signal(processes: list[psutil.Process], which: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(which)
