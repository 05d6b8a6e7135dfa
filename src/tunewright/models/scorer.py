"""The one path from token sequences to the log-probability of each label."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedConfig

from tunewright.data.sample import TokenSequence
from tunewright.devices import Device
from tunewright.models.anatomy import AnyModule, text_config, unwrap
from tunewright.models.fused import FusedDecoder, can_fuse
from tunewright.models.library import FOREST_ATTENTION, LibraryDecoder
from tunewright.models.rerouting import rerouted
from tunewright.ops.forest import build_forest
from tunewright.ops.head import Head, LogitRule, label_log_probs
from tunewright.ops.kernels import Kernels
from tunewright.planning.memory import head_rows
from tunewright.planning.shape import Route


def candidate_routes(config: PreTrainedConfig, longest: int) -> list[Route]:
    """The routes that nothing in the config rules out, fastest first. These faults would not show in a rehearsal."""
    text = config.get_text_config(decoder=True)
    routes = list(Route)
    if _rope_depends_on_length(text, longest):
        return routes[routes.index(Route.SINGLE) :]
    if any(value for key, value in text.to_dict().items() if re.fullmatch(r"att\w*_p?drop(out)?(_prob)?", key)):
        return routes[routes.index(Route.PADDED) :]
    return routes if can_fuse(config) else routes[routes.index(Route.FLAT) :]


def _rope_depends_on_length(config: PreTrainedConfig, longest: int) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if parameters.get("rope_type") == "dynamic" and longest > config.max_position_embeddings:
            return True
        if parameters.get("rope_type") == "longrope" and longest > parameters["original_max_position_embeddings"]:
            return True
    return False


def _logit_rule(config: PreTrainedConfig) -> LogitRule:
    """The names that transformers' families use. A family with another fails the rehearsal and keeps its own head."""

    def setting(name: str, default: float) -> float:
        return getattr(config, name, None) or default

    scale = setting("logit_scale", 1) * setting("lm_head_multiplier", 1) / setting("logits_scaling", 1)
    return LogitRule(scale, setting("final_logit_softcapping", 0) or setting("logits_soft_cap", 0) or None)


class Scorer(nn.Module):
    def __init__(self, model: nn.Module, route: Route, device: Device, dtype: torch.dtype, kernels: Kernels) -> None:
        super().__init__()
        self.model, self.route, self.device, self.dtype, self.kernels = model, route, device, dtype, kernels
        inner = unwrap(model)
        self._fused = FusedDecoder(inner, dtype, kernels) if route is Route.FUSED else None
        self._library = LibraryDecoder(inner, dtype, kernels)
        if route is Route.FLAT:
            inner.set_attn_implementation(FOREST_ATTENTION)
        elif route is Route.STOCK:
            inner.set_attn_implementation("eager")  # the only one that has every family's soft-cap and sinks

    def forward(self, sequences: Sequence[TokenSequence], recomputed_layers: int = 0) -> Tensor:
        """[label] in fp32, sequence after sequence."""
        upload = self.device.upload
        if self.route.is_flat:
            forest = build_forest(sequences, upload)
            hidden = (self._fused or self._library.on_forest)(forest, recomputed_layers)
            return self._through_head(hidden, forest.targets)

        targets = upload(np.concatenate([sequence.ids[sequence.labelled] for sequence in sequences], dtype=np.int64))
        batches = [sequences] if self.route is Route.PADDED else [[sequence] for sequence in sequences]
        own_head = self.route is Route.STOCK
        states = torch.cat([self._library.on_padded(batch, upload, recomputed_layers, own_head) for batch in batches])
        if own_head:
            return states.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]
        return self._through_head(states, targets)

    def _through_head(self, hidden: Tensor, targets: Tensor) -> Tensor:
        layer = unwrap(self.model).get_output_embeddings()
        with rerouted({layer: partial(self._log_probs, layer)}):
            return layer(hidden, targets)

    def _log_probs(self, layer: AnyModule, hidden: Tensor, targets: Tensor) -> Tensor:
        rule = _logit_rule(text_config(self.model))
        if isinstance(layer, TrainableTokensWrapper):
            tokens, base = layer.token_adapter, layer.original_module
            row_ids = self.device.upload(np.array(tokens.token_indices["default"], np.int64))
            head = Head(base.weight, base.bias, rule, row_ids, tokens.trainable_tokens_delta["default"])
        else:
            head = Head(layer.weight, layer.bias, rule)
        return label_log_probs(hidden.to(self.dtype), targets, head, head_rows(len(head.weight)), self.kernels.softmax)
