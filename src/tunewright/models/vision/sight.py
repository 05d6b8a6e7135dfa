"""What a model with a tower needs beside its tokens: pixels, and positions on several axes.

The model's own forward runs the tower and merges its output into the text, so nothing here knows a family.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tunewright.data.media.processing import Arrays, Media, Pixels, joined, token_types
from tunewright.data.sample import Medium, Placed, TokenSequence
from tunewright.models.anatomy import AnyModule
from tunewright.models.vision.feed import Feed
from tunewright.ops.forest import Forest, Upload, build_forest


class Sight:
    def __init__(self, model: nn.Module, media: Media, upload: Upload) -> None:
        inner: AnyModule = model
        self._upload, self._feed = upload, Feed(media)
        self._rope_index: Callable[..., tuple[Tensor, Tensor]] | None = getattr(
            inner.base_model, "get_rope_index", None
        )
        self._blanks = media.blanks
        self._blank_pixels = {placed.medium: media.pixels(placed) for blank in self._blanks for placed in blank.media}

    def prefetch(self, sequences: Sequence[TokenSequence]) -> None:
        self._feed.announce(placed for sequence in sequences for placed in sequence.media)

    def with_every_kind(self, sequences: Sequence[TokenSequence]) -> tuple[list[TokenSequence], int]:
        """Ends the last sequence with a blank of each kind that is absent, where nothing attends to it.

        Also returns how many labels that added, to be dropped: without one, the blank would not be computed.
        """
        kinds = {placed.medium.kind for sequence in sequences for placed in sequence.media}
        blanks = [blank for blank in self._blanks if blank.media[0].medium.kind not in kinds]
        if not blanks:
            return list(sequences), 0
        *others, last = sequences
        text = TokenSequence(last.ids[last.labelled][-1:], np.zeros(1, np.bool_))  # or two runs would merge into one
        end = TokenSequence(text.ids, ~text.labelled)
        return [*others, TokenSequence.joined([last, *(part for blank in blanks for part in (blank, text)), end])], 1

    def forest(self, sequences: Sequence[TokenSequence], share: bool = True) -> tuple[Forest, dict[str, Tensor]]:
        """The flat row, and the pixels of its media. Those in a shared prefix are there once."""
        pixels = self._pixels([placed for sequence in sequences for placed in sequence.media])
        place = partial(self._positions, pixels) if pixels and self._rope_index else None
        forest = build_forest(sequences, self._upload, place, share)
        return forest, self._uploaded(joined([pixels[medium] for medium in forest.media]))

    def padded(self, sequences: Sequence[TokenSequence]) -> dict[str, Tensor]:
        media = [placed for sequence in sequences for placed in sequence.media]
        pixels = self._pixels(media)
        return self._uploaded(joined([pixels[placed.medium] for placed in media]) | token_types(sequences, pixels))

    def _pixels(self, media: Sequence[Placed]) -> dict[Medium, Pixels]:
        real = self._feed.take([placed for placed in media if placed.medium not in self._blank_pixels])
        return {placed.medium: (real.get(placed.medium) or self._blank_pixels[placed.medium]) for placed in media}

    def _positions(self, pixels: Mapping[Medium, Pixels], sequence: TokenSequence) -> NDArray[np.int64]:
        """[axis, token], by the model's own rule, on the host."""
        if not sequence.media or not self._rope_index:
            return np.arange(len(sequence))[None]
        own = [pixels[placed.medium] for placed in sequence.media]
        grids = joined([each._replace(inputs=_without_pixels(each.inputs)) for each in own])
        inputs: dict[str, Any] = {"input_ids": sequence.ids[None].astype(np.int64), **token_types([sequence], pixels)}
        positions, _ = self._rope_index(**{name: torch.from_numpy(array) for name, array in (inputs | grids).items()})
        return positions[:, 0].numpy()

    def _uploaded(self, arrays: Arrays) -> dict[str, Tensor]:
        return {name: self._upload(array) for name, array in arrays.items()}


def _without_pixels(inputs: Arrays) -> Arrays:
    return {name: array for name, array in inputs.items() if not name.startswith("pixel_")}
