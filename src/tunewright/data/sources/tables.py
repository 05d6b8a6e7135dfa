"""Reads CSV, TSV and Excel files. Every cell stays text, as it was typed.

The header is the first row whose names make a layout. That one test finds the separator and skips title rows.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tunewright.data.conversation import UnusableRow
from tunewright.data.sources.row import MAX_ROW_CHARACTERS, Row, place, too_large
from tunewright.data.sources.text import Note, bounded_lines, open_text
from tunewright.errors import DataError

IsHeader = Callable[[list[str]], bool]
Record = tuple[int, int, list[str]]  # row number, line, cells

HEADER_SEARCH_ROWS = 30
NO_SEPARATOR = "\x1f"  # tried first: in a table of one column, commas are text
SEPARATORS = (NO_SEPARATOR, ",", ";", "\t", "|")
FIXED_POINT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")


def read_csv(path: Path, is_header: IsHeader, note: Note) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))  # the module has no limit per reader
    with open_text(path, note) as file:
        lines = bounded_lines(file, path)
        top = list(islice(lines, HEADER_SEARCH_ROWS))
        for start, line in enumerate(top):
            for separator in SEPARATORS:
                header = next(csv.reader([line.replace("\0", "")], delimiter=separator, skipinitialspace=True), [])
                if is_header(header):
                    spaced = line.count(f"{separator} ") == len(header) - 1 > 0  # typed as "a, b, c"
                    records = _csv_records(
                        path, chain(top[start + 1 :], lines), separator, spaced, start + 1, len(header)
                    )
                    yield from _rows(path, header, records)
                    return
    if any(line.strip() for line in top):
        raise _no_header(path, next(line.strip() for line in top if line.strip()))


def _csv_records(
    path: Path, lines: Iterable[str], separator: str, spaced: bool, header_line: int, width: int
) -> Iterator[Record]:
    last = ""
    reader = csv.reader((last := text for text in lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    number = line = header_line + 1
    try:
        for cells in reader:
            if len(cells) < width and not last.endswith("\n") and last.strip("\x1a \t"):
                raise csv.Error("it has too few cells, and the file ends there")
            yield number, line, cells
            number, line = number + 1, header_line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(place(path, number, line)) from None
        raise DataError(
            f"{place(path, number, line)} is cut off or malformed: {error}.",
            'A cell that opens with a quote must end with one, and a quote inside it is written twice ("").',
        ) from None


def read_workbook(path: Path, is_header: IsHeader, note: Note) -> Iterator[Row]:
    """The first visible sheet that has a header."""
    from openpyxl import load_workbook

    first_row = ""
    try:
        with path.open("rb") as file:
            workbook = load_workbook(file, read_only=True, data_only=True)
            sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            for sheet in sheets:
                sheet.reset_dimensions()  # some writers record the wrong extent, which would hide rows
                records = ((n, n, [_shown(cell) for cell in cells]) for n, cells in enumerate(sheet.iter_rows(), 1))
                for _, _, cells in islice(records, HEADER_SEARCH_ROWS):
                    first_row = first_row or ", ".join(filter(None, cells))
                    if is_header(cells):
                        if len(sheets) > 1:
                            note(f"has {len(sheets)} sheets, of which only {sheet.title!r} was read")
                        yield from _rows(path, cells, records)
                        return
    except DataError:
        raise
    except Exception as error:  # a damaged workbook fails in the zip, XML or spreadsheet layer, each in its own way
        raise DataError(f"{path} is not a readable workbook: {error}", "Save it again as .xlsx or CSV.") from error
    if first_row:
        raise _no_header(path, first_row)


def _shown(cell: Any) -> str:
    """Excel keeps 007 and 1.50 as numbers with a format, so the format is what restores them."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    if form := FIXED_POINT.fullmatch(cell.number_format):
        grouped, whole, decimals, percent = form.groups("")
        width = len(whole) + (len(decimals) + 1 if decimals else 0)
        scaled, separator = (100 * value if percent else value), ("," if grouped else "")
        return f"{scaled:0{width}{separator}.{len(decimals)}f}{percent}"
    return f"{value:.15g}"  # Excel's own precision


def _rows(path: Path, header: list[str], records: Iterable[Record]) -> Iterator[Row]:
    names = [name.strip() for name in header]
    counts = Counter(name.casefold() for name in names if name)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise DataError(f"{path} has two columns named {repeated[0]!r}.", "Rename or remove one of them.")
    for number, line, cells in records:
        if not any(cell.strip("\x1a \t\n\xa0\u3000") for cell in cells) or cells == header:
            continue
        size = sum(map(len, cells))
        if size > MAX_ROW_CHARACTERS:
            raise too_large(place(path, number, line))
        if any(cell.strip() for cell in cells[len(names) :]):
            yield Row(number, line, size, UnusableRow("more cells than the header has (a separator outside quotes?)"))
        else:
            cells += [""] * (len(names) - len(cells))
            yield Row(
                number, line, size, {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
            )


def _no_header(path: Path, first_row: str) -> DataError:
    return DataError(
        f"{path} has no header that names the columns to train on. It starts with {first_row[:120]!r}.",
        "Name them instruction and output, question and answer, or text; or map yours under `columns` in "
        "dataset_info.json.",
    )
