from functools import partial

import numpy as np
import pytest
import torch

from tests.ascend import double
from tests.ascend.chip import NEWER
from tunewright.data.sample import TokenSequence
from tunewright.devices.ascend import AscendDevice, kernels
from tunewright.ops.attention import AttentionRule, plain_attention
from tunewright.ops.forest import build_forest
from tunewright.ops.kernels import Kernels
from tunewright.ops.pointwise import plain_rms_norm
from tunewright.ops.twin_check import TwinCheck
from tunewright.planning.shape import Widths

WIDTHS = Widths(hidden=32, intermediate=48, heads=4, kv_heads=2, head=8, vocabulary=64)
FAST = ["attention", "rms_norm", "rope", "swiglu"]


def admitted(torch_npu, dtype):
    """The names of the operators that end up other than their twins."""
    device = AscendDevice()
    with torch_npu.chip, device.probing():
        chosen = TwinCheck(WIDTHS, dtype, device.torch_device).admit(Kernels(), device.fast_kernels(dtype))
    return [name for name in FAST if getattr(chosen, name) is not getattr(Kernels(), name)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_each_fused_operator_matches_its_twin(install, dtype):
    torch_npu = install("A2")
    assert admitted(torch_npu, dtype) == FAST
    assert set(torch_npu.calls) == set(torch_npu.operators)


@pytest.mark.parametrize(("profile", "fast"), [("910A", []), ("310P", ["rms_norm"])])
def test_an_older_chip_is_asked_only_for_what_it_has(install, caplog, profile, fast):
    assert admitted(install(profile), torch.float16) == fast
    assert "unusable" not in caplog.text


@pytest.mark.parametrize(
    ("name", "operator", "mistake"),
    [
        ("attention", "npu_fusion_attention", lambda call: {"scale": 1.0}),
        ("attention", "npu_fusion_attention", lambda call: {"atten_mask": ~call.atten_mask}),
        ("attention", "npu_fusion_attention", lambda call: {"atten_mask": None}),
        ("attention", "npu_fusion_attention", lambda call: {"sparse_mode": {3: 2, 4: 4}[call.sparse_mode]}),
        ("attention", "npu_fusion_attention", lambda call: {"pre_tockens": call.pre_tockens + 1}),
        ("attention", "npu_fusion_attention", lambda call: {"key": call.key * 0.8 + call.key.detach() * 0.2}),
        ("rms_norm", "npu_rms_norm", lambda call: {"gamma": call.gamma + 1}),
        ("rope", "npu_rotary_mul", lambda call: {"r2": -call.r2}),
        ("swiglu", "npu_swiglu", lambda call: {"self": call.self.roll(WIDTHS.intermediate, -1)}),
    ],
    ids=["scale", "inverted mask", "no mask", "top-left", "wide window", "gradient only", "offset", "turn", "halves"],
)
def test_a_subtly_wrong_vendor_kernel_falls_to_its_twin(install, caplog, name, operator, mistake):
    def faulty(call):
        vars(call).update(mistake(call))
        return getattr(double, operator)(call)

    torch_npu = install("A2")
    torch_npu.operators[operator] = faulty
    fast = admitted(torch_npu, torch.bfloat16)  # the loosest tolerance
    assert fast == [other for other in FAST if other != name]
    assert "off by" in caplog.text


def test_a_missing_kernel_falls_to_its_twin_and_the_queue_survives(install):
    torch_npu = install("A2", lacks=NEWER | {"npu_fusion_attention"})
    assert admitted(torch_npu, torch.bfloat16) == FAST[1:]
    assert not torch_npu.chip.queue_ended


def attention_case(sequences, value_width=8):
    segments = build_forest(
        [TokenSequence(np.array(ids, np.int32), np.arange(len(ids)) > 0) for ids in sequences], torch.from_numpy
    ).segments
    rows = segments.query_bounds[-1]
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0), requires_grad=True)
    return [random(rows, 4, 8), random(rows, 2, 8), random(rows, 2, value_width)], segments


def assert_matches_twin(inputs, segments, rule):
    results = []
    for attention in AscendDevice().fast_kernels(torch.float32)["attention"], plain_attention:
        output = attention(*inputs, segments, rule)
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_random_forests_split_across_calls_match_the_twin(install, monkeypatch, seed):
    def within_limits(call):
        assert len(call.actual_seq_kvlen) <= 3
        assert len(call.key) <= 40
        return double.npu_fusion_attention(call)

    torch_npu = install("A2")
    torch_npu.operators["npu_fusion_attention"] = within_limits
    monkeypatch.setattr(kernels, "MAX_SEGMENTS", 3)
    monkeypatch.setattr(kernels, "MAX_KEYS", 40)
    random = np.random.default_rng(seed)
    trunk = random.integers(99, size=20)
    sequences = [[*trunk[: random.integers(20)], *random.integers(99, size=random.integers(2, 20))] for _ in range(9)]
    assert_matches_twin(*attention_case(sequences), AttentionRule(0.4, window=[None, 1, 6, 100][seed % 4]))
    assert len(torch_npu.calls) >= 3


def test_more_segments_than_one_call_takes(install):
    torch_npu = install("A2")
    (query, key, value), segments = attention_case([[first, 0] for first in range(1001)])
    output = AscendDevice().fast_kernels(torch.float32)["attention"](query, key, value, segments, AttentionRule(0.4))
    torch.testing.assert_close(output, value.repeat_interleave(2, 1))  # each token sees only itself
    assert len(torch_npu.calls) == 2


@pytest.mark.parametrize(("softcap", "value_width", "max_keys"), [(2.0, 8, 99), (None, 4, 99), (None, 8, 8)])
def test_attention_that_the_operator_lacks_goes_to_the_twin(install, monkeypatch, softcap, value_width, max_keys):
    torch_npu = install("A2")
    monkeypatch.setattr(kernels, "MAX_KEYS", max_keys)
    assert_matches_twin(*attention_case([range(10)], value_width), AttentionRule(0.4, softcap=softcap))
    assert not torch_npu.calls


def test_an_fp32_norm_weight_is_not_rounded(install):
    install("A2")
    x, weight = torch.randn(5, 2, 16).bfloat16(), 1 + torch.randn(16) / 300
    assert torch.equal(kernels.fused_rms_norm(x, weight, 1e-6), plain_rms_norm(x, weight, 1e-6))


def test_strided_inputs_and_fp32_angles_are_taken(install):
    install("A2")
    x, angles = torch.randn(6, 4, 16).half()[:, :2], torch.randn(6, 1, 8).repeat(1, 1, 2)
    close = partial(torch.testing.assert_close, atol=5e-3, rtol=5e-3)
    close(kernels.fused_rope(x, angles.cos(), angles.sin()), Kernels().rope(x, angles.cos(), angles.sin()))
    close(kernels.fused_swiglu(x[:, 0]), Kernels().swiglu(x[:, 0]))
