import os
import sys

import numpy as np
import pytest
import torch

from tunewright.devices import CpuDevice, open_device
from tunewright.devices.ascend import AscendDevice, ascend_cards
from tunewright.errors import DeviceError

ALL_KERNELS = {"attention", "rms_norm", "rope", "swiglu"}


def test_an_ascend_card_is_opened_unless_the_cpu_is_asked_for(install):
    torch_npu = install("A2")
    assert isinstance(open_device(use_cpu=True), CpuDevice)
    assert torch_npu.environment_at_start is None
    assert isinstance(open_device(), AscendDevice)
    torch_npu.npu.is_available = lambda: False
    assert isinstance(open_device(), CpuDevice)


def test_without_torch_npu_there_is_no_card(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert not ascend_cards()


def test_a_torch_npu_that_does_not_load_is_no_reason_to_use_the_cpu(tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file\\nmore')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DeviceError, match=r"does not load: libhccl\.so: .*file\nRun `tunewright doctor`"):
        ascend_cards()


def test_a_card_that_does_not_start_is_explained(install):
    def fail(_):
        raise RuntimeError("Unsupported soc version: Ascend950")

    install("A2").npu.set_device = fail
    with pytest.raises(DeviceError, match="does not start: Unsupported soc version"):
        AscendDevice()


@pytest.mark.parametrize(
    ("name", "soc", "bf16", "trains", "kernels"),
    [
        ("Ascend910A", 102, False, True, set()),
        ("Ascend910B", 104, False, True, set()),  # first generation, despite its name
        ("Ascend310P3", 202, False, False, {"rms_norm"}),
        ("Ascend910B3", 223, True, True, ALL_KERNELS),
        ("Ascend310B1", 240, False, False, set()),
        ("Ascend910_9391", 250, True, True, ALL_KERNELS),
        ("Ascend950DT", 260, True, True, ALL_KERNELS),
    ],
)
def test_the_soc_number_decides_what_a_chip_is_given(install, name, soc, bf16, trains, kernels):
    install("A2", name=name, soc=soc)
    device = AscendDevice()
    assert (device.card.name, device.card.bf16, device.card.trains) == (name, bf16, trains)
    assert set(device.fast_kernels(torch.float16)) == kernels
    assert not device.fused_optimizer
    assert not device.can_compile()


def test_set_up_comes_before_the_runtime_and_before_any_tensor(install):
    torch_npu = install("910A")
    with torch_npu.chip as chip:
        device = open_device()
    assert not chip.seen
    assert (torch_npu.jit_compile, torch_npu.npu.config.allow_internal_format) == (False, False)
    assert torch_npu.environment_at_start["PYTORCH_NPU_ALLOC_CONF"] == "expandable_segments:True"
    assert int(torch_npu.environment_at_start["HCCL_CONNECT_TIMEOUT"]) >= 300
    assert device.collective_backend == "hccl"


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF"])
def test_the_users_variables_stand(install, variable):
    torch_npu = install("A2")
    os.environ.update({variable: "max_split_size_mb:64", "HCCL_CONNECT_TIMEOUT": "7200"})
    AscendDevice()
    seen = torch_npu.environment_at_start
    assert {name: seen[name] for name in seen if name.endswith("ALLOC_CONF") and "CUDA" not in name} == {
        variable: "max_split_size_mb:64"
    }
    assert seen["HCCL_CONNECT_TIMEOUT"] == "7200"


def test_memory_and_uploads(install):
    install("A2")
    device = AscendDevice()
    assert (ascend_cards(), device.card.memory_bytes) == (4, 32 * 2**30)
    assert (device.free_bytes(), device.peak_bytes()) == (30 * 2**30, 2**20)
    assert device.upload(np.arange(3)).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("anything"), True),
        (RuntimeError("NPU out of memory. Tried to allocate 9.28 GiB"), True),
        (RuntimeError("error code is 507899\nE40024: Failed call\nreason=[driver error:out of memory]"), True),
        (RuntimeError("alloc device memory failed, runtime result = 207001"), True),
        (RuntimeError("ACL stream synchronize failed.\nEL0004: Failed to allocate memory."), True),
        (RuntimeError("NPU error, error code is 507899"), False),
        (RuntimeError("(PID:207001, Device:1) ERR01005 OPS internal error"), False),
        (RuntimeError("The Inner error is reported as above.\nEL0004: Failed to allocate memory."), False),
    ],
)
def test_out_of_memory_is_recognised_where_the_step_can_be_redone(install, error, expected):
    install("910A")
    assert AscendDevice().is_out_of_memory(error) is expected
