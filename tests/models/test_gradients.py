"""Every route gives the loss and gradient of a plain loop, however a step is cut."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import oracle, tiny
from tunewright.data.sample import TokenSequence
from tunewright.devices import open_device
from tunewright.models.scoring import fused
from tunewright.models.scoring.scorer import Scorer, candidate_routes
from tunewright.models.weights.loading import place
from tunewright.objectives.base import Scored
from tunewright.objectives.sft import NextToken
from tunewright.ops.compiled import compiled_kernels
from tunewright.planning.shape import KEEP_ALL, Recomputed, Route
from tunewright.training.micro_batches import cut

FASTEST = dict.fromkeys(["llama", "qwen2", "qwen3", "mistral", "glm"], Route.FUSED)
FASTEST |= dict.fromkeys(["gemma2", "qwen3_moe"], Route.FLAT) | {"lfm2": Route.PADDED}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def ours(
    model,
    samples,
    route,
    budget=10_000,
    recomputed=KEEP_ALL,
    dtype=torch.float32,
    scale=1.0,
    on="cpu",
    fast=None,
    lay_out=False,
):
    device, objective = open_device(use_cpu=on == "cpu"), NextToken()
    place(model, device.torch_device, dtype)
    kernels = replace(device.plain_kernels(), **device.fast_kernels(dtype) | (fast or {}))
    scorer = Scorer(model.train(), route, device, dtype, kernels)
    if lay_out:
        scorer.lay_out()
    step = [(TokenSequence(np.array(ids, np.int32), np.array(labels) != -100),) for ids, labels in samples]
    total = 0.0
    for batch in cut(objective.groups(step), budget, route):
        scored = Scored(batch.groups, scorer(batch.sequences, recomputed), device.upload)
        loss = objective.sums(scored, None)[0] / objective.weight(step)
        (loss * scale).backward()
        total += loss.item()
    return total, oracle.gradients(model, scale)


def plain(model, samples, dtype=None, scale=1.0):
    return oracle.mean_loss(model.train(), samples, dtype, scale), oracle.gradients(model, scale)


def assert_equal(actual, expected):
    assert actual[0] == pytest.approx(expected[0], rel=1e-5)
    oracle.assert_same(actual[1], expected[1])


@pytest.mark.parametrize("on", DEVICES)
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", FASTEST)
def test_any_split_sharing_and_recomputation(family, method, on, model_folder, conversations, tmp_path, monkeypatch):
    folder = model_folder(family)
    adapter = oracle.write_random_adapter(folder, tmp_path) if method == "lora" else None
    samples = oracle.encode(folder, [*conversations[:5], conversations[0]])
    expected = plain(oracle.load(folder, adapter), samples)
    monkeypatch.setattr(fused, "FEED_FORWARD_ROWS", 50)
    for budget, recomputed in (10_000, KEEP_ALL), (260, Recomputed(1, 2)), (1, Recomputed(3, 3, on_host=True)):
        assert_equal(ours(oracle.load(folder, adapter), samples, FASTEST[family], budget, recomputed, on=on), expected)


@pytest.mark.parametrize("route", Route)
def test_slower_routes_agree_too(route, model_folder, conversations):
    folder = model_folder("mistral")
    samples = oracle.encode(folder, conversations[:4])
    assert_equal(
        ours(oracle.load(folder), samples, route, recomputed=Recomputed(1)), plain(oracle.load(folder), samples)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["v_proj", "up_proj"]},
        {"rank_pattern": {"k_proj": 2}},
        {"use_dora": True},
        {"use_dora": True, "target_modules": ["k_proj", "down_proj"], "bias": "all"},
        {"use_dora": True, "lora_dropout": 1e-9},
        {"use_rslora": True, "bias": "all"},
        {"modules_to_save": ["lm_head", "input_layernorm"]},
        {"trainable_token_indices": {"embed_tokens": [1, 2], "lm_head": [1, 2]}},
    ],
    ids=str,
)
def test_adapter_variants_on_the_fused_route(options, model_folder, conversations, tmp_path):
    folder = model_folder("qwen2")
    adapter, samples = (
        oracle.write_random_adapter(folder, tmp_path, **options),
        oracle.encode(folder, conversations[:3]),
    )

    def moved():
        model = oracle.load(folder, adapter)
        for parameter in oracle.trainable(model).values():
            parameter.data = parameter.data * 1.1
        return model

    expected = plain(moved(), samples)
    assert_equal(ours(moved(), samples, Route.FUSED), expected)
    assert_equal(ours(moved(), samples, Route.FUSED, recomputed=Recomputed(1, 2), lay_out=True), expected)


def test_labels_inside_a_shared_prefix_count_once_for_each_sample(model_folder, conversations):
    samples = [(ids, [-100, *ids[1:]]) for ids, _ in oracle.encode(model_folder(), conversations[:5])]
    assert_equal(ours(oracle.load(model_folder()), samples, Route.FUSED), plain(oracle.load(model_folder()), samples))


def test_dynamic_rope_is_scaled_for_each_sample(conversations, model_folder):
    def build():
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
        return tiny.model("llama", max_position_embeddings=40, rope_parameters=rope)

    samples = sorted(oracle.encode(model_folder(), conversations[:4]), key=lambda sample: len(sample[0]))
    assert candidate_routes(build().config, longest=40)[0] is Route.FUSED
    route = candidate_routes(build().config, longest=200)[0]
    # The stock module remembers its longest sequence, so it scales each sample rightly only if they keep growing.
    assert_equal(ours(build(), samples, route), plain(build(), samples))


def errors_against_fp32(folder, adapter, samples, route, dtype, scale, on):
    def total_error(gradients):
        return oracle.error(*(torch.cat([g.flatten() for g in side.values()]) for side in (gradients, exact)))

    _, exact = plain(oracle.load(folder, adapter), samples)
    stock = oracle.load(folder, adapter, dtype if adapter else torch.float32, attention="sdpa").to(on)
    _, theirs = plain(stock, samples, dtype, scale)
    _, mine = ours(oracle.load(folder, adapter), samples, route, dtype=dtype, scale=scale, on=on)
    return total_error(mine), total_error(theirs)


@pytest.mark.parametrize("on", DEVICES)
@pytest.mark.parametrize(
    ("family", "method"), [("llama", "lora"), ("qwen3", "full"), ("mistral", "lora"), ("lfm2", "lora")]
)
def test_bf16_is_as_close_to_fp32_as_a_plain_loop(family, method, on, model_folder, conversations, tmp_path):
    folder = model_folder(family)
    adapter = oracle.write_random_adapter(folder, tmp_path) if method == "lora" else None
    samples = oracle.encode(folder, conversations[:6])
    mine, theirs = errors_against_fp32(folder, adapter, samples, FASTEST[family], torch.bfloat16, 1.0, on)
    assert 0 < mine < 1.25 * theirs


@pytest.mark.slow
@pytest.mark.parametrize("on", DEVICES)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_fp16_with_a_large_vocabulary_does_not_underflow(method, on, model_folder, tmp_path):
    folder = model_folder("qwen2", vocab_size=150_000, hidden_size=32)
    adapter = oracle.write_random_adapter(folder, tmp_path) if method == "lora" else None
    samples = [(ids, [-100, *ids[1:]]) for ids in np.random.default_rng(0).integers(150_000, size=(2, 16)).tolist()]
    mine, theirs = errors_against_fp32(folder, adapter, samples, Route.FUSED, torch.float16, 2.0**14, on)
    assert 0 < mine < 1.25 * theirs < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("on", DEVICES)
def test_compiled_kernels_serve_any_batch_without_compiling_again(on, model_folder, conversations, tmp_path):
    if not open_device(on == "cpu").can_compile():
        pytest.skip("no compiler")
    folder, fast = model_folder(), compiled_kernels()
    adapter, samples = oracle.write_random_adapter(folder, tmp_path), oracle.encode(folder, conversations)
    ours(oracle.load(folder, adapter), samples[:2], Route.FUSED, on=on, fast=fast)
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = ours(oracle.load(folder, adapter), samples, Route.FUSED, budget=300, on=on, fast=fast)
    assert_equal(actual, plain(oracle.load(folder, adapter), samples))
