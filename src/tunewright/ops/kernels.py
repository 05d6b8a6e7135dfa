"""The operators that a device may replace. Each default is the plain twin that a replacement must match."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tunewright.ops.attention import AttentionRule, plain_attention
from tunewright.ops.float8 import Float8Product, plain_float8_product
from tunewright.ops.forest import Segments
from tunewright.ops.head import Softmax, plain_softmax
from tunewright.ops.laid_out import LayOut, plain_lay_out
from tunewright.ops.pointwise import plain_rms_norm, plain_rope, plain_swiglu


@dataclass(frozen=True)
class Kernels:
    # query [row, heads, d]; key and value [row, kv_heads, d] -> [row, heads, d].
    # A replacement hands the rules that it lacks (a window, a soft-cap) to the twin.
    attention: Callable[[Tensor, Tensor, Tensor, Segments, AttentionRule], Tensor] = plain_attention
    # x [row, ..., width], a frozen weight [width] of any dtype, eps -> x's shape and dtype.
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = plain_rms_norm
    # x [row, heads, d], perhaps strided; cos and sin [row, 1, d].
    rope: Callable[[Tensor, Tensor, Tensor], Tensor] = plain_rope
    # [row, 2 * width], gate first -> [row, width].
    swiglu: Callable[[Tensor], Tensor] = plain_swiglu
    softmax: Softmax = plain_softmax
    lay_out: LayOut = plain_lay_out
    float8_product: Float8Product = plain_float8_product
