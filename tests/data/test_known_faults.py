"""Faults that users of other trainers report, acted out from a command line and a file to the dumped labels."""

import json
from itertools import groupby

import pytest
from tokenizers import Tokenizer

from tests.data.encoding import vocabularies
from tunewright.errors import DataError
from tunewright.recipe import read_arguments
from tunewright.workflows.data import inspect_data


def turns(*texts):
    return {"conversations": [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]}


@pytest.fixture
def learned(rig):
    """learned(model, rows, *words) is the labelled spans of each sequence that `tunewright data --dump` writes."""

    def spans(model, rows, *words):
        dump = rig.folder / "dump.jsonl"
        data = rig.write("rows.json", json.dumps(rows, indent=1))
        inspect_data(read_arguments(["--model_name_or_path", str(model), "--dataset", str(data), *words]), dump)
        decode = Tokenizer.from_file(str(model / "tokenizer.json")).decode
        return [
            [decode([*run], False) for loss, run in groupby(json.loads(line)["labels"], lambda id_: id_ >= 0) if loss]
            for line in dump.read_text().splitlines()
        ]

    return spans


def published(tmp_path, name):
    return vocabularies.small_for(tmp_path / name, vocabularies.published_template(name))


@pytest.mark.parametrize(
    ("family", "form"),
    [("gemma3", "{}<end_of_turn>"), ("llama3_1", "{}<|eot_id|>"), ("mistral_nemo", "{}</s>")],
)
def test_the_labels_are_the_answers_with_the_token_that_ends_a_turn(learned, tmp_path, family, form):
    model, rows = published(tmp_path, family), [turns("one", "one", "two", "three")]
    assert learned(model, rows) == [[form.format("one"), form.format("three")]]
    assert learned(model, rows, "--mask_history") == [[form.format("three")]]


def test_an_end_token_that_doubles_as_padding_is_learned(learned, tmp_path):
    model = vocabularies.small(tmp_path / "m", vocabularies.CHATML, eos_token="<|im_end|>", pad_token="<|im_end|>")
    assert learned(model, [turns("q", "one"), turns("q", "two")], "--packing") == [["one<|im_end|>"], ["two<|im_end|>"]]


def test_think_tags_are_taught_to_an_instruct_model_only_with_a_note(learned, tmp_path, caplog):
    model, rows = published(tmp_path, "qwen2_5"), [turns("q", "one")]
    assert learned(model, rows) == learned(model, rows, "template=qwen3_nothink") == [["one<|im_end|>"]]
    caplog.clear()
    with caplog.at_level("INFO", "tunewright"):
        [[answer]] = learned(model, rows, "template=qwen3", "default_system=Be brief.")
    assert "<think>" in answer
    assert "template qwen3 differs from the model's own" in caplog.text and "<think>" in caplog.text


def test_text_beside_parallel_calls_is_learned(learned, tmp_path):
    calls = [{"id": city, "function": {"name": "rain", "arguments": json.dumps({"in": city})}} for city in "AB"]
    messages = [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "I will look.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": city, "content": "dry"} for city in "AB"),
        {"role": "assistant", "content": "No."},
    ]
    written = "".join(f'\n<tool_call>\n{{"name": "rain", "arguments": {{"in": "{c}"}}}}\n</tool_call>' for c in "AB")
    expected = [[f"I will look.{written}<|im_end|>", "No.<|im_end|>"]]
    assert learned(published(tmp_path, "qwen2_5"), [{"messages": messages}]) == expected


def test_a_field_may_change_type_and_a_bad_row_is_named(learned, rig):
    rows = [turns("q", "one") | {"id": 1}, turns("q", 2) | {"id": "b"}, turns("q", ["x"]) | {"id": {}}]
    assert learned(rig.model, rows) == [["one<end>"], ["2<end>"], ['["x"]<end>']]
    with pytest.raises(DataError, match=r"rows\.json \(row 4 at line \d+\): the unknown role 'oracle'"):
        learned(rig.model, [*rows, {"conversations": [{"from": "oracle", "value": "q"}]}])
