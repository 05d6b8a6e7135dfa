import os
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch

from tests.ascend.chip import PROFILES, Chip
from tests.ascend.double import TorchNpu
from tests.ascend.wheel import RECOMMENDED, source
from tunewright.devices.ascend import device


@contextmanager
def installer(monkeypatch):
    """Yields a function that puts a double of torch_npu in place for one profile, and returns it."""
    with ExitStack() as stack:

        def install(profile, **changes):
            torch_npu = TorchNpu(Chip(replace(PROFILES[profile], **changes)))
            stack.enter_context(torch_npu.registered())
            monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
            return torch_npu

        def on_the_cpu(kind, index):
            assert (kind, index) == ("npu", int(os.environ.get("LOCAL_RANK", "0")))
            return torch.device("cpu")

        stack.enter_context(mock.patch.dict(os.environ))
        for name in "PYTORCH_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF", "HCCL_CONNECT_TIMEOUT":
            os.environ.pop(name, None)
        # Naming a device "npu" cannot be undone in a process, so only the module under test sees the name.
        monkeypatch.setattr(device, "torch", SimpleNamespace(**vars(torch) | {"device": on_the_cpu}))
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        yield install


def use_the_vendors_scaler(torch_npu, monkeypatch):
    torch_npu.npu_clear_float_status = lambda status: setattr(torch_npu.chip, "overflowed", False)
    errors = SimpleNamespace(ErrCode=None, pta_error=None)
    monkeypatch.setitem(sys.modules, "torch_npu.utils._error_code", errors)
    monkeypatch.setitem(sys.modules, "amp.common", SimpleNamespace(amp_definitely_not_available=lambda: False))
    monkeypatch.setattr(torch.Tensor, "is_npu", True, raising=False)
    module = {"__name__": "amp.grad_scaler", "__package__": "amp"}
    exec(source(RECOMMENDED, "npu/amp/grad_scaler.py").replace("'npu'", "'cpu'"), module)
    torch_npu.npu.amp.GradScaler = module["GradScaler"]
