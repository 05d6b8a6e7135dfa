"""The vendor's wheels, read as archives. Importing one would need CANN."""

import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path

from ruamel.yaml import YAML

from tunewright.hardware import RECOMMENDED_TORCH_NPU

OLDEST, RECOMMENDED = "2.11.0.post3", RECOMMENDED_TORCH_NPU


@cache
def wheel(version):
    folder = Path(tempfile.gettempdir(), "tunewright-test-wheels")
    folder.mkdir(exist_ok=True)
    path = folder / f"torch_npu-{version}.whl"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            build = ["--only-binary=:all:", "--python-version=3.14", "--platform=manylinux_2_28_x86_64"]
            download = ["download", "--quiet", "--no-deps", "--dest", scratch, *build, f"torch-npu=={version}"]
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
            next(Path(scratch).glob("*.whl")).replace(path)
    return zipfile.ZipFile(path)


def source(version, name):
    return wheel(version).read(f"torch_npu/{name}").decode()


@cache
def operator_tables(version):
    """`custom` has the schemas of the vendor's own operators, and `supported` the names of torch's with a kernel."""
    tables = YAML(typ="safe").load(source(version, "csrc/aten/npu_native_functions_by_codegen.yaml"))
    return {
        name: [entry if isinstance(entry, str) else entry["func"] for entry in tables[name]]
        for name in ("custom", "supported")
    }
