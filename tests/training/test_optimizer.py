import math

import pytest
import torch

import tunewright
from tests import tiny
from tunewright.devices import CpuDevice
from tunewright.recipe import OptimizerSettings, read_recipe
from tunewright.training.optimizer import Optimizer, rate_schedule
from tunewright.training.step import Stepper


def test_the_norm_of_a_large_gradient_is_exact_on_the_host():
    model = tiny.model("llama", vocab_size=400_000).requires_grad_(False)
    weight = model.get_input_embeddings().weight.requires_grad_()
    optimizer = Optimizer(model, OptimizerSettings(), 1, CpuDevice(), fp16=False)
    weight.grad = torch.rand_like(weight)
    expected = weight.grad.double().norm().item()
    assert optimizer.step(0).item() == pytest.approx(expected, rel=1e-4)


def test_deepspeeds_default_warm_up_carries_over(recipe):
    params = {"warmup_min_lr": 1e-3, "warmup_max_lr": "auto", "warmup_num_steps": 8, "total_num_steps": "auto"}
    settings = read_recipe(recipe, deepspeed={"scheduler": {"type": "WarmupDecayLR", "params": params}}).optimizer
    rates = list(map(rate_schedule(settings, 16), [0, 1, 3, 7, 12]))
    assert rates == pytest.approx([1e-3, 4e-3, 7e-3, 1e-2, 5e-3])


def test_a_forward_overflow_in_fp16_loses_one_step_and_logs_no_loss_for_it(recipe, monkeypatch, caplog):
    def train(self, share, step, real=Stepper.train):
        norm = self.engine.scorer.model.get_base_model().model.norm.weight
        kept = norm.data
        norm.data = torch.full_like(kept, math.inf) if step == 1 else kept
        try:
            return real(self, share, step)
        finally:
            norm.data = kept

    monkeypatch.setattr(Stepper, "train", train)
    result = tunewright.train(recipe, precision="fp16", loss_scale=64)
    assert "Step 2 overflowed" in caplog.text
    assert 4 < result.metrics["train_loss"] < 7
    assert (result.output_dir / "trainer_log.jsonl").read_text().count('"loss"') == 2
