"""PiSSA adapters, saved as plain LoRA.

PEFT starts the adapter at the weight's principal part s B0 A0, and takes that out of the base. So the trained weight is
W + s (B A - B0 A0): on the untouched base, an adapter of twice the rank, [B, -B0] [A; A0]. Files hold that form.
"""

from collections.abc import Iterator

import torch
from peft import LoraConfig, PeftModel
from peft.tuners import lora
from torch import Tensor

from tunewright.errors import RecipeError
from tunewright.models.anatomy import AnyModule


def start(model: PeftModel, iterations: int) -> None:
    """Asked for in the config, PEFT would round A0 and B0 to 16 bits after it has taken their product out."""
    for layer in model.modules():
        if isinstance(layer, lora.Linear):
            layer.pissa_init("default", "pissa" if iterations < 0 else f"pissa_niter_{iterations}")


def remember_start(model: PeftModel) -> None:
    """Call it before anything changes the adapter. The copies stay on the host, out of the model's state."""
    model.peft_config["default"].init_lora_weights = True  # or whoever loads it would take the part out again
    for layer in model.modules():
        if isinstance(layer, lora.Linear):
            layer.pissa_start = [
                side["default"].weight.detach().float().clone() for side in (layer.lora_A, layer.lora_B)
            ]
        elif isinstance(layer, lora.LoraLayer):
            raise RecipeError("pissa_init works on linear layers only.", "Leave the others out of lora_target.")


def _started(model: PeftModel) -> Iterator[tuple[AnyModule, str, str]]:
    for name, layer in model.named_modules():
        if "pissa_start" in vars(layer):
            yield layer, f"{name}.lora_A.weight", f"{name}.lora_B.weight"


def to_plain(model: PeftModel, tensors: dict[str, Tensor], config: LoraConfig) -> None:
    """Changes what is about to be saved. Other adapters are left alone."""
    layers = list(_started(model))
    for layer, down, up in layers:
        tensors[down] = torch.cat([tensors[down], layer.pissa_start[0]])
        tensors[up] = torch.cat([tensors[up], -layer.pissa_start[1]], 1)
    if layers:
        growth = 2**0.5 if config.use_rslora else 2  # keeps s
        config.r, config.lora_alpha = 2 * config.r, growth * config.lora_alpha
        config.rank_pattern = {name: 2 * rank for name, rank in config.rank_pattern.items()}
        config.alpha_pattern = {name: growth * alpha for name, alpha in config.alpha_pattern.items()}


def from_plain(model: PeftModel, tensors: dict[str, Tensor]) -> None:
    """Undoes `to_plain` for a resumed run. The base gives up the saved start, so no SVD has to come out the same."""
    for layer, down, up in _started(model):
        if len(tensors[down]) != 2 * layer.r["default"]:
            continue
        (tensors[down], first_down), (tensors[up], negated) = tensors[down].chunk(2), tensors[up].chunk(2, 1)
        saved = [first_down.clone(), -negated]
        if not all(map(torch.equal, saved, layer.pissa_start)):
            weight = layer.base_layer.weight
            returned, taken = (layer.scaling["default"] * b @ a for a, b in (layer.pissa_start, saved))
            change = (returned - taken).T if layer.fan_in_fan_out else returned - taken
            weight.data = (weight.data.float() + change.to(weight.device)).to(weight.dtype)
            layer.pissa_start = saved
