import json
import random

import pytest

from tunewright.data.conversation import Conversation, UnusableRow
from tunewright.data.layouts import Layout
from tunewright.data.layouts.values import UnsupportedRow

USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
SYSTEM = {"role": "system", "content": "S"}
SCHEMA = {"name": "add", "parameters": {"type": "object"}}


def read(row, columns=None, tags=None, **options):
    return Layout(columns or {}, tags or {}, **options).read(row).content


def sharegpt(*turns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns]}


def call(number, **identity):
    return {"type": "function", **identity, "function": {"name": "add", "arguments": {"n": number}}}


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Q", "input": "", "output": "A"},
        {"instruction": "", "input": "Q", "output": "A", "history": [], "system": None, "images": []},
        {"instruction": "Q", "input": float("nan"), "output": "A"},
        {"input": "Q", "output": "A"},
        {"Question": "Q", "Answer": "A", "id": 3},
        {"prompt": "Q", "completion": "A"},
        {"prompt": [USER], "completion": [ANSWER]},
        sharegpt(("human", "Q"), ("gpt", "A")),
        sharegpt(("gpt", "Welcome"), ("human", "Q"), ("gpt", "A")),
        {"messages": [USER, ANSWER], "tools": ""},
        {"messages": json.dumps([USER, ANSWER])},
        {"Messages": [{"Role": "User", "Content": "Q"}, {**ANSWER, "tool_calls": None}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, ANSWER]},
    ],
)
def test_every_layout_of_one_exchange(row):
    assert read(row) == Conversation([USER, ANSWER])


def test_alpaca_with_everything():
    row = {"instruction": "I", "input": "X", "output": {"城市": 1}, "system": "S", "history": [["Q", "A"]]}
    last = [{"role": "user", "content": "I\nX"}, {"role": "assistant", "content": '{"城市": 1}'}]
    assert read(row).messages == [SYSTEM, USER, ANSWER, *last]


def test_a_leading_system_turn_beats_the_column():
    assert read({"messages": [SYSTEM, USER, ANSWER], "system": "other"}).messages[0] == SYSTEM


def test_partial_columns_keep_the_other_defaults():
    row = {"frage": "Q", "input": "X", "antwort": "A", "context": "not named"}
    columns = {"prompt": "frage", "response": "antwort"}
    assert read(row, columns).messages[0]["content"] == "Q\nX"
    assert read(row, columns | {"query": None}).messages[0] == USER
    assert read(row, {"prompt": "input", "response": "antwort"}).messages[0]["content"] == "X"


def test_partial_tags_keep_the_other_defaults():
    turns = [{"who": who, "value": text} for who, text in (("system", "S"), ("Kunde", "Q"), ("gpt", "A"))]
    conversation = read({"dialog": turns}, {"messages": "dialog"}, {"role_tag": "who", "user_tag": "Kunde"})
    assert conversation.messages == [SYSTEM, USER, ANSWER]


def test_openai_parallel_calls_with_text_and_several_results():
    as_sent = [{**call(n, id=f"c{n}"), "function": {"name": "add", "arguments": f'{{"n": {n}}}'}} for n in (1, 2)]
    results = [{"role": "tool", "content": str(n), "tool_call_id": f"c{n}"} for n in (1, 2)]
    tools = [{"type": "function", "function": SCHEMA}]
    calling = {"role": "assistant", "content": "Adding.", "reasoning_content": "Hm."}
    conversation = read({"messages": [USER, {**calling, "tool_calls": as_sent}, *results, ANSWER], "tools": tools})
    calls = [call(1, id="c1"), call(2, id="c2")]
    assert conversation == Conversation([USER, {**calling, "tool_calls": calls}, *results, ANSWER], tools)


ONE, TWO = (json.dumps(call(number)["function"]) for number in (1, 2))


@pytest.mark.parametrize(
    ("turns", "text", "numbers"),
    [
        ([ONE], "", [1]),
        ([f"[{ONE}, {TWO}]"], "", [1, 2]),
        ([ONE, TWO], "", [1, 2]),
        ([f"<think>\nHm.\n</think>\n\n{ONE}"], "<think>\nHm.\n</think>\n\n", [1]),
        ([f"Adding.\n<tool_call>{ONE}</tool_call>\n<tool_call>\n{TWO}\n</tool_call>"], "Adding.", [1, 2]),
    ],
)
def test_sharegpt_function_turns(turns, text, numbers):
    row = sharegpt(("human", "Q"), *(("function_call", turn) for turn in turns), ("observation", "3"), ("gpt", "A"))
    calling = {"role": "assistant", "content": text, "tool_calls": [call(number) for number in numbers]}
    assert read(row | {"tools": json.dumps([SCHEMA])}) == Conversation(
        [USER, calling, {"role": "tool", "content": "3"}, ANSWER], [{"type": "function", "function": SCHEMA}]
    )


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"instruction": "Q", "output": None}, "no answer"),
        ({"instruction": " ", "output": "A"}, "no prompt"),
        ({"instruction": "Q", "output": "\ud83d"}, "half of a character"),
        ({"instruction": "Q", "output": "A", "history": [["alone"]]}, "history"),
        ({"text": "T"}, "stage: pt"),
        ({"a": 1, "b": 2}, "no known layout in the fields 'a', 'b'"),
        ({"messages": []}, "empty conversation"),
        ({"messages": [ANSWER]}, "no prompt"),
        ({"messages": [USER, USER, ANSWER]}, "two user turns"),
        ({"messages": [USER, ANSWER, USER]}, "no answer after"),
        ({"messages": [USER, SYSTEM, ANSWER]}, "system message after"),
        ({"messages": [USER, {**ANSWER, "weight": 0}]}, "weight 0"),
        (sharegpt(("Kunde", "Q"), ("gpt", "A")), "unknown role 'Kunde'"),
        (sharegpt(("human", "Q"), ("function_call", "{oops")), "invalid JSON in a tool call"),
        (sharegpt(("human", "Q"), ("function_call", "[" * 5000)), "nesting|invalid JSON"),
        (7, "not an object"),
    ],
)
def test_unusable_rows_say_why(row, reason):
    with pytest.raises(UnusableRow, match=reason):
        read(row)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, ANSWER], "audios": ["a.wav"]},
        {"messages": [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}, ANSWER]},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"messages": [USER, ANSWER], "label": False},
    ],
)
def test_audio_and_preferences_are_refused_rather_than_half_read(row):
    with pytest.raises(UnsupportedRow):
        read(row)


def test_plain_text():
    assert read({"text": "T", "url": "U"}, plain_text=True) == "T"
    assert read({"body": "T"}, {"prompt": "body"}, plain_text=True) == "T"
    with pytest.raises(UnusableRow, match="no field named 'body'"):
        read({"text": "T"}, {"prompt": "body"}, plain_text=True)
    with pytest.raises(UnusableRow, match="stage: sft"):
        read({"instruction": "Q", "output": "A"}, plain_text=True)


def test_any_value_in_any_place_is_read_or_counted():
    def damaged(value):
        if draw.random() < 0.06:
            return draw.choice([None, 0, 1.5, True, "", "x", "[1]", "{}", [], [None], [[]], {}, {"type": 1}, [{}]])
        if isinstance(value, dict):
            return {key: damaged(member) for key, member in value.items()}
        return [damaged(member) for member in value] if isinstance(value, list) else value

    draw = random.Random(0)
    calling = {"role": "assistant", "content": [{"type": "text", "text": "T"}], "tool_calls": [call(1, id="c")]}
    rows = [
        {"messages": [SYSTEM, USER, calling, {"role": "tool", "content": "3"}, ANSWER], "tools": [SCHEMA]},
        {"instruction": "I", "input": "X", "output": "A", "system": "S", "history": [["Q", "A"]]},
        sharegpt(("human", "Q"), ("function_call", ONE)),
    ]
    usable = 0
    for _ in range(5000):
        try:
            messages = read(damaged(draw.choice(rows))).messages
        except UnusableRow:
            continue
        usable += 1
        assert messages[-1]["role"] == "assistant"
        assert all(isinstance(message["content"], str) for message in messages)
    assert 1000 < usable < 5000
