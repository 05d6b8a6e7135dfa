"""ZeRO's stages on FSDP2: stage 2 shards what is trained, and stage 3 the frozen weights too."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tunewright.devices import Device
from tunewright.models.scoring.scorer import Scorer
from tunewright.planning.memory import MemoryModel
from tunewright.training.engines.replicated import ReplicatedEngine
from tunewright.training.optimizer import Optimizer
from tunewright.training.ranks.group import Group


def shard(units: Iterable[nn.Module], memory: MemoryModel, device: Device, dtype: torch.dtype) -> None:
    """The last unit is the root, which holds the embedding and the head and stays whole through a micro-batch."""
    mesh = init_device_mesh(device.torch_device.type, (memory.devices,))
    # Adapters stay in fp32. Whole layers travel in the compute dtype, which halves the traffic.
    travel = dtype if memory.shape.trains_layers else None
    precision = MixedPrecisionPolicy(travel, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = OffloadPolicy() if memory.offload == "none" else CPUOffloadPolicy(pin_memory=memory.pins)
    for unit in units:
        frozen = {parameter for parameter in unit.parameters() if not parameter.requires_grad}
        fully_shard(
            unit,
            mesh=mesh,
            reshard_after_forward=memory.shards_frozen and not isinstance(unit, Root),
            mp_policy=precision,
            offload_policy=offload,
            ignored_params=set() if memory.shards_frozen else frozen,
        )


class Root(nn.Module):
    """FSDP2's outermost unit. It exists before the scorer does, which needs the weights in place."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, scorer: Scorer, *arguments: object) -> Tensor:
        log_probs: Tensor = scorer(*arguments)
        return log_probs


class FsdpEngine(ReplicatedEngine):
    lockstep = True

    def __init__(self, scorer: Scorer, optimizer: Optimizer, group: Group, root: Root, memory: MemoryModel) -> None:
        super().__init__(scorer, optimizer, group)
        assert isinstance(root, FSDPModule)
        self._root, self._memory = root, memory

    def forward(self, *arguments: object) -> Tensor:
        log_probs: Tensor = self._root(self.scorer, *arguments)
        return log_probs

    def backward(self, loss: Tensor, last: bool) -> None:
        self._root.set_requires_gradient_sync(last or not self._memory.reduces_once)
        self._root.set_reshard_after_backward(last or self._memory.shards_frozen)
        super().backward(loss * self.group.size, last)  # FSDP takes the ranks' mean

    def begin(self) -> None:
        self._reshard()
        super().begin()

    def whole_weights(self, frozen_too: bool) -> dict[str, Tensor] | None:
        self._reshard()
        return self._gathered(
            lambda tensor: frozen_too or tensor.requires_grad or not isinstance(tensor, DTensor), self._to_lead
        )

    def _to_lead(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if not isinstance(tensor, DTensor):
            return tensor
        whole = tensor.to(self.scorer.device.torch_device).full_tensor()  # type: ignore[attr-defined]
        return whole.cpu() if self.group.leads else torch.empty(0)

    def _reshard(self) -> None:
        """An evaluation has no backward pass, which would have done this."""
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
