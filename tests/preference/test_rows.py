"""Layouts, truncation and what is dropped."""

import csv
import json
import random

import pytest
from transformers import AutoTokenizer

from tests import tiny
from tests.preference import papers
from tunewright import DataError, RecipeError
from tunewright.data import prepare_data
from tunewright.recipe import read_recipe
from tunewright.workflows.data import inspect_data

ASKED = "<|im_start|>user\nWhy?<|im_end|><|im_start|>assistant\n"
USER, GOOD, BAD = ({"role": r, "content": c} for r, c in [("user", "Why?"), ("assistant", "So."), ("assistant", "No")])
PAIR = {"prompt": "Why?", "chosen": "So.", "rejected": "No"}


@pytest.fixture
def prepare(recipe, tmp_path):
    def prepare(rows, **settings):
        dataset = papers.write(tmp_path / "given.jsonl", rows) if isinstance(rows, list) else rows
        read = read_recipe(recipe | {"dataset": dataset} | settings)
        return prepare_data(read.model, read.data, read.encoding, read.schedule)

    return prepare


@pytest.fixture
def texts(recipe):
    """For each sequence of a sample: its prompt, its labelled answer, and whether that is desirable."""
    decode = AutoTokenizer.from_pretrained(recipe["model_name_or_path"]).decode
    return lambda sample: [
        (decode(each.ids[: each.labelled.argmax()]), decode(each.ids[each.labelled]), each.desirable) for each in sample
    ]


def test_every_layout_of_a_pair_gives_the_same_sample(prepare, texts):
    shared = {"from": "gpt", "value": "So."}, {"from": "gpt", "value": "No"}
    rows = [
        PAIR,
        {"Instruction": "Why?", "Input": "", "CHOSEN": "So.", "Rejected": "No"},
        {"instruction": "Why?", "output": ["So.", "No"]},
        {"conversations": [{"from": "human", "value": "Why?"}], "chosen": shared[0], "rejected": shared[1]},
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "Why?", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]},
    ]
    expected = [(ASKED, "So.<|im_end|>", True), (ASKED, "No<|im_end|>", False)]
    assert [texts(sample) for sample in prepare(rows, packing=True).train] == [expected] * len(rows)


def test_registered_names_and_tables(prepare, texts, tmp_path):
    with (tmp_path / "marks.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["Marks"], ["Prompt", "Completion", "Label"], ["Why?", "So.", "TRUE"], ["Why?", "No", " 0"]]
        csv.writer(file, delimiter=";").writerows([*rows, ["How?", "Thus", "yes"]])
    papers.write(tmp_path / "own.jsonl", [{"q": "Why?", "up": "So.", "down": "No"}])
    columns = {"prompt": "q", "chosen": "up", "rejected": "down"}
    entry = {"file_name": "own.jsonl", "ranking": True, "columns": columns}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"own": entry}))
    assert texts(prepare("own", dataset_dir=tmp_path).train[0]) == texts(prepare([PAIR]).train[0])
    with pytest.raises(DataError, match="stage: dpo or rm"):
        prepare("own", dataset_dir=tmp_path, stage="kto")

    # The mismatched answer is never one to the same prompt.
    first, second, third = map(texts, prepare(str(tmp_path / "marks.csv"), stage="kto").train)
    assert first == [(ASKED, "So.<|im_end|>", True), (ASKED, "Thus<|im_end|>", True)]
    assert second == [(ASKED, "No<|im_end|>", False), first[1]]
    assert third[1][:2] == (third[0][0], "No<|im_end|>")


def test_pairs_with_no_preference_are_counted_and_dropped(prepare, caplog):
    long = "word " * 40
    rows = [PAIR, PAIR | {"rejected": "So."}, PAIR | {"chosen": " "}, PAIR | {"chosen": long, "rejected": long + "!"}]
    assert len(prepare(rows, cutoff_len=64).train) == 1
    for row, reason in (2, "are the same\n"), (3, "is empty"), (4, "as far as cutoff_len"):
        assert any(f"(row {row})" in line and reason in line + "\n" for line in caplog.messages)
    with pytest.raises(DataError, match="the same"):
        prepare(rows[1:2])


@pytest.mark.parametrize(
    ("stage", "row", "message"),
    [
        ("sft", PAIR, "stage: dpo or rm"),
        ("kto", PAIR, "stage: dpo"),
        ("dpo", {"prompt": "a", "completion": "b"}, "stage: sft"),
        ("rm", {"prompt": "a", "completion": "b", "label": True}, "stage: kto"),
        ("kto", {"prompt": "a", "completion": "b", "label": 0.5}, "neither true nor false"),
        ("dpo", {"chosen": [USER, GOOD], "rejected": [USER | {"content": "Eh?"}, BAD]}, "differ before"),
        ("dpo", {"chosen": "a", "rejected": "b"}, "no prompt"),
    ],
)
def test_rows_of_another_kind_are_refused(prepare, stage, row, message):
    with pytest.raises(DataError, match=message):
        prepare([row], stage=stage)


def test_both_answers_follow_the_same_cut_prompt(prepare, texts):
    chance = random.Random(0)

    def text():
        return " ".join(chance.choices(tiny.WORDS, k=chance.choice([1, 5, 40])))

    rows = [
        {"prompt": text(), "history": [[text(), text()]] * (n % 3), "chosen": f"+{text()}", "rejected": f"-{text()}"}
        for n in range(60)
    ]
    data = prepare(rows, cutoff_len=96)
    assert len(data.train) == 60 and data.train.longest.max() == 96
    for (prompt, chosen, _), (other, rejected, _) in map(texts, data.train):
        assert prompt == other and prompt.endswith("<|im_end|><|im_start|>assistant\n")
        assert (chosen[0], rejected[0]) == ("+", "-")
    marked = [row | {"completion": row["chosen"], "label": True} for row in rows]
    for sample in prepare(marked, cutoff_len=96, stage="kto").train:
        (prompt, *_), (other, answer, _) = texts(sample)
        assert prompt == other and answer[0] == "+" and max(map(len, sample)) <= 96


def test_a_changed_label_is_other_data_and_one_kind_is_noted(prepare, caplog):
    row = {"prompt": "a", "completion": "b"}
    assert len({prepare([row | {"label": label}], stage="kto").train.fingerprint for label in (True, False)}) == 2
    assert "Every answer is marked false" in caplog.text


def test_the_data_command_shows_both_answers(recipe, tmp_path):
    overview = inspect_data(read_recipe(recipe), tmp_path / "dump.jsonl")
    assert [example.title for example in overview.examples[:2]] == ["Sample 1, chosen", "Sample 1, rejected"]
    assert [json.loads(line)["role"] for line in overview.dump.read_text().splitlines()] == ["chosen", "rejected"] * 8


def test_keys_that_do_nothing_are_noted_and_others_refused(recipe):
    [note] = read_recipe(recipe, pref_loss="simpo", ref_model="x", lora_dropout=0.1, simpo_gamma=1).notes
    assert note == "These have no effect here: ref_model, lora_dropout."
    for key, value in ("stage", "ppo"), ("pref_loss", "kto_pair"), ("ld_alpha", 0.5), ("pref_bco_weight", 1):
        with pytest.raises(RecipeError, match=f"{key}: {value}" + ".*dpo, kto or rm" * (key == "stage")):
            read_recipe(recipe | {key: value}).check_trainable()
