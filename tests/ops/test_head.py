"""The chunked head against autograd over all the logits."""

import pytest
import torch

from tests import oracle
from tunewright.ops.head import Head, LogitRule, label_log_probs


@pytest.mark.parametrize("chunk", [1, 4, 10, 11, 64])
def test_a_trained_head_in_any_number_of_chunks(chunk):
    torch.manual_seed(0)
    inputs = hidden, weight, bias = [torch.randn(shape, requires_grad=True) for shape in [(11, 8), (30, 8), (30,)]]
    targets, grad = torch.randint(30, (11,)), torch.randn(11)
    logits = 2 * (0.7 * (hidden @ weight.T + bias) / 2).tanh()
    expected = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    actual = label_log_probs(hidden, targets, Head(weight, bias, LogitRule(0.7, 2.0)), chunk)
    oracle.assert_same(*(dict(enumerate([out, *torch.autograd.grad(out, inputs, grad)])) for out in (actual, expected)))
