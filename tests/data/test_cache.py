import json
import os
import shutil
import threading
import time

import pytest

from tests.data.rig import pairs
from tunewright.data import loading
from tunewright.data.cache.folders import cache_root
from tunewright.data.cache.workers import ordered_map
from tunewright.errors import DataError, TunewrightError


@pytest.fixture
def fills(monkeypatch):
    """Grows by one each time that a data set is tokenized."""
    calls, fill_store = [], loading.fill_store
    monkeypatch.setattr(loading, "fill_store", lambda *arguments: (calls.append(1), fill_store(*arguments)))
    return calls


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


@pytest.mark.parametrize("name", ["tokens.arrow", "rows.arrow", "summary.json"])
def test_a_damaged_store_is_built_again(rig, name):
    rig.write("a.jsonl", pairs(5))
    expected = rig.texts(rig.prepare("a.jsonl").train)
    [file] = cache_root().glob(f"tokens/*/{name}")
    file.write_bytes(file.read_bytes()[:-20])
    assert rig.texts(rig.prepare("a.jsonl").train) == expected


def test_a_failed_run_leaves_no_store(rig):
    rig.write("a.jsonl", "".join(json.dumps(row) + "\n" for row in pairs(600)) + '{"cut')
    with pytest.raises(DataError, match="cut off"):
        rig.prepare("a.jsonl")
    assert not [path for path in cache_root().glob("tokens/*") if path.is_dir()]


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
