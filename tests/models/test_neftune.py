"""NEFTune, against transformers' own hook on one sample at a time."""

import pytest
import torch
from transformers.integrations.neftune import neftune_post_forward_hook

import tunewright
from tests import oracle
from tests.models.runs import assert_follows, assert_resumes


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])  # the fused, flat and padded routes
def test_noise_is_scaled_by_each_samples_own_length(family, recipe, model_folder, samples, tmp_path, monkeypatch):
    def pattern(tensor, low, high, real=torch.Tensor.uniform_, **options):
        """Stands in for the draw, so that both sides add the same noise in whatever order they take tokens."""
        if options:  # a new weight
            return real(tensor, low, high, **options)
        return tensor.copy_(torch.linspace(float(low), float(high), tensor.shape[-1]))

    folder = model_folder(family)
    adapter = oracle.write_random_adapter(folder, tmp_path / "start")
    expected = oracle.load(folder, adapter)
    expected.get_input_embeddings().neftune_noise_alpha = 5
    expected.get_input_embeddings().register_forward_hook(neftune_post_forward_hook)
    monkeypatch.setattr(torch.Tensor, "uniform_", pattern)
    recipe |= {"model_name_or_path": folder, "adapter_name_or_path": adapter, "neftune_noise_alpha": 5}
    assert_follows(recipe, expected, samples)


def test_an_evaluation_has_no_noise(recipe, model_folder, samples):
    result = tunewright.train(recipe, neftune_noise_alpha=50, eval_dataset="chat", do_eval=True)
    clean = oracle.mean_loss(oracle.load(model_folder(), result.output_dir), samples)
    assert result.metrics["eval_loss"] == pytest.approx(clean, rel=1e-5)


def test_resuming(recipe):
    assert_resumes(recipe, neftune_noise_alpha=5)
