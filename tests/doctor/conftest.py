import sys

import pytest


class Machine:
    """A folder that stands for `/`, with stand-ins for the vendors' tools on the PATH."""

    def __init__(self, root, monkeypatch):
        self.root, self.monkeypatch = root, monkeypatch

    def write(self, path, text=""):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def tool(self, name, script):
        self.write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)

    def nvidia(self, driver, capability="7.0"):
        self.write("dev/nvidia0")
        row = f"Tesla V100-SXM2-16GB, 16384 MiB, {driver}"
        newer = f"echo '{row}, {capability}'" if int(driver.partition(".")[0]) >= 510 else "echo 'bad field'; exit 2"
        self.tool("nvidia-smi", f"case \"$1\" in *compute_cap*) {newer};; *) echo '{row}';; esac")

    def ascend(self, cann="8.5.0", sourced=True, kernels="ascend910b"):
        self.write("dev/davinci0")
        self.write("dev/davinci1")
        self.write("usr/local/Ascend/driver/version.info", "Version=25.2.0\n")
        toolkit = "usr/local/Ascend/ascend-toolkit"
        self.write(f"{toolkit}/set_env.sh")
        self.write(f"{toolkit}/latest/aarch64-linux/ascend_toolkit_install.info", f"innerversion=V1\nversion={cann}\n")
        self.write(f"{toolkit}/latest/opp/built-in/op_impl/ai_core/tbe/kernel/{kernels}/add.o")
        if sourced:
            self.monkeypatch.setenv("ASCEND_HOME_PATH", str(self.root / toolkit / "latest"))
            self.monkeypatch.setenv("ASCEND_OPP_PATH", str(self.root / toolkit / "latest/opp"))

    def install(self, package, version, code=""):
        """Puts a stand-in ahead of the real package, for child processes to import."""
        self.write(f"site/{package}/__init__.py", f"__version__ = {version!r}\n{code}")
        self.write(f"site/{package}-{version}.dist-info/METADATA", f"Name: {package}\nVersion: {version}\n")
        self.monkeypatch.setattr(sys, "path", [str(self.root / "site"), *sys.path])


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "ASCEND_HOME_PATH", "ASCEND_OPP_PATH"):
        monkeypatch.delenv(name, raising=False)
    return Machine(tmp_path, monkeypatch)
