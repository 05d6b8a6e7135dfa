"""Loads one named data set: from the cache if its content has been seen with these settings, else by tokenizing."""

import json
import os
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from tunewright.data.cache.folders import cached_store
from tunewright.data.cache.store import Ints, TokenStore
from tunewright.data.cache.tokenizing import Quota, fill_store
from tunewright.data.cache.workers import worker_count
from tunewright.data.encoding import encoder_fingerprint, load_encoder
from tunewright.data.layouts import layout_for
from tunewright.data.media.references import find
from tunewright.data.report import MOST_KINDS, DatasetReport, counted
from tunewright.data.sources.files import content_hash
from tunewright.data.sources.registry import Entry
from tunewright.data.sources.source import open_source
from tunewright.errors import DataError
from tunewright.recipe import DataSettings, EncodingSettings, ModelSettings

if TYPE_CHECKING:
    from tunewright.data.encoding import Encoder


@dataclass(frozen=True)
class LoadedDataset:
    store: TokenStore
    rows: Ints  # the store's rows in file order, each as often as num_samples drew it
    report: DatasetReport


class Loader:
    def __init__(self, model: ModelSettings, data: DataSettings, encoding: EncodingSettings, seed: int) -> None:
        self.model, self.data, self.encoding, self.seed = model, data, encoding, seed

    @cached_property
    def fingerprint(self) -> str:
        """Covers this package's code too, so that a fix to a reader never meets tokens from before it."""
        code = content_hash(sorted(Path(__file__).parent.rglob("*.py")))
        return encoder_fingerprint(self.model, self.encoding) + code

    @cached_property
    def encoder(self) -> "Encoder":
        """Slow to load, and not needed when the cache has everything."""
        return load_encoder(self.model, self.encoding)

    @property
    def encoder_if_loaded(self) -> "Encoder | None":
        return vars(self).get("encoder")

    def load(self, name: str, entry: Entry, purpose: str, enough: tuple[int, int] | None = None) -> LoadedDataset:
        """With `enough`, the data set is a stream, which is read no further than that (see Quota)."""
        if enough:  # a stream has no length to draw from
            quota = Quota(min(filter(None, (self.data.max_samples, entry.num_samples)), default=None), enough=enough)
        else:
            quota = Quota(self.data.max_samples, entry.num_samples, self.seed if entry.num_samples else None)
        layout = layout_for(self.encoding.stage, entry.columns, entry.tags, entry.formatting)
        folders = self._media_folders(entry)
        with open_source(entry, self.model, streaming=bool(enough)) as source:

            def fill(folder: Path) -> None:
                workers = worker_count(self.data.preprocessing_num_workers)
                fill_store(folder, source, layout, quota, self.encoder, folders, self.encoding.cutoff_len, workers)

            def is_current(store: TokenStore) -> bool:
                if self.data.overwrite_cache or source.content is None:
                    return False
                if source.commit and source.commit != store.summary.commit:
                    return False
                return all(find(name, folders) == was for name, was in store.media_files().items())

            described = entry.model_dump(exclude={"location", "registered", "num_samples"})
            identity = [self.fingerprint, source.content or entry.location, described, asdict(quota)]
            key = xxhash.xxh3_128_hexdigest(json.dumps(identity, sort_keys=True).encode())
            store = cached_store(key, fill, is_current)

        files = dict(zip(source.files, store.summary.files, strict=True))
        report = DatasetReport(name=name, purpose=purpose, files=files)
        report.check()
        if quota == Quota():  # else a row that was left out may have the column
            _check_columns(report, entry)
        report.notes = _left_out(report, quota) + _undeclared(report, entry)
        rows = np.arange(store.rows, dtype=np.int32)
        if quota.drawn:
            rows = np.repeat(rows, quota.copies(report.total("rows"))[store.column("position")])
        return LoadedDataset(store, rows, report)

    def _media_folders(self, entry: Entry) -> list[Path]:
        """Where a relative path is tried, in order."""
        place = Path(entry.location)
        own_folder = place if os.path.isdir(place) else place.parent  # noqa: PTH112 (never raises)
        beside = [own_folder] if entry.origin == "file" else []
        datasets = Path(self.data.dataset_dir)
        first = [datasets] if entry.registered else []
        if self.data.media_dir:
            first = [Path(self.data.media_dir)]
        return [*first, *beside, datasets, Path()]


def _check_columns(report: DatasetReport, entry: Entry) -> None:
    """A mistyped optional column would otherwise be missing from every prompt without a word."""
    fields = {name.strip().casefold() for tally in report.files.values() for name in tally.fields}
    if len(fields) >= MOST_KINDS or entry.formatting == "openai":  # there, system and tools are optional
        return
    for column in ("query", "history", "system", "tools", "images", "videos"):
        if (name := entry.columns.get(column)) and name.strip().casefold() not in fields:
            raise DataError(
                f"dataset_info.json maps {column} of {report.name} to {name!r}, which no row has.",
                f"The rows have {', '.join(sorted(fields))}. Correct that name, or remove it from `columns`.",
            )


def _left_out(report: DatasetReport, quota: Quota) -> list[str]:
    available = quota.drawn or report.total("rows")
    if quota.first is None or available <= quota.first:
        return []
    return [
        f"max_samples keeps the first {quota.first:,} of {counted(available, 'row')} in {report.name} "
        f"and leaves out {available - quota.first:,}. Remove it to use them all."
    ]


def _undeclared(report: DatasetReport, entry: Entry) -> list[str]:
    """LLaMA-Factory would have ignored these fields, so a job that came from there must hear that they count."""
    if not entry.registered:
        return []
    expected = {*map(str, entry.columns.values()), "instruction", "output", "conversations", "messages", "text"}
    expected |= set() if entry.columns else {"input"}
    used = {name: None for tally in report.files.values() for name, used in tally.fields.items() if used}
    extra = [name for name in used if name.casefold() not in {known.casefold() for known in expected}]
    if not extra:
        return []
    return [
        f"{report.name} also trains on its {', '.join(map(repr, extra))}, which dataset_info.json does not map. "
        "To leave a field out, set its key under `columns` to null."
    ]
