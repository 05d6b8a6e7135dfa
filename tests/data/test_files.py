import csv
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import Workbook

from tunewright.data.layouts import Layout
from tunewright.data.sources import json_rows
from tunewright.data.sources.files import data_files, read_file
from tunewright.data.sources.row import MAX_NESTING, MAX_ROW_CHARACTERS
from tunewright.errors import DataError

HEADER = ("instruction", "output")
CHINESE = [("中国的首都是哪里？", "北京。"), ("特工编号", "007"), ("钠的符号", "NA"), ("价格,含税", "1.50")]
GERMAN = [("Wie spät ist es?", 'Fünf; "ungefähr"'), ("Größe, bitte", "zwei\nZeilen"), ("Preis in €", "1,50")]


def read(path):
    return list(read_file(path, Layout({}, {}).is_header, lambda note: None))


def table(rows, separator=",", header=HEADER):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


@pytest.mark.parametrize(
    ("rows", "saved"),
    [
        pytest.param(CHINESE, table(CHINESE).encode(), id="clean"),
        pytest.param(CHINESE, table(CHINESE).replace("\n", "\r\n").encode("gbk"), id="excel-china"),
        pytest.param([("你好", "您好")], table([("你好", "您好")]).encode("gbk"), id="gbk-four-characters"),
        pytest.param([("冒泡", "排序")], table([("冒泡", "排序")]).encode("gbk"), id="gbk-that-passes-for-korean"),
        pytest.param([("筛选", "食谱")], table([("筛选", "食谱")]).encode("gbk"), id="gbk-that-nearly-is-utf8"),
        pytest.param(GERMAN, table(GERMAN, ";").replace("\n", "\r\n").encode("cp1252"), id="excel-germany"),
        pytest.param([("Name", "Müller")], table([("Name", "Müller")]).encode("cp1252"), id="one-umlaut"),
        pytest.param([("Well?", "It’s")], table([("Well?", "It’s")]).encode("cp1252"), id="one-apostrophe"),
        pytest.param(GERMAN, table(GERMAN).encode("utf-8-sig"), id="bom"),
        pytest.param(CHINESE, table(CHINESE, "\t").encode("utf-16"), id="excel-unicode-text"),
        pytest.param(CHINESE, table(CHINESE, header=(" Instruction", "OUTPUT ")).encode(), id="capitals"),
        pytest.param(CHINESE, table(CHINESE).replace("\n", "\n\n,\n").encode(), id="blank-rows"),
        pytest.param(GERMAN, ("sep=;\nExport, Mai;\n\n" + table(GERMAN, ";")).encode(), id="title-rows"),
        pytest.param(CHINESE, (table(CHINESE[:2]) + table(CHINESE[2:])).encode(), id="two-files-joined"),
        pytest.param([("a, b", "c")], b'instruction, output\n"a, b", "c"', id="space-after-comma"),
    ],
)
def test_a_table_gives_the_same_tokens_however_it_was_saved(rig, rows, saved):
    rig.write("data.csv", saved)
    assert rig.texts(rig.prepare("data.csv").train) == [f"[user]{q}<end>[assistant]{a}<end>" for q, a in rows]


def test_the_encoding_is_judged_where_the_file_leaves_ascii(rig):
    rows = [("x" * 1000, "y")] * 1100 + CHINESE
    assert read(rig.write("late.csv", table(rows).encode("gbk")))[-4].fields["output"] == "北京。"


def test_one_damaged_byte_does_not_turn_utf8_into_another_encoding(rig):
    with pytest.raises(DataError, match="line 4 is not valid utf-8"):
        read(rig.write("data.csv", table(CHINESE).encode().replace(b"NA", b"N\xe9")))


def test_commas_are_text_in_a_table_of_one_column(rig):
    assert read(rig.write("data.csv", "text\nHallo, Welt\n"))[0].fields == {"text": "Hallo, Welt"}


def test_a_workbook_is_read_as_its_cells_are_shown(tmp_path):
    workbook = Workbook()
    workbook.active.append(["Notes about this export"])
    sheet = workbook.create_sheet("rows")
    for row in (["Title"], [], ["Question", "Answer"], ["a", 7], ["b", 1.5], [], ["c", 42], ["d", "NA"], ["e", 0.25]):
        sheet.append(row)
    for cell, number_format in (("B4", "000"), ("B5", "0.00"), ("B9", "0%")):
        sheet[cell].number_format = number_format
    workbook.save(tmp_path / "data.xlsx")
    rows = read(tmp_path / "data.xlsx")
    assert [row.fields["Answer"] for row in rows] == ["007", "1.50", "42", "NA", "25%"]
    assert [row.number for row in rows] == [4, 5, 7, 8, 9]


def test_parquet_and_both_arrow_formats(tmp_path):
    rows = [{"messages": [{"role": "user", "content": str(number)}]} for number in range(300)]
    data = pa.Table.from_pylist(rows)
    pq.write_table(data, tmp_path / "a.parquet")
    for name, new in (("b.arrow", pa.ipc.new_file), ("c.arrow", pa.ipc.new_stream)):
        with new(str(tmp_path / name), data.schema) as writer:
            writer.write(data)
    (tmp_path / "README.md").write_text("not data")
    (tmp_path / ".hidden.json").write_text("not data")
    assert [[row.fields for row in read(path)] for path in data_files(tmp_path)] == [rows] * 3


def random_value(draw, depth=0):
    if depth < 3 and draw.random() < 0.4:
        members = [random_value(draw, depth + 1) for _ in range(draw.randrange(4))]
        return members if draw.random() < 0.5 else {f"k{n}": member for n, member in enumerate(members)}
    return draw.choice([None, True, False, -12345, 1.25e-7, "", 'a "b" \\ ]}\n', "汉字😀" * draw.randrange(20)])


@pytest.mark.parametrize("seed", range(20))
def test_json_agrees_with_the_standard_parser_wherever_the_window_falls(rig, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(json_rows, "WINDOW", draw.randint(1, 60))
    rows = [{"field": random_value(draw)} for _ in range(30)]
    style = {"indent": draw.choice([None, 2]), "ensure_ascii": draw.random() < 0.5}
    array = json.dumps(rows, **style)
    for text in (array, "\r\n\n".join(json.dumps(row, **style) for row in rows)):
        assert [row.fields for row in read(rig.write("data.json", text))] == rows

    at = draw.choice([index for index, character in enumerate(array) if character == ":"])
    damaged = f"{array[:at]};{array[at + 1 :]}"
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(damaged)
    with pytest.raises(DataError, match=f"line {expected.value.lineno}, column {expected.value.colno} "):
        read(rig.write("data.json", damaged))


def test_an_array_cut_anywhere_is_an_error(rig):
    text = json.dumps([{"a": [1.5, None, "xé"]}, {"b": True}], indent=1)
    for end in range(1, len(text)):
        with pytest.raises(DataError, match=r"data\.json is (cut off|not valid JSON) at line"):
            read(rig.write("data.json", text[:end]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": 1}\n\n{"a": "cut', r"cut off at line 3, column 7 \(row 2\)"),
        ("a.jsonl", '{"a": 1}\n{"a": "cut\n{"a": 2}\n', r"not valid JSON at line 2"),
        ("a.csv", 'instruction,output\na,b\nc,"never closed\nd,e\n', "row 3 is cut off"),
        ("a.csv", "instruction,input,output\na,,b\nc,d", "row 3 is cut off"),
        ("a.csv", "frage,antwort\na,b\n", "no header .* 'frage,antwort'"),
        ("a.csv", "instruction,output,Output\na,b,c\n", "two columns named 'output'"),
        ("a.parquet", "PAR1 and no more", "cut off or damaged"),
        ("a.xlsx", "PK", "not a readable workbook"),
        ("a.jsonl", '{}\n{"a": ' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}", "row 2 is nested more than"),
        pytest.param("a.json", "[" * 100_000, "row 1 is nested more than", id="deeper-than-the-stack"),
    ],
)
def test_a_broken_file_is_an_error_with_its_position(rig, name, content, message):
    with pytest.raises(DataError, match=message):
        read(rig.write(name, content))


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", '{"text": "%s"}'), ("a.csv", "text\n%s"), ("a.txt", "%s")])
def test_the_size_limit(rig, name, form):
    assert len(read(rig.write(name, form % ("x" * 200_000)))[0].fields["text"]) == 200_000
    with pytest.raises(DataError, match="over the limit"):
        read(rig.write(name, form % ("x" * (MAX_ROW_CHARACTERS + 1))))
