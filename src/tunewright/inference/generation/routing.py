"""Picks the fastest runner that gives the stock model's logits, by trying each on a miniature of the model."""

import logging

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tunewright.devices import CpuDevice
from tunewright.inference.generation.request import Generation, Request, Sampling
from tunewright.inference.generation.runners import Flat, Separate, Shelved
from tunewright.models.miniature import VOCABULARY, miniatures, stir
from tunewright.models.scoring.scorer import rope_depends_on_length
from tunewright.models.weights.loading import skeleton_of
from tunewright.ops.twin_check import relative_error

logger = logging.getLogger(__name__)

SAME_FUNCTION = 1e-4


def fastest_runner(config: PreTrainedConfig, context: int) -> type[Separate]:
    # Such positions follow the longest row of a batch, which a short trial would not show.
    if not rope_depends_on_length(config.get_text_config(decoder=True), context):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            for model in miniatures(config, skeleton_of(config)):
                stir(model)
                model.eval().set_attn_implementation("eager")
                if found := next((runner for runner in (Flat, Shelved) if _agrees(runner, model)), None):
                    return found
                if _agrees(Separate, model):  # so the miniature is sound, and a larger one would fare no better
                    break
    logger.info("This %s model cannot be batched, so its answers take turns token by token.", config.model_type)
    return Separate


@torch.inference_mode()
def _agrees(kind: type[Separate], model: PreTrainedModel) -> bool:
    """Two rows that share a prefix, and one that joins them late, all longer than the miniature's windows."""
    texts = torch.randint(4, VOCABULARY, (3, 28))
    texts[1, :9] = texts[0, :9]
    rows = [
        Generation(Request(text[:end].tolist(), Sampling()), lambda *_: "", (), 64)
        for text, end in zip(texts, (25, 14, 19), strict=True)
    ]
    device, errors = CpuDevice(), []
    try:
        stock = model(input_ids=texts, use_cache=False).logits
        runner = kind(model, device, device.plain_kernels())
        for joining in rows[:2], None, rows[2:], None:
            served, logits = (joining, runner.start(joining)) if joining else runner.advance()
            for row, scores in zip(served, logits, strict=True):
                index, length = rows.index(row), len(row.request.prompt) + len(row.tokens)
                errors.append(relative_error(scores, stock[index, length - 1]))
                row.tokens.append(int(texts[index, length]))
    except Exception:
        logger.debug("%s fails on the miniature", kind.__name__, exc_info=True)
        return False
    return all(error < SAME_FUNCTION for error in errors)
