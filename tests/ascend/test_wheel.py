"""The double against the real wheels. Our code runs only on the double, so it can use nothing that the double lacks."""

import ast
import inspect
from types import SimpleNamespace

import pytest
import torch

from tests.ascend.chip import PROFILES, Chip
from tests.ascend.double import SCHEMAS, TorchNpu
from tests.ascend.wheel import OLDEST, RECOMMENDED, operator_tables, source, wheel
from tunewright.devices.ascend.device import OUT_OF_MEMORY_SIGNS, QUEUE_ENDED

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("version", [OLDEST, RECOMMENDED])]


def described(arguments):
    return [(argument.name, str(argument.type), argument.default_value, argument.kwarg_only) for argument in arguments]


@pytest.mark.parametrize("text", SCHEMAS, ids=lambda text: text.partition("(")[0])
def test_a_call_that_binds_to_the_double_binds_to_the_wheel(version, text):
    ours = torch._C.parse_schema(text)
    [theirs] = [
        torch._C.parse_schema(func) for func in operator_tables(version)["custom"] if func.startswith(f"{ours.name}(")
    ]
    count = len(ours.arguments)
    assert described(theirs.arguments[:count]) == described(ours.arguments)
    assert all(argument.has_default_value() for argument in theirs.arguments[count:])
    assert described(theirs.returns) == described(ours.returns)
    assert f"torch_npu.{ours.name} = torch.ops.npu.{ours.name}" in source(version, "utils/custom_ops.py").splitlines()


def exports(version, module):
    """The top-level names of a module of `torch_npu.npu`, each with its definition, following relative imports."""
    file = next(name for name in (f"{module}.py", f"{module}/__init__.py") if f"torch_npu/{name}" in members(version))
    names = {}
    for node in ast.parse(source(version, file)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names[node.name] = node
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            names[node.targets[0].id] = node.value
        elif isinstance(node, ast.ImportFrom) and node.level == 1 and node.module and file.endswith("__init__.py"):
            imported, wanted = exports(version, f"{module}/{node.module}"), [alias.name for alias in node.names]
            if wanted == ["*"]:
                public = [name for name in imported if not name.startswith("_")]
                wanted = ast.literal_eval(imported["__all__"]) if "__all__" in imported else public
            names |= {name: imported.get(name) for name in wanted}
    return names


def members(version):
    return wheel(version).NameToInfo


def assert_same_names(version, namespace, module):
    real = exports(version, module)
    for name, ours in vars(namespace).items():
        if name == "config":  # an object that ignores any attribute it does not know
            assert name in real
            assert all(f'name == "{option}"' in source(version, "npu/npu_config.py") for option in vars(ours))
        elif isinstance(ours, SimpleNamespace):
            assert_same_names(version, ours, f"{module}/{name}")
        else:
            parameters = {node.arg for node in ast.walk(real[name]) if isinstance(node, ast.arg)}
            assert set(inspect.signature(ours).parameters) <= parameters, name


def test_every_name_of_the_double_is_in_the_wheel(version):
    assert_same_names(version, TorchNpu(Chip(PROFILES["A2"])).npu, "npu")


def test_the_variables_and_messages_that_we_rely_on_are_in_the_library(version):
    library = wheel(version).read("torch_npu/lib/libtorch_npu.so")
    for text in "PYTORCH_NPU_ALLOC_CONF", "expandable_segments", "HCCL_CONNECT_TIMEOUT", QUEUE_ENDED:
        assert text.encode() in library
    assert OUT_OF_MEMORY_SIGNS[0].encode() in library
