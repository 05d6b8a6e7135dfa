"""Finds template tokens that a base model never saw, such as its end-of-turn token.

LoRA leaves the embedding and the head frozen, so it cannot learn to write such a token, and the model never stops.
Pre-training leaves a mark on their rows: all unseen tokens are pushed the same way in the head, so their rows end up
parallel, and nothing but weight decay touches them in the embedding.
"""

import logging
from collections.abc import Sequence

import torch
from torch.nn.functional import normalize
from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

PARALLEL = 0.998  # cosine of two head rows. SmolLM2-135M's end of turn: 0.9999 in the base model, 0.991 once tuned
DECAYED = 0.1  # of the median row's length


@torch.no_grad()
def untrained_tokens(model: PreTrainedModel, tokens: Sequence[int]) -> list[int]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not tokens or head is None:
        return []

    rows = normalize(head.weight[list(tokens)].float(), dim=1)
    cosines = torch.cat([rows @ normalize(part.float(), dim=1).T for part in head.weight.split(4096)], 1)
    nearest_other = cosines.topk(2).values[:, 1]
    typical = embedding.weight[:: max(1, len(embedding.weight) // 1024)].float().norm(dim=1).median()
    decayed = embedding.weight[list(tokens)].float().norm(dim=1) < DECAYED * typical
    untrained = [token for token, mark in zip(tokens, (nearest_other > PARALLEL) | decayed, strict=True) if mark]
    if untrained:
        logger.info("The base model never trained the template's tokens %s, so their rows are trained too.", untrained)
    return untrained
