"""The evaluation data as questions: the tokens before each row's last answer, exactly as training has them, uncut."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunewright.data import Samples, prepare_data
from tunewright.data.sample import TokenSequence
from tunewright.errors import DataError, RecipeError
from tunewright.inference.chat.chats import uncut
from tunewright.recipe import PREFERENCE_STAGES, EncodingSettings, Recipe


class Question(NamedTuple):
    prompt: TokenSequence
    reference: list[int]  # without its end token


def read_questions(recipe: Recipe) -> list[Question]:
    """In the order of the data. Of preference data, the chosen or desirable answers are the references."""
    stage, whole = recipe.encoding.stage, uncut(recipe.encoding)
    if stage == "pt":
        raise RecipeError("stage: pt has plain text, with no answers to predict.", "`tunewright eval` scores it.")
    if stage in PREFERENCE_STAGES:
        if not recipe.data.val_size:
            with suppress(DataError):  # such a model may be asked ordinary questions too
                return [_question(sample[-1]) for sample in read_rows(recipe, whole)]
        rows = _uncut_rows(recipe, whole.model_copy(update={"stage": stage}))
        if not rows.desirable.any():
            raise DataError("No answer in the evaluation data is desirable, so none can be a reference.")
        return [_question(sample[0]) for sample in rows if sample[0].desirable]
    return [_question(sample[-1]) for sample in _uncut_rows(recipe, whole)]


def read_rows(recipe: Recipe, encoding: EncodingSettings) -> Samples:
    """The evaluation data, a sample for each row."""
    if not (recipe.data.eval_dataset or recipe.data.val_size):
        raise RecipeError("There is no data to predict.", "Give eval_dataset=NAME_OR_FILE.")
    by_row = {"packing": False, "neat_packing": False, "tokenized_path": None, "eval_on_each_dataset": False}
    return prepare_data(recipe.model, recipe.data.model_copy(update=by_row), encoding, recipe.schedule).evaluation[""]


def _uncut_rows(recipe: Recipe, encoding: EncodingSettings) -> Samples:
    whole = read_rows(recipe, encoding)
    if not recipe.data.val_size:
        return whole
    # Training held its rows out from those that it could fit, so only its own settings draw the same ones.
    with _quietly():
        return _same_rows(Samples.of_rows(whole.stores), read_rows(recipe, recipe.encoding))


def _question(sequence: TokenSequence) -> Question:
    end = int(np.flatnonzero(sequence.labelled)[-1])
    start = int(np.flatnonzero(~sequence.labelled[:end])[-1]) + 1
    return Question(sequence.prefix(start), sequence.ids[start:end].tolist())


def _same_rows(every: Samples, chosen: Samples) -> Samples:
    """The rows of `every` that lie where those of `chosen` do in the files."""
    among = Samples.of_rows(chosen.stores)
    wanted = _places(among)[among.bounds.searchsorted(chosen.sequences[chosen.bounds[:-1]])]
    places = _places(every)
    return every.take(places.searchsorted(wanted[np.isin(wanted, places)]).astype(np.int32))


def _places(rows: Samples) -> NDArray[np.int64]:
    """A rising number for each stored row, from its data set and its position there."""
    return np.concatenate(
        [store.column("position").astype(np.int64) + (n << 32) for n, store in enumerate(rows.stores)]
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """What training's settings would cut is not cut here."""
    source = logging.getLogger(prepare_data.__module__)
    source.addFilter(refuse := lambda _: False)
    try:
        yield
    finally:
        source.removeFilter(refuse)
