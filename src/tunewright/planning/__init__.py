"""Chooses how a recipe is computed, by arithmetic alone."""
