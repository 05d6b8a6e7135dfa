"""Memory counted from the tensors themselves, which no allocator or neighbour disturbs."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(tree, device):
    leaves = [leaf for leaf in tree_leaves(tree) if not getattr(leaf, "is_mkldnn", False)]  # these show no storage
    leaves = [leaf.untyped_storage() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    return [leaf for leaf in leaves if isinstance(leaf, torch.UntypedStorage) and leaf.device.type == device]


class LiveTensors(TorchDispatchMode):
    """Counts the bytes that operators have allocated and that are not yet freed. Mapped files are no part of it."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.device, self.bytes, self.peak = device, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {storage._cdata for storage in _storages((args, kwargs), self.device)}
        for storage in _storages(result, self.device):
            if storage._cdata not in given:
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, change):
        self.bytes += change
        self.peak = max(self.peak, self.bytes)
