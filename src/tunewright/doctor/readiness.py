"""The checks that stop a run before it starts: a torch that is too old, and a card that it cannot use."""

import os
import re
from pathlib import Path

from tunewright.doctor import ascend, nvidia
from tunewright.doctor.finding import Finding, Language, finding, phrase
from tunewright.doctor.torch_build import TorchBuild
from tunewright.hardware import MINIMUM_TORCH, release

ROOT = Path("/")


def outdated_torch(version: str, lang: Language = "en", root: Path = ROOT) -> Finding | None:
    if release(version) >= MINIMUM_TORCH:
        return None
    minimum = ".".join(map(str, MINIMUM_TORCH))
    return finding("torch-too-old", lang, torch=version, minimum=minimum, install=torch_install(lang, root))


def unusable_card(build: TorchBuild, lang: Language = "en", root: Path = ROOT) -> Finding | None:
    """Why torch cannot use a card that is present and not hidden. None if it can, or if there is none."""
    if build.cuda_available:
        return nvidia.missing_kernels(build, lang, root)
    if build.npu_available:
        return None
    if not _hidden(ascend.VISIBLE_DEVICES) and (npus := ascend.find_ascend(root)):
        return ascend.why_unavailable(build, npus, lang)
    if build.imports and not _hidden(nvidia.VISIBLE_DEVICES) and (gpus := nvidia.find_nvidia(root)):
        return nvidia.why_unavailable(build, gpus, lang)
    return None


def torch_install(lang: Language, root: Path) -> str:
    """How to install a supported torch that suits this machine's card and driver."""
    if npus := ascend.find_ascend(root):
        return ascend.install_command(npus, lang)
    if gpus := nvidia.find_nvidia(root):
        return nvidia.install_command(gpus, lang)
    return phrase("run", lang, command="pip install --force-reinstall torch")


def _hidden(variable: str) -> bool:
    """Whether every card was hidden on purpose, as with an empty value or -1. A wrong index is a fault instead."""
    value = os.environ.get(variable)
    return value is not None and not re.match(r"\s*(\d|GPU-|MIG-)", value)
