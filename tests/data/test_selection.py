import random

import numpy as np
import pytest
from datasets import Dataset, interleave_datasets

from tunewright.data.packing import cut_into_blocks, pack
from tunewright.data.sample import TokenSequence
from tunewright.data.selection import hold_out, mix

STOPPING = {
    "interleave_under": "first_exhausted",
    "interleave_over": "all_exhausted",
    "interleave_once": "all_exhausted_without_replacement",
}


@pytest.mark.parametrize("strategy", STOPPING)
@pytest.mark.parametrize("weights", [(), (0.2, 0.5, 0.3)])
@pytest.mark.parametrize("seed", range(3))
def test_mixing_chooses_what_the_datasets_library_does(strategy, weights, seed):
    sizes = random.Random(seed).sample(range(1, 900), 3)
    sources = [np.arange(size, dtype=np.int32) + 1000 * number for number, size in enumerate(sizes)]
    expected = interleave_datasets(
        [Dataset.from_dict({"row": rows}) for rows in sources],
        probabilities=list(weights) or None,
        seed=seed,
        stopping_strategy=STOPPING[strategy],
    )
    assert mix(sources, strategy, weights, seed).tolist() == expected[:]["row"]


@pytest.mark.parametrize("val_size", [0.1, 0.333, 7])
def test_the_rows_held_out_are_those_of_the_datasets_library(val_size):
    expected = Dataset.from_dict({"row": range(101)}).train_test_split(test_size=val_size, seed=5)
    train, held = hold_out(np.arange(101, dtype=np.int32), val_size, 5)
    assert (train.tolist(), held.tolist()) == (sorted(expected["train"]["row"]), sorted(expected["test"]["row"]))


def test_no_copy_of_a_held_out_row_is_trained_on():
    train, held = hold_out(np.tile(np.arange(20, dtype=np.int32), 3), 5, 0)
    assert (len(set(held)), len(held), len(train)) == (5, 5, 45)
    assert not set(train) & set(held)


@pytest.mark.parametrize("seed", range(5))
def test_packs_hold_every_item_once_and_are_nearly_full(seed):
    sizes = np.random.default_rng(seed).integers(1, 60, 2500)
    sizes[7] = 150
    order, counts = pack(sizes, 100)
    assert sorted(order) == list(range(2500))
    packs = np.split(order, np.cumsum(counts)[:-1])
    assert [members.tolist() for members in packs if sizes[members].sum() > 100] == [[7]]
    assert len(packs) < 1.02 * sizes.sum() / 100


@pytest.mark.parametrize("bos", [None, 0])
@pytest.mark.parametrize("size", range(2, 30))
def test_blocks_keep_every_token_and_each_has_something_to_learn(size, bos):
    blocks = cut_into_blocks(TokenSequence(np.arange(size, dtype=np.int32), np.arange(size) > 0), 5, bos)
    lead = 0 if bos is None else 1
    assert [token for block in blocks for token in block.ids[lead:]] == list(range(lead, size))
    for block in blocks:
        assert 2 <= len(block) <= 5
        assert block.labelled.tolist() == [False] + [True] * (len(block) - 1)
        assert bos is None or block.ids[0] == bos
