"""Chooses each row's next token. A row draws from its own generator, so its neighbours never change its answer."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from tunewright.errors import DeviceError
from tunewright.inference.generation.request import Generation


def choose_tokens(logits: Tensor, rows: Sequence[Generation]) -> list[int]:
    """logits [row, vocabulary], which may be overwritten."""
    logits = logits.float()
    alike = defaultdict(list)
    for index, row in enumerate(rows):
        _penalise(logits[index], row)
        if row.sampling.temperature:
            alike[row.sampling.temperature, row.sampling.top_k, row.sampling.top_p].append(index)
    best, tokens = logits.max(-1)
    if not best.isfinite().all():
        raise DeviceError("The model's output is not finite.", "Set infer_dtype: bfloat16, or float32.")
    for (temperature, top_k, top_p), indices in alike.items():
        draws = logits.new_tensor([rows[index].chance.random() for index in indices])
        # Shifted first, so that a tiny temperature cannot overflow.
        scores = (logits[indices] - best[indices, None]) / max(temperature, 1e-30)
        tokens[indices] = _draw(scores, top_k, top_p, draws)
    return tokens.tolist()


def _draw(scores: Tensor, top_k: int, top_p: float, draws: Tensor) -> Tensor:
    """Inverts each row's cumulative distribution at its draw, which lies in [0, 1]."""
    candidates = None
    if top_k or top_p < 1:
        scores, candidates = scores.topk(min(top_k or scores.shape[1], scores.shape[1]))
    shares = scores.softmax(-1)
    if top_p < 1:
        shares[:, 1:].masked_fill_(shares.cumsum(-1)[:, :-1] >= top_p, 0)
    reached = shares.cumsum(-1)
    chosen = (reached < draws.clamp(min=1e-30)[:, None] * reached[:, -1:]).sum(-1)
    return chosen if candidates is None else candidates.gather(1, chosen[:, None])[:, 0]


def _penalise(logits: Tensor, row: Generation) -> None:
    """The repetition penalty is transformers', and counts the prompt. The other two are OpenAI's, and do not."""
    sampling = row.sampling
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor([*{*row.request.prompt, *row.counts}], device=logits.device)
        scores = logits[seen]
        logits[seen] = torch.where(scores < 0, scores * penalty, scores / penalty)
    if row.counts and (sampling.presence_penalty or sampling.frequency_penalty):
        counts = logits.new_tensor([*row.counts.values()])
        logits[[*row.counts]] -= counts * sampling.frequency_penalty + sampling.presence_penalty
