"""Runs a model's own layers: on a flat row through transformers' attention registry, or on padded batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from tunewright.data.sample import TokenSequence
from tunewright.models.anatomy import AnyModule, decoder_layers, sliding_window, vision_tower
from tunewright.models.scoring.fused import FusedLayer
from tunewright.models.scoring.rerouting import Forward, recomputing, rerouted
from tunewright.models.vision.speedups import FusedLanguageModel, Tower
from tunewright.ops.attention import AttentionRule
from tunewright.ops.forest import Forest, Segments, Upload
from tunewright.ops.kernels import Kernels
from tunewright.planning.shape import Recomputed

FOREST_ATTENTION = "tunewright_forest"
Forwards = Mapping[nn.Module, Forward] | None


def attention_rule(module: AnyModule, query: Tensor, options: dict[str, Any]) -> AttentionRule:
    """From what a layer passes to its attention function. Some families put their window only in the mask."""
    stated = "sliding_window" in options
    window = options["sliding_window"] if stated else sliding_window(module.config, module.layer_idx)
    return AttentionRule(options.get("scaling") or query.shape[-1] ** -0.5, window, options.get("softcap"))


def _forest_attention(
    module: AnyModule,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    forest: tuple[Segments, Kernels, torch.dtype],
    dropout: float = 0.0,
    **options: Any,
) -> tuple[Tensor, None]:
    """[1, heads, row, d] -> [1, row, heads, d]. transformers builds no mask for a name that it does not know."""
    if dropout or attention_mask is not None or options.get("s_aux") is not None:
        raise NotImplementedError("attention dropout, masks and sinks need padded batches")
    segments, kernels, dtype = forest
    rule = attention_rule(module, query, options)
    query, key, value = (states[0].transpose(0, 1).to(dtype) for states in (query, key, value))
    return kernels.attention(query, key, value, segments, rule)[None], None


class LibraryDecoder:
    """With `fused`, for a model with a tower, our layers run inside the model's own forward."""

    def __init__(
        self, model: PreTrainedModel, dtype: torch.dtype, kernels: Kernels, fused: Sequence[FusedLayer]
    ) -> None:
        self.model, self.dtype, self.kernels = model, dtype, kernels
        self.layers = decoder_layers(model)
        self._tower = None if vision_tower(model) is None else Tower(model, dtype, bool(fused))
        self._fused = FusedLanguageModel(model, fused, dtype) if fused else None
        AttentionInterface.register(FOREST_ATTENTION, _forest_attention)

    def on_forest(self, forest: Forest, pixels: Mapping[str, Tensor], recomputed: Recomputed) -> Tensor:
        """The head's input behind each label: [label, hidden]."""
        inputs: dict[str, Any] = {
            "input_ids": forest.ids[None],
            "position_ids": forest.positions.unsqueeze(-2),
            **pixels,
        }
        if self._fused:
            # transformers takes a mask with four axes as it is, and builds none. The fused layers read none.
            inputs["attention_mask"] = forest.ids.new_ones(1, 1, 1, 1, dtype=torch.bool)
            hidden = self._hidden_states(inputs, recomputed, self._fused.forwards(forest, recomputed))[0]
            return hidden if self._fused.thins(forest) else hidden.index_select(0, forest.label_rows)
        inputs["forest"] = forest.segments, self.kernels, self.dtype
        return self._hidden_states(inputs, recomputed)[0].index_select(0, forest.label_rows)

    def on_padded(
        self,
        sequences: Sequence[TokenSequence],
        pixels: Mapping[str, Tensor],
        upload: Upload,
        recomputed: Recomputed,
        logits: bool = False,
    ) -> Tensor:
        """The head's input behind each label, or with `logits` its output."""
        shape = len(sequences), max(map(len, sequences))
        ids, real, labelled = np.zeros((3, *shape), np.int64)
        for row, sequence in enumerate(sequences):
            end = len(sequence)
            ids[row, :end], real[row, :end], labelled[row, :end] = sequence.ids, 1, sequence.labelled
        inputs = {"input_ids": upload(ids), "attention_mask": upload(real), **pixels}
        states = self._forward(inputs, recomputed).logits if logits else self._hidden_states(inputs, recomputed)
        return states.flatten(0, 1).index_select(0, upload(np.flatnonzero(labelled) - 1))

    def _hidden_states(self, inputs: dict[str, Any], recomputed: Recomputed, fused: Forwards = None) -> Tensor:
        """Runs the whole model, so that whatever it does before its head is done, and hands the head no rows."""
        taken = []

        def take(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            taken.append(arguments[0])
            return arguments[0][:, :0].detach()

        with self.model.get_output_embeddings().register_forward_pre_hook(take):
            self._forward(inputs, recomputed, fused)
        (hidden,) = taken
        return hidden

    def _forward(self, inputs: dict[str, Any], recomputed: Recomputed, fused: Forwards = None) -> Any:
        forget_longest_sequence(self.model)
        autocast = torch.autocast(inputs["input_ids"].device.type, self.dtype, enabled=self.dtype != torch.float32)
        # transformers' own switch recomputes all the layers or none, and not those of remote code.
        lowest = self.layers[: recomputed.layers]
        forwards = dict(fused or {layer: recomputing(layer.forward, recomputed.on_host) for layer in lowest})
        with autocast, rerouted(forwards | (self._tower.forwards(recomputed.layers) if self._tower else {})):
            return self.model(**inputs, use_cache=False, return_dict=True)


def forget_longest_sequence(model: PreTrainedModel) -> None:
    """Dynamic RoPE keeps the scale of the longest sequence so far, until a short one resets it."""
    rotary = getattr(model.base_model if vision_tower(model) is None else model.get_decoder(), "rotary_emb", None)
    if rotary is not None and getattr(rotary, "rope_type", None) == "dynamic":
        origin = rotary.inv_freq.new_zeros(1, 1)
        rotary(origin, origin.long())
