"""Whether an export still is the tuned model. Logits are computed in fp32, so only the weights can make them differ."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tunewright.data.conversation import Conversation
from tunewright.data.encoding import Encoder
from tunewright.data.encoding.encoder import ChatEncoder
from tunewright.data.media import image_uri
from tunewright.data.sample import Medium, TokenSequence
from tunewright.errors import RecipeError, TunewrightError
from tunewright.models.anatomy import decoder_layers
from tunewright.models.scoring.rerouting import rerouted

logger = logging.getLogger(__name__)

TEXT = "The ferry leaves at 7:40, so we should be at the quay by half past. How long is the walk? 请用中文回答。"
# Of the logits' spread. Rounding merged weights to bf16 moves the logits by about a hundredth.
MOST_DRIFT = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.05}
LEAST_KEPT, NEARLY_ALL = 0.5, 0.9  # of the adapter's effect
LEAST_EFFECT = 1e-3  # below which the adapter has changed nothing worth keeping
PROBE_TOKENS = 32  # the model runs three times, in fp32 on the CPU
HEAD_ROWS = 1024  # widened at a time


@dataclass(frozen=True)
class Drift:
    """Root mean squares of differences in logits, as shares of the tuned model's spread."""

    drift: float  # of the export from the tuned model
    effect: float  # of the tuned model from its base
    kept: float  # the share of that effect which the export has

    @classmethod
    def of(cls, base: Tensor, tuned: Tensor, exported: Tensor) -> Self:
        tuned, exported = (logits[:, : base.shape[1]] for logits in (tuned, exported))  # an adapter may add tokens
        if not tuned.isfinite().all():
            raise TunewrightError(
                "The tuned model's output is not finite, so nothing was exported.",
                "Its weights or its adapter's hold NaN or infinity. Export an earlier checkpoint.",
            )
        spread, effect = tuned.norm(), tuned - base
        kept = ((exported - base) * effect).sum() / effect.square().sum() if effect.any() else 1.0
        return cls(float((exported - tuned).norm() / spread), float(effect.norm() / spread), float(kept))

    def require_small(self, dtype: torch.dtype) -> None:
        wider = "float16 or float32" if dtype == torch.bfloat16 else "float32"
        remedy = f"Set infer_dtype: {wider}, to round less."
        if dtype == torch.float32:
            remedy = "Serve the adapter unmerged."
        discarded = "The export was read back and discarded"
        if not self.drift <= MOST_DRIFT[dtype]:
            raise TunewrightError(f"{discarded}: its logits differ from the tuned model's by {self.drift:.1%}.", remedy)
        if self.effect > LEAST_EFFECT and self.kept < NEARLY_ALL:
            loss = f"keeps only {max(0, self.kept):.0%} of what the adapter changes."
            if self.kept < LEAST_KEPT:
                raise TunewrightError(f"{discarded}: it {loss}", remedy)
            logger.warning("The export %s %s", loss, remedy)


def probe(encoder: Encoder) -> TokenSequence:
    if not isinstance(encoder, ChatEncoder):
        return encoder.prompt(TEXT)
    return encoder.prompt(Conversation([{"role": "user", "content": TEXT}]))


def probe_inputs(encoder: Encoder) -> dict[str, Any]:
    """A prompt with an image, if the model takes one. Of text, the start and the end are enough."""
    if isinstance(encoder, ChatEncoder) and encoder.media and "image" in encoder.media.token_ids:
        with suppress(RecipeError):  # without the vision extra, no adapter was trained on images
            encoder.media.marker("image")
            from PIL import Image

            media = (Medium("image", (image_uri(Image.radial_gradient("L").resize((128, 64))),)),)
            asked = Conversation([{"role": "user", "content": f"<image>{TEXT}"}], media=media)
            return encoder.generation_inputs([encoder.prompt(asked)])
    ids, half = probe(encoder).ids.astype(np.int64), PROBE_TOKENS // 2
    return {"input_ids": np.delete(ids, slice(half, -half))[None]}


@torch.no_grad()
def exact_logits(model: PreTrainedModel, inputs: dict[str, Any]) -> Tensor:
    """[token, vocabulary], centred. One layer at a time is held in fp32."""
    layers = decoder_layers(model)
    inside = {module for layer in layers for module in layer.modules()}
    others = [module for module in model.modules() if module not in inside and [*module.parameters(recurse=False)]]
    with rerouted({module: _widened(module) for module in [*layers, *others]}):
        logits = model(**{name: torch.from_numpy(array) for name, array in inputs.items()}, use_cache=False).logits[0]
    return logits - logits.mean(-1, keepdim=True)


def _widened(module: nn.Module) -> Callable[..., Any]:
    """Its forward in fp32. The embedding and the head are a model's largest weights, and are never widened whole."""
    if type(module) is nn.Embedding:
        return lambda ids: module.weight[ids].float()
    if type(module) is nn.Linear and module.bias is None:
        return lambda x: torch.cat([x.float() @ rows.float().T for rows in module.weight.split(HEAD_ROWS)], -1)
    return partial(_in_fp32, module, module.forward)


def _in_fp32(module: nn.Module, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    stored = {weight: weight.data for weight in module.parameters()}
    try:
        for weight in stored:
            weight.data = weight.data.float()
        narrow = (torch.float16, torch.bfloat16)
        return forward(*(x.float() if getattr(x, "dtype", None) in narrow else x for x in inputs), **options)
    finally:
        for weight, data in stored.items():
            weight.data = data
