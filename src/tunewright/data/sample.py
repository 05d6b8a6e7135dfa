"""What training learns from."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class TokenSequence:
    ids: NDArray[np.int32]
    labelled: NDArray[np.bool_]  # true where the token is predicted from those before it, so never at position 0

    def __len__(self) -> int:
        return len(self.ids)


# One unit of the batch size. Its sequences never see each other. There are several when rows are packed, or when
# a template rewrites earlier turns, so that each turn needs a context of its own.
Sample = tuple[TokenSequence, ...]
