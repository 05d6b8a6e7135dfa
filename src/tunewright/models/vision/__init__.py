"""Models that see. Each runs through its own transformers class, and only its parts are found here."""

from tunewright.models.vision.parts import frozen_parts, model_class, vision_parts

__all__ = ["frozen_parts", "model_class", "vision_parts"]
