"""A stand-in for torch_npu on CPU tensors, written from the vendor's pages. It keeps the real operators' traps.

test_wheel.py holds its schemas, its names and its loss scaler against the real wheels.
"""

import os
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType, SimpleNamespace

import torch
from torch.nn.functional import silu

# As in the oldest torch_npu that we support. Registered with torch, so that torch itself binds each call.
SCHEMAS = (
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, "
    "Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., "
    "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0) "
    "-> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half') -> Tensor",
    "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
)


def require(condition, text):
    if not condition:
        raise RuntimeError(f"call aclnn failed, detail:EZ1001: {text}")


def require_one_dtype(*tensors):
    dtypes = {tensor.dtype for tensor in tensors}
    require(len(dtypes) == 1 and dtypes < {torch.float16, torch.bfloat16, torch.float32}, f"invalid dtypes {dtypes}")


def npu_fusion_attention(call):
    query, key, value, mask = call.query, call.key, call.value, call.atten_mask
    require_one_dtype(query, key, value)
    require(call.input_layout == "TND" and query.ndim == 3 and key.shape == value.shape, "invalid layout")
    require(call.head_num == query.shape[1] <= 256 and query.shape[2] <= 512, "invalid heads")
    require(len(call.actual_seq_qlen) <= 1000 and len(key) <= 10**6, "too many sequences or tokens")
    require(call.actual_seq_qlen[-1] == len(query) and call.actual_seq_kvlen[-1] == len(key), "ends are not cumulative")
    require(0 not in call.actual_seq_qlen, "a zero is not the end of a sequence")
    if mask is not None:
        require(call.sparse_mode in (2, 3, 4), "this mode takes a full mask")
        require(mask.shape == (2048, 2048) and mask.dtype == torch.bool, "invalid compressed mask")
    key, value = (states.float().repeat_interleave(call.head_num // key.shape[1], 1) for states in (key, value))
    outputs = []
    bounds = (pairwise([0, *ends]) for ends in (call.actual_seq_qlen, call.actual_seq_kvlen))
    for (start, end), (first_key, end_key) in zip(*bounds, strict=True):
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), key[first_key:end_key]) * call.scale
        if mask is not None:  # without one, every query sees every key
            queries, keys = scores.shape[1:]
            ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * (call.sparse_mode != 2)
            newest = call.next_tockens if call.sparse_mode == 4 else 0
            hidden = mask[1024][(1024 + ahead - newest).clamp(0, 2047)]  # the caller's triangle decides; true hides
            if call.sparse_mode == 4:
                hidden = hidden | (ahead < -call.pre_tockens)
            scores = scores.masked_fill(hidden, -1e30)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[first_key:end_key]))
    return torch.cat(outputs).to(query.dtype), *[torch.empty(0)] * 3, 0, 0, 0


def npu_rms_norm(call):
    x = call.self
    require_one_dtype(x, call.gamma)
    require(2 <= x.ndim <= 8, "invalid rank")
    inverse = (x.float().pow(2).mean(-1, keepdim=True) + call.epsilon).rsqrt()
    return (x * inverse * call.gamma).to(x.dtype), inverse


def npu_rotary_mul(call):
    x = call.self
    require_one_dtype(x, call.r1, call.r2)
    require(x.ndim == call.r1.ndim == call.r2.ndim == 4 and call.rotary_mode == "half", "invalid layout")
    require(call.r1.shape == call.r2.shape == (1, x.shape[1], 1, x.shape[3]), "cos and sin must be 1S1D")
    first, second = x.float().chunk(2, -1)
    return (x.float() * call.r1 + torch.cat([-second, first], -1) * call.r2).to(x.dtype)


def npu_swiglu(call):
    require_one_dtype(call.self)
    require(call.self.is_contiguous() and call.self.numel(), "the input must be contiguous and not empty")
    gate, up = call.self.float().chunk(2, call.dim)
    return (silu(gate) * up).to(call.self.dtype)


class GradScaler(torch.amp.GradScaler):
    """Clears the overflow flag at the first `scale` of each step. Torch's own never does."""

    def __init__(self, chip, enabled=True):
        super().__init__("cpu", enabled=enabled)
        self.chip, self.cleared = chip, False

    def scale(self, outputs):
        if self._enabled and not self.cleared:
            self.chip.overflowed, self.cleared = False, True
        return super().scale(outputs)

    def unscale_(self, optimizer):
        if self._enabled:
            found = self._unscale_grads_(optimizer, self._scale.reciprocal(), torch.zeros(()), False)
            self._per_optimizer_states[id(optimizer)].update(
                found_inf_per_device=found, stage=torch.amp.grad_scaler.OptState.UNSCALED
            )

    def update(self):
        super().update()
        self.cleared = False


class TorchNpu(ModuleType):
    """The module. `chip` is the `Chip` that it drives, and `operators` may be replaced by faulty ones."""

    def __init__(self, chip):
        super().__init__("torch_npu")
        self.__spec__ = ModuleSpec("torch_npu", None)
        self.chip = chip
        self.operators = {op.__name__: op for op in (npu_fusion_attention, npu_rms_norm, npu_rotary_mul, npu_swiglu)}
        self.calls = []  # the operators' names
        self.environment_at_start = None
        self.jit_compile = True
        self.npu = SimpleNamespace(
            SyncLaunchStream=lambda: "synchronous",
            amp=SimpleNamespace(GradScaler=lambda enabled=True: GradScaler(chip, enabled)),
            config=SimpleNamespace(allow_internal_format=True),
            current_device=lambda: self._start(0),
            device_count=lambda: 4,
            empty_cache=lambda: None,
            get_device_name=lambda device_name=None: self._start(chip.profile.name),
            get_soc_version=lambda: self._start(chip.profile.soc),
            is_available=lambda: True,
            max_memory_allocated=lambda device=None: 2**20,
            mem_get_info=lambda device=None: self._start((30 * 2**30, 32 * 2**30)),
            set_compile_mode=lambda jit_compile=False: self._start(setattr(self, "jit_compile", jit_compile)),
            set_device=lambda device: self._start(None),
            stream=self._stream,
            synchronize=lambda device=None: None,
            utils=SimpleNamespace(is_support_inf_nan=lambda: self._start(not chip.profile.saturates)),
        )

    def _start(self, answer):
        """The runtime reads its variables once, at the first call that needs the card."""
        self.environment_at_start = self.environment_at_start or dict(os.environ)
        return answer

    @contextmanager
    def _stream(self, stream):
        self.chip.queued = stream != "synchronous"
        try:
            yield
        finally:
            self.chip.queued = True

    @contextmanager
    def registered(self):
        with torch.library._scoped_library("npu", "DEF") as library:
            for text in SCHEMAS:
                schema = torch._C.parse_schema(text)
                library.define(text)
                library.impl(schema.name, self._kernel(schema), "CompositeImplicitAutograd")
            yield

    def _kernel(self, schema):
        defaults = {argument.name: argument.default_value for argument in schema.arguments}

        def kernel(*arguments):
            self.calls.append(schema.name)
            self.chip.launch(schema.name)
            call = SimpleNamespace(**defaults | dict(zip(defaults, arguments, strict=False)))
            return self.operators[schema.name](call)

        return kernel
