import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.ascend.chip import PROFILES, Chip
from tests.ascend.double import TorchNpu
from tunewright.devices.ascend import device


@pytest.fixture
def install(monkeypatch):
    """Puts a double of torch_npu in place for one profile, with any changes to it, and returns the double."""
    with ExitStack() as stack:

        def install(profile, **changes):
            torch_npu = TorchNpu(Chip(replace(PROFILES[profile], **changes)))
            stack.enter_context(torch_npu.registered())
            monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
            return torch_npu

        def on_the_cpu(kind, index):
            assert (kind, index) == ("npu", 0)
            return torch.device("cpu")

        stack.enter_context(mock.patch.dict(os.environ))
        for name in "PYTORCH_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF", "HCCL_CONNECT_TIMEOUT":
            os.environ.pop(name, None)
        # Naming a device "npu" cannot be undone in a process, so only the module under test sees the name.
        monkeypatch.setattr(device, "torch", SimpleNamespace(**vars(torch) | {"device": on_the_cpu}))
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        yield install
