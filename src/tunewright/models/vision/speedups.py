"""Stand-ins for some of a vision model's forwards. Its own forward still calls each module, in its own order."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedConfig

from tunewright.models.anatomy import AnyModule, decoder_layers, tower_layers
from tunewright.models.scoring.fused import FusedLayer, can_fuse
from tunewright.models.scoring.projection import Projection
from tunewright.models.scoring.rerouting import Forward, patch_convolutions, recomputing, rerouted
from tunewright.ops.forest import Forest
from tunewright.planning.shape import Recomputed

# Llama's shape, with positions on three axes. The model's own code turns those into cosines and sines.
THREE_AXIS_FAMILIES = ("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text")


def can_fuse_language_model(config: PreTrainedConfig) -> bool:
    text = config.get_text_config(decoder=True)
    return can_fuse(text) or (text.model_type in THREE_AXIS_FAMILIES and text.hidden_act == "silu")


class Tower:
    """Patches are embedded by a matmul, and the tower is recomputed in the same share as the language model."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, fused: bool) -> None:
        self._convolutions = patch_convolutions(model)
        self._depth = len(decoder_layers(model))
        self._layers = {layer: _adapted_linears(layer, dtype) if fused else {} for layer in tower_layers(model)}

    def forwards(self, recomputed_layers: int) -> dict[nn.Module, Forward]:
        count = math.ceil(len(self._layers) * min(1, recomputed_layers / self._depth))
        forwards = dict(self._convolutions)
        for index, (layer, linears) in enumerate(self._layers.items()):
            # Rerouted inside, so that a layer that is recomputed runs the same code again.
            forward = partial(_run_with, linears, layer.forward)
            trains = any(parameter.requires_grad for parameter in layer.parameters())
            forwards[layer] = recomputing(forward) if trains and index < count else forward
        return forwards


def _adapted_linears(layer: nn.Module, dtype: torch.dtype) -> dict[nn.Module, Forward]:
    projections = {module: Projection([module], dtype) for module in layer.modules() if isinstance(module, lora.Linear)}
    return {module: partial(_project, each) for module, each in projections.items() if each.joined}


def _project(projection: Projection, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return projection(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def _run_with(forwards: Mapping[nn.Module, Forward], forward: Forward, *arguments: Any, **keywords: Any) -> Any:
    with rerouted(forwards):
        return forward(*arguments, **keywords)


class FusedLanguageModel:
    """Fused layers inside the stock decoder, which goes on doing whatever it does between them."""

    def __init__(self, model: AnyModule, layers: Sequence[FusedLayer], dtype: torch.dtype) -> None:
        self._layers, self._dtype = layers, dtype
        # Qwen3-VL adds to the image tokens after each of its first layers, which must then keep every row.
        self._may_thin = len(getattr(model.config.vision_config, "deepstack_visual_indexes", ())) < len(self._layers)

    def thins(self, forest: Forest) -> bool:
        """Whether the last layer leaves only the rows behind labels."""
        return self._may_thin and len(forest.label_rows) <= len(forest.ids)

    def forwards(self, forest: Forest, recomputed: Recomputed) -> dict[nn.Module, Forward]:
        keep = forest.label_rows if self.thins(forest) else None
        return {
            fused.layer: partial(self._run, fused, forest, keep if fused is self._layers[-1] else None, recomputed)
            for fused in self._layers
        }

    def _run(
        self, fused: FusedLayer, forest: Forest, keep: Tensor | None, recomputed: Recomputed, x: Tensor, **keywords: Any
    ) -> Tensor:
        cos, sin = (table[0].unsqueeze(1).to(self._dtype) for table in keywords["position_embeddings"])
        with torch.autocast(x.device.type, enabled=False):
            x = fused(x[0], cos, sin, forest.segments, keep, recomputed)
        return torch.ops.aten._unsafe_view(x, (1, *x.shape))  # FSDP warns of a view, and nothing else holds this one
