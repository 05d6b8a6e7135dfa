import numpy as np
import pytest
import torch

from tunewright.training.engines.state_files import read_state, write_state
from tunewright.training.ranks.dealing import deal


@pytest.mark.parametrize("ranks", [8, 64])
@pytest.mark.parametrize("spread", [0.6, 1.5])
def test_the_busiest_rank_is_within_5_percent_of_the_least_possible(ranks, spread):
    chance = np.random.default_rng(0)
    for _ in range(50):
        costs = chance.lognormal(5.5, spread, 16 * ranks)
        hands = deal(costs, ranks)
        assert sorted(position for hand in hands for position in hand) == list(range(len(costs)))
        assert max(costs[hand].sum() for hand in hands) <= 1.05 * max(costs.sum() / ranks, costs.max())


@pytest.mark.parametrize("rows", [1, 5, 12])
@pytest.mark.parametrize(("writers", "readers"), [(1, 3), (4, 1), (3, 4)])
def test_optimizer_state_is_split_again_for_any_number_of_ranks(rows, writers, readers, tmp_path):
    whole = torch.arange(rows * 2.0).view(rows, 2)

    def share(rank, ranks):
        return [*whole.chunk(ranks), *[whole[:0]] * ranks][rank]

    for rank in range(writers):
        state = {"a.weight": {"moment": share(rank, writers), "step": torch.tensor(3.0), "count": 7}}
        write_state(tmp_path, state, {"scale": 8.0}, rank, writers)
    for rank in range(readers):
        state, scaler = read_state(tmp_path, rank, readers)
        assert torch.equal(state["a.weight"]["moment"], share(rank, readers))
        assert (state["a.weight"]["step"], state["a.weight"]["count"], scaler) == (3, 7, {"scale": 8.0})
