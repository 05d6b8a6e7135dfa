"""Finds a model's files: in a local folder, in a hub's cache, or on the hub."""

from tunewright.hub.files import STRETCH_FILE, weight_files
from tunewright.hub.folders import adapter_folder, look_ahead, model_folder

__all__ = ["STRETCH_FILE", "adapter_folder", "look_ahead", "model_folder", "weight_files"]
