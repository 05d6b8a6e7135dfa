"""How a step is computed. What is left unset, the plan chooses."""

from typing import Any, Literal, Self

from pydantic import model_validator

from tunewright.recipe.section import (
    Section,
    setting,
)


class ComputeSettings(Section):
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = setting(
        "auto", "Number format. Wins over `bf16` and `fp16`. `fp8` is bf16, with LoRA's frozen weights in 8 bits."
    )
    bf16: bool = setting(False, "Compute in bf16, or in the nearest safe format that the device has.")
    fp16: bool = setting(False, "Compute in fp16 with loss scaling, or in the nearest safe format.")
    use_cpu: bool = setting(False, "Train on the CPU even when there is a card.")
    gradient_checkpointing: bool | None = setting(None, "Recompute every layer, or none. Unset: as memory requires.")
    disable_gradient_checkpointing: bool | None = setting(None, "True forbids recomputation; false changes nothing.")
    torch_compile: bool | None = setting(
        None, "Compile the step. Unset: when that pays. `false` also turns CUDA graphs off."
    )
    micro_batch_tokens: int | None = setting(None, "Most tokens in one forward pass. Unset: planned.", ge=1)
    sharding: Literal["auto", "none", "zero2", "zero3"] = setting(
        "auto", "Split gradients and optimizer state (`zero2`), or weights too (`zero3`), across devices."
    )
    offload: Literal["none", "optimizer", "all"] = setting("none", "Keep optimizer state, or weights too, on the host.")
    engine: Literal["fsdp", "deepspeed"] = setting("fsdp", "What shards the model: torch's FSDP2, or DeepSpeed.")
    deepspeed_options: dict[str, Any] = setting({}, "What only `engine: deepspeed` reads. Taken from `deepspeed`.")
    loss_scale: float | None = setting(None, "fp16's first loss scale. Unset: 65536.", gt=0)
    loss_scale_window: int = setting(2000, "Steps without overflow after which the scale doubles; 0 is never.", ge=0)
    ddp_timeout: int = setting(1800, "Seconds that a rank waits for the others within a step, up to 1800.", ge=1)

    @property
    def recompute(self) -> bool | None:
        """What the user demanded of recomputation; None leaves it to the plan."""
        return False if self.disable_gradient_checkpointing else self.gradient_checkpointing

    @model_validator(mode="after")
    def _check_contradictions(self) -> Self:
        if self.bf16 and self.fp16 and self.precision == "auto":
            raise ValueError("bf16 and fp16 are both true; keep one")
        if self.gradient_checkpointing and self.disable_gradient_checkpointing:
            raise ValueError("gradient_checkpointing and disable_gradient_checkpointing are both true; keep one")
        return self

    def without_fp8(self) -> "ComputeSettings":
        """For a model that is only run: as if the recipe had asked for bf16, which any device can stand in for."""
        if self.precision != "fp8":
            return self
        return self.model_copy(update={"precision": "auto", "bf16": True, "fp16": False})
