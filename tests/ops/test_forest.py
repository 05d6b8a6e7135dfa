"""Seeded properties of the forest, its attention, and the cutting of a step."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import oracle
from tunewright.data.sample import TokenSequence
from tunewright.ops.attention import AttentionRule, plain_attention
from tunewright.ops.forest import build_forest
from tunewright.planning.shape import Route
from tunewright.training.micro_batches import cut

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@st.composite
def sequences(draw):
    """Each grows from a prefix of an earlier one, so there are repeats, branches and branches of branches."""
    rows = [[]]
    for _ in range(draw(st.integers(1, 6))):
        trunk = draw(st.sampled_from(rows))
        row = trunk[: draw(st.integers(0, len(trunk)))] + draw(st.lists(st.integers(0, 300), max_size=30))
        rows.append(row + [0] * (2 - len(row)))
    labels = [draw(st.sets(st.integers(1, len(row) - 1), min_size=1)) for row in rows[1:]]
    return [
        TokenSequence(np.int32(row), np.isin(range(len(row)), list(at)))
        for row, at in zip(rows[1:], labels, strict=True)
    ]


def visible_rows(segments):
    """For each row, the rows that it attends to."""
    keys = range(segments.key_bounds[-1]) if segments.key_rows is None else segments.key_rows.tolist()
    for (start, end), (first, last) in zip(pairwise(segments.query_bounds), pairwise(segments.key_bounds), strict=True):
        yield from (list(keys[first : last - (end - 1 - row)]) for row in range(start, end))


@seeded
@given(sequences())
def test_each_label_sees_exactly_its_own_context(batch):
    forest = build_forest(batch, torch.from_numpy)
    visible = list(visible_rows(forest.segments))
    seen = [
        [*forest.ids[visible[row]].tolist(), target]
        for row, target in zip(forest.label_rows, forest.targets.tolist(), strict=True)
    ]
    assert seen == [one.ids[: at + 1].tolist() for one in batch for at in np.flatnonzero(one.labelled)]
    assert forest.positions.tolist() == [len(rows) - 1 for rows in visible]


def test_a_shared_prefix_is_laid_once():
    batch = [TokenSequence(np.int32([*range(100), tail, 7, 8]), np.arange(103) > 100) for tail in range(500, 510)]
    assert len(build_forest(batch, torch.from_numpy).ids) == 100 + 10 * 2


@seeded
@given(sequences(), st.none() | st.integers(1, 40), st.sampled_from([None, 0.8]), st.sampled_from([0, 20]))
def test_attention_equals_a_masked_softmax(batch, window, softcap, keep):
    segments = build_forest(batch, torch.from_numpy).segments
    rows = segments.query_bounds[-1]
    torch.manual_seed(0)
    inputs = query, key, value = [torch.randn(rows, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    mask = torch.full((rows, rows), -torch.inf)
    for row, visible in enumerate(visible_rows(segments)):
        mask[row, visible[-(window or 0) :]] = 0
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) * 0.4
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    expected = torch.einsum("hqk,khd->qhd", (scores + mask).softmax(-1), value.repeat_interleave(2, 1))

    rule = AttentionRule(0.4, window, softcap)
    actual = plain_attention(query, key, value, segments, rule, block=16, keep=keep)
    grad = torch.randn_like(actual)
    oracle.assert_same(*(dict(enumerate([out, *torch.autograd.grad(out, inputs, grad)])) for out in (actual, expected)))


@seeded
@given(sequences(), st.integers(1, 80), st.sampled_from(Route))
def test_a_cut_keeps_every_sequence_and_the_budget(batch, budget, route):
    batches = cut([(one,) for one in batch], budget, route)
    assert sorted(id(one) for part in batches for one in part.sequences) == sorted(map(id, batch))
    for part in batches:
        assert part.tokens <= budget or len(part.groups) == 1
        if route.is_flat:
            assert len(build_forest(part.sequences, torch.from_numpy).ids) <= part.tokens
        else:
            assert len(part.groups) * max(map(len, part.sequences)) == part.tokens


def test_huge_scores_keep_their_fractions_in_bf16():
    """Qwen2's key biases put a large constant under every score."""
    segments = build_forest(
        [TokenSequence(np.arange(33, dtype=np.int32), np.arange(33) > 0)], torch.from_numpy
    ).segments
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 32, 2, 64).bfloat16()
    query[..., 0], key[..., 0] = 40, 400
    rule = AttentionRule(0.3)  # no power of two, which bf16 would hold exactly
    exact = plain_attention(query.float(), key.float(), value.float(), segments, rule)
    assert oracle.error(plain_attention(query, key, value, segments, rule), exact) == pytest.approx(0, abs=0.01)
    matrix = torch.randn(64, 64)
    assert oracle.error(matrix @ matrix, matrix.double() @ matrix.double()) < 1e-6  # fp32 is still fp32
