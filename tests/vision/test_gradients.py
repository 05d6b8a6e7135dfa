"""Several images, video and text in one step, against the stock model fed by the stock processor."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, AutoProcessor, Idefics3Config

from tests import oracle, tiny
from tests.ascend.chip import Chip, Profile
from tests.vision import seeing
from tunewright.data.media import load_media
from tunewright.devices import CpuDevice
from tunewright.models.anatomy import vision_tower
from tunewright.models.scoring.rerouting import patch_convolutions
from tunewright.models.scoring.scorer import Scorer
from tunewright.models.vision.attention import use_host_attention
from tunewright.models.vision.feed import Feed
from tunewright.ops.kernels import Kernels
from tunewright.planning.shape import Recomputed, Route
from tunewright.recipe import read_recipe


@pytest.fixture
def step(job, prepare):
    """The sequences of the mixed rows, and a maker of scorers for them."""

    def build(family):
        data, recipe = prepare(job(family)), read_recipe(job(family))
        media = load_media(recipe.model, recipe.encoding, data.media_kinds)

        def scorer(model, route=Route.FUSED):
            return Scorer(model.train(), route, CpuDevice(), torch.float32, Kernels(), media)

        return [sequence for sample in data.train for sequence in sample], scorer

    return build


def with_lora(model):
    torch.manual_seed(1)
    targets = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear and name != "lm_head"]
    return get_peft_model(model, LoraConfig(r=4, target_modules=targets, init_lora_weights=False))


def without_key_biases(gradients):
    """Softmax is blind to them where there is no RoPE, so their gradient is all rounding."""
    return {name: value for name, value in gradients.items() if not ("vision" in name and "k_proj.bias" in name)}


@pytest.mark.parametrize("family", seeing.FAMILIES)
@pytest.mark.parametrize("tune", [lambda model: model, with_lora], ids=["full", "lora"])
def test_loss_and_every_gradient_equal_the_stock_models(family, tune, step, seeing_model, tmp_path):
    folder, (sequences, scorer) = seeing_model(family), step(family)
    stock = tune(seeing.load(folder))
    loss = seeing.stock_loss(stock, AutoProcessor.from_pretrained(folder), seeing.mixed_rows(family), tmp_path)
    expected = without_key_biases(seeing.gradients(stock))
    assert tune is with_lora or any("patch_embed" in name and value.any() for name, value in expected.items())

    for route, recomputed in (Route.FUSED, 0), (Route.FUSED, 2), (Route.FLAT, 3), (Route.PADDED, 0), (Route.STOCK, 0):
        model = tune(seeing.load(folder))
        actual = -scorer(model, route)(sequences, Recomputed(recomputed)).mean()
        actual.backward()
        assert actual.item() == pytest.approx(loss, rel=1e-5), route
        oracle.assert_same(without_key_biases(seeing.gradients(model)), expected)


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
@pytest.mark.parametrize("route", [Route.FUSED, Route.PADDED, Route.STOCK])
def test_in_lockstep_every_micro_batch_calls_the_same_modules_to_no_effect(family, route, step, seeing_model):
    sequences, make = step(family)
    model, calls = seeing.load(seeing_model(family)), []
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: calls.append(name))
    scorer, traces = make(model, route), set()
    for sequence in sequences[3:]:  # images, text alone, and for Qwen a video too
        results = []
        for scorer.lockstep in False, True:
            calls.clear()
            model.zero_grad()
            log_probs = scorer([sequence])
            log_probs.sum().backward()
            results.append(without_key_biases(seeing.gradients(model)) | {"log_probs": log_probs})
        oracle.assert_same(*results)
        traces.add((*calls, *(name for name, parameter in model.named_parameters() if parameter.grad is not None)))
    assert len(traces) == 1


def test_a_shared_image_passes_a_frozen_tower_once_and_leaves_no_graph(step, seeing_model):
    sequences, scorer = step("qwen2_vl")
    model, seen = seeing.load(seeing_model("qwen2_vl")), []
    tower = vision_tower(model).requires_grad_(False)
    tower.register_forward_hook(lambda _, inputs, output: seen.append(output.last_hidden_state))
    scorer(model)(sequences[:3])
    assert [(len(states), states.requires_grad) for states in seen] == [(2 * 8 * 4, False)]


def test_prefetched_media_are_decoded_once_and_not_in_the_step(step, seeing_model, tmp_path):
    sequences, make = step("qwen2_vl")
    scorer = make(seeing.load(seeing_model("qwen2_vl")))
    expected = scorer(sequences)
    scorer.prefetch(sequences[:2])
    scorer.prefetch(sequences[2:3])  # the next step's, announced before this one runs
    for future in scorer._sight._feed._started.values():
        future.result()
    for file in tmp_path.glob("*.png"):
        file.unlink()
    actual = torch.cat([scorer(sequences[:2]), scorer(sequences[2:3])])
    torch.testing.assert_close(actual, expected[: len(actual)])
    assert not scorer._sight._feed._started


def test_decoding_threads_work_alone_and_leave_the_others_their_teams():
    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert Feed(None)._pool.submit(torch.get_num_threads).result() == 1
        with ThreadPoolExecutor(1) as later:
            assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(usual)


@pytest.mark.parametrize("masked", [False, True])
def test_a_towers_attention_in_bf16_is_as_close_to_fp32_as_torchs(masked):
    """With more patches than a block, and keys far from zero, where rounding the scores would hurt."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    tower = sizes | {"image_size": 96, "patch_size": 4, "initializer_range": 0.15}
    text = dict(tiny.SIZES)  # the config writes into it
    config = Idefics3Config(text_config=text, vision_config=tower, pad_token_id=0, image_token_id=3)
    model = AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if "k_proj.bias" in name:
            torch.nn.init.normal_(parameter, std=10)
    pixels, mask, weights = torch.randn(2, 3, 96, 96), torch.ones(2, 24, 24, dtype=torch.bool), torch.randn(2, 576, 64)
    mask[1, :, 6:] = not masked

    def run(bf16):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16), Chip(Profile("", 0, frozenset())) as chip:
            states = vision_tower(model)(pixels, mask).last_hidden_state
        (states * weights).sum().backward()
        flat = torch.cat([p.grad.flatten() for p in vision_tower(model).parameters()])
        return states, flat, any("scaled_dot_product" in str(operator) for operator in chip.seen)

    exact, theirs = run(False), run(True)
    use_host_attention(model)
    ours = run(True)
    assert ours[2] == masked
    for index in 0, 1:
        assert oracle.error(ours[index], exact[index]) < 1.2 * oracle.error(theirs[index], exact[index]) < 0.1


@pytest.mark.parametrize("seed", range(12))
def test_a_convolution_is_a_matmul_only_where_that_is_the_same_function(seed):
    torch.manual_seed(seed)
    axes = 2 + seed % 2
    kernel = tuple(torch.randint(1, 4, (axes,)).tolist())
    kind = (torch.nn.Conv2d, torch.nn.Conv3d)[seed % 2]
    layer = kind(4, 6, kernel, kernel, bias=seed % 3 > 0)
    x = torch.randn(2, 4, *torch.randint(3, 9, (axes,)).tolist(), requires_grad=True)  # seldom a whole multiple
    outputs = [forward(x) for forward in (patch_convolutions(layer)[layer], layer)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()]) for y in outputs))
    others = [{"stride": 1}, {"padding": 1}, {"dilation": 2}, {"groups": 2}]
    assert not patch_convolutions(torch.nn.ModuleList(kind(4, 6, 2, **{"stride": 2} | other) for other in others))
