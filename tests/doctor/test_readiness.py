from types import SimpleNamespace

import pytest

from tunewright.doctor import TorchBuild, describe_torch, outdated_torch, unusable_card
from tunewright.doctor.ascend import find_ascend

CPU_BUILD = TorchBuild("2.9.0+cpu")
CUDA_13 = TorchBuild("2.13.0+cu130", "13.0")
NPU_BUILD = TorchBuild("2.9.0+cpu", torch_npu="2.9.0")


def fault(machine, build):
    return unusable_card(build, "en", machine.root)


def test_no_card_is_no_fault_even_with_the_vendors_tools_installed(machine):
    assert fault(machine, CPU_BUILD) is None
    machine.tool("nvidia-smi", "echo 'NVIDIA-SMI has failed because it could not communicate'; exit 9")
    machine.tool("npu-smi", "exit 1")
    assert fault(machine, CUDA_13) is None


@pytest.mark.parametrize(
    ("driver", "capability", "build", "kind", "wheel"),
    [
        ("580.65.06", "9.0", CPU_BUILD, "cpu-only-torch", "cu130"),
        ("580.65.06", "7.0", CPU_BUILD, "cpu-only-torch", "cu126"),
        ("535.104.05", "8.0", CUDA_13, "driver-too-old", "cu126"),
        (
            "580.65.06",
            "7.0",
            TorchBuild("2.13.0", "13.0", ("sm_75", "sm_80"), True, (70,)),
            "no-kernels-for-card",
            "cu126",
        ),
    ],
)
def test_an_unusable_gpu_gets_the_wheel_that_fits_it(machine, driver, capability, build, kind, wheel):
    machine.nvidia(driver, capability)
    found = fault(machine, build)
    assert found.kind == kind
    assert f"--index-url https://download.pytorch.org/whl/{wheel}`" in found.remedy


def test_a_working_gpu_is_no_fault(machine):
    machine.nvidia("580.65.06", "8.9")
    assert fault(machine, TorchBuild("2.13.0", "13.0", ("sm_86",), True, (89,))) is None


@pytest.mark.parametrize(("value", "kind"), [("", None), ("-1", None), ("none", None), ("3", "visible-devices")])
def test_hiding_the_cards_is_a_choice_and_a_wrong_index_is_not(machine, monkeypatch, value, kind):
    machine.nvidia("580.65.06")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    found = fault(machine, CUDA_13)
    assert (found and found.kind) == kind


def test_the_reason_that_cuda_gives_goes_through_the_rules(machine):
    machine.nvidia("580.65.06")
    build = TorchBuild("2.13.0", "13.0", error="RuntimeError: Error 802: system not yet initialized")
    assert fault(machine, build).kind == "fabric-manager"
    assert fault(machine, CUDA_13).kind == "cuda-does-not-start"


def test_a_driver_updated_without_a_reboot(machine):
    machine.tool("nvidia-smi", "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert fault(machine, CUDA_13).kind == "driver-mismatch"


def test_a_card_without_a_driver_counts_on_the_host_but_not_in_a_container(machine):
    machine.write("sys/bus/pci/devices/0000:3b:00.0/vendor", "0x10de\n")
    machine.write("sys/bus/pci/devices/0000:3b:00.0/class", "0x030200\n")
    assert fault(machine, CUDA_13).kind == "nvidia-driver-absent"
    machine.write(".dockerenv")
    assert fault(machine, CUDA_13) is None


@pytest.mark.parametrize(
    ("install", "build", "kind", "remedy"),
    [
        ({"sourced": False}, NPU_BUILD, "cann-not-loaded", "usr/local/Ascend/ascend-toolkit/set_env.sh`"),
        ({}, CPU_BUILD, "torch-npu-missing", "torch-npu==2.14.0`"),
        ({"cann": "9.0.0"}, TorchBuild("2.9.0", "12.8", torch_npu="2.9.0"), "cuda-torch-on-ascend", "torch==2.14.0 "),
        ({}, TorchBuild("2.10.0+cpu", torch_npu="2.9.0"), "torch-npu-mismatch", "torch==2.14.0 "),
        ({"cann": "8.3.RC1"}, NPU_BUILD, "cann-too-old", "Install CANN 9.2.0"),
        ({"cann": "8.0.RC2"}, CPU_BUILD, "torch-npu-missing", "Install CANN 9.2.0"),
        ({}, TorchBuild("2.15.0", torch_npu="2.15.0.post1"), "npu-does-not-start", "npu-smi info"),
    ],
)
def test_an_unusable_npu_gets_its_exact_fix(machine, install, build, kind, remedy):
    machine.ascend(**install)
    found = fault(machine, build)
    assert found.kind == kind
    assert remedy in found.remedy


@pytest.mark.parametrize(("value", "kind"), [("1,0", "visible-devices"), ("4", "visible-devices"), ("", None)])
def test_visible_npus_must_exist_and_ascend(machine, monkeypatch, value, kind):
    machine.ascend()
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", value)
    found = fault(machine, NPU_BUILD)
    assert (found and found.kind) == kind


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            "| 2  910B4  | OK | 88.1  40  0 / 0 |\n| 0  | 0000:81:00.0 | 0  0 / 0  12001/ 32768 |",
            ("910B4", "OK", 32768),
        ),
        (
            "| 0  Ascend910 | OK | -  35  0 / 0 |\n| 1  1 | 0000:9F:00.0 | 0  0 / 0  2900 / 65536 |",
            ("Ascend910", "OK", 65536),
        ),
        (
            "| 32768  310P3 | Alarm | NA  51  0 / 0 |\n| 0  4 | 0000:81:00.0 | 0  1400 / 44280 |",
            ("310P3", "Alarm", 44280),
        ),
        (
            "| 1  910B | OK | 70.2  37  0 / 0 |\n| 0 | 0000:C1:00.0 | 0  2100 / 15038  1 / 32768 |",
            ("910B", "OK", 32768),
        ),
    ],
)
def test_npu_smi_tables_of_each_generation(machine, rows, expected):
    header = "| NPU  Name | Health | Power(W) |\n| Chip | Bus-Id | AICore(%) |"
    processes = "| 0  0 | 411 | python | 900 |\n+---+"
    machine.tool("npu-smi", f"echo '{header}\n{rows}\n+---+\n{processes}'")
    assert [(npu.name, npu.health, npu.total_mib) for npu in find_ascend(machine.root).npus] == [expected]


def test_an_old_torch_gets_an_upgrade_that_suits_the_driver(machine):
    assert outdated_torch("2.16.0+cpu", "en", machine.root) is None
    assert outdated_torch("2.11.0a0+nv26.02", "en", machine.root) is None
    machine.nvidia("535.104.05")
    found = outdated_torch("2.0.1+cu117", "zh", machine.root)
    assert "2.11" in found.cause
    assert "whl/cu126" in found.remedy


def test_describing_torch_keeps_the_reason_that_cuda_did_not_start():
    def init():
        raise RuntimeError("driver too old")

    cuda = SimpleNamespace(is_available=lambda: False, init=init)
    torch = SimpleNamespace(__version__="2.1.0", version=SimpleNamespace(cuda="12.1"), cuda=cuda)
    assert describe_torch(torch) == TorchBuild("2.1.0", "12.1", error="RuntimeError: driver too old")


def test_describing_torch_reads_every_visible_card():
    cuda = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 2,
        get_device_capability=[(7, 0), (12, 0)].__getitem__,
        get_arch_list=lambda: ["sm_70"],
    )
    build = describe_torch(SimpleNamespace(__version__="2.9.0", version=SimpleNamespace(cuda="12.6"), cuda=cuda))
    assert build == TorchBuild("2.9.0", "12.6", ("sm_70",), True, (70, 120))
