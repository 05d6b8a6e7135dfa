"""A data set that is ready to read, wherever it came from."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tunewright.data.sources.files import content_hash, data_files, numbered, read_file
from tunewright.data.sources.registry import Entry
from tunewright.data.sources.remote import HuggingFaceRows, download_from_bucket, fetching, load_from_hub
from tunewright.data.sources.row import Row
from tunewright.data.sources.tables import IsHeader
from tunewright.data.sources.text import Note
from tunewright.recipe import ModelSettings


@dataclass(frozen=True)
class Source:
    files: dict[str, Callable[[IsHeader, Note], Iterator[Row]]]  # each reader, by the name that messages give its file
    content: str | None  # a hash of the bytes, or a repository's name; None if it is unknown until it is read
    commit: str = ""  # the repository's newest, if its hub answered


@contextmanager
def open_source(entry: Entry, model: ModelSettings, *, streaming: bool) -> Iterator[Source]:
    if entry.origin == "file":
        yield _local(Path(entry.location), str)
    elif entry.origin == "cloud":
        with TemporaryDirectory() as folder:
            copy = download_from_bucket(entry.location, Path(folder))
            yield _local(copy, lambda file: f"{file.name} in {entry.location}")
    elif entry.origin == "huggingface" and not os.path.isdir(entry.location):  # noqa: PTH112 (never raises)
        rows = HuggingFaceRows(entry, model, streaming)
        yield Source({entry.location: partial(_read_hub, entry, lambda: rows.dataset)}, entry.location, rows.commit())
    else:
        dataset = load_from_hub(entry, model, streaming)
        files = [Path(file["filename"]) for file in getattr(dataset, "cache_files", ())]
        content = content_hash(files) if files else None
        yield Source({entry.location: partial(_read_hub, entry, lambda: dataset)}, content)


def _local(path: Path, label: Callable[[Path], str]) -> Source:
    files = data_files(path)
    return Source({label(file): partial(read_file, file) for file in files}, content_hash(files))


def _read_hub(entry: Entry, load: Callable[[], Any], _is_header: IsHeader, _note: Note) -> Iterator[Row]:
    with fetching(entry.location):
        dataset = load()
        if any(word in repr(getattr(dataset, "features", "")) for word in ("Image(", "Video(")):
            # As the files that they are. Decoded, they would have to be encoded again to be kept.
            dataset = (dataset if hasattr(dataset, "decode") else dataset.to_iterable_dataset()).decode(False)
        yield from numbered(entry.location, dataset)
