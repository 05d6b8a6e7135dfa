"""KTO: a desirable answer should gain on the reference by more than answers do in general, and any other by less.

That baseline is the model's divergence from the reference, estimated on mismatched answers. It is taken over the whole
step, on all ranks, so that it does not depend on how the step is cut.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tunewright.data.sample import Sample
from tunewright.objectives.base import Objective, Scored
from tunewright.recipe import PreferenceSettings

SIDES = ("chosen", "rejected")


class Kto(Objective):
    figures = ("loss", "kl", *(f"{kind}/{side}" for kind in ("share", "rewards", "logps") for side in SIDES))
    needs_reference = surveys = True

    def __init__(self, settings: PreferenceSettings) -> None:
        self.settings = settings

    def groups(self, samples: Sequence[Sample]) -> list[Sample]:
        return [sample[:1] for sample in samples]

    def surveyed(self, samples: Sequence[Sample]) -> list[Sample]:
        return [sample[1:] for sample in samples]

    def survey(self, batch: Scored) -> Tensor:
        _, references, _ = batch.facts()
        return (batch.log_probs() - references).sum()

    def sums(self, batch: Scored, baseline: Tensor) -> Tensor:
        settings, divergence = self.settings, baseline.clamp(min=0)
        log_probs, (lengths, references, good) = batch.log_probs()[:, 0], batch.facts()[..., 0]
        rewards, bad = settings.pref_beta * (log_probs - references), 1 - good
        gains = rewards - settings.pref_beta * divergence
        if_good = settings.kto_chosen_weight * (-gains).sigmoid() - settings.pref_ftx * log_probs / lengths
        losses = good * if_good + bad * settings.kto_rejected_weight * gains.sigmoid()
        by_side = [side * values.detach() for values in (rewards, log_probs) for side in (good, bad)]
        return torch.stack([losses, divergence.expand_as(losses), good, bad, *by_side]).sum(1)

    def report(self, means: dict[str, float]) -> dict[str, float]:
        """Each side's figures are means over its own answers, and are left out when it had none."""
        shares = {side: share for side in SIDES if (share := means[f"share/{side}"])}
        logged = {"loss": means["loss"], "kl": means["kl"]}
        for side, share in shares.items():
            logged |= {name: means[name] / share for name in (f"rewards/{side}", f"logps/{side}")}
        if len(shares) == len(SIDES):
            logged["rewards/margins"] = logged["rewards/chosen"] - logged["rewards/rejected"]
        return logged
