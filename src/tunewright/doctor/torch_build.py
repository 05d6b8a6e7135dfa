"""What the installed torch is, and what it can see."""

import dataclasses
import importlib
import importlib.metadata
import json
import sys
import traceback
import warnings
from dataclasses import dataclass
from typing import Any

from tunewright.doctor import child

_IMPORT_SECONDS = 180  # a cold network file system can take minutes
_INSPECT = "import sys; sys.path[:] = sys.argv[1:]; from tunewright.doctor.torch_build import _report; _report()"


@dataclass(frozen=True)
class TorchBuild:
    version: str  # empty if torch is not installed
    cuda: str | None = None  # None in a CPU build, which is also the one that Ascend needs
    architectures: tuple[str, ...] = ()
    cuda_available: bool = False
    capabilities: tuple[int, ...] = ()  # of each visible GPU, as in sm_70
    torch_npu: str | None = None
    npu_available: bool = False
    soc: int | None = None
    imports: bool = True
    error: str = ""  # why the import failed, or why the card did not start


def describe_torch(torch: Any) -> TorchBuild:
    """Describes an imported torch of any age. It starts CUDA if there is a GPU, and never starts an NPU."""
    build = TorchBuild(str(torch.__version__), torch.version.cuda, torch_npu=_installed("torch-npu"))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the finding says it better
            if build.torch_npu and not hasattr(torch, "npu"):
                importlib.import_module("torch_npu")
            if hasattr(torch, "npu"):
                return dataclasses.replace(build, npu_available=torch.npu.is_available())
            if not torch.cuda.is_available():
                if build.cuda:
                    torch.cuda.init()  # raises the reason, which is_available() keeps to itself
                return build
            capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
            return dataclasses.replace(
                build,
                architectures=tuple(torch.cuda.get_arch_list()),
                cuda_available=True,
                capabilities=tuple(10 * major + minor for major, minor in capabilities),
            )
    except Exception as error:
        return dataclasses.replace(build, error=f"{type(error).__name__}: {error}")


def inspect_torch() -> TorchBuild:
    """Describes torch from a child process, which its import may crash or hang."""
    outcome = child.run([sys.executable, "-c", _INSPECT, *sys.path], _IMPORT_SECONDS)
    for record in outcome.records():
        if "imports" in record:
            fields: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in record.items()}
            return TorchBuild(**fields)
    return _unimportable(f"{outcome.stderr}\n{outcome.ending}")


def _report() -> None:
    try:
        torch = importlib.import_module("torch")
        build = describe_torch(torch)
    except Exception:
        build = _unimportable(traceback.format_exc())
    if build.npu_available:
        try:
            torch.npu.set_device(0)
            build = dataclasses.replace(build, soc=torch.npu.get_soc_version())
        except Exception:
            build = dataclasses.replace(build, npu_available=False, error=traceback.format_exc())
    print(json.dumps(dataclasses.asdict(build)), flush=True)


def _unimportable(error: str) -> TorchBuild:
    return TorchBuild(_installed("torch") or "", torch_npu=_installed("torch-npu"), imports=False, error=error)


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
