"""LoRA dropout on the fused route."""

import pytest
import torch
from torch import nn

import tunewright
from tests import oracle
from tests.models.test_gradients import assert_equal, ours, plain
from tunewright.ops import linear
from tunewright.ops.dropout import drawn_drops, zero_
from tunewright.planning.shape import Recomputed, Route


def kept(x, rate):
    return zero_(torch.ones_like(x), drawn_drops(x, rate))


@pytest.mark.parametrize("rate", [1e-3, 0.05, 0.3, 0.6])
def test_each_element_is_dropped_independently(rate):
    torch.manual_seed(0)
    dropped = 1 - torch.stack([kept(torch.empty(8, 50), rate).flatten() for _ in range(4000)])

    def assert_share(events, chance):
        assert float(events.mean()) == pytest.approx(chance, abs=5 * (chance / events.numel()) ** 0.5)

    for events in dropped, dropped[:, 0], dropped[:, -1]:
        assert_share(events, rate)
    assert_share(dropped[:, 1:] * dropped[:, :-1], rate**2)
    assert float(dropped.sum(1).var()) == pytest.approx(400 * rate * (1 - rate), rel=0.15)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_with_the_same_masks_gradients_are_pefts(rate, model_folder, conversations, tmp_path, monkeypatch):
    folder = model_folder("qwen2")
    adapter = oracle.write_random_adapter(folder, tmp_path, lora_dropout=rate)
    samples = [(ids, [-100, *ids[1:]]) for ids, _ in oracle.encode(folder, conversations[:1])]
    torch.manual_seed(0)
    recomputed = ours(oracle.load(folder, adapter), samples, Route.FUSED, recomputed=Recomputed(1, 2))
    masks = []

    def recorded(x, rate):
        masks.append(zero_(torch.ones_like(x), drops := drawn_drops(x, rate)))
        return drops

    monkeypatch.setattr(linear, "drawn_drops", recorded)
    torch.manual_seed(0)
    actual = ours(oracle.load(folder, adapter), samples, Route.FUSED)
    assert len(masks) == 21
    assert not torch.equal(masks[0], masks[1])

    def replayed(_, x):
        mask = masks.pop(0)  # the last token predicts nothing, and we may have left it out
        return x * nn.functional.pad(mask, (0, 0, 0, x.shape[1] - len(mask))) / (1 - rate)

    monkeypatch.setattr(nn.Dropout, "forward", replayed)
    assert_equal(actual, plain(oracle.load(folder, adapter), samples))
    assert_equal(recomputed, actual)


def test_an_evaluation_drops_nothing(recipe, model_folder, conversations):
    result = tunewright.train(recipe, lora_dropout=0.5, eval_dataset="chat", do_eval=True)
    model, samples = oracle.load(model_folder(), result.output_dir), oracle.encode(model_folder(), conversations)
    assert result.metrics["eval_loss"] == pytest.approx(oracle.mean_loss(model.eval(), samples), rel=1e-5)
