"""`tokenized_path`: prepared data in a folder that the user keeps, and may carry to another machine.

The folder records what it was made from. It is used only while the recipe agrees with that, and is never overwritten.
"""

import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from tunewright.data.cache.folders import written_whole
from tunewright.data.cache.store import FORMAT, TokenStore
from tunewright.data.encoding.template import thinking_switch
from tunewright.data.loading import Loader
from tunewright.data.media.references import find
from tunewright.data.report import DataReport
from tunewright.data.samples import PreparedData, Samples
from tunewright.data.sources.files import content_hash, data_files
from tunewright.data.sources.registry import MissingData, find_entries
from tunewright.errors import DataError
from tunewright.hub import model_folder

logger = logging.getLogger(__name__)

MANIFEST = "tunewright_data.json"
NO_EFFECT_ON_TOKENS = {"dataset_dir", "tokenized_path", "overwrite_cache", "preprocessing_num_workers"}
TOKENIZER_FILES = ("*token*", "*vocab*", "merges.txt", "tekken.json", "chat_template*", "*processor_config.json")
CONTENT = "the content of the data"


class Manifest(BaseModel):
    format_version: int
    made_from: dict[str, Any]
    evaluation: list[str]  # sample sets 1 and up; set 0 is for training
    stores: list[list[str]]  # the folders that each set draws on
    report: DataReport


class _Unfit(Exception):
    """Why the folder cannot stand for the recipe's data."""


def kept_at(folder: Path, loader: Loader, demand: int | None, prepare: Callable[[], PreparedData]) -> PreparedData:
    made_from = _made_from(loader, demand)
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        prepared = prepare()
        _save(folder, prepared, made_from)
        return prepared
    try:
        prepared = _load(folder, made_from)
    except _Unfit as unfit:
        if CONTENT not in made_from:
            raise DataError(
                f"tokenized_path {folder} {unfit}, and the data under dataset is not here to tokenize again.",
                "Use the recipe that wrote it, or bring the data files.",
            ) from None
        logger.warning(f"tokenized_path {folder} {unfit}, so it is not used. Remove it to have it written again.")
        return prepare()
    logger.info(f"Using the tokens in {folder}.")
    return prepared


def _made_from(loader: Loader, demand: int | None) -> dict[str, Any]:
    """All that decides the samples, as far as this machine can tell. No versions: the folder outlives upgrades."""
    data = loader.data
    model = model_folder(loader.model, weights=False)
    tokenizer = sorted({path for pattern in TOKENIZER_FILES for path in model.glob(pattern) if path.is_file()})
    facts = loader.encoding.model_dump(mode="json") | data.model_dump(mode="json", exclude=NO_EFFECT_ON_TOKENS)
    facts |= {"the model's tokenizer": content_hash(tokenizer), "max_steps or the batch size": demand}
    facts["enable_thinking"] = thinking_switch(loader.encoding)
    if data.val_size or data.streaming or data.interleave_probs:
        facts["seed"] = loader.seed
    try:
        entries = find_entries(data.dataset + data.eval_dataset, data.dataset_dir, loader.model).values()
    except MissingData:
        return facts
    if any(entry.num_samples for entry in entries):
        facts["seed"] = loader.seed
    facts["dataset_info.json"] = [entry.model_dump(mode="json", exclude={"location"}) for entry in entries]
    facts[CONTENT] = [
        content_hash(data_files(Path(entry.location))) if entry.origin == "file" else entry.location
        for entry in entries
    ]
    return facts


def _save(folder: Path, prepared: PreparedData, made_from: dict[str, Any]) -> None:
    sets = [prepared.train, *prepared.evaluation.values()]
    manifest = Manifest(
        format_version=FORMAT,
        made_from=made_from,
        evaluation=list(prepared.evaluation),
        stores=[[store.folder.name for store in samples.stores] for samples in sets],
        report=prepared.report,
    )
    target = folder.resolve()
    try:
        with written_whole(target, draft=target.with_name(f".{target.name}.{os.getpid()}.partial")) as draft:
            for store_folder in {store.folder for samples in sets for store in samples.stores}:
                shutil.copytree(store_folder, draft / store_folder.name)
            for number, samples in enumerate(sets):
                np.savez(draft / f"samples-{number}.npz", sequences=samples.sequences, bounds=samples.bounds)
            (draft / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
    except OSError as error:
        if not (folder / MANIFEST).is_file():  # else another run has just written it
            raise DataError(f"tokenized_path {folder} cannot be written: {error}", "Choose another folder.") from None
    logger.info(f"Saved the tokens in {folder}.")


def _load(folder: Path, made_from: dict[str, Any]) -> PreparedData:
    if not (folder / MANIFEST).is_file():
        raise _Unfit("was not written by Tunewright")
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if fields["format_version"] != FORMAT:
            raise _Unfit(f"has format version {fields['format_version']}, and this release reads {FORMAT}")
        manifest = Manifest.model_validate(fields)
        for key, value in made_from.items():
            if manifest.made_from.get(key, value) != value:
                raise _Unfit(f"was written before a change to {key}")
        sets = []
        for number, stores in enumerate(manifest.stores):
            with np.load(folder / f"samples-{number}.npz") as arrays:
                sets.append(
                    Samples([TokenStore(folder / name) for name in stores], arrays["sequences"], arrays["bounds"])
                )
        for store in (store for samples in sets for store in samples.stores):
            for was in store.media_files().values():
                if find(was.path, [folder]).size != was.size:  # a copy has another time
                    raise _Unfit(f"was written before a change to {was.path}")
    except _Unfit:
        raise
    except Exception as error:  # JSON, zip and Arrow each fail in their own way
        raise _Unfit(f"is damaged ({str(error).partition(chr(10))[0]})") from error
    return PreparedData(sets[0], dict(zip(manifest.evaluation, sets[1:], strict=True)), manifest.report)
