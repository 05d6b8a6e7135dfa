"""Frozen weights that are laid out for the CPU's products."""

import pytest
import torch

from tests import oracle
from tests.models.runs import assert_follows, assert_resumes
from tunewright.devices import CpuDevice, cpu
from tunewright.ops.laid_out import LaidOutWeight, plain_lay_out
from tunewright.ops.linear import Adapter, joined_linear
from tunewright.ops.twin_check import TwinCheck
from tunewright.planning import plan
from tunewright.planning.shape import Widths

pytestmark = pytest.mark.skipif(not CpuDevice().fast_kernels(torch.float32), reason="no oneDNN on x86")


@pytest.fixture
def laid_out(monkeypatch):
    """Even in the shortest run. It lists the shapes of the weights that were."""
    shapes = []
    monkeypatch.setattr(plan, "LAYING_OUT_REPAID_TOKENS", 0)
    monkeypatch.setattr(cpu, "lay_out", lambda weight, real=cpu.lay_out: shapes.append(weight.shape) or real(weight))
    return shapes


@pytest.mark.parametrize("lay_out", [plain_lay_out, cpu.lay_out])
def test_a_change_smaller_than_bf16s_step_is_kept_on_average(lay_out):
    if not CpuDevice().card.bf16:
        pytest.skip("this CPU has no bf16")
    torch.manual_seed(0)
    x, weight, down, up = (torch.randn(shape).bfloat16() for shape in [(500, 64), (512, 64), (4, 64), (512, 4)])
    adapted = joined_linear(x, LaidOutWeight(weight, lay_out), None, [Adapter(down, up, 0)], scaling=2**-12)
    change = 2**-12 * x.double() @ down.double().T @ up.double().T
    found = adapted.double() - x.double() @ weight.double().T
    assert float((found * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.05)


def test_a_run_follows_a_plain_loop_and_resumes(laid_out, recipe, model_folder, samples, tmp_path):
    folder = model_folder("qwen2")
    start = oracle.write_random_adapter(folder, tmp_path / "start")
    recipe |= {"model_name_or_path": folder, "adapter_name_or_path": start}
    expected = oracle.load(folder, start)
    run = assert_follows(recipe, expected, samples)
    assert {expected.lm_head.weight.shape, expected.lm_head.weight.T.shape} <= set(laid_out)
    oracle.assert_same(oracle.trainable(oracle.load(folder, run)), oracle.trainable(expected))
    assert_resumes(recipe, gradient_checkpointing=True)


def test_a_product_that_forgets_its_addend_is_not_admitted():
    check = TwinCheck(Widths(32, 64, 4, 2, 8, 100), torch.float32, torch.device("cpu"))
    assert not check.fault("lay_out", cpu.lay_out)
    assert "off by" in check.fault("lay_out", lambda weight: lambda x, plus=None: x @ weight.T)
