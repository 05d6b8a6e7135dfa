"""Tries each operator on this machine's device, for `doctor`. It runs as a child process, as a bad kernel can kill it.

Each operator gets a line of JSON when it starts and another with its state, so a death can be blamed on the last.
"""

import json
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial

import torch

from tunewright.devices import DTYPES, open_device
from tunewright.models.measure import measure
from tunewright.models.miniature import stand_in_config
from tunewright.models.tuning.trainable import tune_structure
from tunewright.models.weights.loading import random_model
from tunewright.ops.kernels import Kernels
from tunewright.ops.twin_check import TwinCheck
from tunewright.planning.precision import choose_precision
from tunewright.planning.shape import Route
from tunewright.recipe import ComputeSettings, TuningSettings
from tunewright.training.rehearsal import Rehearsal


def _report(operator: str, find_fault: Callable[[], str | None], state_on_fault: str) -> None:
    print(json.dumps({"operator": operator, "state": "started"}), flush=True)
    try:
        fault = find_fault()
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    print(
        json.dumps({"operator": operator, "state": state_on_fault if fault else "ok", "detail": fault or ""}),
        flush=True,
    )


def main() -> None:
    device, config = open_device(), stand_in_config()
    dtype = DTYPES[choose_precision(ComputeSettings(), device.card)[0]]
    model = random_model(config)
    check = TwinCheck(measure(model).widths, dtype, device.torch_device, device.probing)
    plain = device.plain_kernels()
    for name in (field.name for field in fields(Kernels) if field.name != "float8_product"):  # which few chips have
        _report(
            name, partial(check.fault, name, getattr(plain, name), replace(check, device=torch.device("cpu"))), "failed"
        )

    def step(method: str) -> None:
        tune = partial(tune_structure, settings=TuningSettings.model_validate({"finetuning_type": method}), adapters=())
        Rehearsal(config, model, tune).passes_with(Route.FUSED, device, dtype, plain)

    for method in "lora", "full":
        _report(f"training step ({method})", partial(step, method), "failed")
    for name, kernel in device.fast_kernels(dtype).items():
        _report(f"fast {name}", partial(check.fault, name, kernel), "fallback")


if __name__ == "__main__":
    main()
