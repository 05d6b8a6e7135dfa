"""`precision: fp8`, as a CPU emulates it."""

import json

import pytest
import torch

import tunewright
from tests import oracle
from tests.models.runs import STEADY, assert_resumes, in_steps, logged
from tunewright.ops.float8 import Float8Weight, plain_float8_product
from tunewright.ops.linear import Adapter, joined_linear


def rounded(matrix):
    """Each row to three bits of fraction, by the format's definition."""
    scale = matrix.double().abs().amax(1, keepdim=True) / 448
    step = 2 ** ((matrix / scale).abs().log2().floor().clamp(min=-6) - 3)
    return (matrix / scale / step).round() * step * scale


def test_only_the_frozen_products_are_rounded_in_both_directions():
    torch.manual_seed(0)
    x, weight, grad = (torch.randn(shape) * torch.randn(shape[0], 1) for shape in [(7, 32), (48, 32), (7, 48)])
    down, up, bias = (torch.randn(shape, requires_grad=True) for shape in [(4, 32), (48, 4), (48,)])
    held, adapters = Float8Weight(weight, plain_float8_product), [Adapter(down, up, 0)]
    actual = joined_linear(x.requires_grad_(), held, bias, adapters, scaling=0.1)

    thin = 0.1 * x @ down.T @ up.T + bias
    x_grad, *others = torch.autograd.grad(thin, [x, down, up, bias], grad)
    expected = [thin + rounded(x) @ rounded(weight).T, x_grad + rounded(grad) @ rounded(weight.T).T, *others]
    results = [actual, *torch.autograd.grad(actual, [x, down, up, bias], grad)]
    oracle.assert_same(dict(enumerate(results)), dict(enumerate(expected)), 1e-5)
    assert oracle.error(actual, thin + x @ weight.T) > 0.01


def test_a_run_stays_near_a_plain_loop_and_saves_an_ordinary_adapter(recipe, model_folder, samples, tmp_path):
    folder = model_folder("qwen2")
    start = oracle.write_random_adapter(folder, tmp_path / "start")
    expected = oracle.load(folder, start)
    losses = [loss for loss, _ in oracle.train(expected, in_steps(samples), [1e-2] * 3, epsilon=1e-2)]

    def update(model):
        pairs = zip(
            oracle.trainable(model).values(), oracle.trainable(oracle.load(folder, start)).values(), strict=True
        )
        return torch.cat([(after - before).flatten() for after, before in pairs])

    errors = {}
    for precision in "bf16", "fp8":
        settings = {"model_name_or_path": folder, "adapter_name_or_path": start, "output_dir": tmp_path / precision}
        run = tunewright.train(recipe, **STEADY | settings, precision=precision).output_dir
        assert logged(run) == pytest.approx(losses, rel=0.01)
        errors[precision] = oracle.error(update(oracle.load(folder, run)), update(expected))
    assert 2 * errors["bf16"] < errors["fp8"] < 0.25


def test_it_resumes_evaluates_and_predicts(recipe):
    run = assert_resumes(recipe, precision="fp8", eval_dataset="chat", gradient_checkpointing=True)
    assert 0 < json.loads((run / "eval_results.json").read_text())["eval_loss"] < logged(run)[0]
    assert tunewright.predict(run, max_new_tokens=2, max_samples=1)


@pytest.mark.parametrize(("family", "bits"), [("llama", 8), ("gemma2", None)])
def test_a_reference_model_that_fp8_does_not_suit_runs_as_it_is(family, bits, recipe, model_folder, tmp_path):
    rows = [{"instruction": f"Say {word}.", "chosen": word, "rejected": "No."} for word in ("oak", "red")]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    recipe |= {"stage": "dpo", "dataset": str(tmp_path / "pairs.json"), "precision": "fp8"}
    result = tunewright.train(recipe, ref_model=model_folder(family), ref_model_quantization_bit=bits)
    assert result.metrics["train_loss"] > 0


def test_a_family_without_fused_layers_is_refused(recipe, model_folder):
    with pytest.raises(tunewright.RecipeError, match=r"precision: fp8 .* gemma2"):
        tunewright.train(recipe, precision="fp8", model_name_or_path=model_folder("gemma2"))
