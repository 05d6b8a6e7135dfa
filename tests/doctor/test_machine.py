import io
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from rich.console import Console

from tunewright.cli.doctor_view import show_json, show_machine
from tunewright.doctor import check_machine
from tunewright.doctor.probe import probe_operators

pytestmark = pytest.mark.slow

CPU_TORCH = """
from types import SimpleNamespace as Space
version, cuda = Space(cuda=None), Space(is_available=lambda: False)
"""
NPU_TORCH = CPU_TORCH + "npu = Space(is_available=lambda: True, set_device=id, get_soc_version=lambda: {soc})"


def probe(code):
    say = "say = lambda op, state, detail='': print(json.dumps(dict(operator=op, state=state, detail=detail)), flush=1)"
    return [sys.executable, "-c", f"import json, os, signal, sys, time\n{say}\n{code}"]


PASSING = probe("say('matmul', 'started'); say('matmul', 'ok'); print('chatter {'); say('attention', 'fallback', 'x')")


@pytest.fixture
def check(machine, monkeypatch):
    def run(free=2**40):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
        return check_machine("en", PASSING, root=machine.root)

    return run


def kinds(report):
    return [finding.kind for finding in report.findings]


def test_the_real_torch_is_healthy_and_a_fallback_is_no_fault(check):
    report = check()
    assert report.findings == ()
    assert [(result.operator, result.state) for result in report.operators] == [
        ("matmul", "ok"),
        ("attention", "fallback"),
    ]
    console = Console(file=io.StringIO(), width=200)
    show_machine(console, report, "en")
    assert report.facts["torch"] in console.file.getvalue()
    assert "No problem found" in console.file.getvalue()
    console = Console(file=io.StringIO())
    show_json(console, report)
    assert json.loads(console.file.getvalue())["findings"] == []


@pytest.mark.parametrize(
    ("version", "code", "expected", "words"),
    [
        ("2.1.0", CPU_TORCH, ["torch-too-old"], "needs 2.11"),
        ("2.14.0", "raise OSError('libcudnn.so.9: cannot open shared object file')", ["torch-broken"], "libcudnn.so.9"),
        ("2.14.0", "import os, signal; os.kill(os.getpid(), signal.SIGSEGV)", ["torch-broken"], "SIGSEGV"),
        ("2.4.0", "raise ValueError('odd')", ["torch-too-old", "torch-broken"], "ValueError: odd"),
    ],
)
def test_an_old_or_broken_torch_is_explained_and_not_probed(machine, check, version, code, expected, words):
    machine.install("torch", version, code)
    report = check()
    assert kinds(report) == expected
    assert words in repr(report.findings)
    assert "pip install" in report.findings[0].remedy
    assert report.operators == ()


def test_an_import_broken_by_cann_is_blamed_on_set_env(machine, check):
    machine.ascend(sourced=False)
    machine.install("torch", "2.14.0", "raise ImportError('libhccl.so: cannot open shared object file')")
    machine.install("torch_npu", "2.14.0")
    report = check()
    assert kinds(report) == ["cann-not-loaded"]
    assert report.facts["CANN"] == "8.5.0, set_env.sh not sourced"


@pytest.mark.parametrize(
    ("soc", "kernels", "expected"),
    [(223, "ascend910b", []), (104, "ascend910b", ["kernels-package"]), (202, "ascend310p", ["inference-chip"])],
)
def test_the_chip_decides_the_kernels_package_and_whether_it_trains(machine, check, soc, kernels, expected):
    machine.ascend(kernels=kernels)
    machine.install("torch", "2.14.0", NPU_TORCH.format(soc=soc))
    machine.install("torch_npu", "2.14.0")
    report = check()
    assert kinds(report) == expected
    assert report.facts["torch_npu"] == "2.14.0"
    assert report.facts["Ascend driver"] == "25.2.0"
    assert report.operators


def test_little_disk_and_shared_memory(machine, check):
    machine.ascend()
    machine.write("dev/shm/x")
    machine.install("torch", "2.14.0", NPU_TORCH.format(soc=223))
    machine.install("torch_npu", "2.14.0")
    assert set(kinds(check(free=64 << 20))) == {"disk-low", "shared-memory-low"}


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ("time.sleep(60)", "operator-died"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "native-crash"),
        ("sys.exit('EZ9999: Op Cast does not has any binary.')", "ascend-kernels-package"),
        ("say('norm', 'failed', 'RuntimeError: NPU out of memory')", "device-memory"),
        ("say('norm', 'failed', 'differs by 0.4')", "operator-failed"),
    ],
)
def test_a_bad_ending_is_blamed_on_the_last_operator(ending, kind):
    command = probe(f"say('matmul', 'ok'); say('norm', 'started'); {ending}")
    results, (finding,) = probe_operators(command, "en", timeout=2 if "sleep" in ending else 60)
    assert [(result.operator, result.state) for result in results] == [("matmul", "ok"), ("norm", "failed")]
    assert finding.kind == kind
    assert "`norm`" in finding.cause


@pytest.mark.parametrize(("code", "kind"), [("import no_such_package", "package-missing"), ("pass", "probe-died")])
def test_a_probe_that_tries_no_operator_is_a_fault(code, kind):
    _, (finding,) = probe_operators(probe(code), "en", timeout=60)
    assert finding.kind == kind


def test_the_doctor_loads_no_heavy_library():
    code = (
        "import io, sys; from tunewright.doctor import diagnose; diagnose(io.BytesIO(b'KeyError: 1'));"
        "print(sorted({'torch', 'transformers', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
