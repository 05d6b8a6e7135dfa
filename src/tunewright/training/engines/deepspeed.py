"""The same step on DeepSpeed itself, for what only it has, such as NVMe offload."""

import logging
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tunewright.errors import RecipeError
from tunewright.models.anatomy import trainable_parameters
from tunewright.models.scoring.scorer import Scorer
from tunewright.planning.memory import MemoryModel
from tunewright.recipe import Recipe
from tunewright.training.engines import Engine
from tunewright.training.optimizer import rate_schedule
from tunewright.training.ranks.group import Group
from tunewright.training.update_rules import make_update_rule

TAG = "deepspeed"


def import_deepspeed(on_host: bool) -> Any:
    os.environ.setdefault("LOCAL_RANK", "0")
    # It builds its operators with ninja, which is beside this Python even when that is not on the path.
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    if on_host:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    try:
        import deepspeed
    except ImportError as error:
        remedy = "Install it with pip install 'tunewright[deepspeed]', or set engine: fsdp."
        raise RecipeError(f"engine: deepspeed needs DeepSpeed ({error}).", remedy) from error
    their_logger = logging.getLogger("DeepSpeed")
    their_logger.handlers, their_logger.propagate = [], True
    return deepspeed


def configuration(recipe: Recipe, memory: MemoryModel) -> dict[str, Any]:
    compute = recipe.compute
    options = dict(compute.deepspeed_options)
    zero: dict[str, Any] = {"stage": {"none": 0, "zero2": 2, "zero3": 3}[memory.sharding]}
    if memory.offload != "none":
        zero = {"stage": zero["stage"] or 2, "offload_optimizer": {"device": "cpu"}}
        if memory.sharding == "zero3" and memory.offload == "all":
            zero["offload_param"] = {"device": "cpu"}
    fp16 = {
        "enabled": memory.precision == "fp16",
        "hysteresis": 1,
        "loss_scale_window": compute.loss_scale_window or 2**31,
    }
    return options | {
        # The buckets' defaults would take 2 GB whatever the model.
        "zero_optimization": {"reduce_bucket_size": min(memory.shape.trainable, 2**27)}
        | zero
        | options.get("zero_optimization", {}),
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # the number of micro-batches changes from step to step
        "gradient_clipping": recipe.optimizer.max_grad_norm,
        "bf16": {"enabled": memory.precision == "bf16"},
        "fp16": fp16 | {"initial_scale_power": int(compute.loss_scale or 2**16).bit_length() - 1},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "steps_per_print": 2**62,
    }


def shard(units: Iterable[nn.Module], config: dict[str, Any], deepspeed: Any) -> None:
    for unit in units:
        if config["zero_optimization"]["stage"] == 3:
            deepspeed.zero.Init(module=unit, config_dict_or_path=config)


class DeepSpeedEngine(Engine):
    name, lockstep = "deepspeed", True

    def __init__(
        self, scorer: Scorer, recipe: Recipe, steps: int, group: Group, config: dict[str, Any], deepspeed: Any
    ) -> None:
        self.scorer, self.group, self._deepspeed = scorer, group, deepspeed
        self.rate, self.scales_loss = rate_schedule(recipe.optimizer, steps), config["fp16"]["enabled"]
        model, zero = scorer.model, config["zero_optimization"]
        rule = make_update_rule(model, trainable_parameters(model), recipe.optimizer, fused=False)
        if zero.get("offload_optimizer", {}).get("device") == "nvme":  # only its own Adam can be swapped to disk
            rule = deepspeed.ops.adam.DeepSpeedCPUAdam(rule.param_groups)
        buffers = [
            (module, name, value) for module in model.modules() for name, value in module.named_buffers(recurse=False)
        ]
        self._engine, *_ = deepspeed.initialize(model=scorer, optimizer=rule, config=config, dist_init_required=False)
        for module, name, value in buffers:  # it casts them, and rotary frequencies in 16 bits garble long positions
            setattr(module, name, value)

    def forward(self, *arguments: object) -> Tensor:
        log_probs: Tensor = self._engine(*arguments)
        return log_probs

    def begin(self) -> None:
        """DeepSpeed needs no notice."""

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.backward(loss * self.group.size, scale_wrt_gas=False)  # it averages over the ranks

    def step(self, step: int) -> Tensor:
        for group in self._engine.optimizer.param_groups:
            group["lr"] = self.rate(step) * group["rate_ratio"]
        self._engine.step()
        norm = self._engine.get_global_grad_norm() if self._engine.was_step_applied() else torch.inf
        return torch.as_tensor(norm, dtype=torch.float32).to(self.scorer.device.torch_device)

    def discard(self) -> None:
        """Zeros do no harm where they are."""

    def whole_weights(self, frozen_too: bool) -> dict[str, Tensor] | None:
        return self._gathered(lambda tensor: frozen_too or tensor.requires_grad, self._to_lead)

    def _to_lead(self, tensor: Tensor) -> Tensor:
        """A trained weight comes from its fp32 master copy."""
        master = self._deepspeed.utils.safe_get_full_fp32_param(tensor) if tensor.requires_grad else None
        with self._deepspeed.zero.GatheredParameters([tensor], enabled=master is None):
            value = (tensor if master is None else master).detach()
            return value.to("cpu", copy=True) if self.group.leads else torch.empty(0)

    def save_state(self, folder: Path) -> None:
        self._engine.save_checkpoint(str(folder), TAG, save_latest=False, exclude_frozen_parameters=True)

    def load_state(self, folder: Path) -> None:
        self._engine.load_checkpoint(str(folder), TAG, load_module_strict=False)
