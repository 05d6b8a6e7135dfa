"""A model's config and weights: reading them, in any layout or format, and writing them back."""
