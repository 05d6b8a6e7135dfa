"""Makes the CPU behave as an Ascend chip: it refuses what the chip lacks, in the vendor's words, and saturates."""

from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

NO_BINARY = "call aclnn{0} failed, detail:EZ9999: Inner Error!\nEZ9999: Op {1} does not has any binary."
REFUSALS = {
    "nll_loss_backward": NO_BINARY.format("NLLLossBackward", "NLLLossGrad"),
    "convolution_backward": "OPS function error: Conv3DBackpropFilter, error code is 500002",
    "npu_fusion_attention": NO_BINARY.format("FlashAttentionVarLenScore", "FlashAttentionScore"),
    "npu_rms_norm": NO_BINARY.format("RmsNorm", "RmsNorm"),
    "npu_rotary_mul": NO_BINARY.format("RotaryPositionEmbedding", "RotaryPositionEmbedding"),
    "npu_swiglu": NO_BINARY.format("SwiGlu", "SwiGlu"),
    "_fused_adamw_": NO_BINARY.format("ApplyAdamWV2", "ApplyAdamWV2"),
}
DTYPE_NAMES = {torch.bfloat16: "DT_BFLOAT16", torch.float64: "DT_DOUBLE"}


@dataclass(frozen=True)
class Profile:
    name: str
    soc: int
    lacks: frozenset  # operators and dtypes
    saturates: bool = False
    half_products: bool = False  # off in the profiles: it would also round the work that a real run does on the host


# The newer chips do have a fused AdamW, but one that ignores the loss scaler.
NEWER = frozenset({torch.float64, "_fused_adamw_"})
OLDER = NEWER | {torch.bfloat16, "convolution_backward", "npu_fusion_attention", "npu_rotary_mul", "npu_swiglu"}
PROFILES = {
    "910A": Profile("Ascend910A", 102, OLDER | {"npu_rms_norm"}, saturates=True),
    "310P": Profile("Ascend310P3", 202, OLDER | {"nll_loss_backward"}, saturates=True),
    "A2": Profile("Ascend910B3", 223, NEWER),
}


class Chip(TorchDispatchMode):
    def __init__(self, profile):
        super().__init__()
        self.profile = profile
        self.seen = set()  # every operator that was dispatched
        self.overflowed = False  # the hardware flag
        self.queued = True  # whether launches go through the task queue
        self.queue_ended = False

    def launch(self, name):
        """A failed launch ends the queue. The real one then drops all work in silence; this one says so."""
        assert not (self.queued and self.queue_ended), "the task queue has ended"
        if name in self.profile.lacks:
            self.queue_ended |= self.queued
            raise RuntimeError(REFUSALS.get(name) or NO_BINARY.format(name, name))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        self.seen.add(operator)
        self.launch(name)
        if self.profile.saturates and name == "_amp_foreach_non_finite_check_and_unscale_":
            return self._check_flag_and_unscale(*args)
        if self.profile.half_products and name in ("mm", "bmm", "addmm", "addmm_"):
            args = [*args[:-2], *(self._saturate(factor.half()).to(factor.dtype) for factor in args[-2:])]
        result = operator(*args, **kwargs)
        if operator.is_view or operator.namespace != "aten":  # collectives only move bytes, and may not have yet
            return result
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        # All tensors are on the CPU here, so a cast away from a missing dtype counts as the host's work.
        inputs = [] if name in ("_to_copy", "copy_") else tree_leaves(args)
        for dtype in {getattr(leaf, "dtype", None) for leaf in inputs + outputs} & self.profile.lacks:
            raise RuntimeError(
                f"call aclnn failed for {name}, detail:EZ1001: Tensor self not implemented for {DTYPE_NAMES[dtype]}"
            )
        if self.profile.saturates and "empty" not in name:
            for output in outputs:
                self._saturate(output)
        return result

    def _saturate(self, tensor):
        """Infinity becomes the largest finite value, and NaN zero."""
        if tensor.dtype == torch.float16 and not tensor.is_meta and not tensor.isfinite().all():
            self.overflowed = True
            tensor.data.nan_to_num_()
        return tensor

    def _check_flag_and_unscale(self, grads, found_inf, inverse_scale):
        """The values are not looked at, and after an overflow they stay scaled."""
        if self.overflowed:
            self.overflowed = False
            found_inf.fill_(1)
        else:
            torch._foreach_mul_(grads, inverse_scale)
