"""The settings of the stages that learn from preferences."""

from typing import Literal

from tunewright.recipe.section import Bits, Location, Locations, Section, setting

PAIRED_STAGES = ("dpo", "rm")
PREFERENCE_STAGES = (*PAIRED_STAGES, "kto")


class PreferenceSettings(Section):
    pref_loss: Literal["sigmoid", "hinge", "ipo", "orpo", "simpo"] = setting(
        "sigmoid", "The loss of `stage: dpo`. ORPO and SimPO need no reference."
    )
    pref_beta: float = setting(0.1, "Scales rewards. For ORPO, the weight of the odds ratio.", gt=0)
    pref_ftx: float = setting(0.0, "Weight of an added supervised loss on the good answers.", ge=0)
    dpo_label_smoothing: float = setting(0.0, "Share of pairs taken to be the wrong way round.", ge=0, lt=0.5)
    simpo_gamma: float = setting(0.5, "The margin that SimPO asks for.")
    kto_chosen_weight: float = setting(1.0, "KTO's weight for desirable answers.", ge=0)
    kto_rejected_weight: float = setting(1.0, "KTO's weight for undesirable answers.", ge=0)
    ref_model: Location | None = setting(None, "The reference model. Unset: the model as the run finds it.")
    ref_model_adapters: Locations = setting((), "Adapters of `ref_model`.")
    ref_model_quantization_bit: Bits = setting(None, "Hold `ref_model` in 4 or 8 bits.")

    def needs_reference(self, stage: str) -> bool:
        return stage == "kto" or (stage == "dpo" and self.pref_loss not in ("orpo", "simpo"))

    def keys_in_use(self, stage: str) -> set[str]:
        own = {"sigmoid": ["dpo_label_smoothing"], "simpo": ["simpo_gamma"]}.get(self.pref_loss, [])
        used = {
            "dpo": {"pref_beta", "pref_ftx", "pref_loss", *own},
            "kto": {"pref_beta", "pref_ftx", "kto_chosen_weight", "kto_rejected_weight"},
        }.get(stage, set())
        if self.ref_model and self.needs_reference(stage):
            used |= {"ref_model", "ref_model_adapters", "ref_model_quantization_bit"}
        return used
