"""Finds a model's files: in a local folder, in a hub's cache, or on the hub."""

from tunewright.hub.files import STRETCH_FILE, Need, fault_in, weight_files
from tunewright.hub.folders import adapter_folder, look_ahead, model_folder

__all__ = ["STRETCH_FILE", "Need", "adapter_folder", "fault_in", "look_ahead", "model_folder", "weight_files"]
