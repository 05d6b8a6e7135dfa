"""`tunewright export`: merge, write, read back and compare."""

import logging
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from tunewright.data.encoding import Encoder, load_encoder
from tunewright.devices import DTYPES
from tunewright.errors import RecipeError, TunewrightError
from tunewright.hardware import host_memory
from tunewright.hub import model_folder
from tunewright.inference.export.destination import Destination
from tunewright.inference.export.drift import Drift, exact_logits, probe, probe_inputs
from tunewright.inference.export.merging import merge, trained_base, twin_of
from tunewright.inference.export.modelfile import modelfile
from tunewright.inference.model import context_length
from tunewright.inference.weights import Weights
from tunewright.models.anatomy import count_parameters
from tunewright.models.reward import is_reward_model
from tunewright.models.weights.loading import load_config, pretrained_model, skeleton_of
from tunewright.models.weights.storage import save_whole
from tunewright.recipe import ComputeSettings, EncodingSettings, ModelSettings, Recipe

if TYPE_CHECKING:
    from tunewright.inference.export.gguf_file import GgufFile

logger = logging.getLogger(__name__)

OLLAMA_CONTEXT = 4096  # unless training had longer samples
MEMORY_SHARE = 0.5  # of what is free; weights that would take more in fp32 are merged on disk


@dataclass(frozen=True)
class ExportResult:
    export_dir: Path
    files: list[str]
    drift: float  # how far the export's logits are from the tuned model's, as a share of their spread
    effect: float  # how far the adapter moves them from the base model's


def export(recipe: Recipe) -> ExportResult:
    """Takes a recipe from `read_tuned_recipe`. Runs on the CPU."""
    path = _export_dir(recipe)
    encoder = load_encoder(recipe.model, recipe.encoding)
    weights = Weights(recipe.model_copy(update={"compute": ComputeSettings(use_cpu=True)}), encoder)
    gguf = _gguf_file(weights, encoder) if recipe.export.export_format == "gguf" else None
    destination = Destination(path, [model_folder(recipe.model, weights=True), *weights.adapters])

    adapter = weights.adapters[-1] if weights.adapters else None
    stored = weights.config.dtype or torch.float32
    dtype = _merged_dtype(recipe, stored, adapter)
    parameters = count_parameters(skeleton_of(weights.config))
    spills = parameters * torch.float32.itemsize > MEMORY_SHARE * host_memory()[1]
    result_bytes = parameters * (2 if gguf else dtype.itemsize)
    scratch_bytes = parameters * _scratch_bytes_per_weight(stored, dtype, adapter) if spills else 0

    with destination.staged(result_bytes + scratch_bytes) as (result, workshop):
        scratch = workshop if spills else None
        model = trained_base(weights, stored, scratch)
        inputs = probe_inputs(encoder)
        base = exact_logits(model, inputs)
        adapted = weights.adapted(twin_of(model))
        tuned = exact_logits(adapted, inputs) if adapter else base
        model = merge(model, adapted, adapter, dtype, scratch)
        del adapted  # it holds the unmerged weights

        context = min(context_length(weights.config, recipe), max(OLLAMA_CONTEXT, recipe.encoding.cutoff_len))
        if gguf:
            source, context = f"./model-{recipe.export.export_gguf_type}.gguf", min(context, gguf.context)
            gguf.write(model, result / source)
        else:
            source, model = ".", _saved_and_reloaded(model, encoder, recipe, result)
        drift = Drift.of(base, tuned, exact_logits(model, inputs))
        drift.require_small(dtype)
        if not is_reward_model(weights.config, weights.adapters):
            (result / "Modelfile").write_text(modelfile(encoder, source, context), encoding="utf-8")
        files = sorted(file.name for file in result.iterdir())
        del model  # it maps files that are about to move
    if adapter and not drift.effect:
        logger.warning("The adapter does not change the model's output. Was it trained?")
    return ExportResult(path, files, drift.drift, drift.effect)


def _export_dir(recipe: Recipe) -> Path:
    if recipe.export.export_dir:
        return recipe.export.export_dir
    if recipe.output.output_dir:
        return recipe.output.output_dir / ("export-gguf" if recipe.export.export_format == "gguf" else "export")
    raise RecipeError("export_dir is missing.", "Give a new or empty folder for the merged model.")


def _gguf_file(weights: Weights, encoder: Encoder) -> "GgufFile":
    if is_reward_model(weights.config, weights.adapters):
        raise RecipeError("export_format: gguf has no place for a reward model's score.", "Remove the key.")
    if not find_spec("gguf"):
        raise RecipeError("export_format: gguf needs the gguf package.", "Run: pip install 'tunewright[gguf]'")
    from tunewright.inference.export.gguf_file import GgufFile

    return GgufFile(weights.config, encoder, weights.recipe.export.export_gguf_type)


def _merged_dtype(recipe: Recipe, stored: torch.dtype, adapter: Path | None) -> torch.dtype:
    """The checkpoint's. Full tuning saves fp32, which goes back to the 16 bits that the recipe computed in."""
    compute = recipe.compute
    if recipe.export.export_format == "gguf":  # it has its own number format, and the merge is rounded once, to that
        return torch.float32 if adapter else stored
    if recipe.generation.infer_dtype != "auto":
        return getattr(torch, recipe.generation.infer_dtype)
    if stored != torch.float32:
        return stored
    if compute.precision != "auto":
        return DTYPES[compute.precision]
    if compute.bf16:
        return torch.bfloat16
    return torch.float16 if compute.fp16 else torch.float32


def _scratch_bytes_per_weight(stored: torch.dtype, dtype: torch.dtype, adapter: Path | None) -> int:
    if stored != dtype:
        return torch.float32.itemsize
    return stored.itemsize if adapter else 0


def _saved_and_reloaded(model: PreTrainedModel, encoder: Encoder, recipe: Recipe, folder: Path) -> PreTrainedModel:
    save_whole(model, encoder, folder, int(recipe.export.export_size * 1e9))
    encoder.save(folder)

    saved = ModelSettings(model_name_or_path=str(folder), trust_remote_code=recipe.model.trust_remote_code)
    theirs = load_encoder(saved, EncodingSettings(stage=recipe.encoding.stage))
    if probe(theirs).ids.tolist() != probe(encoder).ids.tolist():
        raise TunewrightError("The export was read back and discarded: its tokenizer does not make training's prompts.")
    return pretrained_model(folder, load_config(saved), model.dtype).eval()
