"""`tunewright export`: merge, write, read back and compare."""

import logging
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from tunewright.data.encoding import Encoder, load_encoder
from tunewright.errors import RecipeError, TunewrightError
from tunewright.hub import model_folder
from tunewright.inference.export.destination import Destination
from tunewright.inference.export.drift import Drift, exact_logits, probe
from tunewright.inference.export.merging import merge, trained_base, twin_of
from tunewright.inference.export.modelfile import modelfile
from tunewright.inference.model import PRECISIONS, context_length
from tunewright.inference.weights import Weights
from tunewright.models.anatomy import count_parameters
from tunewright.models.loading import load_config, pretrained_model, skeleton_of
from tunewright.models.reward import is_reward_model
from tunewright.models.storage import save_whole
from tunewright.recipe import ComputeSettings, EncodingSettings, ModelSettings, Recipe

if TYPE_CHECKING:
    from tunewright.inference.export.gguf_file import GgufFile

logger = logging.getLogger(__name__)

OLLAMA_CONTEXT = 4096  # unless training had longer samples


@dataclass(frozen=True)
class ExportResult:
    export_dir: Path
    files: list[str]
    drift: float  # how far the export's logits are from the tuned model's, as a share of their spread
    effect: float  # how far the adapter moves them from the base model's


def export(recipe: Recipe) -> ExportResult:
    """Takes a recipe from `read_tuned_recipe`. Runs on the CPU."""
    settings, is_gguf = recipe.export, recipe.export.export_format == "gguf"
    run = recipe.output.output_dir
    if (path := settings.export_dir or (run and run / ("export-gguf" if is_gguf else "export"))) is None:
        raise RecipeError("export_dir is missing.", "Give a new or empty folder for the merged model.")
    encoder = load_encoder(recipe.model, recipe.encoding)
    weights = Weights(recipe.model_copy(update={"compute": ComputeSettings(use_cpu=True)}), encoder)
    judges = is_reward_model(weights.config, weights.adapters)
    if judges and is_gguf:
        raise RecipeError("export_format: gguf has no place for a reward model's score.", "Remove the key.")
    gguf = _gguf_file(weights, encoder) if is_gguf else None
    destination = Destination(path, [model_folder(recipe.model, weights=True), *weights.adapters])

    stored = weights.config.dtype or torch.float32
    # A GGUF file has its own number format, and the merge is rounded once, to that.
    dtype = (torch.float32 if weights.adapters else stored) if gguf else _export_dtype(recipe, stored)
    scratch_bytes = (stored.itemsize if stored == dtype else 4) * (bool(weights.adapters) or stored != dtype)
    needed = count_parameters(skeleton_of(weights.config)) * (scratch_bytes + (2 if gguf else dtype.itemsize))
    with destination.staged(needed) as (result, scratch):
        unquantised = recipe.model.model_copy(update={"quantization_bit": None})
        plain = Weights(recipe.model_copy(update={"model": unquantised}), encoder)
        model = trained_base(weights, plain, stored, scratch)
        inputs = encoder.generation_inputs([probe(encoder, with_image=True)])
        base = tuned = exact_logits(model, inputs)
        if weights.adapters:
            tuned = exact_logits(weights.adapted(twin_of(model)), inputs)
        model = merge(model, weights.adapters[-1] if weights.adapters else None, dtype, scratch)

        context = min(context_length(weights.config, recipe), max(OLLAMA_CONTEXT, recipe.encoding.cutoff_len))
        if gguf:
            source, context = f"model-{settings.export_gguf_type}.gguf", min(context, gguf.context)
            gguf.write(model, result / source)
        else:
            source, model = "", _saved_and_reloaded(model, encoder, recipe, result)
        shared = base.shape[1]  # an adapter may add tokens
        drift = Drift.of(base, tuned[:, :shared], exact_logits(model, inputs)[:, :shared])
        drift.require_small(dtype)
        if not judges:
            text = modelfile(encoder, f"./{source}" if gguf else ".", context)
            (result / "Modelfile").write_text(text, encoding="utf-8")
        files = sorted(file.name for file in result.iterdir())
        del model
    if weights.adapters and not drift.effect:
        logger.warning("The adapter does not change the model's output. Was it trained?")
    return ExportResult(path, files, drift.drift, drift.effect)


def _gguf_file(weights: Weights, encoder: Encoder) -> "GgufFile":
    if not find_spec("gguf"):
        raise RecipeError("export_format: gguf needs the gguf package.", "Run: pip install 'tunewright[gguf]'")
    from tunewright.inference.export.gguf_file import GgufFile

    return GgufFile(weights.config, encoder, weights.recipe.export.export_gguf_type)


def _export_dtype(recipe: Recipe, stored: torch.dtype) -> torch.dtype:
    """The checkpoint's. Full tuning saves fp32, which goes back to the 16 bits that the recipe computed in."""
    compute, name = recipe.compute, recipe.generation.infer_dtype
    if name != "auto":
        return getattr(torch, name)
    flag = "bf16" if compute.bf16 else "fp16" if compute.fp16 else "fp32"
    computed = getattr(torch, PRECISIONS[flag if compute.precision == "auto" else compute.precision])
    return computed if stored == torch.float32 else stored


def _saved_and_reloaded(model: PreTrainedModel, encoder: Encoder, recipe: Recipe, folder: Path) -> PreTrainedModel:
    save_whole(model, encoder, folder, int(recipe.export.export_size * 1e9))
    encoder.save(folder)

    saved = ModelSettings(model_name_or_path=str(folder), trust_remote_code=recipe.model.trust_remote_code)
    theirs = load_encoder(saved, EncodingSettings(stage=recipe.encoding.stage))
    if probe(theirs, with_image=False).ids.tolist() != probe(encoder, with_image=False).ids.tolist():
        raise TunewrightError("The export was read back and discarded: its tokenizer does not make training's prompts.")
    return pretrained_model(folder, load_config(saved), model.dtype).eval()
