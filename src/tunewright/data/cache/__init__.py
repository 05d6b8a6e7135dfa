"""Tokens on disk: the store's format, how it is filled, and where it is kept."""
