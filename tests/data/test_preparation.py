import json
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.data.rig import pairs
from tunewright.data.sources import remote
from tunewright.errors import DataError, RecipeError


def test_samples_and_their_counts(rig):
    rig.write("a.jsonl", '{"instruction": "Price?", "output": 1.50}\n{"question": 12, "answer": ["x"]}\n')
    prepared = rig.prepare("a.jsonl")
    assert rig.texts(prepared.train) == ["[user]Price?<end>[assistant]1.50<end>", '[user]12<end>[assistant]["x"]<end>']
    assert rig.answers(prepared.train) == ["1.50", '["x"]']
    assert prepared.train.tokens.tolist() == prepared.train.longest.tolist() == [29, 26]
    assert prepared.train.labels.tolist() == [5, 6]
    assert prepared.evaluation == {}


def test_a_registered_folder_is_read_in_name_order(rig, caplog):
    rig.write("parts/2.csv", "Frage;Antwort\nq;second\n")
    rig.write("parts/1.json", json.dumps([{"frage": "q", "antwort": "first", "system": "Be brief."}]))
    rig.register(mine={"file_name": "parts", "columns": {"prompt": "frage", "response": "antwort"}, "file_sha1": "0"})
    assert rig.answers(rig.prepare("mine,mine").train) == ["first", "second"]
    assert "mine also trains on its 'system'" in caplog.text


def test_drops_are_counted_by_reason_and_said_again_from_the_cache(rig, caplog):
    rows = pairs(60)
    for number in (4, 9, 11, 30):
        rows[number]["output"] = None
    rows[20] = {"messages": [{"role": "user", "content": "q"}]}
    path = rig.write("a.jsonl", rows)
    for _ in range(2):
        caplog.clear()
        assert len(rig.prepare("a.jsonl").train) == 55
        assert caplog.messages == [
            f"Dropped 4 rows of {path} (row 5, row 10, row 12, ...): no answer",
            f"Dropped 1 row of {path} (row 21): no answer after the last turn",
        ]


def test_a_file_may_lose_a_tenth_and_no_more(rig):
    rig.write("parts/good.jsonl", pairs(500))
    rig.write("parts/poor.jsonl", [*pairs(18), {}, {}])
    assert len(rig.prepare("parts").train) == 518
    rig.write("parts/poor.jsonl", [*pairs(17), {}, {}])
    with pytest.raises(DataError, match=r"2 of 19 rows in .*poor\.jsonl"):
        rig.prepare("parts")


@pytest.mark.parametrize("content", ["", "[]", '{"instruction": "q", "output": ""}'])
def test_nothing_to_learn_is_refused(rig, content):
    rig.write("a.json", content)
    with pytest.raises(DataError, match="nothing to learn"):
        rig.prepare("a.json")


def test_cuts_are_reported(rig, caplog):
    rig.write("a.jsonl", [*pairs(3), {"instruction": "q", "output": "x" * 100}])
    assert rig.prepare("a.jsonl", cutoff_len=50).train.tokens.max() == 50
    assert "cutoff_len cut 1 row of a.jsonl, by 70 tokens" in caplog.text


def test_max_samples_takes_the_first_rows_and_says_what_is_left(rig, caplog):
    rig.write("a.jsonl", pairs(30))
    assert rig.answers(rig.prepare("a.jsonl", max_samples=3).train) == ["a0", "a1", "a2"]
    assert "first 3 of 30 rows in a.jsonl and leaves out 27" in caplog.text


def test_num_samples_draws_by_the_seed_or_repeats(rig):
    rig.write("a.jsonl", pairs(40))
    rig.register(few={"file_name": "a.jsonl", "num_samples": 10}, many={"file_name": "a.jsonl", "num_samples": 100})
    first, again, other = (rig.answers(rig.prepare("few", seed=s, overwrite_cache=True).train) for s in (1, 1, 2))
    assert first == again != other
    assert len(set(first)) == len(first) == 10
    assert set(rig.answers(rig.prepare("few", seed=1, max_samples=4).train)) < set(first)
    copies = Counter(rig.answers(rig.prepare("many").train))
    assert (len(copies), copies.total()) == (40, 100)


def test_mixing_and_evaluation_sets(rig):
    for name, count in (("a", 3), ("b", 2), ("c", 1), ("d", 2)):
        rig.write(f"{name}.jsonl", pairs(count, name))
    settings = {"eval_dataset": "c.jsonl,d.jsonl", "mix_strategy": "interleave_over"}
    prepared = rig.prepare("a.jsonl,b.jsonl", **settings)
    assert rig.answers(prepared.train) == ["a0", "b0", "a1", "b1", "a2", "b0"]
    assert rig.answers(prepared.evaluation[""]) == ["c0", "d0", "d1"]
    apart = rig.prepare("a.jsonl", eval_on_each_dataset=True, **settings).evaluation
    assert {name: rig.answers(samples) for name, samples in apart.items()} == {
        "c.jsonl": ["c0"],
        "d.jsonl": ["d0", "d1"],
    }


def test_packing_groups_rows_without_joining_them(rig):
    rig.write("a.jsonl", pairs(50))
    plain, packed = (rig.prepare("a.jsonl", cutoff_len=100, val_size=8, neat_packing=on) for on in (False, True))
    assert sorted(rig.texts(packed.train)) == sorted(rig.texts(plain.train))
    assert sorted(rig.texts(packed.evaluation[""])) == sorted(rig.texts(plain.evaluation[""]))
    assert (len(plain.train), len(packed.train)) == (42, 11)
    assert packed.train.tokens.tolist() == [sum(map(len, sample)) for sample in packed.train]
    assert packed.train.longest.tolist() == [max(map(len, sample)) for sample in packed.train]
    assert packed.train.labels.tolist() == [sum(s.labelled.sum() for s in sample) for sample in packed.train]
    with pytest.raises(RecipeError, match="leaves none to train on"):
        rig.prepare("a.jsonl", val_size=50)


def test_pretraining_keeps_all_of_the_text(rig):
    rig.write("a.txt", "abcdefghijkl\r\n\r\nmn\r\n")
    apart, packed = (rig.prepare("a.txt", stage="pt", cutoff_len=8, packing=on).train for on in (False, None))
    assert rig.texts(apart) == rig.texts(packed) == ["abcdefgh", "ijkl<end>", "mn<end>"]
    assert (apart.tokens.tolist(), packed.tokens.tolist()) == ([8, 5, 3], [8, 8])


@pytest.mark.parametrize("packing", [False, True])
def test_streaming_draws_what_the_run_needs_and_reads_no_further(rig, packing):
    rig.write("a.jsonl", "".join(json.dumps(row) + "\n" for row in pairs(20_000)) + "never reached")
    settings = {"streaming": True, "max_steps": 5, "buffer_size": 100, "val_size": 4, "packing": packing}
    first, again, other = (
        rig.prepare("a.jsonl", cutoff_len=100, overwrite_cache=True, preprocessing_num_workers=n, seed=seed, **settings)
        for n, seed in ((1, 1), (2, 1), (2, 2))
    )
    assert 40 <= len(first.train) <= (55 if packing else 40)
    assert first.train.fingerprint == again.train.fingerprint != other.train.fingerprint
    assert first.report == again.report
    drawn = [int(answer[1:]) for answer in rig.answers(first.train)]
    assert len(drawn) < max(drawn) < len(drawn) + 104


def test_a_stream_goes_on_past_a_fault_but_not_through_a_file_of_them(rig):
    rig.write("parts/1.jsonl", [*pairs(512), {}])
    rig.write("parts/2.jsonl", pairs(88))
    assert len(rig.prepare("parts", streaming=True, max_steps=75).train) == 600
    rig.write("a.jsonl", [{"wrong": 1}] * 5000)
    with pytest.raises(DataError, match=r"(?s)1,024 of 1,024 rows.*no known layout"):
        rig.prepare("a.jsonl", streaming=True, max_steps=1)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"file_name": "absent.json"}, "absent.json, which does not exist"),
        ({"file_name": "a.jsonl", "ranking": True}, "preference data"),
        ({"file_name": "a.jsonl", "formatting": "chatml"}, "bad formatting"),
        ({"file_name": "a.jsonl", "columns": {"promt": "q"}}, "'promt' under columns"),
        ({"file_name": "a.jsonl", "columns": {"response": "reply"}}, "no field named 'reply'"),
        ({"file_name": "a.jsonl", "columns": {"query": "extra"}}, "'extra', which no row has"),
        ({"file_name": "pictures.jsonl"}, r"pictures\.jsonl row 2 has images or videos, and the model reads only text"),
        ({"script_url": "loader"}, "script_url"),
        ({}, "does not say where"),
    ],
)
def test_registry_faults(rig, entry, message):
    rig.write("a.jsonl", pairs(3))
    rig.write("pictures.jsonl", [*pairs(1), {**pairs(1)[0], "images": ["a.jpg"]}])
    rig.register(mine=entry)
    with pytest.raises(DataError, match=message):
        rig.prepare("mine")


def test_a_mistyped_name_gets_the_nearest(rig):
    rig.register(alpaca_demo={"file_name": "a.jsonl"})
    with pytest.raises(DataError, match="Did you mean 'alpaca_demo'"):
        rig.prepare("alpaca_dmeo")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_repository_is_read_by_folder_and_split(rig, streaming):
    # The datasets library treats a local folder as it does a repository.
    (rig.folder / "repository").mkdir()
    for split in ("train", "test"):
        rig.write(f"repository/en/{split}.jsonl", pairs(2, split))
    rig.register(mine={"hf_hub_url": str(rig.folder / "repository"), "folder": "en", "split": "test"})
    prepared = rig.prepare("mine", streaming=streaming, max_steps=1, cache_dir=str(rig.folder / "downloads"))
    assert rig.answers(prepared.train) == ["test0", "test1"]


def test_hub_data_is_loaded_again_only_for_a_new_commit_and_a_silent_hub_is_not_waited_for(rig, monkeypatch):
    import huggingface_hub

    hub, released = SimpleNamespace(sha="first", stalled=False, loads=0), threading.Event()

    def load_dataset(*_, **__):
        hub.loads += 1
        return pairs(1, hub.sha)

    def dataset_info(*_, **__):
        return released.wait(60) if hub.stalled else hub

    def answers():
        return rig.answers(rig.prepare("team/rows", dataset_dir="ONLINE").train), hub.loads

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", dataset_info)
    assert answers() == answers() == (["first0"], 1)
    hub.sha = "second"
    assert answers() == (["second0"], 2)
    hub.stalled = True
    monkeypatch.setattr(remote, "WAIT_WITH_CACHE", 0.01)
    assert answers() == (["second0"], 2)
    released.set()


def test_a_slow_hub_does_not_make_a_cached_subset_the_default(rig, monkeypatch, tmp_path):
    import datasets
    import huggingface_hub

    (tmp_path / "zh.json").write_text(json.dumps(pairs(1, "zh")))
    datasets.load_dataset("json", "zh", data_files=str(tmp_path / "zh.json"), cache_dir=tmp_path / "hub")
    (built,) = (tmp_path / "hub/json").glob("zh-*")
    (tmp_path / "hub/team___rows").mkdir()
    built.rename(tmp_path / "hub/team___rows/zh")
    for file in (tmp_path / "hub/team___rows").rglob("json-train.arrow"):
        file.rename(file.with_name("rows-train.arrow"))

    def slow(*_, **__):
        threading.Event().wait(0.3)
        return SimpleNamespace(sha="first")

    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", slow)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: pairs(1, "default"))
    monkeypatch.setattr(remote, "WAIT_WITH_CACHE", 0.01)
    settings = {"dataset_dir": "ONLINE", "cache_dir": tmp_path / "hub", "overwrite_cache": True}
    assert rig.answers(rig.prepare("team/rows", **settings).train) == ["default0"]
    monkeypatch.setattr(remote, "WAIT_WITHOUT_CACHE", 0.01)  # as with no network, where `datasets` does the same
    assert rig.answers(rig.prepare("team/rows", **settings).train) == ["zh0"]


def test_with_no_network_hub_data_comes_from_an_earlier_download_or_is_refused_at_once(rig, monkeypatch):
    import datasets
    import huggingface_hub
    from datasets.packaged_modules.json.json import Json, JsonConfig

    def unreachable(*_, **__):
        raise ConnectionRefusedError

    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", unreachable)
    monkeypatch.setattr(datasets, "load_dataset", None)
    downloads = str(rig.folder / "downloads")
    with pytest.raises(DataError, match="team/rows is not in the cache, and the Hugging Face Hub cannot be reached"):
        rig.prepare("team/rows", dataset_dir="ONLINE", cache_dir=downloads)
    files = {"train": [str(rig.write("a.jsonl", pairs(2)))]}
    configs = [JsonConfig(data_files=datasets.data_files.DataFilesDict.from_patterns(files))]
    as_from_the_hub = type("Json", (Json,), {"BUILDER_CONFIGS": configs, "__module__": Json.__module__})
    as_from_the_hub(downloads, dataset_name="rows", hash="commit").download_and_prepare()
    (rig.folder / "downloads" / "rows").rename(rig.folder / "downloads" / "team___rows")
    assert rig.answers(rig.prepare("team/rows", dataset_dir="ONLINE", cache_dir=downloads).train) == ["a0", "a1"]


def test_the_modelscope_switch_chooses_among_hubs(rig, monkeypatch):
    class MsDataset:
        @staticmethod
        def load(name, *, subset_name, split, **_):
            return pairs(1, f"{name} {subset_name} {split} ")

    rig.register(mine={"hf_hub_url": str(rig.folder / "absent"), "ms_hub_url": "org/set", "subset": "zh"})
    monkeypatch.setenv("USE_MODELSCOPE_HUB", "1")
    monkeypatch.setitem(sys.modules, "modelscope", SimpleNamespace(MsDataset=MsDataset))
    assert rig.answers(rig.prepare("mine").train) == ["org/set zh train 0"]
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(DataError, match="pip install modelscope"):
        rig.prepare("mine")


def test_a_bucket(rig, monkeypatch):
    import fsspec
    from fsspec.implementations.dirfs import DirFileSystem

    rig.write("bucket/a.jsonl", pairs(2))
    bucket = DirFileSystem(str(rig.folder), fsspec.filesystem("file"))
    monkeypatch.setattr(fsspec, "filesystem", lambda protocol, **_: bucket)
    rig.register(one={"cloud_file_name": "s3://bucket/a.jsonl"}, all={"cloud_file_name": "gs://bucket"})
    assert rig.answers(rig.prepare("one,all").train) == ["a0", "a1", "a0", "a1"]
