"""The whole check of a machine: the facts worth sending with a bug report, and what is wrong."""

import importlib.metadata
import os
import platform
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunewright.doctor import ascend, child, nvidia
from tunewright.doctor.finding import Finding, Language, finding, phrase, quotable
from tunewright.doctor.probe import OperatorResult, probe_operators
from tunewright.doctor.readiness import ROOT, outdated_torch, torch_install, unusable_card
from tunewright.doctor.torch_build import TorchBuild, inspect_torch
from tunewright.hardware import ASCEND_CHIPS, AscendChip, host_memory, usable_cores

_GIB = 2**30
_LEAST_SHARED_MEMORY = _GIB // 2
_LEAST_FREE_DISK = 2 * _GIB
_PACKAGES = ("tunewright", "transformers", "peft", "datasets", "tokenizers", "numpy", "triton")
_VARIABLES = (nvidia.VISIBLE_DEVICES, ascend.VISIBLE_DEVICES, "ASCEND_HOME_PATH")


@dataclass(frozen=True)
class MachineReport:
    facts: dict[str, str]  # always in English, for whoever reads the bug report
    operators: tuple[OperatorResult, ...]
    findings: tuple[Finding, ...]


def check_machine(
    lang: Language, probe_command: Sequence[str], probe_seconds: float = 600, root: Path = ROOT
) -> MachineReport:
    build = inspect_torch()
    gpus, npus = nvidia.find_nvidia(root), ascend.find_ascend(root)
    chip = next((chip for chip in ASCEND_CHIPS if build.soc in chip.socs), None)

    findings = list(_torch_faults(build, lang, root))
    operators: list[OperatorResult] = []
    healthy = not findings
    if npus:
        findings += _ascend_faults(build, npus, chip, lang)
    if healthy:
        operators, failed = probe_operators(probe_command, lang, probe_seconds)
        findings += failed
    space = _free_space(root)
    findings += _space_faults(space, (len(gpus.cards) if gpus else 0) + (npus.count if npus else 0), lang)

    facts = [
        *_software_facts(build),
        *(_nvidia_facts(gpus) if gpus else ()),
        *(_ascend_facts(build, npus, chip) if npus else ()),
        *([] if gpus or npus else [("cards", "none")]),
        *((name, os.environ[name] or "(empty)") for name in _VARIABLES if name in os.environ),
        *_host_facts(space),
    ]
    distinct = {found.cause: found for found in findings}
    return MachineReport({name: quotable(fact) for name, fact in facts}, tuple(operators), tuple(distinct.values()))


def _torch_faults(build: TorchBuild, lang: Language, root: Path) -> Iterator[Finding]:
    if not build.version and "No module named 'torch'" in build.error:
        yield finding("torch-missing", lang, install=torch_install(lang, root))
        return
    if build.version and (outdated := outdated_torch(build.version, lang, root)):
        yield outdated
    if card := unusable_card(build, lang, root):
        yield card
    elif not build.imports:
        evidence = [child.error_line(build.error)]
        broken = finding("torch-broken", lang, evidence, install=torch_install(lang, root))
        known = child.known_cause(build.error, lang)
        if known is None:
            yield broken
        else:
            cause = phrase("then", lang, first=broken.cause, second=known.cause)
            remedy = phrase("failing-that", lang, first=known.remedy, second=broken.remedy)
            yield Finding(cause, remedy, known.evidence, broken.kind)


def _ascend_faults(
    build: TorchBuild, host: ascend.AscendHost, chip: AscendChip | None, lang: Language
) -> Iterator[Finding]:
    yield from filter(None, (ascend.pairing_fault(build, host, lang), ascend.kernels_fault(host, chip, lang)))
    if chip and not chip.trains:
        yield finding("inference-chip", lang, family=chip.family)
    if failing := [f"{npu.name}: {npu.health}" for npu in host.npus if npu.health in ("Alarm", "Critical")]:
        yield finding("npu-unhealthy", lang, failing)


def _free_space(root: Path) -> dict[str, tuple[Path, int]]:
    cache = Path(os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface")
    folders = {"disk here": Path.cwd(), "disk for downloads": cache.expanduser().absolute()}
    if (root / "dev/shm").is_dir():
        folders["shared memory"] = root / "dev/shm"
    return {
        name: (folder, shutil.disk_usage(next(filter(os.path.exists, (folder, *folder.parents)))).free)
        for name, folder in folders.items()
    }


def _space_faults(space: dict[str, tuple[Path, int]], cards: int, lang: Language) -> Iterator[Finding]:
    for name, (folder, free) in space.items():
        if name != "shared memory" and free < _LEAST_FREE_DISK:
            yield finding("disk-low", lang, folder=folder, free=_size(free))
        elif name == "shared memory" and free < _LEAST_SHARED_MEMORY and cards > 1:  # one process needs none
            yield finding("shared-memory-low", lang, free=_size(free))


def _software_facts(build: TorchBuild) -> Iterator[tuple[str, str]]:
    yield "system", f"{platform.platform()}, Python {platform.python_version()}"
    if not build.imports:
        yield "torch", f"{build.version}, fails to import" if build.version else "cannot be imported"
    else:
        available = {"cuda": build.cuda_available, "npu": build.npu_available, "cpu": True}
        device = next(name for name in available if available[name])
        cuda = f"CUDA {build.cuda}" if build.cuda else "no CUDA"
        yield "torch", f"{build.version}, {cuda}, sees {device}"
    if build.architectures:
        yield "torch kernels", " ".join(build.architectures)
    found = (next(iter(importlib.metadata.distributions(name=name)), None) for name in _PACKAGES)
    yield "packages", ", ".join(f"{package.name} {package.version}" for package in found if package)


def _nvidia_facts(host: nvidia.NvidiaHost) -> Iterator[tuple[str, str]]:
    yield "NVIDIA cards", _tally(host.cards) or host.error
    if host.driver:
        yield "NVIDIA driver", host.driver


def _ascend_facts(build: TorchBuild, host: ascend.AscendHost, chip: AscendChip | None) -> Iterator[tuple[str, str]]:
    cards = _tally(f"{npu.name}, {npu.total_mib} MiB, {npu.health}" for npu in host.npus)
    yield "Ascend cards", cards or f"{host.count} in /dev; npu-smi: {host.smi_error or 'not found'}"
    if build.soc is not None:
        yield "Ascend chip", f"SoC {build.soc}, {chip.family if chip else 'unknown family'}"
    yield "Ascend driver", host.driver or "unknown"
    yield "CANN", f"{host.cann or 'not found'}, set_env.sh {'sourced' if host.sourced else 'not sourced'}"
    yield "CANN kernels", " ".join(host.kernels) or "none"
    if build.torch_npu:
        yield "torch_npu", build.torch_npu


def _host_facts(space: dict[str, tuple[Path, int]]) -> Iterator[tuple[str, str]]:
    total, available = host_memory()
    yield "host", f"{usable_cores()} cores, {_size(available)} of {_size(total)} memory available"
    yield from ((name, f"{_size(free)} free") for name, (_, free) in space.items())


def _tally(cards: Iterable[str]) -> str:
    return "; ".join(f"{count} x {card}" for card, count in Counter(cards).items())


def _size(count: int) -> str:
    return f"{count / _GIB:.1f} GiB" if count >= _GIB else f"{count >> 20} MiB"
