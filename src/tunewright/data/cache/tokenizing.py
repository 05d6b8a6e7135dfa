"""Fills a store: reads a source in chunks, turns each into tokens in a worker, and appends them in order."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tunewright.data.cache.store import StoreWriter, TokenBlock
from tunewright.data.cache.workers import ordered_map
from tunewright.data.conversation import Conversation, UnusableRow
from tunewright.data.layouts import Layout
from tunewright.data.layouts.values import UnsupportedRow
from tunewright.data.media.references import EMBEDDED, Found, find
from tunewright.data.packing import cut_into_blocks
from tunewright.data.report import FileTally
from tunewright.data.selection import draw_rows
from tunewright.data.sources.row import Row, place
from tunewright.data.sources.source import Source
from tunewright.errors import DataError

if TYPE_CHECKING:
    from tunewright.data.encoding import Encoder

logger = logging.getLogger(__name__)

CHUNK_ROWS = 512
CHUNK_CHARACTERS = 1_000_000
MANY_CHUNKS = 8
PROGRESS_SECONDS = 15


@dataclass(frozen=True)
class Quota:
    """Which rows of a source are wanted. Only those are tokenized, so this is part of the store's key."""

    first: int | None = None  # max_samples
    drawn: int | None = None  # num_samples
    seed: int | None = None  # of that draw
    enough: tuple[int, int] | None = None  # a stream ends once it has given this many tokens, then this many rows

    def copies(self, rows: int) -> np.ndarray:
        """How often the draw takes each row."""
        assert self.drawn is not None
        return np.bincount(draw_rows(rows, self.drawn, self.seed)[: self.first], minlength=rows)


class Chunk(NamedTuple):
    file: int
    positions: list[int]  # among all of the source's rows
    rows: list[Row]


def fill_store(
    folder: Path,
    source: Source,
    layout: Layout,
    quota: Quota,
    encoder: "Encoder",
    media_folders: Sequence[Path],
    block_length: int,
    workers: int,
) -> None:
    tallies = [FileTally() for _ in source.files]
    encode = partial(_encode, list(source.files), layout, encoder, media_folders, block_length)
    media_files: dict[str, Found] = {}
    tokens_due, rows_due = quota.enough or (0, 0)
    last_said = time.monotonic()
    chunks = _chunks(source, layout, quota, tallies)
    first = list(islice(chunks, MANY_CHUNKS))
    if len(first) == MANY_CHUNKS:
        encoder.expect_much_text()  # before the workers are forked, so that they share what it sets up
    with StoreWriter(folder) as writer, closing(ordered_map(encode, chain(first, chunks), workers)) as results:
        for file, tally, block, found in results:
            tallies[file].add(tally)
            media_files |= found
            if block:
                writer.append(block)
                rows_due -= tally.kept if tokens_due <= 0 else 0
                tokens_due -= len(block.ids)
            hopeless = tallies[file].faulty > max(tallies[file].kept, CHUNK_ROWS)  # it will be refused
            if quota.enough and (rows_due <= 0 or hopeless):
                break
            if time.monotonic() - last_said > PROGRESS_SECONDS:
                logger.info(f"Tokenized {sum(tally.kept for tally in tallies):,} rows so far.")
                last_said = time.monotonic()
        if quota.enough:  # how far the reader ran ahead depends on the number of workers
            for tally in tallies:
                tally.rows = tally.kept + tally.dropped
        writer.finish(tallies, encoder.notes, media_files, source.commit)


def _chunks(source: Source, layout: Layout, quota: Quota, tallies: list[FileTally]) -> Iterator[Chunk]:
    copies = None
    if quota.drawn:
        copies = quota.copies(sum(1 for read in source.files.values() for _ in read(layout.is_header, lambda _: None)))
    position = -1
    for file, (read, tally) in enumerate(zip(source.files.values(), tallies, strict=True)):
        chunk, size, start = Chunk(file, [], []), 0, position
        for row in read(layout.is_header, tally.notes.append):
            position += 1
            if copies[position] if copies is not None else quota.first is None or position < quota.first:
                chunk.positions.append(position)
                chunk.rows.append(row)
                size += row.size
                if len(chunk.rows) == CHUNK_ROWS or size >= CHUNK_CHARACTERS:
                    yield chunk
                    chunk, size = Chunk(file, [], []), 0
            elif quota.enough:
                break
        tally.rows = position - start
        if chunk.rows:
            yield chunk


def _encode(
    files: list[str], layout: Layout, encoder: "Encoder", media_folders: Sequence[Path], block_length: int, chunk: Chunk
) -> tuple[int, FileTally, TokenBlock | None, dict[str, Found]]:
    tally, found = FileTally(), dict[str, Found]()
    readable = []
    for position, row in zip(chunk.positions, chunk.rows, strict=True):
        try:
            reading = layout.read(row.fields)
            if isinstance(reading.content, Conversation) and reading.content.media:
                if not encoder.media:
                    raise UnsupportedRow(
                        "has images or videos, and the model reads only text",
                        "Choose a vision-language model, or a data set without media.",
                    )
                reading = reading._replace(content=_with_whole_paths(reading.content, media_folders, found))
            readable.append((position, row, reading))
        except UnusableRow as fault:
            tally.drop(str(fault), 1, [(row.number, row.line)])
        except UnsupportedRow as refusal:
            problem, remedy = refusal.args
            raise DataError(f"{place(files[chunk.file], row.number, row.line)} {problem}.", remedy) from None
    for names, used in dict.fromkeys((tuple(row.fields), reading.fields) for _, row, reading in readable):
        tally.see_fields({name.encode(errors="replace").decode(): name in used for name in names})

    samples, positions, bos = [], [], encoder.tokenizer.bos_token_id
    results = encoder.encode([reading.content for _, _, reading in readable]) if readable else []
    for (position, row, reading), encoded in zip(readable, results, strict=True):
        if isinstance(encoded, UnusableRow):
            tally.drop(str(encoded), 1, [(row.number, row.line)], encoded.detail)
            continue
        plain_text = isinstance(reading.content, str)
        samples.append(cut_into_blocks(encoded.sample[0], block_length, bos) if plain_text else encoded.sample)
        positions.append(position)
        if reading.remarks:
            tally.remarks.update(reading.remarks)
        if encoded.cut_tokens or encoded.dropped_turns:
            tally.cut_rows += 1
            tally.cut_tokens += encoded.cut_tokens
            tally.dropped_turns += encoded.dropped_turns
    tally.kept = len(samples)
    return chunk.file, tally, TokenBlock.of(samples, positions) if samples else None, found


def _with_whole_paths(row: Conversation, folders: Sequence[Path], found: dict[str, Found]) -> Conversation:
    """Adds to `found`."""

    def whole(file: str) -> str:
        return file if file.startswith(EMBEDDED) else found.setdefault(file, find(file, folders)).path

    return replace(row, media=tuple(medium._replace(files=tuple(map(whole, medium.files))) for medium in row.media))
