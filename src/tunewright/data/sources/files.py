"""Finds a data set's files, and reads each by its type."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from tunewright.data.sources.json_rows import read_json
from tunewright.data.sources.row import MAX_ROW_CHARACTERS, Row, place, too_large
from tunewright.data.sources.tables import IsHeader, read_csv, read_workbook
from tunewright.data.sources.text import Note, read_lines
from tunewright.errors import DataError

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".txt")
BYTES_PER_CHARACTER = 16
NOT_DATA = ("dataset_info.json", "dataset_infos.json", "state.json", "readme.txt", "license.txt")


def data_files(path: Path) -> list[Path]:
    """The file itself, or a folder's data files in name order."""
    types = ", ".join(SUFFIXES)
    if not path.is_dir():
        if path.suffix.lower() not in SUFFIXES:
            raise DataError(f"{path} is not a type of file that can be read.", f"Save it as one of {types}.")
        if not path.is_file():  # it is read twice: for its hash, and for its rows
            raise DataError(f"{path} is a pipe or a device.", "Save its rows in a file.")
        return [path]
    files = [
        file
        for file in sorted(path.iterdir())
        if file.is_file()
        and file.suffix.lower() in SUFFIXES
        and file.name.lower() not in NOT_DATA
        and not file.name.startswith((".", "~$"))  # hidden files, and the lock file of an open workbook
    ]
    if not files:
        raise DataError(f"The folder {path} holds no data files.", f"Put {types} files directly inside it.")
    return files


def content_hash(files: Iterable[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in files:
        try:
            digest.update(f"{path.suffix.lower()} {path.stat().st_size} ".encode())
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        except OSError as error:
            raise DataError(f"{path} cannot be read: {error.strerror}.", "Check its permissions.") from None
    return digest.hexdigest()


def read_file(path: Path, is_header: IsHeader, note: Note) -> Iterator[Row]:
    match path.suffix.lower():
        case ".csv" | ".tsv":
            return read_csv(path, is_header, note)
        case ".xlsx":
            return read_workbook(path, is_header, note)
        case ".parquet" | ".arrow":
            return numbered(path, _arrow_records(path))
        case ".txt":
            return read_lines(path, note)
        case _:
            return read_json(path, note)


def numbered(origin: object, records: Iterable[dict[str, Any]]) -> Iterator[Row]:
    """Rows from records that another library has parsed."""
    for number, record in enumerate(records, 1):
        size = _size(record)
        if size > MAX_ROW_CHARACTERS:
            raise too_large(place(origin, number, number))
        yield Row(number, number, size, record)


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    if isinstance(value, bytes):  # an embedded image: it fills a chunk, but is no text to be held to the limit
        return 1 + len(value) // BYTES_PER_CHARACTER
    return len(value) if isinstance(value, str) else 1


def _arrow_records(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.OSFile(bytes(path)) as file:
            if path.suffix.lower() == ".parquet":
                batches = pq.ParquetFile(file, page_checksum_verification=True).iter_batches(256, use_threads=False)
            elif file.read_at(6, 0) == b"ARROW1":
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                file.seek(0)
                batches = pa.ipc.open_stream(file)  # as `datasets` saves them
            for batch in batches:
                batch.validate(full=True)  # Arrow trusts a file's offsets, and would read outside its buffers
                yield from batch.to_pylist()
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise DataError(f"{path} is cut off or damaged: {error}", "Copy or export the file again.") from None
