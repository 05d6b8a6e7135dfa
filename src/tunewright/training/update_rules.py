"""Makes the torch optimizer that a recipe names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers.optimization import Adafactor

from tunewright.errors import RecipeError
from tunewright.models.anatomy import unwrap
from tunewright.recipe import OptimizerSettings

# transformers' Trainer spares these from weight decay, so recipes assume it.
UNDECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")

Group = dict[str, Any]


def require_update_rule(settings: OptimizerSettings) -> None:
    if settings.optim == "adamw_8bit" and not find_spec("bitsandbytes"):
        raise RecipeError("optim: adamw_8bit needs bitsandbytes.", "Run: pip install 'tunewright[quantization]'")


def make_update_rule(
    model: nn.Module, tensors: Mapping[str, Tensor], settings: OptimizerSettings, fused: bool
) -> torch.optim.Optimizer:
    """`tensors` are the model's trainable parameters by name, or this rank's shards of them.

    Each group has a `rate_ratio`, which the schedule's rate is multiplied by.
    """
    require_update_rule(settings)
    groups, rate = _groups(model, tensors, settings), settings.learning_rate
    betas = settings.adam_beta1, settings.adam_beta2
    adam: dict[str, Any] = {"lr": rate, "betas": betas, "eps": settings.adam_epsilon}
    if settings.optim == "adamw_8bit":
        return _adamw_8bit(groups, adam)
    if settings.optim == "adafactor":
        # As recipes mean it. torch's scales the rate by the weight's size, so a LoRA's B would stay near zero.
        return _keeping_fp32_state(Adafactor(groups, rate, scale_parameter=False, relative_step=False))
    if settings.optim == "muon":
        return MuonWithAdamW(groups, adam)
    return torch.optim.AdamW(groups, **adam, fused=fused, foreach=False)  # foreach would copy every moment at once


def _groups(model: nn.Module, tensors: Mapping[str, Tensor], settings: OptimizerSettings) -> list[Group]:
    inner = unwrap(model)
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    embeddings = {parameter for table in [*tables, inner.get_input_embeddings()] for parameter in table.parameters()}
    head = set(layer.parameters()) if (layer := inner.get_output_embeddings()) else set()
    groups = defaultdict(list)
    for name, tensor in tensors.items():
        owner, whole = model.get_submodule(name.rpartition(".")[0]), model.get_parameter(name)
        decay = 0.0 if isinstance(owner, nn.LayerNorm) or UNDECAYED.search(name.lower()) else settings.weight_decay
        # PEFT's LoRA+ gives vectors, such as DoRA's magnitudes, the rate of B.
        ratio = (settings.loraplus_lr_ratio or 1.0) if ".lora_B." in name or whole.ndim == 1 else 1.0
        # What the optimizer does not suit is left to plain AdamW.
        plain = {
            "adamw_8bit": whole in embeddings,
            "muon": whole in embeddings or whole in head or whole.ndim != 2,
        }.get(settings.optim, False)
        groups[decay, ratio, plain].append(tensor)
    return [
        {"params": group, "weight_decay": decay, "rate_ratio": ratio, "plain": plain}
        for (decay, ratio, plain), group in groups.items()
    ]


class MuonWithAdamW(torch.optim.Optimizer):
    """torch's two optimizers, working on the groups and the state of this one."""

    def __init__(self, groups: list[Group], adam: dict[str, Any]) -> None:
        self._rules: dict[bool, torch.optim.Optimizer] = {}
        if plain := [group for group in groups if group["plain"]]:
            self._rules[True] = torch.optim.AdamW(plain, **adam, foreach=False)
        if matrices := [group for group in groups if not group["plain"]]:
            # Updates of AdamW's size, so that one learning_rate suits both.
            self._rules[False] = torch.optim.Muon(matrices, adam["lr"], adjust_lr_fn="match_rms_adamw")
        super().__init__(groups, {"lr": adam["lr"]})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for plain, rule in self._rules.items():
            # Loading a state replaces both objects.
            rule.state, rule.param_groups = self.state, [g for g in self.param_groups if g["plain"] == plain]
            rule.step()


def _keeping_fp32_state(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """torch would load the state in the weights' dtype, which under `pure_bf16` rounds it."""
    loading: dict[int, Group] = {}

    def restore(optimizer: torch.optim.Optimizer) -> None:
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        while loading:
            index, state = loading.popitem()
            for name, value in state.items():
                if isinstance(value, Tensor):
                    optimizer.state[tensors[index]][name] = value.to(tensors[index].device, copy=True)

    optimizer.register_load_state_dict_pre_hook(lambda _, saved: loading.update(saved["state"]))
    optimizer.register_load_state_dict_post_hook(restore)
    return optimizer


def _adamw_8bit(groups: list[Group], adam: dict[str, Any]) -> torch.optim.Optimizer:
    from bitsandbytes.optim import AdamW8bit

    class FlatAdamW8bit(AdamW8bit):
        def get_config(self, group_index: int, index: int, group: Group) -> dict[str, Any]:
            return super().get_config(group_index, index, group) | {"optim_bits": 32 if group["plain"] else 8}

        def state_dict(self) -> dict[str, Any]:
            """bitsandbytes nests its tensors, and gives all weights the same code books. It loads this form too."""
            saved = torch.optim.Optimizer.state_dict(self)
            saved["state"] = {
                index: {name: value.clone() if name.startswith("qmap") else value for name, value in state.items()}
                for index, state in saved["state"].items()
            }
            return saved

    return FlatAdamW8bit(groups, **adam)
