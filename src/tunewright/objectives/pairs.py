"""Losses on a chosen and a rejected answer. Tensors are [pair, 2], the chosen first, or [pair]."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from tunewright.data import Samples
from tunewright.objectives.base import Objective, Scored
from tunewright.planning.memory import SHARED_TOKEN_COST
from tunewright.planning.shape import Route
from tunewright.recipe import PreferenceSettings

NEARLY_CERTAIN = -1e-7  # a mean log-probability of 0 has infinite odds


class Pairs(Objective):
    def largest_groups(self, samples: Samples, route: Route) -> NDArray[np.integer]:
        if route.is_flat:
            prompts = (samples.tokens - samples.labels) / 2
            return samples.labels + np.ceil(prompts * (1 + SHARED_TOKEN_COST)).astype(np.int32)
        return 2 * samples.longest if route is Route.PADDED else samples.tokens


class Reward(Pairs):
    """Bradley and Terry's model: the chosen answer wins with the sigmoid of its lead in reward."""

    figures = ("loss", "rewards/chosen", "rewards/rejected", "rewards/margins", "accuracy")

    def sums(self, batch: Scored, baseline: Tensor) -> Tensor:
        rewards = batch.scores.view(-1, 2)
        return _summed(-logsigmoid(_lead(rewards)), *_compared(rewards))


class DirectPreference(Pairs):
    """DPO and its relatives. The reward is beta times the log-probability, less the reference's if there is one."""

    def __init__(self, settings: PreferenceSettings) -> None:
        self.settings, self.needs_reference = settings, settings.needs_reference("dpo")
        self.figures = ("loss", "rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")
        self.figures += ("logps/chosen", "logps/rejected")
        if settings.pref_loss == "orpo":
            self.figures += ("sft_loss", "odds_ratio_loss")

    def sums(self, batch: Scored, baseline: Tensor) -> Tensor:
        kind, beta, smoothing = self.settings.pref_loss, self.settings.pref_beta, self.settings.dpo_label_smoothing
        log_probs, (lengths, references, _) = batch.log_probs(), batch.facts()
        supervised = -log_probs[:, 0] / lengths[:, 0]
        if kind in ("ipo", "orpo", "simpo"):
            log_probs, references = log_probs / lengths, references / lengths
        ratios = log_probs - references if self.needs_reference else log_probs
        lead, parts = _lead(ratios), []
        if kind == "sigmoid":
            losses = -(1 - smoothing) * logsigmoid(beta * lead) - smoothing * logsigmoid(-beta * lead)
        elif kind == "hinge":
            losses = (1 - beta * lead).relu()
        elif kind == "ipo":
            losses = (lead - 1 / (2 * beta)).square()
        elif kind == "simpo":
            losses = -logsigmoid(beta * lead - self.settings.simpo_gamma)
        else:
            log_odds = log_probs - (-log_probs.clamp(max=NEARLY_CERTAIN).expm1()).log()
            parts = [supervised, -logsigmoid(_lead(log_odds))]
            losses = supervised + beta * parts[1]
        losses = losses + self.settings.pref_ftx * supervised
        return _summed(losses, *_compared(beta * ratios), *log_probs.unbind(1), *parts)


def _lead(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]


def _compared(rewards: Tensor) -> list[Tensor]:
    return [*rewards.unbind(1), _lead(rewards), (_lead(rewards) > 0).float()]


def _summed(losses: Tensor, *figures: Tensor) -> Tensor:
    return torch.stack([losses, *map(Tensor.detach, figures)]).sum(1)
