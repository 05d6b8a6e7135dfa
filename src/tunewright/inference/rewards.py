"""A reward model, loaded and ready to score by the path that trained it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from tunewright.data.media import load_media
from tunewright.data.sample import Kind, TokenSequence
from tunewright.devices import Device
from tunewright.errors import DataError
from tunewright.inference.chat.chats import Chats
from tunewright.inference.generation.engine import PromptTooLong
from tunewright.inference.model import (
    CARD_PROMPT_TOKENS,
    HOST_PROMPT_TOKENS,
    Messages,
    context_length,
    inference_dtype,
    prompt_kernels,
)
from tunewright.inference.weights import Weights
from tunewright.models.reward import require_reward_model
from tunewright.models.scoring.scorer import Scorer, candidate_routes
from tunewright.models.tuning.trainable import tune_structure
from tunewright.models.weights.loading import place, skeleton_of
from tunewright.models.weights.quantization import keep_differentiable
from tunewright.recipe import Recipe, TuningSettings
from tunewright.training.micro_batches import cut
from tunewright.training.rehearsal import Rehearsal


class RewardModel:
    """`kinds` are the media that `rewards` will meet."""

    def __init__(self, recipe: Recipe, device: Device, kinds: Sequence[Kind] = ()) -> None:
        self.chats = Chats(recipe)
        weights, dtype = Weights(recipe, self.chats.encoder), inference_dtype(recipe, device)
        require_reward_model(config := weights.config, weights.adapters)
        self.context = context_length(config, recipe)
        media = load_media(recipe.model, recipe.encoding, kinds) if kinds else None
        tune = partial(tune_structure, settings=TuningSettings(), adapters=weights.adapters)
        with torch.device("meta"):
            skeleton = tune(skeleton_of(config))
        route = Rehearsal(config, skeleton, tune, media).fastest_route(candidate_routes(config, self.context))
        model = weights.adapted(weights.base(dtype).requires_grad_(False))
        keep_differentiable(model)
        place(model, device.torch_device, dtype)
        self._scorer = Scorer(model, route, device, dtype, prompt_kernels(config, device, dtype), media).eval()
        self._budget = HOST_PROMPT_TOKENS if device.card.is_host else CARD_PROMPT_TOKENS

    def score(self, items: Sequence[Messages | str], max_length: int | None = None) -> list[float]:
        """Each is a conversation that ends on an answer, or text that already has the template's frame."""
        sequences = [self._tokens(item).prefix(max_length or self.context + 1) for item in items]
        if any(len(sequence) > self.context for sequence in sequences):
            raise PromptTooLong(f"A text is longer than the model's context of {self.context:,} tokens.")
        return self.rewards([TokenSequence(each.ids, np.ones(len(each), np.bool_)) for each in sequences])

    @torch.no_grad()
    def rewards(self, sequences: Sequence[TokenSequence]) -> list[float]:
        found: dict[int, float] = {}
        for batch in cut([(each,) for each in sequences], self._budget, self._scorer.route) if sequences else ():
            found.update(zip(map(id, batch.sequences), self._scorer(batch.sequences).tolist(), strict=True))
        return [found[id(sequence)] for sequence in sequences]

    def _tokens(self, item: Messages | str) -> TokenSequence:
        if not isinstance(item, str):
            return self.chats.finished(item)
        try:
            item.encode()
        except UnicodeEncodeError:
            raise DataError("A text holds half of a surrogate pair, which is not a character.") from None
        ids = np.array(self.chats.encoder.tokenizer.encode(item, add_special_tokens=False, verbose=False), np.int32)
        if not len(ids):
            raise DataError("An empty text has no reward.")
        return TokenSequence(ids, np.zeros(len(ids), np.bool_))
