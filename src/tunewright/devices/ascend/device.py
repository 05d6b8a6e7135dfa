import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunewright.devices.ascend.kernels import fused_kernels
from tunewright.devices.base import Device
from tunewright.errors import DeviceError
from tunewright.hardware import Card, ascend_chip, find_card

logger = logging.getLogger(__name__)

# An allocation that fails inside CANN or the driver comes as a RuntimeError, under a headline that can be anything.
OUT_OF_MEMORY_SIGNS = ("NPU out of memory", "driver error:out of memory", "result = 207001", "code is 207001", "EL0004")
QUEUE_ENDED = "The Inner error is reported as above"


def ascend_cards() -> int:
    available = importlib.util.find_spec("torch_npu") is not None and _load_npu().is_available()
    return int(_load_npu().device_count()) if available else 0


def _load_npu() -> Any:
    """`torch.npu`. Torch loads it unasked, except in the children of a process that imported torch_npu first."""
    with _explained("torch_npu is installed but does not load"):
        return importlib.import_module("torch_npu").npu


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise DeviceError(f"{problem}: {cause}", "Run `tunewright doctor`, which names the fix.") from error


class AscendDevice(Device):
    collective_backend = "hccl"
    fused_optimizer = False  # the kernel ignores the scaler's verdict, and loops over the tensors anyway

    def __init__(self, index: int = 0) -> None:
        if "PYTORCH_ALLOC_CONF" not in os.environ:  # torch_npu exits if both are set
            os.environ.setdefault("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
        # Ranks arrive minutes apart after loading weights; HCCL waits 120 s, and the vendor advises 300 or more.
        # Its other two time-outs are half an hour, and stay.
        os.environ.setdefault("HCCL_CONNECT_TIMEOUT", "600")

        self._npu = npu = _load_npu()
        with _explained("The Ascend card does not start"):
            self.torch_device = torch.device("npu", index)
            npu.set_device(self.torch_device)
            # Older chips default to compiling each operator for each new shape, and to private layouts that views of
            # a tensor lose. A tensor keeps the layout it was made with, so none may exist yet.
            npu.set_compile_mode(jit_compile=False)
            npu.config.allow_internal_format = False

        self.chip = chip = ascend_chip(npu.get_soc_version())
        self.saturates = not npu.utils.is_support_inf_nan()  # a variable can make the newer chips do so too
        self.exact_fp32 = not chip.saturates  # the same chips have only fp16 matrix units
        alike = "ascend-910b3" if chip.fused_attention else "ascend-910a" if chip.trains else "ascend-310p"
        self.card = Card(
            name=npu.get_device_name(self.torch_device),
            vendor="ascend",
            memory_bytes=npu.mem_get_info(self.torch_device)[1],
            bf16=chip.bf16,
            fused_attention=chip.fused_attention,
            trains=chip.trains,
            matmul_flops=find_card(alike).matmul_flops,
        )
        if self.saturates:
            logger.info("%s clamps an overflow, so a diverging run shows as skipped steps, not NaN.", self.card.name)

    def free_bytes(self) -> int:
        self.release_memory()
        return int(self._npu.mem_get_info(self.torch_device)[0])

    def peak_bytes(self) -> int:
        return int(self._npu.max_memory_allocated(self.torch_device))

    def fast_kernels(self, dtype: torch.dtype) -> dict[str, Any]:
        return fused_kernels(self.chip, self.torch_device)

    @contextmanager
    def probing(self) -> Iterator[None]:
        # Operators are launched from a queue on another thread. The first that fails there ends the thread, and all
        # later ones are dropped in silence. This stream goes around the queue.
        self._npu.synchronize()
        try:
            with self._npu.stream(self._npu.SyncLaunchStream()):
                yield
        finally:
            self._npu.synchronize()

    def loss_scaler(self, enabled: bool) -> torch.amp.GradScaler:
        """torch_npu's own, on every chip: torch's needs float64, and does not clear the chip's overflow flag.

        Where overflow saturates, the gradients stay finite and only that flag tells. The step's first `scale` clears
        it, `unscale_` reads it, and `update` ends the step. Where fp32 products run in fp16, fp32 needs scaling too.
        """
        scaler: torch.amp.GradScaler = self._npu.amp.GradScaler(enabled=enabled or not self.exact_fp32)
        return scaler

    def upload(self, array: NDArray[np.integer]) -> Tensor:
        # A blocking copy would wait for the launch queue to drain.
        return torch.from_numpy(array).pin_memory().to(self.torch_device, non_blocking=True)

    def is_out_of_memory(self, error: BaseException) -> bool:
        if QUEUE_ENDED in str(error):  # whatever ended it, a step done again would compute nothing
            return False
        return super().is_out_of_memory(error) or any(sign in str(error) for sign in OUT_OF_MEMORY_SIGNS)

    def release_memory(self) -> None:
        self._npu.empty_cache()
