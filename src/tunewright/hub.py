"""Finds a model's files: a local folder, or a snapshot from a hub."""

from pathlib import Path

from tunewright.recipe.settings import ModelSettings


def model_folder(settings: ModelSettings, *, weights: bool) -> Path:
    """The model's folder. Without `weights`, only its config, tokenizer and code are fetched."""
    if Path(settings.model_name_or_path).is_dir():
        return Path(settings.model_name_or_path)
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.jinja", "*.model", "*.py"] + (["*.safetensors"] if weights else [])
    return Path(snapshot_download(settings.model_name_or_path, allow_patterns=patterns, ignore_patterns=["*/*"]))
