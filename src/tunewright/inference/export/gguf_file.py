"""Writes a Llama, Mistral, Qwen2 or Qwen3 model as one GGUF file, a tensor at a time, and reads it back."""

from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Format
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from tunewright.data.encoding import Encoder
from tunewright.errors import RecipeError, TunewrightError
from tunewright.inference.export.gguf_vocabulary import GgufVocabulary
from tunewright.models.anatomy import sliding_window
from tunewright.models.tuning.new_tokens import is_tied

ARCHITECTURES = {"llama": "LLAMA", "mistral": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3"}
FORMATS = {"f16": (Format.F16, gguf.LlamaFileType.MOSTLY_F16), "q8_0": (Format.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0)}
MOST_ERROR = 0.02  # of a tensor that is read back; Q8_0 loses about a third of this
_INSTEAD = "Export safetensors, and convert them with llama.cpp's convert_hf_to_gguf.py."


class GgufFile:
    """Making one refuses a model that it cannot write."""

    def __init__(self, config: PreTrainedConfig, encoder: Encoder, kind: str) -> None:
        if config.model_type not in ARCHITECTURES or config.hidden_act != "silu":
            problem = (
                f"export_format: gguf is for the Llama, Mistral, Qwen2 and Qwen3 families, not {config.model_type}."
            )
            raise RecipeError(problem, _INSTEAD)
        self._architecture = gguf.MODEL_ARCH[ARCHITECTURES[config.model_type]]
        self._is_llama = self._architecture is gguf.MODEL_ARCH.LLAMA
        self._rope = config.rope_parameters
        self._scaling = self._rope.get("rope_type", "default")
        own_curve = self._rope.keys() & {"attention_factor", "beta_fast", "beta_slow", "mscale"}
        is_known = self._scaling in ("default", "linear", "yarn") or (self._is_llama and self._scaling == "llama3")
        if own_curve or not is_known:
            raise RecipeError(f"export_format: gguf cannot state this model's {self._scaling} positions.", _INSTEAD)
        self._vocabulary, (self._format, self._file_type) = GgufVocabulary(encoder), FORMATS[kind]
        # llama.cpp applies no window to these families, and agrees with the model only inside it.
        windows = [sliding_window(config, layer) for layer in range(config.num_hidden_layers)]
        self.context: int = min(filter(None, [config.max_position_embeddings, *windows]))

    def write(self, model: PreTrainedModel, path: Path) -> None:
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[self._architecture])
        self._describe(writer, model)
        self._vocabulary.write(writer, len(model.get_input_embeddings().weight))
        tensors = self._tensors(model)
        for name, tensor in tensors.items():
            stored = self._format_of(tensor)
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, stored)
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        ends = {}
        for name, tensor in tensors.items():
            data = gguf.quantize(self._values(name, tensor, model), self._format_of(tensor))
            start = writer.ggml_pad(writer.fout[0].tell(), writer.data_alignment)  # type: ignore[index]
            writer.write_tensor_data(data)
            ends[name] = start, data.dtype, data.shape
        writer.close()
        # gguf's own reader takes seconds over a large vocabulary.
        for name, (start, dtype, shape) in ends.items():
            found = gguf.dequantize(np.memmap(path, dtype, "r", start, shape), self._format_of(tensors[name]))
            values = self._values(name, tensors[name], model)
            if not np.linalg.norm(found - values) <= MOST_ERROR * np.linalg.norm(values):
                raise TunewrightError(f"The GGUF file was read back and discarded: {name} has changed.", _INSTEAD)

    def _describe(self, writer: gguf.GGUFWriter, model: PreTrainedModel) -> None:
        config, width = model.config, model.model.layers[0].self_attn.head_dim
        writer.add_file_type(self._file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(self.context)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(width)
        writer.add_value_length(width)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(width)
        writer.add_rope_freq_base(self._rope["rope_theta"])
        if self._scaling in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self._scaling))
            writer.add_rope_scaling_factor(self._rope["factor"])
        if self._scaling == "yarn":
            writer.add_rope_scaling_orig_ctx_len(self._rope["original_max_position_embeddings"])

    def _tensors(self, model: PreTrainedModel) -> dict[str, Tensor]:
        names = gguf.get_tensor_name_map(self._architecture, model.config.num_hidden_layers)
        state = {name: t for name, t in model.state_dict().items() if name != "lm_head.weight" or not is_tied(model)}
        tensors = {str(names.get_name(name, (".weight", ".bias"))): tensor for name, tensor in state.items()}
        if self._scaling == "llama3":  # as a divisor for each frequency
            scaled = model.model.rotary_emb.inv_freq.float()
            tensors["rope_freqs.weight"] = (
                self._rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
            )
        return tensors

    def _values(self, name: str, tensor: Tensor, model: PreTrainedModel) -> np.ndarray:
        if self._is_llama and name.split(".")[-2] in ("attn_q", "attn_k"):
            # transformers turns element i of a head with i + d / 2, and llama.cpp turns neighbours.
            half = model.model.layers[0].self_attn.head_dim // 2
            tensor = tensor.unflatten(0, (-1, 2, half)).transpose(1, 2).reshape(tensor.shape)
        return tensor.float().numpy()

    def _format_of(self, tensor: Tensor) -> Format:
        if tensor.ndim == 1:
            return Format.F32
        return Format.F16 if tensor.shape[1] % gguf.GGML_QUANT_SIZES[self._format][0] else self._format
