"""Maps a function over a stream in forked processes, in order and in bounded memory.

The standard pools would pickle the encoder or need it in a global, and they outlive a parent that is killed.
A worker here inherits the function, and ends when its pipe closes.
"""

import gc
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Generator, Iterable
from itertools import chain, islice
from multiprocessing.connection import Connection, wait
from typing import Any

from tunewright.errors import TunewrightError
from tunewright.hardware import usable_cores

MOST_WORKERS = 16  # about as many as one reading process can feed


def worker_count(requested: int | None) -> int:
    if "fork" not in multiprocessing.get_all_start_methods() or multiprocessing.current_process().daemon:
        return 1
    return min(usable_cores(), requested or MOST_WORKERS)


def ordered_map[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], workers: int
) -> Generator[Result, None, None]:
    tasks = iter(tasks)
    first = list(islice(tasks, max(workers, 3)))
    if workers < 2 or len(first) < 3:  # too little work to repay a fork
        yield from map(function, chain(first, tasks))
        return
    context = multiprocessing.get_context("fork")
    pipes: list[Connection] = []
    processes = []
    # Collections that walk all of torch and transformers would cost a seventh of the time, and copy their pages.
    gc.freeze()
    try:
        for _ in range(min(workers, len(first))):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            processes.append(context.Process(target=_serve, args=(function, theirs, pipes), daemon=True))
            processes[-1].start()
            theirs.close()
        yield from _deal(chain(first, tasks), pipes)
    except (EOFError, ConnectionError):
        raise TunewrightError(
            "A tokenizing process died, most likely for lack of memory.", "Lower preprocessing_num_workers."
        ) from None
    finally:
        gc.unfreeze()
        for process in processes:
            if process.pid:
                process.kill()
                process.join()
        for pipe in pipes:
            pipe.close()


def _deal(tasks: Iterable[Any], pipes: list[Connection]) -> Generator[Any, None, None]:
    """Each worker holds one task at a time, so neither side ever blocks on a full pipe."""
    idle = list(pipes)
    busy: dict[Any, int] = {}
    finished: dict[int, Any] = {}
    numbered = enumerate(tasks)
    upcoming, due = next(numbered, None), 0
    while upcoming or busy or finished:
        while upcoming and idle:
            pipe = idle.pop()
            busy[pipe] = upcoming[0]
            pipe.send(upcoming[1])
            upcoming = next(numbered, None)
        while due in finished:
            result = finished.pop(due)
            if isinstance(result, Exception):
                raise result
            yield result
            due += 1
        ready: list[Any] = wait(list(busy)) if busy else []
        for pipe in ready:
            finished[busy.pop(pipe)] = pipe.recv()
            idle.append(pipe)


def _serve(function: Callable[[Any], Any], pipe: Connection, parent_ends: list[Connection]) -> None:
    for end in parent_ends:
        end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the processes already fill the cores
    if torch := sys.modules.get("torch"):  # a processor may call it, and its pool of threads did not survive the fork
        torch.set_num_threads(1)
    gc.set_threshold(100_000)
    try:
        while True:
            task = pipe.recv()
            try:
                result = function(task)
            except TunewrightError as error:
                result = error
            except Exception:
                result = RuntimeError(f"A tokenizing process failed:\n{traceback.format_exc()}")
            pipe.send(result)
    except (EOFError, ConnectionError):
        return
