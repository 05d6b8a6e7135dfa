"""Loss scaling on a chip that saturates, with the double's scaler and with the vendor's own source."""

import pytest
import torch

from tests.ascend.installing import use_the_vendors_scaler
from tunewright.devices.ascend import AscendDevice


@pytest.fixture(params=["double", pytest.param("wheel", marks=pytest.mark.slow)])
def install(request, install, monkeypatch):
    def with_the_vendors_scaler(profile, **changes):
        torch_npu = install(profile, **changes)
        use_the_vendors_scaler(torch_npu, monkeypatch)
        return torch_npu

    return install if request.param == "double" else with_the_vendors_scaler


def step(scaler, slopes, dtype=torch.float16):
    """Descends from 0 by the sum of the slopes, one micro-batch for each, and returns where it lands."""
    weight = torch.zeros(1, 1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1.0)
    for slope in slopes:
        loss = (weight.to(dtype) @ torch.ones(1, 1, dtype=dtype)).float().sum() * slope
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_([weight], 100.0)
    scaler.step(optimizer)
    scaler.update()
    return -weight.item()


@pytest.mark.parametrize("profile", ["910A", "A2"])
@pytest.mark.parametrize("slopes", [(1.5, 0.25), (0.25, 1.5)])
def test_an_overflow_in_any_micro_batch_skips_the_step_and_halves_the_scale(install, profile, slopes):
    with install(profile).chip:
        scaler = AscendDevice().loss_scaler(enabled=True)
        assert (step(scaler, slopes), scaler.get_scale()) == (0, 2**15)
        assert (step(scaler, slopes), scaler.get_scale()) == (1.75, 2**15)


def test_without_a_scaler_nothing_shows_that_a_gradient_was_clamped(install):
    weight = torch.zeros(1, requires_grad=True)
    with install("910A").chip:
        (weight.half().float() * 1e6).backward()
    assert AscendDevice().saturates
    assert weight.grad.item() == 65504


def test_an_overflow_between_steps_costs_no_step(install):
    with install("910A").chip:
        scaler = AscendDevice().loss_scaler(enabled=True)
        for _ in range(2):
            torch.tensor(1e6).half()  # an evaluation, say
            assert step(scaler, [0.25]) == 0.25


def test_fp32_is_scaled_where_its_products_run_in_fp16(install):
    with install("910A", half_products=True).chip:
        assert step(torch.amp.GradScaler("cpu", enabled=False), [2**-30], torch.float32) == 0
        assert step(AscendDevice().loss_scaler(enabled=False), [2**-30], torch.float32) == 2**-30


def test_a_newer_chip_scales_only_when_asked(install):
    with install("A2").chip:
        scaler = AscendDevice().loss_scaler(enabled=False)
        assert (step(scaler, [1.5], torch.bfloat16), scaler.get_scale()) == (1.5, 1)


def test_torchs_own_scaler_needs_float64(install):
    with install("A2").chip, pytest.raises(RuntimeError, match="DT_DOUBLE"):
        step(torch.amp.GradScaler("cpu"), [0.25])
