"""An update of whole tensors or of this rank's shards: schedule, clipping, loss scaling, and the state to resume."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.optimization import get_scheduler

from tunewright.devices import Device
from tunewright.errors import RecipeError
from tunewright.models.anatomy import trainable_parameters
from tunewright.recipe import OptimizerSettings
from tunewright.training.ranks.group import ALONE, Group
from tunewright.training.update_rules import make_update_rule


def rate_schedule(settings: OptimizerSettings, steps: int) -> Callable[[int], float]:
    """The rate at each step, counted from 0."""
    name, arguments = settings.lr_scheduler_type, settings.scheduler_arguments(steps)
    holder = torch.optim.AdamW([torch.zeros(1)], lr=settings.learning_rate)
    try:
        factor = get_scheduler(name, holder, settings.warmup(steps), steps, arguments).lr_lambdas[0]
    except (ValueError, TypeError) as error:
        raise RecipeError(f"lr_scheduler_type: {name} cannot be set up.", str(error)) from error
    warmup = settings.warmup(steps)

    def rate(step: int) -> float:
        if step >= warmup or (settings.warmup_type == "linear" and not settings.warmup_min_lr):
            return settings.learning_rate * float(factor(step))
        share = step / warmup if settings.warmup_type == "linear" else math.log(step + 1, max(warmup, 2))
        return settings.warmup_min_lr + share * (settings.learning_rate - settings.warmup_min_lr)

    return rate


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _norm(gradients: list[Tensor]) -> Tensor:
    """A CPU sums a tensor's squares one after another, which over a large one loses several percent."""
    on_host = gradients[0].device.type == "cpu"
    pieces = [piece for whole in gradients for piece in whole.flatten().split(2**18)] if on_host else gradients
    return nn.utils.get_total_norm(pieces).float()


class _Gate(torch.optim.Optimizer):
    """All that the loss scaler sees: one "gradient" that holds the norm over all ranks, and a 1.

    So every rank reaches the same verdict, gradients on the host need no help from the scaler, and unscaling the real
    ones is folded into clipping them.
    """

    def __init__(self, rule: torch.optim.Optimizer, device: torch.device, decides_on_device: bool) -> None:
        self.figures = torch.zeros(2, device=device)
        super().__init__([self.figures], {})
        self.rule, self.opened = rule, False
        # The scaler then hands over its verdict as a tensor, `found_inf`, instead of waiting to read it.
        self._step_supports_amp_scaling = decides_on_device

    def step(self) -> None:  # type: ignore[override]
        if hasattr(self, "found_inf"):
            self.rule.found_inf = self.found_inf  # type: ignore[attr-defined]
        self.rule.step()
        self.opened = True


class Optimizer:
    def __init__(
        self,
        model: nn.Module,
        settings: OptimizerSettings,
        steps: int,
        device: Device,
        fp16: bool,
        shards: Group = ALONE,
    ) -> None:
        """`shards` is the group that the trainable parameters are split over."""
        self.parameters, self._settings, self._shards = trainable_parameters(model), settings, shards
        self.rate, self.scaler = rate_schedule(settings, steps), device.loss_scaler(enabled=fp16)
        with torch.no_grad():
            self.tensors = {
                name: _local(p).detach() if isinstance(p, DTensor) else p for name, p in self.parameters.items()
            }
        offloaded = next(iter(self.tensors.values())).device.type != device.torch_device.type
        self._rule = make_update_rule(model, self.tensors, settings, device.fused_optimizer or offloaded)
        on_device = bool(self._rule.defaults.get("fused")) and not offloaded
        self._gate = _Gate(self._rule, device.torch_device, on_device)

    def begin(self) -> None:
        """On chips that clamp an overflow, the step's first scaling clears the flag that records one."""
        self.scaler.scale(self._gate.figures)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def gradients(self) -> list[Tensor]:
        """Zeros for a parameter that the step did not reach, so that which rank had which sample changes nothing."""
        for name, tensor in self.tensors.items():
            gradient = self.parameters[name].grad
            tensor.grad = torch.zeros_like(tensor) if gradient is None else _local(gradient)
        return [tensor.grad for tensor in self.tensors.values() if tensor.grad is not None]

    @torch.no_grad()
    def step(self, step: int) -> Tensor:
        """Updates the weights, and returns the gradient's norm before clipping: infinite if fp16 skipped the step."""
        gate, gradients, limit = self._gate, self.gradients(), self._settings.max_grad_norm
        squares = _norm(gradients).square().to(gate.figures.device)
        gate.figures.grad = torch.stack([self._shards.sum(squares).sqrt(), torch.ones_like(squares)])
        self.scaler.unscale_(gate)
        norm, factor = gate.figures.grad
        if limit:
            factor = factor * (limit / (norm + 1e-6)).clamp(max=1)
        torch._foreach_mul_(gradients, factor.to(gradients[0].device))

        for group in self._rule.param_groups:
            group["lr"] = self.rate(step) * group["rate_ratio"]
        if gate._step_supports_amp_scaling and not self.scaler.is_enabled():
            # The run stops when it reads this norm, and needs the weights as they are to find the layer at fault.
            gate.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        gate.opened = False
        self.scaler.step(gate)
        self.scaler.update()
        self.clear()
        return norm if gate.opened else torch.full_like(norm, torch.inf)

    def clear(self) -> None:
        for tensor in (*self.tensors.values(), *self.parameters.values()):
            tensor.grad = None

    def state(self) -> dict[str, dict[str, Any]]:
        """The update rule's state, by parameter name."""
        names = self._names()
        return {names[index]: state for index, state in self._rule.state_dict()["state"].items()}

    def load_state(self, state: dict[str, dict[str, Any]]) -> None:
        numbered = {index: state[name] for index, name in enumerate(self._names()) if name in state}
        self._rule.load_state_dict(self._rule.state_dict() | {"state": numbered})

    def set_loss_scale(self, **state: float) -> None:
        if self.scaler.is_enabled():  # merged, as one vendor's scaler has keys that another's lacks
            self.scaler.load_state_dict(self.scaler.state_dict() | state)

    def _names(self) -> list[str]:
        names = {tensor: name for name, tensor in self.tensors.items()}
        return [names[tensor] for group in self._rule.param_groups for tensor in group["params"]]
