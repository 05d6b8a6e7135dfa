import errno
import gc
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from tests.data.rig import pairs
from tests.processes import assert_all_end
from tunewright.data import loading
from tunewright.data.cache import folders
from tunewright.data.cache.folders import cache_root
from tunewright.data.cache.workers import ordered_map
from tunewright.errors import DataError, TunewrightError


@pytest.fixture
def fills(monkeypatch):
    """Grows by one each time that a data set is tokenized."""
    calls, fill_store = [], loading.fill_store
    monkeypatch.setattr(loading, "fill_store", lambda *arguments: (calls.append(1), fill_store(*arguments)))
    return calls


def stores():
    return {path for path in cache_root().glob("tokens/*") if path.is_dir()}


def test_the_key_is_the_content_and_the_settings(rig, fills):
    path = rig.write("a.jsonl", pairs(5))
    first = rig.prepare("a.jsonl").train
    shutil.copy(path, rig.folder / "moved.jsonl")
    assert rig.prepare("moved.jsonl").train.fingerprint == first.fingerprint
    assert len(fills) == 1

    written = path.stat()
    rig.write("a.jsonl", pairs(5, "b"))
    os.utime(path, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert rig.answers(rig.prepare("a.jsonl").train)[0] == "b0"
    assert rig.prepare("moved.jsonl", train_on_prompt=True).train.labels.sum() > first.labels.sum()
    assert len(fills) == 3


def test_the_encoder_is_handed_on_only_if_it_had_to_be_loaded(rig):
    rig.write("a.jsonl", pairs(2))
    assert rig.prepare("a.jsonl").encoder.tokenizer.eos_token == "<end>"
    assert rig.prepare("a.jsonl").encoder is None


def test_the_fingerprint_follows_the_tokens_and_their_order(rig):
    def fingerprint(dataset, **settings):
        return rig.prepare(dataset, **settings).train.fingerprint

    rig.write("a.jsonl", pairs(9))
    rig.write("same.csv", "instruction,output\n" + "".join(f"q{n},a{n}\n" for n in range(9)))
    rig.write("reversed.jsonl", pairs(9)[::-1])
    assert fingerprint("a.jsonl") == fingerprint("same.csv") == fingerprint("a.jsonl", cutoff_len=99, seed=1)
    changes = [{}, {"packing": True}, {"train_on_prompt": True}, {"val_size": 3}, {"val_size": 3, "seed": 1}]
    assert len({fingerprint("reversed.jsonl"), *(fingerprint("a.jsonl", **change) for change in changes)}) == 6


@pytest.mark.slow
def test_workers_change_nothing(rig):
    rig.write("a.jsonl", [{} if number % 700 == 0 else row for number, row in enumerate(pairs(3000))])
    alone, forked = (rig.prepare("a.jsonl", preprocessing_num_workers=n, overwrite_cache=True) for n in (1, 2))
    assert rig.answers(forked.train) == rig.answers(alone.train) == [f"a{n}" for n in range(3000) if n % 700]
    assert (forked.train.fingerprint, forked.report) == (alone.train.fingerprint, alone.report)


@pytest.mark.slow
def test_results_come_in_order_and_failures_come_through():
    assert list(ordered_map(lambda n: time.sleep(n % 3 / 200) or n * n, range(30), 3)) == [n * n for n in range(30)]

    def refuse(number):
        raise DataError(f"row {number}")

    with pytest.raises(DataError, match="row 0"):
        list(ordered_map(refuse, range(9), 2))
    with pytest.raises(TunewrightError, match="process died"):
        list(ordered_map(lambda n: n if n < 5 else os._exit(1), range(9), 2))


def test_two_runs_at_once_tokenize_once(rig, fills):
    rig.write("a.jsonl", pairs(900))
    counts = []
    runs = [threading.Thread(target=lambda: counts.append(len(rig.prepare("a.jsonl").train))) for _ in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        for run in runs:
            step(run)
    assert (counts, len(fills)) == ([900, 900], 1)


@pytest.mark.parametrize("left", [0, -20])
@pytest.mark.parametrize("name", ["tokens.arrow", "sequences.arrow", "rows.arrow", "summary.json", "media.json"])
def test_a_damaged_store_is_built_again(rig, name, left):
    rig.write("a.jsonl", pairs(5))
    expected = rig.texts(rig.prepare("a.jsonl").train)
    [file] = cache_root().glob(f"tokens/*/{name}")
    file.write_bytes(file.read_bytes()[:left])
    assert rig.texts(rig.prepare("a.jsonl").train) == expected


def test_a_failed_run_leaves_no_store(rig):
    rig.write("a.jsonl", "".join(json.dumps(row) + "\n" for row in pairs(600)) + '{"cut')
    with pytest.raises(DataError, match="cut off"):
        rig.prepare("a.jsonl")
    assert not stores()


def test_a_full_disk_is_named_and_leaves_nothing(rig):
    rig.write("a.jsonl", pairs(900))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(TunewrightError, match=r"token cache in .* File too large.\n.*TUNEWRIGHT_CACHE"):
            rig.prepare("a.jsonl")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not stores()
    assert len(rig.prepare("a.jsonl").train) == 900


def test_a_read_only_cache_serves_what_it_has(rig, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "refused")

    rig.write("a.jsonl", pairs(2))
    rig.prepare("a.jsonl")
    monkeypatch.setattr(folders.FileLock, "acquire", refuse)  # permissions would not stop root
    monkeypatch.setattr(os, "utime", refuse)
    assert rig.answers(rig.prepare("a.jsonl").train) == ["a0", "a1"]
    with pytest.raises(TunewrightError, match="cannot be written: Read-only file system"):
        rig.prepare("a.jsonl", cutoff_len=99)


def test_the_stores_used_longest_ago_are_evicted_unless_a_run_holds_them(rig, monkeypatch):
    def prepare(tag):
        return rig.prepare(str(rig.write(f"{tag}.jsonl", pairs(50, tag)))).train

    held = prepare("h")
    folder = {"h": held.stores[0].folder} | {tag: prepare(tag).stores[0].folder for tag in "abc"}
    for age, each in enumerate(folder.values()):
        os.utime(each, (age, age))
    prepare("a")
    size = sum(file.stat().st_size for file in folder["a"].iterdir())
    monkeypatch.setenv("TUNEWRIGHT_CACHE_GIB", str(3.5 * size / 2**30))
    abandoned, in_progress = (folder["a"].with_name(f"{digit * 32}.partial") for digit in "01")
    (foreign := folder["a"].with_name("corpus")).mkdir()
    (foreign / "rows.txt").write_text("text " * size)
    os.utime(foreign, (0, 0))
    abandoned.mkdir()
    in_progress.mkdir()
    gc.collect()
    with folders.FileLock(in_progress.with_suffix(".lock")):
        folder["d"] = prepare("d").stores[0].folder
    assert stores() == {foreign, in_progress, *(folder[tag] for tag in "hacd")}
    assert rig.answers(held)[-1] == "h49"


STALLS_WHILE_WRITING = """
import sys, time
from tunewright.cli import main
from tunewright.data.cache.store import StoreWriter

StoreWriter.append = lambda *_: (print("writing", flush=True), time.sleep(120))
main()
"""


@pytest.mark.slow
def test_a_run_that_waits_for_another_takes_over_when_that_one_is_killed(rig):
    data = rig.write("a.jsonl", pairs(3000))
    words = ["data", f"model_name_or_path={rig.model}", f"dataset={data}"]
    with subprocess.Popen([sys.executable, "-c", STALLS_WHILE_WRITING, *words], stdout=subprocess.PIPE) as first:
        assert first.stdout.readline() == b"writing\n"
        workers = psutil.Process(first.pid).children()
        threading.Timer(2.5, first.kill).start()
        assert rig.answers(rig.prepare("a.jsonl").train) == [f"a{number}" for number in range(3000)]
    assert first.returncode == -signal.SIGKILL
    assert [folder.suffix for folder in stores()] == [""]
    assert_all_end(workers)


def test_where_the_cache_lives(monkeypatch, tmp_path):
    monkeypatch.delenv("TUNEWRIGHT_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_root() == tmp_path / "tunewright"


def test_tokenized_path_travels_without_the_data_or_the_cache(rig, fills):
    source = rig.write("a.jsonl", pairs(20))
    settings = {"tokenized_path": str(rig.folder / "saved" / "tokens"), "val_size": 4, "packing": True}
    written = rig.prepare("a.jsonl", **settings)
    source.unlink()
    shutil.rmtree(cache_root())
    loaded = rig.prepare("a.jsonl", **settings)
    assert (loaded.train.fingerprint, loaded.report, len(fills)) == (written.train.fingerprint, written.report, 1)
    assert rig.texts(loaded.evaluation[""]) == rig.texts(written.evaluation[""])
    with pytest.raises(DataError, match="change to cutoff_len"):
        rig.prepare("a.jsonl", cutoff_len=64, **settings)


def test_the_recipe_wins_over_a_stale_or_foreign_tokenized_path(rig, caplog):
    def answers(**settings):
        caplog.clear()
        return rig.answers(rig.prepare("a.jsonl", tokenized_path=str(rig.folder / "tokens"), **settings).train)

    rig.write("a.jsonl", pairs(2))
    assert answers() == ["a0", "a1"]
    manifest = rig.folder / "tokens" / "tunewright_data.json"
    before = manifest.read_text()
    assert answers(max_samples=1) == ["a0"]
    assert "change to max_samples" in caplog.text
    rig.write("a.jsonl", pairs(2, "b"))
    assert answers() == ["b0", "b1"]
    assert "change to the content" in caplog.text
    assert manifest.read_text() == before

    manifest.write_text(json.dumps({"format_version": 99}))
    assert answers() == ["b0", "b1"]
    assert "format version 99" in caplog.text
    manifest.unlink()
    assert answers() == ["b0", "b1"]
    assert "not written by Tunewright" in caplog.text
