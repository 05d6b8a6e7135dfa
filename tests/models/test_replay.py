"""Layers that run from recordings: CUDA graphs on a card, and on a CPU a stand-in that is as blind as they are."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tunewright
from tests import oracle, tiny
from tunewright.data.sample import TokenSequence
from tunewright.devices import CpuDevice, open_device
from tunewright.models.scoring.scorer import Scorer
from tunewright.models.weights.loading import place
from tunewright.ops.kernels import Kernels
from tunewright.ops.replay import Replay
from tunewright.planning import plan
from tunewright.planning.memory import replayed_rows
from tunewright.planning.shape import Route


class Tape(TorchDispatchMode):
    """Plays back operators on the tensors that they first had, with no Python between them."""

    def __init__(self, work):
        super().__init__()
        self.operations, self.overwritten, self.made = [], [], set()
        with self:
            work()
        for tensor, before in reversed(self.overwritten):  # a recording does none of its work
            tensor.data.copy_(before)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        writes = func._schema.arguments and func._schema.arguments[0].is_write
        if writes and args[0].untyped_storage().data_ptr() not in self.made:
            self.overwritten.append((args[0], args[0].clone()))
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.operations.append((partial(func, *args, **(kwargs or {})), result))
            self.made |= set() if writes else {part.untyped_storage().data_ptr() for part in tree_leaves(result)}
        return result

    def __call__(self):
        with torch.no_grad():
            for operation, result in self.operations:
                for old, new in zip(tree_leaves(result), tree_leaves(operation()), strict=True):
                    old.data.copy_(new)


def masked_attention(query, key, value, segments, rule):
    tree, rows = segments.tree, torch.arange(len(query))
    sees = (rows <= rows[:, None]) & (rows[:, None] <= rows + tree.heirs)
    sees &= tree.depths[:, None] - tree.depths < (rule.window or len(rows))
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key).mul(rule.scale).masked_fill(~sees, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def replaying(model, on, monkeypatch, most_rows=2000):
    device, dtype = open_device(use_cpu=on == "cpu"), torch.float32 if on == "cpu" else torch.float16
    place(model, device.torch_device, dtype)
    kernels = replace(Kernels(attention=masked_attention), **device.fast_kernels(dtype))
    scorer = Scorer(model.train(), Route.FUSED, device, dtype, kernels)
    if on == "cpu":
        monkeypatch.setattr(device, "recorder", lambda _: Tape)
    assert scorer.start_replaying(most_rows)
    return scorer, scorer._fused.replay


def sequences_of(samples):
    return [TokenSequence(np.array(ids, np.int32), np.array(labels) != -100) for ids, labels in samples]


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "adapter"), [("qwen2", {}), ("qwen3", None), ("mistral", {"use_dora": True}), ("glm", {})], ids=str
)
def test_few_recordings_give_each_step_its_own_gradient(
    family, adapter, on, model_folder, tmp_path, monkeypatch, caplog
):
    folder = model_folder(family)
    adapter = None if adapter is None else oracle.write_random_adapter(folder, tmp_path, **adapter)
    samples = oracle.encode(folder, tiny.conversations(24))
    stock = oracle.load(folder, adapter).train()
    scorer, replay = replaying(oracle.load(folder, adapter), on, monkeypatch)
    for step in samples[:8], samples[8:16], samples[16:]:
        loss, labels = 0, sum(label != -100 for _, row in step for label in row)
        for batch in step[:3], step[3:5], step[5:6], step[6:]:
            part = -scorer(sequences_of(batch)).sum() / labels
            (part * 256).backward()
            loss += part.item()
        assert loss == pytest.approx(oracle.mean_loss(stock, step, None, 1), rel=1e-5 if on == "cpu" else 2e-3)
        actual, expected = oracle.gradients(scorer.model, 256), oracle.gradients(stock)
        oracle.assert_same(actual, expected, 1e-4 if on == "cpu" else 0.05)
        for model in stock, scorer.model:  # a recording must read the weights as they are now
            model.zero_grad()
            for parameter in oracle.trainable(model).values():
                parameter.data.mul_(1.1)
    assert "one by one" not in caplog.text
    assert 1 < len(replay._recordings) < replay._calls / 2


def test_a_batch_beyond_the_buffers_ends_replaying_and_loses_no_gradient(model_folder, monkeypatch):
    samples, stock = oracle.encode(model_folder(), tiny.conversations(8)), oracle.load(model_folder()).train()
    scorer, replay = replaying(oracle.load(model_folder()), "cpu", monkeypatch, most_rows=256)
    for batch in samples[:1], samples[1:7], samples[7:]:
        (-scorer(sequences_of(batch)).sum()).backward()
    oracle.mean_loss(stock, samples, None, sum(label != -100 for _, row in samples for label in row))
    oracle.assert_same(oracle.gradients(scorer.model), oracle.gradients(stock))
    assert replay._calls == 1


@pytest.mark.parametrize(("recorder", "passes"), [(Tape, True), (lambda work: work() or int, False)])
def test_a_run_uses_only_recordings_that_pass_the_rehearsal(recorder, passes, recipe, monkeypatch, caplog):
    """The second recorder does the work once, and plays nothing back."""
    recipe |= {"overwrite_output_dir": True, "val_size": 2, "eval_strategy": "steps", "micro_batch_tokens": 200}
    expected = tunewright.train(recipe).metrics
    monkeypatch.setattr(plan, "_laid_out", lambda made, _: replace(made, memory=replace(made.memory, replays=True)))
    monkeypatch.setattr(CpuDevice, "fast_kernels", lambda *_: {})
    monkeypatch.setattr(CpuDevice, "plain_kernels", lambda _: Kernels(attention=masked_attention))
    monkeypatch.setattr(CpuDevice, "recorder", lambda *_: recorder)
    calls, call = [], Replay.__call__
    monkeypatch.setattr(Replay, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
    actual = tunewright.train(recipe).metrics
    for name in "train_loss", "eval_loss":
        assert actual[name] == pytest.approx(expected[name], rel=1e-4)
    assert ("CUDA graphs" in caplog.text, len(calls) > 2) == (not passes, passes)


def test_layers_that_cannot_be_recorded_still_train(caplog):
    def refusing(work):
        raise RuntimeError("operation not permitted when stream is capturing")

    layer, rows = torch.nn.Linear(4, 4), torch.randn(200, 4, requires_grad=True)
    expected = torch.autograd.grad(layer(rows).square().sum(), [rows, *layer.parameters()])
    replay = Replay(layer, list(layer.parameters()), refusing, 200)
    for part in rows.split([150, 30, 20]):
        replay(part).square().sum().backward()
    torch.testing.assert_close([rows.grad, layer.weight.grad, layer.bias.grad], list(expected))
    assert caplog.text.count("launched one by one") == 1


def test_a_backward_pass_whose_memory_was_reused_is_refused():
    layer = torch.nn.Linear(4, 4)
    replay = Replay(layer, list(layer.parameters()), lambda work: work, 8)
    first, _ = (replay(torch.ones(3, 4)) for _ in range(2))
    with pytest.raises(AssertionError, match="overwritten"):
        first.sum().backward()


def test_sizes_are_few_and_waste_little():
    sizes = [replayed_rows(tokens) for tokens in range(1, 32769)]
    assert all(tokens <= size < tokens + max(128, tokens / 16) for tokens, size in enumerate(sizes, 1))
    assert len(set(sizes)) == 80
    assert sizes == sorted(sizes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"precision": "fp16"},
        {"precision": "fp8"},
        {"finetuning_type": "full"},
        {"finetuning_type": "freeze"},
        {"quantization_bit": 4},
        {"quantization_bit": 8},
        {"lora_dropout": 0.1},
        {"micro_batch_tokens": 150, "val_size": 2, "eval_strategy": "steps"},
    ],
    ids=str,
)
def test_a_run_learns_the_same_with_recordings_as_without(settings, recipe, monkeypatch, caplog):
    if "quantization_bit" in settings:
        pytest.importorskip("bitsandbytes")
    calls, call = [], Replay.__call__
    monkeypatch.setattr(Replay, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
    recipe |= {"use_cpu": False, "precision": "auto", "num_train_epochs": 3, "overwrite_output_dir": True} | settings
    expected = tunewright.train(recipe, torch_compile=False).metrics["train_loss"]
    assert not calls
    assert tunewright.train(recipe).metrics["train_loss"] == pytest.approx(expected, rel=0.02)
    assert len(calls) > 9
    assert "one by one" not in caplog.text
    assert "CUDA graphs" not in caplog.text
