"""The one path from token sequences to the log-probability of each label, or to a reward for each sequence."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedConfig

from tunewright.data.media import Media
from tunewright.data.sample import TokenSequence
from tunewright.devices import Device
from tunewright.models.anatomy import AnyModule, text_config, unwrap, vision_tower
from tunewright.models.reward import reward_head, rewards, to_judge
from tunewright.models.scoring.fused import FusedDecoder, can_fuse, fused_layers
from tunewright.models.scoring.library import FOREST_ATTENTION, LibraryDecoder
from tunewright.models.scoring.neftune import noisy
from tunewright.models.scoring.rerouting import rerouted
from tunewright.models.vision.attention import use_host_attention
from tunewright.models.vision.sight import Sight
from tunewright.models.vision.speedups import can_fuse_language_model
from tunewright.ops.forest import build_forest
from tunewright.ops.head import Head, LogitRule, Softmax, label_log_probs
from tunewright.ops.kernels import Kernels
from tunewright.ops.laid_out import LaidOutWeight
from tunewright.planning.memory import head_rows
from tunewright.planning.shape import KEEP_ALL, Recomputed, Route


def candidate_routes(config: PreTrainedConfig, longest: int) -> list[Route]:
    """The routes that nothing in the config rules out, fastest first. These faults would not show in a rehearsal."""
    text = config.get_text_config(decoder=True)
    routes = list(Route)
    if rope_depends_on_length(text, longest):
        return routes[routes.index(Route.SINGLE) :]
    if any(value for key, value in text.to_dict().items() if re.fullmatch(r"att\w*_p?drop(out)?(_prob)?", key)):
        return routes[routes.index(Route.PADDED) :]
    return (
        routes
        if (can_fuse if text is config else can_fuse_language_model)(config)
        else routes[routes.index(Route.FLAT) :]
    )


def rope_depends_on_length(config: PreTrainedConfig, longest: int) -> bool:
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
    """`media` is needed where the data has images or videos."""

    def __init__(
        self,
        model: nn.Module,
        route: Route,
        device: Device,
        dtype: torch.dtype,
        kernels: Kernels,
        media: Media | None = None,
    ) -> None:
        super().__init__()
        self.model, self.route, self.device, self.dtype, self.kernels = model, route, device, dtype, kernels
        # Whether every micro-batch must call the same modules, whatever media it has, as ranks that share weights do.
        self.lockstep = False
        # Evaluation puts a list here, to be given each batch's count of labels that were the likeliest token.
        self.hits: list[Tensor] | None = None
        self.neftune_alpha = 0.0
        inner, sees = unwrap(model), vision_tower(model) is not None
        layers = fused_layers(inner, dtype, kernels) if route is Route.FUSED else []
        self._projections = [projection for layer in layers for projection in layer.projections]
        self._laid_out_head: LaidOutWeight | None = None
        self._fused = FusedDecoder(inner, layers, dtype) if layers and not sees else None
        self._library = LibraryDecoder(inner, dtype, kernels, layers if sees else [])
        self._sight = Sight(inner, media, device.upload) if media else None
        # Only the eager one has every family's soft-cap and sinks. A tower keeps its own.
        if attention := {Route.FLAT: FOREST_ATTENTION, Route.STOCK: "eager"}.get(route):
            inner.set_attn_implementation({"text_config": attention} if sees else attention)
        if media and route.is_flat and device.card.is_host and device.card.bf16:
            use_host_attention(inner)

    @property
    def shares_prefixes(self) -> bool:
        """Under NEFTune each sample has noise of its own."""
        return not (self.neftune_alpha and self.model.training)

    def hold_in_float8(self) -> None:
        """The frozen weights of the fused layers. From here on only this scorer can run the model."""
        for projection in self._projections:
            projection.hold_in_float8(self.kernels.float8_product)

    def lay_out(self) -> None:
        """Copies the frozen weights of the fused layers and the head, which must not change from here on."""
        for projection in self._projections:
            projection.lay_out(self.kernels.lay_out)
        if reward_head(self.model) is None:
            weight = self._head(unwrap(self.model).get_output_embeddings()).weight
            if not weight.requires_grad:
                self._laid_out_head = LaidOutWeight(weight.to(self.dtype), self.kernels.lay_out)

    def start_replaying(self, most_rows: int) -> bool:
        """Whether the device and the layers can. No weight may move from here on."""
        record = self.device.recorder(self.kernels)
        return bool(self._fused and record and self._fused.start_replaying(record, most_rows))

    def stop_replaying(self) -> None:
        """Frees the recordings' memory."""
        if self._fused:
            self._fused.replay = None

    def prefetch(self, sequences: Sequence[TokenSequence]) -> None:
        """Starts decoding their media in the background. It may be called before or after the step at hand runs."""
        if self._sight:
            self._sight.prefetch(sequences)

    def forward(self, sequences: Sequence[TokenSequence], recomputed: Recomputed = KEEP_ALL) -> Tensor:
        """[label] in fp32, sequence after sequence. A reward model gives [sequence]."""
        if reward_head(self.model) is not None:
            sequences = [to_judge(each, getattr(text_config(self.model), "pad_token_id", None)) for each in sequences]
        together = self.route.is_flat or self.route is Route.PADDED
        batches = [sequences] if together else [[sequence] for sequence in sequences]
        scored = [self._score(batch, recomputed) for batch in batches]
        log_probs = scored[0] if len(scored) == 1 else torch.cat(scored)
        # Text reaches no trainable weight when only the tower is trained, and its gradient is then zero.
        return log_probs.requires_grad_() if self._sight and torch.is_grad_enabled() else log_probs

    def _score(self, sequences: Sequence[TokenSequence], recomputed: Recomputed) -> Tensor:
        upload, sight, surplus, judge = self.device.upload, self._sight, 0, reward_head(self.model)
        assert sight or not any(sequence.media for sequence in sequences), "this scorer was given no `media`"
        if sight and self.lockstep:
            sequences, surplus = sight.with_every_kind(sequences)
        if self.route.is_flat:
            share = self.shares_prefixes
            forest, pixels = (
                sight.forest(sequences, share) if sight else (build_forest(sequences, upload, share=share), {})
            )
            targets = forest.targets
            with self._noise(np.repeat(forest.lengths, np.diff(forest.segments.query_bounds))):
                if self._fused:
                    states = self._fused(forest, recomputed)
                else:
                    states = self._library.on_forest(forest, pixels, recomputed)
        else:
            targets = upload(np.concatenate([each.ids[each.labelled] for each in sequences], dtype=np.int64))
            pixels = sight.padded(sequences) if sight else {}
            own_head = self.route is Route.STOCK and judge is None
            with self._noise(np.array([[len(sequence)] for sequence in sequences])):
                states = self._library.on_padded(sequences, pixels, upload, recomputed, own_head)
        real = len(targets) - surplus
        return self._through_head(states, targets, real) if judge is None else rewards(judge, states)[:real]

    def _noise(self, lengths: NDArray[np.int64]) -> AbstractContextManager[object]:
        if self.shares_prefixes:
            return nullcontext()
        return noisy(unwrap(self.model).get_input_embeddings(), self.neftune_alpha, self.device.upload(lengths))

    def _through_head(self, states: Tensor, targets: Tensor, real: int) -> Tensor:
        """Only the first `real` labels count."""
        guesses: list[Tensor] = []

        def guessing(logits: Tensor, labels: Tensor, rule: LogitRule) -> Tensor:
            guesses.append(logits.argmax(-1))  # before the softmax overwrites them
            return self.kernels.softmax(logits, labels, rule)

        if self.route is Route.STOCK:
            guesses += [] if self.hits is None else [states.argmax(-1)]
            log_probs = states.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]
        else:
            layer = unwrap(self.model).get_output_embeddings()
            softmax = self.kernels.softmax if self.hits is None else guessing
            with rerouted({layer: partial(self._log_probs, layer, softmax)}):
                log_probs = layer(states, targets)
        if self.hits is not None:
            self.hits.append((torch.cat(guesses) == targets)[:real].sum())
        return log_probs if real == len(targets) else log_probs[:real].clone()  # FSDP warns of a view

    def _log_probs(self, layer: AnyModule, softmax: Softmax, hidden: Tensor, targets: Tensor) -> Tensor:
        head = self._head(layer)
        return label_log_probs(hidden.to(self.dtype), targets, head, head_rows(len(head.weight)), softmax)

    def _head(self, layer: AnyModule) -> Head:
        row_ids = rows = None
        if isinstance(layer, TrainableTokensWrapper):
            tokens, layer = layer.token_adapter, layer.original_module
            row_ids = self.device.upload(np.array(tokens.token_indices["default"], np.int64))
            rows = tokens.trainable_tokens_delta["default"]
        return Head(layer.weight, layer.bias, _logit_rule(text_config(self.model)), row_ids, rows, self._laid_out_head)
