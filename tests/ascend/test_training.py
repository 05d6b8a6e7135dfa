"""Whole runs on each chip's profile, against the same run on the CPU."""

import re
from contextlib import contextmanager

import pytest
import torch

from tests import tiny
from tests.ascend.chip import NEWER, OLDER
from tests.ascend.wheel import OLDEST, RECOMMENDED, operator_tables
from tunewright.devices import CpuDevice, open_device
from tunewright.errors import DeviceError, TrainingError
from tunewright.recipe import read_recipe
from tunewright.training.observer import Observer
from tunewright.workflows.train import train


class Steps(Observer):
    def __init__(self):
        self.losses, self.norms = [], []

    def logged(self, entry):
        if "loss" in entry:
            self.losses.append(entry["loss"])
            self.norms.append(entry.get("grad_norm"))


def run_on(device, recipe, **changes):
    steps = Steps()
    train(read_recipe(recipe, overwrite_output_dir=True, **changes), observer=steps, device=device)
    return steps


@pytest.fixture(scope="module")
def bf16_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bf16")
    tiny.model("qwen2").bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def stock_step(dtype=torch.float32, **adamw):
    model, ids = tiny.model("qwen2").to(dtype), torch.arange(9)[None]
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters(), **adamw).step()


def patch_embedding_step():
    torch.nn.Conv3d(3, 4, 2, stride=2)(torch.ones(1, 3, 2, 2, 2)).sum().backward()


@pytest.mark.parametrize(
    ("profile", "work", "refusal"),
    [
        ("310P", stock_step, "NLLLossGrad does not has any binary"),
        ("910A", lambda: stock_step(torch.bfloat16), "not implemented for DT_BFLOAT16"),
        ("910A", patch_embedding_step, "Conv3DBackpropFilter"),
        ("A2", lambda: stock_step(fused=True), "ApplyAdamW"),
    ],
    ids=["loss", "bf16", "convolution", "fused AdamW"],
)
def test_stock_training_is_refused(install, profile, work, refusal):
    with install(profile).chip, pytest.raises(RuntimeError, match=refusal):
        work()


@pytest.mark.parametrize(
    ("profile", "method", "fused_operators"),  # a norm whose weight is trained runs as transformers wrote it
    [
        ("910A", "lora", 0),
        ("910A", "full", 0),
        ("310P", "lora", 1),
        ("310P", "full", 1),
        ("A2", "lora", 4),
        ("A2", "full", 4),
    ],
)
def test_a_bf16_recipe_learns_what_it_does_on_the_cpu(
    install, recipe, bf16_checkpoint, caplog, profile, fused_operators, method
):
    recipe |= {"model_name_or_path": bf16_checkpoint, "finetuning_type": method, "learning_rate": 3e-3}
    expected = run_on(CpuDevice(), recipe)
    torch_npu = install(profile)

    class FromStepOne(Steps):
        def planned(self, summary):
            torch_npu.calls.clear()  # those of the checks

    with torch_npu.chip:
        train(read_recipe(recipe, overwrite_output_dir=True, precision="bf16"), actual := FromStepOne(), open_device())
    tolerance = 5e-3 if profile == "A2" else 5e-4  # bf16, or else fp16
    assert actual.losses == pytest.approx(expected.losses, rel=tolerance)
    assert actual.norms == pytest.approx(expected.norms, rel=10 * tolerance)
    assert len(actual.losses) == 3
    assert len(set(torch_npu.calls)) == fused_operators
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("family", ["mistral", "gemma2", "qwen3"])
def test_windows_soft_caps_and_head_norms_are_exact_in_fp32(install, recipe, model_folder, family):
    recipe["model_name_or_path"] = str(model_folder(family))
    expected = run_on(CpuDevice(), recipe)
    with install("A2").chip:
        actual = run_on(open_device(), recipe)
    assert actual.losses == pytest.approx(expected.losses, rel=1e-5)
    assert actual.norms == pytest.approx(expected.norms, rel=1e-4)


def test_a_missing_fused_kernel_costs_only_its_speed(install, recipe):
    expected = run_on(CpuDevice(), recipe)
    with install("A2", lacks=NEWER | {"npu_fusion_attention"}).chip:
        assert run_on(open_device(), recipe).losses == pytest.approx(expected.losses, rel=1e-5)


def test_a_missing_plain_operator_is_named(install, recipe):
    chip = install("310P", lacks=OLDER | {"expm1"}).chip
    device = open_device()
    rehearse = device.probing

    @contextmanager
    def probing():  # the host, which does the reference runs, has the operator
        with rehearse(), chip:
            yield

    device.probing = probing
    with pytest.raises(DeviceError, match=r"Ascend310P3 cannot run the operator aten\.expm1"):
        run_on(device, recipe)


def test_fp32_trains_where_its_products_run_in_fp16(install, recipe):
    expected = run_on(CpuDevice(), recipe)
    with install("910A").chip:
        assert run_on(open_device(), recipe).losses == pytest.approx(expected.losses, rel=1e-5)


def test_a_run_that_overflows_at_every_step_stops_though_its_numbers_are_finite(install, recipe, monkeypatch):
    monkeypatch.setattr("tunewright.training.loop.MAX_OVERFLOWS_IN_A_ROW", 1)
    chip = install("910A").chip

    class Overflowing(Observer):
        def planned(self, summary):
            monkeypatch.setattr(type(chip), "overflowed", property(lambda _: True, lambda *_: None), raising=False)

    with chip, pytest.raises(TrainingError, match="at step 2"):
        train(read_recipe(recipe, precision="fp16"), Overflowing(), open_device())


@pytest.mark.slow
@pytest.mark.parametrize(("method", "family"), [("lora", "gemma2"), ("full", "qwen2")])
def test_every_operator_of_a_run_has_a_kernel_in_the_wheels(install, recipe, model_folder, method, family):
    """One that had none would be sent to the CPU, at a great cost in speed."""
    recipe |= {"model_name_or_path": str(model_folder(family)), "finetuning_type": method, "precision": "fp16"}
    chip = install("910A").chip

    class Recorder(Observer):
        def planned(self, summary):
            chip.seen.clear()  # the reference runs are the host's work

    with chip:
        train(read_recipe(recipe), Recorder(), open_device())
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    needed = {  # torch builds the rest from these
        operator.overloadpacket.__name__
        for operator in chip.seen
        if has_kernel(operator.name(), "CPU") and not has_kernel(operator.name(), "CompositeExplicitAutograd")
    }
    assert {"mm", "bmm", "expm1"} <= needed
    for version in OLDEST, RECOMMENDED:
        assert needed - {re.match(r"\w+", name)[0] for name in operator_tables(version)["supported"]} == set()
