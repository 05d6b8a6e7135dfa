"""Reads the sizes that planning needs off a model that has no weights."""

from collections.abc import Iterable

from peft.tuners import lora
from torch import nn

from tunewright.models.anatomy import LINEAR_LAYERS, count_parameters, decoder_layers, text_config, tower_layers, unwrap
from tunewright.models.scoring.projection import is_joinable
from tunewright.models.vision import vision_parts
from tunewright.models.weights.quantization import quantisable
from tunewright.planning.shape import ModelShape, TowerShape, Widths


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _count_trainable(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters if parameter.requires_grad)


def _widths(model: nn.Module) -> Widths:
    config = text_config(model)
    if getattr(config, "is_heterogeneous", False):  # such as Gemma 4, whose heads are wider in some layers
        config = config.per_layer_config[0]

    def size(*names: str, default: int) -> int:
        values = (getattr(config, name, None) for name in names)
        value = next((value for value in values if value), default)
        return max(value) if isinstance(value, list | tuple) else int(value)

    vocabulary, embedded = unwrap(model).get_input_embeddings().weight.shape
    hidden = size("hidden_size", default=embedded)
    heads = size("num_attention_heads", default=1)
    intermediate = size("intermediate_size", "ffn_dim", "n_inner", default=4 * hidden)
    if visited := size("num_experts_per_tok", default=0):
        shared = size("shared_expert_intermediate_size", default=0)
        intermediate = shared + visited * size("moe_intermediate_size", default=intermediate)
    kv_heads = size("num_key_value_heads", default=heads)
    return Widths(hidden, intermediate, heads, kv_heads, size("head_dim", default=hidden // heads), vocabulary)


def _tower(model: nn.Module) -> TowerShape:
    config, layers = unwrap(model).config, tower_layers(model)
    linears = [module for layer in layers[:1] for module in layer.modules() if isinstance(module, nn.Linear)]
    if not linears:
        return TowerShape()
    tower = config.vision_config
    hidden, intermediate = linears[0].in_features, max(linear.in_features for linear in linears)
    patches = (getattr(tower, "spatial_merge_size", None) or getattr(config, "scale_factor", 1)) ** 2
    if pooled := getattr(config, "mm_tokens_per_image", None):
        patches = (tower.image_size // tower.patch_size) ** 2 // pooled
    # Counted from the tensors that Qwen2-VL's layers save, and Qwen2.5-VL's gated ones. SigLIP's save less.
    gated = sum(linear.out_features == intermediate for linear in linears) > 1
    kept = 17 * hidden + 4 * intermediate if gated else 12 * hidden + 3 * intermediate
    pixels = 3 * getattr(tower, "patch_size", 16) ** 2 * getattr(tower, "temporal_patch_size", 1)
    trained = len(layers) if any(map(_trains, layers)) else 0
    return TowerShape(trained, patches * pixels, patches * hidden, patches * kept)


def measure(model: nn.Module, media: bool = False) -> ModelShape:
    """`media` is whether the data has any."""
    inner, layers, widths = unwrap(model), decoder_layers(model), _widths(model)
    embedding, head = inner.get_input_embeddings(), inner.get_output_embeddings()
    largest = max(layers, key=count_parameters)
    trained = [layer for layer in layers if _trains(layer)]
    # Gradients pass through every layer above the lowest trainable weight.
    below = any(map(_trains, [embedding, *vision_parts(model)]))
    lowest = 0 if below else layers.index(trained[0]) if trained else len(layers)
    modules = dict((trained or layers)[0].named_modules())
    norms = {name: module for name, module in modules.items() if "Norm" in type(module).__name__}
    norm_widths = {"q_norm": widths.heads * widths.head, "k_norm": widths.kv_heads * widths.head}
    adapters = [module for module in modules.values() if isinstance(module, lora.Linear)]
    trainable = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
    return ModelShape(
        widths=widths,
        layers=len(layers),
        layers_with_gradients=len(layers) - lowest,
        parameters=count_parameters(model),
        trainable=sum(trainable),
        largest_trainable=max(trainable),
        trainable_embedding=_count_trainable(embedding.parameters()),
        trainable_head=_count_trainable(set(head.parameters() if head else ()) - set(embedding.parameters())),
        trainable_edges=sum(sum(parameter.shape) for parameter in model.parameters() if parameter.requires_grad),
        quantisable=sum(count_parameters(layer) for layer in quantisable(model) if not _trains(layer)),
        layer_parameters=count_parameters(largest),
        normalised_width=sum(norm_widths.get(name.rpartition(".")[2], widths.hidden) for name in norms),
        adapted_width=sum(adapter.in_features for adapter in adapters),
        dropped_width=sum(one.in_features for one in adapters if isinstance(one.lora_dropout["default"], nn.Dropout)),
        dora_width=sum(adapter.out_features for adapter in adapters if adapter.use_dora["default"]),
        joinable_adapters=all(map(is_joinable, adapters)),
        trains_layers=not adapters and any(isinstance(m, LINEAR_LAYERS) and _trains(m) for m in modules.values()),
        trains_embedding=_trains(embedding),
        trains_head=head is not None and _trains(head),
        tower=_tower(model) if media else TowerShape(),
    )
