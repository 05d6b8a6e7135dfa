"""From a recipe to samples: load each data set, then mix, hold out and pack."""

import logging
from collections.abc import Sequence

import numpy as np

from tunewright.data import selection
from tunewright.data.cache.store import Ints
from tunewright.data.loading import LoadedDataset, Loader
from tunewright.data.report import DataReport, counted
from tunewright.data.samples import PreparedData, Samples
from tunewright.data.sources.registry import Entry, find_entries
from tunewright.data.tokenized_path import kept_at
from tunewright.errors import DataError, RecipeError
from tunewright.recipe import (
    PAIRED_STAGES,
    PREFERENCE_STAGES,
    DataSettings,
    EncodingSettings,
    ModelSettings,
    ScheduleSettings,
)

logger = logging.getLogger(__name__)


def prepare_data(
    model: ModelSettings, data: DataSettings, encoding: EncodingSettings, schedule: ScheduleSettings
) -> PreparedData:
    """The samples that a recipe trains and evaluates on. Logs whatever was dropped, cut or left out."""
    _check(data, schedule)
    loader = Loader(model, data, encoding, schedule.seed)
    # Samples that a stream must supply.
    demand = schedule.max_steps * schedule.samples_per_rank if data.streaming else None
    if data.tokenized_path:
        prepared = kept_at(data.tokenized_path, loader, demand, lambda: _prepare(loader, demand))
    else:
        prepared = _prepare(loader, demand)
    for note in prepared.report.notes:
        logger.info(note)
    for warning in prepared.report.warnings():
        logger.warning(warning)
    return prepared


def _check(data: DataSettings, schedule: ScheduleSettings) -> None:
    if not (data.dataset or data.eval_dataset):
        raise RecipeError("The recipe names no data.", "Set dataset to a file, or to a name in dataset_info.json.")
    if data.streaming and schedule.max_steps <= 0:
        raise RecipeError("streaming needs max_steps, as a stream has no known length.", "Set max_steps.")
    if data.interleave_probs and len(set(data.dataset)) < len(data.dataset):
        raise RecipeError("dataset lists a name twice.", "List each once, with one value in interleave_probs.")


def _prepare(loader: Loader, demand: int | None) -> PreparedData:
    data, encoding = loader.data, loader.encoding
    packing = data.neat_packing or (encoding.stage == "pt" if data.packing is None else data.packing)
    packing = packing and encoding.stage not in PREFERENCE_STAGES
    # Both lists are resolved first, so that a mistyped name is reported before any tokenizing.
    train_entries, eval_entries = (
        find_entries(names, data.dataset_dir, loader.model) for names in (data.dataset, data.eval_dataset)
    )
    for name, entry in (train_entries | eval_entries).items():
        _check_stage(name, entry, encoding.stage)
    enough = None
    if demand is not None:
        spare = int(data.val_size) + data.buffer_size
        enough = (demand * encoding.cutoff_len, spare) if packing else (0, demand + spare)
    training = [loader.load(name, entry, "train", enough) for name, entry in train_entries.items()]
    evaluating = [loader.load(name, entry, "eval") for name, entry in eval_entries.items()]
    report = DataReport(
        datasets=[dataset.report for dataset in training + evaluating],
        notes=list(dict.fromkeys(note for dataset in training + evaluating for note in dataset.store.summary.notes)),
    )

    def arranged(stored: Samples, rows: Ints) -> Samples:
        samples = stored.take(rows)
        if encoding.stage == "pt":
            samples = samples.one_per_sequence()
        return samples.packed(encoding.cutoff_len) if packing else samples

    evaluation = {}
    if evaluating:
        groups = {d.report.name: [d] for d in evaluating} if data.eval_on_each_dataset else {"": evaluating}
        for name, group in groups.items():
            stored, sources = _numbered(group)
            evaluation[name] = arranged(stored, np.concatenate(sources))

    stored, sources = _numbered(training)
    if not training:
        return PreparedData(stored, evaluation, report, loader.encoder_if_loaded)
    rows = selection.mix(sources, data.mix_strategy, data.interleave_probs, loader.seed)
    if demand is not None:
        costs = stored.tokens[rows] if packing else np.ones(len(rows), np.int32)
        wanted = (demand * encoding.cutoff_len if packing else demand) + int(data.val_size * costs.mean())
        rows = selection.draw_from_stream(rows, costs, wanted, data.buffer_size, loader.seed)
        report.notes.append(f"streaming drew {counted(len(rows), 'row')} for the run's {counted(demand, 'sample')}.")
    elif len(rows) != (available := sum(map(len, sources))):
        report.notes.append(f"{data.mix_strategy} takes {counted(len(rows), 'row')} from the {available:,} there are.")
    if data.val_size:
        rows, held = selection.hold_out(rows, data.val_size, loader.seed)
        evaluation[""] = arranged(stored, held)
    train = arranged(stored, rows)
    if encoding.stage == "kto" and len(tags := np.unique(train.desirable)) == 1:
        logger.warning("Every answer is marked %s, and KTO learns best from both kinds.", str(tags[0]).lower())
    return PreparedData(train, evaluation, report, loader.encoder_if_loaded)


def _check_stage(name: str, entry: Entry, stage: str) -> None:
    if not (entry.ranking or entry.columns.get("kto_tag")):
        return
    stages = PAIRED_STAGES if entry.ranking else ("kto",)
    if stage not in stages:
        raise DataError(
            f"{name!r} in dataset_info.json is preference data, of a kind that stage {stage} cannot train on.",
            f"Set stage: {' or '.join(stages)}, or choose another data set.",
        )


def _numbered(datasets: Sequence[LoadedDataset]) -> tuple[Samples, list[Ints]]:
    """All of their stored rows, and each data set's rows as numbers among those."""
    sources, start = [], 0
    for dataset in datasets:
        sources.append(dataset.rows + start if start else dataset.rows)
        start += dataset.store.rows
    return Samples.of_rows([dataset.store for dataset in datasets]), sources
