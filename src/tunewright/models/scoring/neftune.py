"""NEFTune: uniform noise on the embeddings in training, of size alpha / sqrt(length * width)."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn


def noisy(embedding: nn.Module, alpha: float, lengths: Tensor) -> AbstractContextManager[object]:
    """`lengths` broadcasts over the tokens, and gives each the length of its own sample, not of a padded batch."""

    def add_noise(_: nn.Module, __: object, embedded: Tensor) -> Tensor:
        size = alpha * (lengths.float() * embedded.shape[-1]).rsqrt()
        return embedded + torch.empty_like(embedded).uniform_(-1, 1).mul_(size[..., None])

    return embedding.register_forward_hook(add_noise)
