"""The Ascend cards and CANN installation of this machine, read from disk, and why a torch cannot use them."""

import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from tunewright.doctor import child
from tunewright.doctor.finding import Finding, Language, finding, phrase
from tunewright.doctor.torch_build import TorchBuild
from tunewright.hardware import (
    ASCEND_CHIPS,
    OLDEST_CANN,
    RECOMMENDED_CANN,
    RECOMMENDED_TORCH_NPU,
    AscendChip,
    release,
)

VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"
_SMI_SECONDS = 30
_KERNEL_FOLDERS = "built-in/op_impl/ai_core/tbe/kernel/ascend*"
_CPU_WHEELS = "https://download.pytorch.org/whl/cpu"
# Two lines per chip: number, name and health; then the bus id and, last of all, used / total memory in MB.
_SMI_CHIP = re.compile(r"^\| *\d+ +(\S+) *\| *(\w+) *\|.*\n\|[^|]*\| *\S+:\S+ *\|.*/ *(\d+) *\| *$", re.M)


@dataclass(frozen=True)
class Npu:
    name: str
    health: str
    total_mib: int


@dataclass(frozen=True)
class AscendHost:
    count: int
    npus: tuple[Npu, ...]  # empty if npu-smi does not answer
    smi_error: str
    driver: str | None
    cann: str | None
    env_script: Path | None = None
    sourced: bool = False
    kernels: tuple[str, ...] = ()  # the chips that have a kernels package


def find_ascend(root: Path) -> AscendHost | None:
    program = shutil.which("npu-smi")
    answer = child.run([program, "info"], _SMI_SECONDS) if program else child.Outcome(127, "", "")
    chips = _SMI_CHIP.findall(answer.stdout)
    npus = tuple(Npu(name, health, int(total)) for name, health, total in chips)
    count = len(npus) or len(list(root.glob("dev/davinci[0-9]*")))
    if not count:
        return None

    prefixes = (root / "usr/local/Ascend", Path.home() / "Ascend")
    scripts = (prefix / folder / "set_env.sh" for prefix in prefixes for folder in ("cann", "ascend-toolkit"))
    script = next(filter(Path.exists, scripts), None)
    named = [os.environ.get(name, "") for name in ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH")]
    sourced = all(map(os.path.isdir, named))
    home, opp = (Path(path) for path in named) if sourced else _default_folders(script)
    return AscendHost(
        count=count,
        npus=npus,
        smi_error="" if npus else child.error_line(answer.stdout + answer.stderr),
        driver=_version_in(root, "usr/local/Ascend/driver/version.info"),
        env_script=script,
        sourced=sourced,
        cann=_version_in(home, "*-linux/ascend_toolkit_install.info") if home else None,
        kernels=tuple(sorted(path.name for path in opp.glob(_KERNEL_FOLDERS))) if opp else (),
    )


def _default_folders(script: Path | None) -> tuple[Path | None, Path | None]:
    if script is None:
        return None, None
    home = script.parent / "latest" if (script.parent / "latest").exists() else script.parent
    return home, home / "opp"


def _version_in(folder: Path, pattern: str) -> str | None:
    texts = (file.read_text(errors="replace") for file in folder.glob(pattern) if os.access(file, os.R_OK))
    found = re.search(r"^version=(\S+)", "\n".join(texts), re.M | re.I)  # `innerversion=` is there too
    return found[1] if found else None


def install_command(host: AscendHost, lang: Language) -> str:
    """How to get a torch and a torch_npu that go together, and if need be a CANN that takes them."""
    version = RECOMMENDED_TORCH_NPU
    torch = f"pip install --force-reinstall torch=={version} --index-url {_CPU_WHEELS}"
    command = f"{torch} && pip install torch-npu=={version}"
    if release(host.cann or "")[:2] >= release(OLDEST_CANN)[:2]:
        return phrase("run", lang, command=command)
    return phrase("install-cann-then-run", lang, cann=RECOMMENDED_CANN, command=command)


def why_unavailable(build: TorchBuild, host: AscendHost, lang: Language) -> Finding:
    evidence = [child.error_line(build.error)]
    if not host.sourced:
        if host.env_script:
            return finding("cann-not-loaded", lang, evidence, script=shlex.quote(str(host.env_script)))
        return finding("cann-missing", lang, evidence, install=install_command(host, lang))
    if not build.torch_npu:
        return finding("torch-npu-missing", lang, evidence, install=install_command(host, lang))
    if build.cuda:
        return finding("cuda-torch-on-ascend", lang, evidence, torch=build.version, install=install_command(host, lang))
    visible = os.environ.get(VISIBLE_DEVICES, "0")
    indices = [int(index) for index in re.findall(r"\d+", visible)]
    if indices != sorted(set(indices)) or min(indices, default=0) >= host.count:
        return finding("visible-devices", lang, variable=VISIBLE_DEVICES, value=visible, last=host.count - 1)
    return (
        pairing_fault(build, host, lang)
        or child.known_cause(f"{build.error}\n{host.smi_error}", lang)
        or finding("npu-does-not-start", lang, [*evidence, host.smi_error])
    )


def pairing_fault(build: TorchBuild, host: AscendHost, lang: Language) -> Finding | None:
    if not build.torch_npu:
        return None
    versions = {"torch": build.version, "torch_npu": build.torch_npu, "install": install_command(host, lang)}
    if release(build.version)[:3] != release(build.torch_npu)[:3]:
        return finding("torch-npu-mismatch", lang, **versions)
    if host.cann and release(host.cann)[:2] < release(OLDEST_CANN)[:2]:
        return finding("cann-too-old", lang, cann=host.cann, wanted=OLDEST_CANN, **versions)
    return None


def kernels_fault(host: AscendHost, chip: AscendChip | None, lang: Language) -> Finding | None:
    if not host.sourced:
        return None
    # A folder of unknown name may be this chip's, since the names are not documented for every release.
    other_chips = {f"ascend{other.kernels}" for other in ASCEND_CHIPS if chip and other != chip}
    if set(host.kernels) - other_chips:
        return None
    package = chip.kernels if chip else "<chip>"
    return finding("kernels-package", lang, host.kernels, chip=package, cann=host.cann or "<version>")
