"""AdamW with its schedule, clipping and loss scaling."""


import torch
from torch import Tensor, nn
from transformers.optimization import get_scheduler

from tunewright.devices import Device
from tunewright.errors import RecipeError
from tunewright.models.anatomy import trainable_parameters
from tunewright.recipe.settings import OptimizerSettings
from tunewright.training.update_rules import make_update_rule


class Optimizer:
    def __init__(self, model: nn.Module, settings: OptimizerSettings, steps: int, device: Device, fp16: bool) -> None:
        self.parameters, self._settings = trainable_parameters(model), settings
        self.scaler = device.loss_scaler(enabled=fp16)
        self._saturates = device.saturates
        self._adamw = make_update_rule(model, self.parameters, settings, device.fused_optimizer)
        try:
            name, arguments = settings.lr_scheduler_type, settings.scheduler_arguments(steps)
            self._schedule = get_scheduler(name, self._adamw, settings.warmup(steps), steps, arguments).lr_lambdas[0]
        except (ValueError, TypeError) as error:
            raise RecipeError(
                f"lr_scheduler_type: {settings.lr_scheduler_type} cannot be set up.", str(error)
            ) from error

    def rate(self, step: int) -> float:
        return self._settings.learning_rate * float(self._schedule(step))

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self, step: int) -> Tensor:
        """Updates the weights, unless fp16 overflowed, and returns the gradient's norm before clipping."""
        self.scaler.unscale_(self._adamw)
        parameters = list(self.parameters.values())
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        if self._settings.max_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, self._settings.max_grad_norm, norm)
        for group in self._adamw.param_groups:
            group["lr"] = self.rate(step) * group["rate_ratio"]
        scale = self.scaler.get_scale() if self._saturates else None
        self.scaler.step(self._adamw)
        self.scaler.update()
        if scale is not None and self.scaler.get_scale() < scale:
            norm = torch.tensor(torch.inf).to(norm.device)  # such a chip can hold an infinity, but never computes one
        self.clear()
        return norm

    def clear(self) -> None:
        self._adamw.zero_grad()

    def reserve_memory(self) -> None:
        """Allocates the gradients and AdamW's moments, as they are in the middle of any step but the first."""
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        if not self._adamw.state:
            zeros = {"step": lambda _: torch.zeros(()), "exp_avg": torch.zeros_like, "exp_avg_sq": torch.zeros_like}
            self.load_moments(
                {f"{name}/{kind}": make(p) for name, p in self.parameters.items() for kind, make in zeros.items()}
            )

    def moments(self) -> dict[str, Tensor]:
        """AdamW's state, by parameter name."""
        state = self._adamw.state
        return {f"{name}/{kind}": value for name, p in self.parameters.items() for kind, value in state[p].items()}

    def load_moments(self, moments: dict[str, Tensor]) -> None:
        names = {parameter: name for name, parameter in self.parameters.items()}
        ordered = [names[parameter] for group in self._adamw.param_groups for parameter in group["params"]]
        kinds = "step", "exp_avg", "exp_avg_sq"
        state = {index: {kind: moments[f"{name}/{kind}"] for kind in kinds} for index, name in enumerate(ordered)}
        self._adamw.load_state_dict({"state": state, "param_groups": self._adamw.state_dict()["param_groups"]})
