"""The NVIDIA cards in this machine, and why a torch cannot use them."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from tunewright.doctor import child
from tunewright.doctor.finding import Finding, Language, finding, phrase
from tunewright.doctor.torch_build import TorchBuild
from tunewright.hardware import cuda_wheel_for, has_kernels_for, minimum_driver, release

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_SMI_SECONDS = 20
_MISMATCH = "Driver/library version mismatch"


@dataclass(frozen=True)
class NvidiaHost:
    cards: tuple[str, ...]  # empty if the driver does not answer
    driver: str | None = None
    capability: int | None = None  # of the oldest card
    error: str = ""


def find_nvidia(root: Path) -> NvidiaHost | None:
    """None if this process has no card. nvidia-smi alone proves nothing: CPU machines often have it installed."""
    answer = _query("name,memory.total,driver_version,compute_cap")
    if answer.status not in (0, None):
        answer = _query("name,memory.total,driver_version")  # drivers before 510 lack the last field
    rows = [row for line in answer.stdout.splitlines() if len(row := line.split(", ")) >= 3]
    if answer.status == 0 and rows:
        capabilities = [int(row[3].replace(".", "")) for row in rows if len(row) > 3 and release(row[3])]
        return NvidiaHost(tuple(", ".join(row[:2]) for row in rows), rows[0][2], min(capabilities, default=None))

    said = (answer.stdout + answer.stderr).strip()
    if "No devices were found" in said:  # a scheduler has given this job none
        return None
    if _MISMATCH in said or any(root.glob("dev/nvidia[0-9]*")) or _lacks_driver(root):
        return NvidiaHost((), error=said.partition("\n")[0] or f"nvidia-smi: {answer.ending}")
    return None


def _query(fields: str) -> child.Outcome:
    if not (program := shutil.which("nvidia-smi")):
        return child.Outcome(127, "", "nvidia-smi: command not found")
    return child.run([program, f"--query-gpu={fields}", "--format=csv,noheader"], _SMI_SECONDS)


def _lacks_driver(root: Path) -> bool:
    """A card on the bus with no driver for it. A container sees the host's bus, but those cards are not its own."""
    if any((root / mark).exists() for mark in ("proc/driver/nvidia", ".dockerenv", "run/.containerenv")):
        return False
    return any(
        vendor.read_text().strip() == "0x10de"
        and (vendor.parent / "class").read_text().startswith("0x03")
        and (vendor.parent / "driver").resolve().name != "vfio-pci"  # lent to a virtual machine
        for vendor in root.glob("sys/bus/pci/devices/*/vendor")
    )


def install_command(host: NvidiaHost, lang: Language, capability: int | None = None) -> str:
    wheel = cuda_wheel_for(host.driver, capability or host.capability)
    if wheel is None:
        return phrase("no-wheel-fits", lang)
    return phrase("run", lang, command=f"pip install --force-reinstall torch --index-url {wheel.index_url}")


def missing_kernels(build: TorchBuild, lang: Language, root: Path) -> Finding | None:
    """torch calls a card available even when it has no code for it."""
    lacking = [sm for sm in build.capabilities if not has_kernels_for(build.architectures, sm)]
    if not lacking or not build.cuda or not build.architectures:  # a ROCm build has no CUDA version
        return None
    install = install_command(find_nvidia(root) or NvidiaHost(()), lang, lacking[0])
    evidence = [f"torch {build.version}: {' '.join(build.architectures)}"]
    return finding("no-kernels-for-card", lang, evidence, torch=build.version, sm=lacking[0], install=install)


def why_unavailable(build: TorchBuild, host: NvidiaHost, lang: Language) -> Finding:
    if not host.cards:
        mismatch = child.known_cause(host.error, lang) if _MISMATCH in host.error else None
        return mismatch or finding("nvidia-driver-absent", lang, [host.error])
    facts = {"torch": build.version, "card": host.cards[0].partition(",")[0], "driver": host.driver}
    evidence = [f"{host.cards[0]}, driver {host.driver}", build.error.partition("\n")[0]]
    install = install_command(host, lang)
    if not build.cuda:
        return finding("cpu-only-torch", lang, evidence, install=install, **facts)
    needed = minimum_driver(build.cuda)
    if release(host.driver or "") < (needed,):
        return finding("driver-too-old", lang, evidence, cuda=build.cuda, needed=needed, install=install, **facts)
    first = os.environ.get(VISIBLE_DEVICES, "").partition(",")[0].strip()
    if first.isdigit() and int(first) >= len(host.cards):
        return finding("visible-devices", lang, variable=VISIBLE_DEVICES, value=first, last=len(host.cards) - 1)
    known = child.known_cause(build.error, lang)
    return (
        known if known and known.kind != "no-card-visible" else finding("cuda-does-not-start", lang, evidence, **facts)
    )
