"""Seeded fuzzing: whatever is done to a file, the outcome is rows or a message of our own."""

import contextlib
import json
import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import Workbook

from tests.data.rig import pairs
from tunewright.data.layouts import Layout
from tunewright.data.sources.files import read_file
from tunewright.errors import DataError

ROWS = [*pairs(3), {"instruction": "首都是哪里？", "output": "北京"}]
TABLE = [["instruction", "output"], *([*row.values()] for row in ROWS)]


def write(path):
    table = pa.Table.from_pylist(ROWS)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".arrow":
        with pa.ipc.new_file(str(path), table.schema) as writer:
            writer.write(table)
    elif path.suffix == ".xlsx":
        workbook = Workbook()
        for cells in TABLE:
            workbook.active.append(cells)
        workbook.save(path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(ROWS, ensure_ascii=False), encoding="utf-8")
    else:
        text = "".join("\t".join(cells) + "\n" for cells in TABLE)
        path.write_text(text, encoding={".csv": "gbk", ".tsv": "utf-16"}[path.suffix])


def read(path):
    return [row.fields for row in read_file(path, Layout({}, {}).is_header, lambda note: None)]


@pytest.mark.parametrize("suffix", [".json", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow"])
def test_any_damage_gives_rows_or_a_data_error(tmp_path, suffix):
    write(path := tmp_path / f"数据 1{suffix}")
    assert read(path) == ROWS
    whole, draw, refused = path.read_bytes(), random.Random(suffix), 0
    for _ in range(100):
        at, replaced = draw.randrange(len(whole)), draw.choice([0, 1, 1, 1, 9, len(whole)])
        path.write_bytes(whole[:at] + draw.choice([b"\0", b"\xff", b"\x7f", b'"', b"\n"]) + whole[at + replaced :])
        with contextlib.suppress(DataError):
            refused += 1
            read(path)
            refused -= 1
    assert refused > 10


def test_an_arrow_offset_that_points_outside_the_file_is_never_followed(tmp_path):
    write(path := tmp_path / "a.arrow")
    offsets = b"".join(number.to_bytes(4, "little") for number in (0, 2, 4))
    path.write_bytes(path.read_bytes().replace(offsets, offsets[:7] + b"\x7f" + offsets[8:]))
    with pytest.raises(DataError, match="damaged"):
        read(path)


def test_a_named_pipe_is_refused_rather_than_waited_for(rig):
    os.mkfifo(rig.folder / "a.jsonl")
    with pytest.raises(DataError, match="is a pipe"):
        rig.prepare("a.jsonl")


@pytest.mark.parametrize(
    "entry",
    [{"file_name": "~nobody-at-all/a.json"}, {"file_name": "x" * 300}, {"file_name": "a\0"}, {"num_samples": 10**30}],
)
def test_an_impossible_entry_is_named(rig, entry):
    rig.write("a.jsonl", pairs(2))
    rig.register(mine={"file_name": "a.jsonl"} | entry)
    with pytest.raises(DataError, match=r"'mine' in .*dataset_info\.json"):
        rig.prepare("mine")
    with pytest.raises(DataError, match="neither a file nor a name"):
        rig.prepare("~nobody-at-all/a.json")
